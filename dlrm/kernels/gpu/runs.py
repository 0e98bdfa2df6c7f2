# mypy: allow-untyped-defs, allow-incomplete-defs
"""Sums of runs of a matrix's lines: a bag's rows going forward, and a row's bags going back."""

import triton
import triton.language as tl

_IN_FLIGHT = tl.constexpr(4)
"""Lines of each run that are loaded at once, to wait for memory only once for them all."""


@triton.jit
def sum_runs(matrix, scales, index, first_line, lines, start, stop, column, DIM: tl.constexpr):
    """For each run, the fp32 sum of lines `index[start:stop]`, as [runs, columns].

    `matrix` holds `lines` lines from `first_line` on, and other lines count as zero. Without an
    index, a run is the lines `start:stop` themselves.
    """
    position = start[None, :, None] + tl.arange(0, _IN_FLIGHT)[:, None, None]
    total = tl.full((start.shape[0], column.shape[0]), 0, tl.float32)
    left = tl.max(stop - start)
    while left > 0:
        wanted = position < stop[None, :, None]
        line = position if index is None else tl.load(index + position, wanted, 0)
        line = line.to(tl.int64) - first_line
        wanted &= (line >= 0) & (line < lines)
        at = column[None, None, :]
        values = tl.load(matrix + line * DIM + at, wanted & (at < DIM), 0.0).to(tl.float32)
        if scales is not None:
            values *= tl.load(scales + line, wanted, 0.0)
        total += tl.sum(values, 0)
        position += _IN_FLIGHT
        left -= _IN_FLIGHT
    return total
