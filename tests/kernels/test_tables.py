import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dlrm.kernels import reference
from tests.kernels.cases import assert_matches, bags, dims, located_bags, moved


def assert_grouped(kernels, device, rows, offsets, row_limit):
    groups = moved(kernels.group(rows.to(device), moved(offsets, device), row_limit), "cpu")
    expected = reference.group(rows, offsets, row_limit)
    count = int(groups.count)
    assert count == expected.count
    torch.testing.assert_close(groups.rows[:count], expected.rows)
    torch.testing.assert_close(groups.starts[: count + 1], expected.starts)
    torch.testing.assert_close(groups.bags[: len(expected.bags)], expected.bags)


@given(case=bags())
def test_ids_are_located_in_their_tables(kernels, device, case):
    ids, offsets, _ = case
    real = slice(None) if offsets is None else slice(offsets[0], offsets[-1])
    rows = kernels.locate(*(moved(tensor, device) for tensor in case))
    assert rows.shape == (ids.numel(),)
    torch.testing.assert_close(rows[real].cpu(), reference.locate(*case)[real])


@pytest.mark.parametrize(
    ("ids", "offsets"),
    [
        ([[0, 5]], None),
        ([[3, 0]], None),
        ([[0, -1]], None),
        ([[2**32, 0]], None),
        ([0, 3, 0], [0, 2, 3]),
        ([0, 0, 0], [0, 2, 1]),
        ([0, 0, 0], [0, 2, 4]),
        ([0, 0, 0], [-1, 2, 3]),
        ([0, 0, 0], [0, 2**40, 3]),
        ([0, 0, 0], [7]),
    ],
)
def test_bad_ids_and_offsets_are_refused(kernels, device, ids, offsets):
    if device.type == "cuda":
        pytest.skip("a device-side assertion would end the process")
    with pytest.raises(IndexError):
        kernels.locate(
            torch.tensor(ids), offsets and torch.tensor(offsets), torch.tensor([0, 3, 8])
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
@given(case=located_bags(), dim=dims)
def test_bags_are_summed(kernels, device, dtype, case, dim):
    rows, offsets, row_limit = case
    weight = (torch.rand(row_limit, dim) * 250 - 125).to(dtype)
    scales = torch.rand(row_limit) if dtype == torch.int8 else None
    assert_matches(kernels, device, "lookup", weight, scales, rows, offsets, torch.float32)


@given(case=located_bags(), spread=st.sampled_from([1, 2**11, 2**21]))
def test_bags_are_grouped_by_row(kernels, device, case, spread):
    rows, offsets, row_limit = case
    assert_grouped(kernels, device, rows * spread, offsets, row_limit * spread)


def test_a_row_hit_by_the_whole_batch_is_one_group(kernels, device):
    assert_grouped(kernels, device, torch.full((1500,), 7), None, 9)
