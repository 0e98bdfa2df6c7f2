# mypy: allow-untyped-defs, allow-incomplete-defs
"""Sums each touched row's gradient in a fixed order, and applies the optimizers.

A popular row is in thousands of bags, which one program would take far too long to add up. So the
sorted bags are split into chunks of `_CHUNK`. A first kernel computes each chunk's *carry*: the sum
of its leading bags whose group began in an earlier chunk. A group's sum is then its bags in the
chunk where it starts, plus the carries of the later chunks that it reaches.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlrm.kernels.gpu.dropout import random_bits
from dlrm.kernels.gpu.launch import TILE, block_indices, launch, tile_shape
from dlrm.kernels.gpu.segment_sum import segment_sum
from dlrm.kernels.interface import ADAGRAD_EPSILON, RowGradient, UpdateRule

_CHUNK = tl.constexpr(64)
_EPSILON = tl.constexpr(ADAGRAD_EPSILON)
_MAX_PROGRAMS = 16384
"""Most groups are padding, so a fixed grid strides over the real ones (a grid-stride loop)."""


def sum_rows(gradient: RowGradient) -> Tensor:
    shape = len(gradient.groups.rows), gradient.values.shape[1]
    sums = gradient.values.new_empty(shape, dtype=torch.float32)
    _launch_per_group(_sum_rows, gradient, sums)
    return sums


def update_rows(
    weight: Tensor, state: Tensor | None, gradient: RowGradient, rule: UpdateRule
) -> None:
    rows = gradient.groups.rows.contiguous()
    rounding_rows = rows if gradient.rounding_rows is None else gradient.rounding_rows.contiguous()
    settings = rule.lr, float(rule.weight_decay), rule.key, rule.name == "rowwise_adagrad"
    _launch_per_group(_update_rows, gradient, weight, state, rows, rounding_rows, *settings)


def _launch_per_group(kernel: Any, gradient: RowGradient, *arguments: Any) -> None:
    """Sums the carries, and then runs a kernel that calls `_sum_groups`."""
    groups, values = gradient.groups, gradient.values.contiguous()
    dim, chunks = values.shape[1], triton.cdiv(len(groups.bags), _CHUNK.value)
    carries = values.new_empty((chunks, dim), dtype=torch.float32)
    # Row-wise Adagrad needs a whole row in one program, so wide rows get more warps.
    tile_rows, columns = tile_shape(dim, max_columns=tl.TRITON_MAX_TENSOR_NUMEL)
    warps = min(4 * tile_rows * columns // TILE, 16)
    # Without `maxnreg`, ptxas spills registers to stay under a round register count.
    tiling = {"num_warps": warps, "maxnreg": min(2048 // warps, 255)}
    tiling |= {"DIM": dim, "ROWS": tile_rows, "COLUMNS": columns}
    source = carries, groups.starts.contiguous(), groups.bags.contiguous(), groups.count, values
    if chunks > 1:
        launch(_sum_carries, (triton.cdiv(chunks, tile_rows),), *source, **tiling)
    programs = min(triton.cdiv(len(groups.rows), tile_rows), _MAX_PROGRAMS)
    launch(kernel, (programs,), *source, *arguments, **tiling)


@triton.jit
def _sum_carries(
    carries, starts, bags, count, values,
    DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    chunk = block_indices(tl.program_id(0), ROWS)
    start = (chunk * _CHUNK).to(tl.int32)
    # Binary search for the first entry of `starts` at or after the start of the chunk.
    remaining = tl.load(count).to(tl.int32)
    low = tl.full((ROWS,), 0, tl.int32)
    high = low + remaining
    while remaining > 0:
        middle = low + (high - low) // 2
        earlier = tl.load(starts + middle) < start
        low = tl.where(earlier, tl.minimum(middle + 1, high), low)
        high = tl.where(earlier, high, middle)
        remaining //= 2
    stop = tl.minimum(tl.load(starts + low), start + _CHUNK)
    column = tl.arange(0, COLUMNS)
    total = segment_sum(values, None, bags, start, stop, column, DIM)
    used = (start < stop)[:, None] & (column < DIM)[None, :]
    tl.store(carries + chunk[:, None] * DIM + column[None, :], total, used)


@triton.jit
def _sum_groups(
    carries, starts, bags, values, group, real, column,
    DIM: tl.constexpr,
):  # fmt: skip
    """Each group's summed gradient, as fp32 [groups, columns]."""
    start = tl.load(starts + group, real, 0)
    stop = tl.load(starts + group + 1, real, 0)
    first_chunk = start // _CHUNK + 1
    head_stop = tl.minimum(stop, first_chunk * _CHUNK)
    head = segment_sum(values, None, bags, start, head_stop, column, DIM)
    stop_chunk = (stop + _CHUNK - 1) // _CHUNK
    return head + segment_sum(carries, None, None, first_chunk, stop_chunk, column, DIM)


@triton.jit
def _sum_rows(
    carries, starts, bags, count, values, sums,
    DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, COLUMNS)
    groups = tl.load(count)
    tile = tl.program_id(0)
    while tile * ROWS < groups:
        group = block_indices(tile, ROWS)
        real = group < groups
        total = _sum_groups(carries, starts, bags, values, group, real, column, DIM)
        mask = real[:, None] & (column < DIM)[None, :]
        tl.store(sums + group[:, None] * DIM + column[None, :], total, mask)
        tile += tl.num_programs(0)


@triton.jit
def _update_rows(
    carries, starts, bags, count, values,
    weight, state, rows, rounding_rows, lr, decay, key,
    ROWWISE: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, COLUMNS)
    rate = tl.load(lr)
    groups = tl.where(rate == 0, 0, tl.load(count))
    tile = tl.program_id(0)
    while tile * ROWS < groups:
        group = block_indices(tile, ROWS)
        real = group < groups
        row = tl.load(rows + group, real, 0)
        index = row[:, None] * DIM + column[None, :]
        mask = real[:, None] & (column < DIM)[None, :]
        # Loaded first, so that summing the gradient hides the latency.
        old = tl.load(weight + index, mask, 0.0)
        step = _sum_groups(carries, starts, bags, values, group, real, column, DIM)
        if ROWWISE:
            squares = tl.load(state + row, real, 0.0) + tl.sum(step * step, 1) / DIM
            # Many threads read a row's accumulator, and all must have it before one overwrites it.
            tl.debug_barrier()
            tl.store(state + row, squares, real)
            step = _adagrad_step(step, squares[:, None])
        elif state is not None:
            step = _adagrad(state + index, step, mask)
        new = _apply_step(old.to(tl.float32), step, rate, decay)
        if weight.dtype.element_ty == tl.bfloat16:
            dither = random_bits(key, tl.load(rounding_rows + group, real, 0), column) & 0xFFFF
            upper_half = (new.to(tl.uint32, bitcast=True) + dither) >> 16
            new = upper_half.to(tl.uint16).to(tl.bfloat16, bitcast=True)
        tl.store(weight + index, new, mask)
        tile += tl.num_programs(0)


def update_dense(weight: Tensor, state: Tensor | None, gradient: Tensor, rule: UpdateRule) -> None:
    inputs = weight, state, gradient.contiguous(), len(weight), rule.lr, float(rule.weight_decay)
    launch(_update_dense, (triton.cdiv(len(weight), TILE),), *inputs, TILE)


@triton.jit
def _update_dense(weight, state, gradient, size, lr, decay, VALUES: tl.constexpr):
    index = block_indices(tl.program_id(0), VALUES)
    rate = tl.load(lr)
    mask = index < tl.where(rate == 0, 0, size)
    step = tl.load(gradient + index, mask, 0.0)
    if state is not None:
        step = _adagrad(state + index, step, mask)
    old = tl.load(weight + index, mask, 0.0)
    tl.store(weight + index, _apply_step(old, step, rate, decay), mask)


@triton.jit
def _adagrad(state, gradient, mask):
    squares = tl.load(state, mask, 0.0) + gradient * gradient
    tl.store(state, squares, mask)
    return _adagrad_step(gradient, squares)


@triton.jit
def _adagrad_step(gradient, squares):
    return gradient / (tl.sqrt_rn(squares) + _EPSILON)


@triton.jit
def _apply_step(weight, step, rate, decay):
    return (1 - rate * decay) * weight - rate * step
