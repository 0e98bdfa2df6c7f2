# mypy: allow-untyped-defs, allow-incomplete-defs
"""Gather and segment sum: of a bag's rows in the forward pass, of a row's bags in the backward."""

import triton
import triton.language as tl

_UNROLL = tl.constexpr(4)
"""Rows of each segment that are loaded at once, so that their memory latencies overlap."""


@triton.jit
def segment_sum(matrix, scales, index, start, stop, column, DIM: tl.constexpr):
    """For each segment, the fp32 sum of rows `index[start:stop]`, as [segments, columns].

    Without an index, a segment is the rows `start:stop` themselves.
    """
    position = start[None, :, None] + tl.arange(0, _UNROLL)[:, None, None]
    total = tl.full((start.shape[0], column.shape[0]), 0, tl.float32)
    remaining = tl.max(stop - start)
    while remaining > 0:
        active = position < stop[None, :, None]
        row = position if index is None else tl.load(index + position, active, 0)
        row = row.to(tl.int64)
        at = column[None, None, :]
        values = tl.load(matrix + row * DIM + at, active & (at < DIM), 0.0).to(tl.float32)
        if scales is not None:
            values *= tl.load(scales + row, active, 0.0)
        total += tl.sum(values, 0)
        position += _UNROLL
        remaining -= _UNROLL
    return total
