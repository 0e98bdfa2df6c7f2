"""Inputs and comparisons that the kernel tests share."""

import torch
from hypothesis import strategies as st

from dlrm.kernels import reference

dims = st.sampled_from([1, 3, 10, 16, 48, 64, 83])
seeds = st.integers(0, 2**16)


def moved(value, device):
    """A copy of a tensor, or of a named tuple's tensors, on `device`."""
    if isinstance(value, torch.Tensor):
        return value.to(device, copy=True)
    if hasattr(value, "_fields"):
        return type(value)(*(moved(field, device) for field in value))
    return value


def assert_close(actual, expected, tolerance=2e-5):
    """Equal within rounding, which is relative to the largest value since sums cancel."""
    largest = float(expected.nan_to_num().abs().max()) if expected.numel() else 0
    atol = tolerance * largest
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=atol, equal_nan=True)


def assert_matches(kernels, device, name, *arguments):
    """The operation called `name` returns what the reference's does."""
    actual = getattr(kernels, name)(*(moved(argument, device) for argument in arguments))
    expected = getattr(reference, name)(*arguments)
    if isinstance(expected, torch.Tensor):
        actual, expected = [actual], [expected]
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.is_contiguous()
        assert_close(ours, theirs)


@st.composite
def bags(draw):
    """Ids, offsets and table starts. Ragged bags may be empty, and have padding at both ends."""
    sizes = torch.tensor(draw(st.lists(st.sampled_from([1, 3, 40, 700]), max_size=4))).long()
    samples = draw(st.sampled_from([5, 0, 1, 19]))
    torch.manual_seed(draw(seeds))
    starts = torch.cat([torch.zeros(1).long(), sizes.cumsum(0)])
    dtype = draw(st.sampled_from([torch.int32, torch.int64]))
    if draw(st.booleans()):
        return (torch.rand(samples, len(sizes)) * sizes).to(dtype), None, starts
    lengths = torch.randint(draw(st.sampled_from([4, 1, 12])), (samples * len(sizes),))
    limits = sizes.repeat(samples).repeat_interleave(lengths)
    before, after = (torch.full((draw(st.integers(0, 3)),), 2**30) for _ in range(2))
    ids = torch.cat([before, (torch.rand(len(limits)) * limits).long(), after]).to(dtype)
    return ids, torch.cat([torch.zeros(1).long(), lengths.cumsum(0)]) + len(before), starts


@st.composite
def located_bags(draw):
    """Rows, offsets and the number of rows in all tables."""
    ids, offsets, starts = draw(bags())
    return reference.locate(ids, offsets, starts), offsets, int(starts[-1])
