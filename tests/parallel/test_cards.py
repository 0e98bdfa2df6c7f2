"""Older GPUs, as torch would describe them."""

import pytest
import torch

from dlrm import DlrmError
from dlrm.batch import InputShape
from dlrm.config import load_config
from dlrm.memory.footprint import Footprint
from dlrm.model import compute_dtype
from dlrm.parallel.worker import choose_device


def install_card(monkeypatch, name, capability):
    answers = {"device_count": 1, "is_available": True, "get_device_name": name}
    answers |= {"get_device_capability": capability, "get_arch_list": ["sm_75", "sm_100a"]}
    for question, answer in answers.items():
        monkeypatch.setattr(torch.cuda, question, lambda *_, answer=answer: answer)


def test_a_card_that_torch_has_no_kernels_for_is_refused(monkeypatch):
    install_card(monkeypatch, "V100", (7, 0))
    with pytest.raises(DlrmError, match="V100 is sm_70, but this torch has kernels from sm_75"):
        choose_device("auto")


def test_a_card_without_bf16_computes_and_is_counted_in_fp32(monkeypatch):
    install_card(monkeypatch, "T4", (7, 5))
    device = choose_device("auto")
    assert compute_dtype("auto", "auto", device) == torch.float32
    assert Footprint(InputShape(1, ()), load_config(), "cuda", 1, False).compute_size == 4
    with pytest.raises(DlrmError, match="T4 cannot compute in bf16"):
        compute_dtype("bf16", "auto", device)
