"""What only a GPU can show. The kernel and oracle tests also move to one when there is one."""

import gc
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from dlrm.kernels import kernels_for, reference
from dlrm.parallel.graphs import replayed
from dlrm.parallel.launch import launch
from dlrm.parallel.prefetch import prefetch
from dlrm.parallel.worker import connect
from tests.gpu.runs import SHARDED, random_batch, train

SAMPLES = 3000
either_layout = pytest.mark.parametrize("ragged", [False, True], ids=["single", "ragged"])


def needs_bf16():
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs a GPU with bf16")


@either_layout
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad", "adamw"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_captured_steps_equal_eager_ones(gpu, ragged, optimizer, precision):
    if precision == "bf16":
        needs_bf16()
    job = {"precision": precision, "settings": {"optimizer.name": optimizer}}
    captured = train(gpu, SAMPLES, ragged, **job)
    assert torch.equal(captured, train(gpu, SAMPLES, ragged, **job))
    torch.testing.assert_close(captured, train(gpu, SAMPLES, ragged, eagerly=True, **job))


@either_layout
def test_triton_trains_as_the_reference_does(gpu, ragged):
    expected = train(gpu, SAMPLES, ragged, eagerly=True, settings={"kernels": "reference"})
    torch.testing.assert_close(train(gpu, SAMPLES, ragged), expected, rtol=0, atol=1e-4)


@either_layout
def test_bf16_stays_close_to_fp32(gpu, ragged):
    needs_bf16()
    rounded, exact = (train(gpu, SAMPLES, ragged, precision=p) for p in ("bf16", "fp32"))
    assert 0 < (rounded - exact).abs().max() < 0.01


@either_layout
def test_nccl_alone_changes_nothing(gpu, ragged, monkeypatch):
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        monkeypatch.setenv(name, "lo")
    world = connect(gpu.device, 0, 1, dist.HashStore(), stall_seconds=60)
    try:
        connected = train(world, SAMPLES, ragged)
    finally:
        dist.destroy_process_group()
    assert world.bytes_sent > 0
    torch.testing.assert_close(connected, train(gpu, SAMPLES, ragged))


def train_on_one_card(world, job):
    world.device = torch.device(job["device"])
    return world.all_gather(train_both_placements(world, job["ragged"]))


@either_layout
def test_two_ranks_sharing_the_card_match_one(gpu, ragged):
    # Ranks that are started on the CPU talk over gloo, which unlike NCCL lets them share a card.
    job = {"device": str(gpu.device), "ragged": ragged}
    first, second = launch("tests.gpu.test_hardware:train_on_one_card", job, 2, "cpu")
    assert first == second
    alone = train(gpu, SAMPLES, ragged).expand(2, -1)
    torch.testing.assert_close(torch.tensor(first), alone, rtol=0, atol=1e-4)


def train_both_placements(world, ragged):
    return [train(world, SAMPLES, ragged, settings=each).tolist() for each in ({}, SHARDED)]


@either_layout
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_nccl_ranks_match_one(gpu, ragged):
    both = launch("tests.gpu.test_hardware:train_both_placements", ragged, 2, "cuda")
    alone = train(gpu, SAMPLES, ragged).expand(2, -1)
    torch.testing.assert_close(torch.tensor(both), alone, rtol=0, atol=1e-4)


def test_a_graph_outlives_another(gpu):
    weight = torch.rand(512, 5, device=gpu.device)
    batch = random_batch(50_000, 0, ragged=False).map(lambda tensor: tensor.to(gpu.device))

    def tall_product(batch):
        hidden = batch.dense @ weight.T
        return hidden.T @ hidden

    kept, dropped = replayed(tall_product, gpu), replayed(tall_product, gpu)
    for _ in range(4):
        kept(batch), dropped(batch)
    del dropped
    gc.collect()
    torch.cuda.empty_cache()
    torch.testing.assert_close(kept(batch), tall_product(batch))


def test_fed_batches_stay_whole_while_a_slow_step_reads_them(gpu):
    whole = random_batch(40 * 500, 0, ragged=True)
    parts = [whole[start : start + 500] for start in range(0, len(whole), 500)]
    copies = []
    for batch in prefetch(parts, gpu.device):
        torch.cuda._sleep(5_000_000)
        copies.append(batch.map(torch.clone))
    assert torch.equal(torch.cat([copy.ids for copy in copies]).cpu(), whole.ids)
    assert torch.equal(torch.cat([copy.dense for copy in copies]).cpu(), whole.dense)


@pytest.mark.parametrize("dim", [16, 64, 128])
def test_a_large_bf16_interaction_matches_the_reference(gpu, dim):
    needs_bf16()
    torch.manual_seed(0)
    shapes = (4099, dim + 351), (4099, dim), (4099, 26, dim)
    inputs = [torch.randn(shape, device=gpu.device).bfloat16() for shape in shapes]
    exact = [tensor.double() for tensor in inputs]
    kernels = kernels_for("triton", "cuda")
    ours = kernels.interact(*inputs[1:], False), *kernels.interact_backward(*inputs, False)
    theirs = reference.interact(*exact[1:], False), *reference.interact_backward(*exact, False)
    for actual, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(actual.double(), expected, rtol=2**-7, atol=1e-3)


def test_an_id_outside_its_table_ends_the_process(gpu):
    program = (
        "import torch; from dlrm.kernels import gpu; "
        "gpu.locate(torch.tensor([3]).cuda(), None, torch.tensor([0, 3]).cuda()).cpu()"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.returncode and "outside its table" in ended.stderr
