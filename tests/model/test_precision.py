import pytest
import torch

import dlrm
from dlrm.checkpoint import RunFolder
from dlrm.config import load_config
from dlrm.data import generate
from dlrm.model import compute_dtype, resolve_precision

CPU = torch.device("cpu")
WIDE = {"model.top": [512, 512], "training.batch_size": 1024}


@pytest.fixture
def cpu_has_bf16(monkeypatch):
    return lambda has: monkeypatch.setattr("dlrm.model.precision.cpu_has_bf16", lambda: has)


@pytest.mark.parametrize(
    ("has", "settings", "expected"),
    [
        (True, WIDE, "bf16"),
        (False, WIDE, "fp32"),
        (True, WIDE | {"training.batch_size": 512}, "fp32"),
        (True, WIDE | {"kernels": "reference"}, "fp32"),
        (True, WIDE | {"training.precision": "fp32"}, "fp32"),
        (True, {"training.batch_size": 16384, "model.members": 4}, "fp32"),
        (True, {"training.batch_size": 16384, "model.network": "Mine"}, "fp32"),
        (False, {"training.precision": "bf16"}, "bf16"),
    ],
)
def test_auto_takes_bf16_only_for_wide_layers_and_large_batches(
    cpu_has_bf16, has, settings, expected
):
    cpu_has_bf16(has)
    assert resolve_precision(load_config(None, settings), CPU).training.precision == expected


def test_a_run_of_format_1_is_not_given_bf16(cpu_has_bf16):
    cpu_has_bf16(True)
    saved = RunFolder("tests/formats/v1/run").newest().config()
    precision = resolve_precision(load_config(None, WIDE), CPU, saved).training.precision
    assert compute_dtype(precision, "auto", CPU) == torch.float32


def test_a_run_keeps_its_precision_when_it_resumes_on_another_cpu(cpu_has_bf16, tmp_path):
    generate(log := tmp_path / "log.csv", 2500)

    def train(name, has, steps):
        cpu_has_bf16(has)
        settings = WIDE | {"training.max_steps": steps, "training.precision": "auto"}
        settings |= {"training.learn_held_out": False, "optimizer.name": "sgd"}
        run = dlrm.train(train=log, label="label", out=tmp_path / name, device="cpu", set=settings)
        newest = RunFolder(run).newest()
        return newest.config().training.precision, dlrm.load(newest.path).predict(log)

    train("resumed", True, 2)
    resumed, whole, exact = train("resumed", False, 4), train("a", True, 4), train("b", False, 4)
    assert (resumed[0], whole[0], exact[0]) == ("bf16", "bf16", "fp32")
    assert (resumed[1] == whole[1]).all()
    assert 0 < abs(whole[1] - exact[1]).max() < 0.002
