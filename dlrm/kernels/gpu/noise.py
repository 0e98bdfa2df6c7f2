# mypy: allow-untyped-defs, allow-incomplete-defs
"""The keyed random bits of the reference, and dropout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlrm.kernels.gpu.launch import by_lines, launch, span, store_rounded, tile_shape


@triton.jit
def _mix(bits):
    bits = (bits ^ bits >> 16) * 0x7FEB352D
    bits = (bits ^ bits >> 15) * 0x846CA68B
    return bits ^ bits >> 16


@triton.jit
def noise(key, row, column):
    """uint32 [rows, columns], the same as `reference.noise`."""
    of_row = _mix(_mix(tl.load(key).to(tl.uint32)) ^ row.to(tl.uint32))
    return _mix(of_row[:, None] + column.to(tl.uint32)[None, :])


def dropout(x: Tensor, rate: float, key: Tensor, first_sample: int) -> Tensor:
    x = by_lines(x)
    samples, width = x.shape
    kept = torch.empty_like(x, memory_format=torch.contiguous_format)
    lines, columns = tile_shape(width)
    grid = triton.cdiv(samples, lines), triton.cdiv(width, columns)
    odds = int(rate * 2**32), float(1 - rate)
    inputs = x, x.stride(0), key, first_sample, samples
    launch(_dropout, grid, kept, *inputs, *odds, width, lines, columns)
    return kept


@triton.jit
def _dropout(
    kept, x, stride, key, first_sample, samples, threshold, share_kept,
    WIDTH: tl.constexpr, SAMPLES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    sample = span(tl.program_id(0), SAMPLES)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (sample < samples)[:, None] & (column < WIDTH)[None, :]
    values = tl.load(x + sample[:, None] * stride + column[None, :], inside, 0.0).to(tl.float32)
    dropped = noise(key, first_sample + sample, column).to(tl.int64) < threshold
    values = tl.where(dropped, 0.0, tl.div_rn(values, share_kept))
    store_rounded(kept + sample[:, None] * WIDTH + column[None, :], values, inside)
