# mypy: allow-untyped-defs, allow-incomplete-defs
"""Dropout, and the counter-based random bits that stochastic rounding also uses."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlrm.kernels.gpu.launch import block_indices, launch, row_major, store_rounded, tile_shape


@triton.jit
def _mix(bits):
    bits = (bits ^ bits >> 16) * 0x7FEB352D
    bits = (bits ^ bits >> 15) * 0x846CA68B
    return bits ^ bits >> 16


@triton.jit
def random_bits(key, row, column):
    """uint32 [rows, columns], equal to the reference kernels' bits."""
    row_bits = _mix(_mix(tl.load(key).to(tl.uint32)) ^ row.to(tl.uint32))
    return _mix(row_bits[:, None] + column.to(tl.uint32)[None, :])


def dropout(x: Tensor, rate: float, key: Tensor, first_sample: int) -> Tensor:
    x = row_major(x)
    samples, width = x.shape
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    tile_rows, columns = tile_shape(width)
    grid = triton.cdiv(samples, tile_rows), triton.cdiv(width, columns)
    threshold, keep_probability = int(rate * 2**32), float(1 - rate)
    inputs = x, x.stride(0), key, first_sample, samples
    launch(_dropout, grid, y, *inputs, threshold, keep_probability, width, tile_rows, columns)
    return y


@triton.jit
def _dropout(
    y, x, stride, key, first_sample, samples, threshold, keep_probability,
    WIDTH: tl.constexpr, SAMPLES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    sample = block_indices(tl.program_id(0), SAMPLES)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = (sample < samples)[:, None] & (column < WIDTH)[None, :]
    values = tl.load(x + sample[:, None] * stride + column[None, :], mask, 0.0).to(tl.float32)
    dropped = random_bits(key, first_sample + sample, column).to(tl.int64) < threshold
    values = tl.where(dropped, 0.0, tl.div_rn(values, keep_probability))
    store_rounded(y + sample[:, None] * WIDTH + column[None, :], values, mask)
