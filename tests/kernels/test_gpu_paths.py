"""Paths that only the Triton kernels have, and that small random cases would not reach."""

import pytest
import torch

from dlrm.kernels import RowGradient, UpdateRule, reference
from tests.kernels.cases import assert_close, moved

gpu = pytest.importorskip("dlrm.kernels.gpu")
padding = pytest.importorskip("dlrm.kernels.gpu.padding")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BF16_TOLERANCE = 2**-7


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def on_device(*values):
    return [moved(value, DEVICE) for value in values]


@pytest.mark.parametrize("row_limit", [2**15 - 1, 2**15, 2**31 - 1, 2**31])
def test_the_last_row_is_told_from_padding_in_every_key_width(row_limit):
    rows, offsets = torch.tensor([5, row_limit - 1, 0, row_limit - 1, 5]), torch.tensor([1, 3, 4])
    groups = gpu.group(*on_device(rows, offsets), row_limit)
    assert int(groups.count) == 2
    assert groups.rows[:2].tolist() == [0, row_limit - 1]
    assert (groups.starts[:3].tolist(), groups.bags[:3].tolist()) == ([0, 1, 3], [0, 0, 1])


@pytest.mark.parametrize("dim", [128, 1100])
def test_groups_that_start_and_end_around_chunk_boundaries_are_summed_once(monkeypatch, dim):
    monkeypatch.setattr("dlrm.kernels.gpu.optimizers._MAX_PROGRAMS", 2)
    hits = torch.tensor([64, 63, 1, 65, 127, 1, 1, 126, 640, 3, *[1] * 10, 70])
    rows = torch.repeat_interleave(hits)
    # Whole numbers add up exactly, so one bag too many or too few shows.
    values = random(len(rows), dim, dtype=torch.float32).mul(8).round()
    expected = reference.sum_rows(RowGradient(reference.group(rows, None, 99), values))
    ours = RowGradient(gpu.group(rows.to(DEVICE), None, 99), values.to(DEVICE))
    assert torch.equal(gpu.sum_rows(ours)[: len(hits)].cpu(), expected)

    weight = torch.zeros(99, dim, device=DEVICE)
    gpu.update_rows(
        weight, None, ours, moved(UpdateRule("sgd", torch.ones(()), 0, hits[0]), DEVICE)
    )
    assert torch.equal(weight[: len(hits)].cpu(), -expected)
    assert not weight[len(hits) :].any()


@pytest.mark.parametrize("itself", [False, True])
@pytest.mark.parametrize(("tables", "dim"), [(26, 128), (8, 64), (0, 5), (15, 32), (70, 83)])
def test_bf16_interaction_matches_in_a_gpus_own_tiles(monkeypatch, tables, dim, itself):
    monkeypatch.setattr("dlrm.kernels.gpu.interaction._SAMPLES", 1)
    bottom, bags = random(2, dim), random(2, tables, dim)
    expected = reference.interact(bottom.float(), bags.float(), itself)
    actual = gpu.interact(*on_device(bottom, bags), itself)
    assert_close(actual.float(), expected, BF16_TOLERANCE)

    grad = random(2, expected.shape[1] + 3)
    grads = gpu.interact_backward(grad.to(DEVICE)[:, :-3], *on_device(bottom, bags), itself)
    exact = reference.interact_backward(grad[:, :-3].float(), bottom.float(), bags.float(), itself)
    for ours, theirs in zip(grads, exact, strict=True):
        assert_close(ours.float(), theirs, BF16_TOLERANCE)


def test_the_interaction_hands_over_a_padded_matrix_without_a_copy():
    pairs = gpu.interact(*on_device(random(3, 128), random(3, 26, 128)), False)
    whole = padding.pad(pairs)
    assert (pairs.shape, whole.shape, whole.data_ptr()) == ((3, 479), (3, 480), pairs.data_ptr())
    assert not whole[:, 479].any()


@pytest.mark.parametrize("inputs", [13, 16, 479])
def test_bf16_layers_match_whatever_lies_beside_their_input(monkeypatch, inputs):
    monkeypatch.setattr("dlrm.kernels.gpu.layers._MAX_SPLITS", 2)
    beside = random(150, inputs + -inputs % 8)
    beside[:, inputs:] = torch.nan
    x, ours = beside[:, :inputs], beside.to(DEVICE)[:, :inputs]
    weight, bias = (random(*shape, dtype=torch.float32) for shape in ((136, inputs), (136,)))
    y = reference.linear(x, weight, bias, True)
    assert_close(gpu.linear(ours, *on_device(weight, bias), True), y, BF16_TOLERANCE)

    grad, expected = random(150, 136), [torch.empty_like(weight), torch.empty_like(bias)]
    actual = [torch.full_like(tensor, torch.nan, device=DEVICE) for tensor in expected]
    x_grad = gpu.linear_backward(grad.to(DEVICE), ours, *on_device(weight, y), *actual, True)
    exact = reference.linear_backward(grad, x, weight, y, *expected, True)
    assert_close(x_grad, exact, BF16_TOLERANCE)
    for parameter_grad, theirs in zip(actual, expected, strict=True):
        assert_close(parameter_grad, theirs)
