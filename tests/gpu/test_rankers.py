"""Histories, weighted lists and compact tables on a GPU, eagerly and from CUDA graphs."""

import pytest
import torch

from dlrm.batch import Batch
from dlrm.config import load_config
from dlrm.inference.scorer import Scorer
from dlrm.kernels import kernels_for, reference
from dlrm.model import DLRM
from dlrm.parallel.graphs import WARM_UP_CALLS, Replayer, replayed
from dlrm.parallel.launch import launch
from tests.gpu.test_hardware import needs_bf16
from tests.kernels.cases import assert_close
from tests.twins import SETTINGS, SHAPES, draw, train_all_beside_twins, train_beside_twin

SAMPLES = 4099
CASES = {
    "eager": {"replay": False},
    "replayed": {},
    "mean, two members": {"tables.pooling": "mean", "model.members": 2},
}
PLACEMENTS = {
    "replicated": {},
    "sharded": {"tables.placement": "sharded", "tables.shard_above_rows": 5},
}
NEVER_REPLAYED = "factored list", "weighted lists"


@pytest.fixture
def captures(monkeypatch):
    """The batches that have been captured, so that no test of replay passes by running eagerly."""
    seen, capture = [], Replayer._capture
    monkeypatch.setattr(Replayer, "_capture", lambda self, b: seen.append(b) or capture(self, b))
    return seen


def assert_like_twins(results):
    for name, result in results.items():
        assert result["error"] < 1e-4 < 1e-2 < result["moved"], name


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", SHAPES)
def test_training_and_scoring_match_the_twin(gpu, captures, name, case):
    assert_like_twins({name: train_beside_twin(gpu, SHAPES[name], CASES[case])})
    is_eager = case == "eager" or name in NEVER_REPLAYED
    assert len(captures) == (0 if is_eager else 2)  # A step's, and the scorer's.


def train_on_one_card(world, device):
    world.device = torch.device(device)
    return train_all_beside_twins(world, PLACEMENTS)


def test_two_ranks_sharing_the_card_match_the_twins(gpu):
    assert_like_twins(launch(train_on_one_card, str(gpu.device), 2, "cpu"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_nccl_ranks_match_the_twins(gpu):
    assert_like_twins(launch(train_all_beside_twins, PLACEMENTS, 2, "cuda"))


def test_a_replayed_scorer_reads_each_requests_own_shared_history(gpu, captures):
    shape, random = SHAPES["history"], torch.Generator().manual_seed(0)
    exact = DLRM(shape, load_config(None, SETTINGS | {"kernels": "reference"})).eval()
    scorer = Scorer(DLRM(shape, load_config(None, SETTINGS)).to(gpu.device))
    for number in range(WARM_UP_CALLS + 3):
        rows = draw(shape, 20 - 3 * number, random)
        batch = Batch(rows.dense, rows.ids, sequences=(rows.sequences[0][:1],))
        expected = exact(batch.dense, batch.ids, sequences=batch.sequences).detach()
        assert_close(scorer.logits(batch.map(lambda tensor: tensor.to(gpu.device))), expected)
    assert len(captures) == 1


@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
@pytest.mark.parametrize("length, dim", [(1, 1), (50, 32), (130, 83)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_large_attention_matches_the_reference_and_repeats_in_a_graph(
    gpu, captures, dtype, length, dim, shared
):
    if dtype == torch.bfloat16:
        needs_bf16()
    torch.manual_seed(0)
    table, bias = torch.randn(1000, dim).to(gpu.device, dtype), torch.randn(length).to(gpu.device)
    triton = kernels_for("triton", gpu.device.type)

    def attend(batch, kernels=triton, dtype=dtype):
        [ids], query, scale = batch.sequences, batch.dense.to(dtype), dim**-0.5
        keys = table[ids.clamp(min=0)].to(dtype).expand(SAMPLES, -1, -1)
        out, shares = kernels.attend(query, keys, bias, (ids >= 0).expand(SAMPLES, -1), scale)
        return out, shares, *kernels.attend_backward(query.flip(0), query, keys, shares, scale)

    replay, tolerance = replayed(attend, gpu), 1e-4 if dtype == torch.float32 else 1e-2
    for _ in range(WARM_UP_CALLS + 2):
        ids = torch.randint(len(table), (1 if shared else SAMPLES, length))
        ids[torch.arange(length) < torch.randint(length + 1, (len(ids), 1))] = -1
        batch = Batch(torch.randn(SAMPLES, dim).to(dtype), torch.empty(0), sequences=(ids,))
        batch = batch.map(lambda tensor: tensor.to(gpu.device))
        results = replay(batch), attend(batch), attend(batch, reference, torch.float32)
        for ours, eager, exact in zip(*results, strict=True):
            assert torch.equal(ours, eager)
            assert_close(ours.float(), exact.cpu(), tolerance)
    assert len(captures) == 1
