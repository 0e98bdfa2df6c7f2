# mypy: allow-untyped-defs, allow-incomplete-defs
"""Sums each touched row's gradient in a fixed order, and applies the optimizers.

A popular row is in thousands of bags, which one program would take far too long to add up. So the
sorted bags are cut every `_CHUNK` places. A first kernel sums, for every cut at once, what the
group that straddles it has between there and the next cut: that cut's *carry*. A group's sum is
then its bags up to the first cut, plus the carries of the cuts inside it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlrm.kernels.gpu.launch import TILE, launch, span, tile_shape
from dlrm.kernels.gpu.noise import noise
from dlrm.kernels.gpu.runs import sum_runs
from dlrm.kernels.interface import ADAGRAD_EPSILON, RowGradient, UpdateRule

_CHUNK = tl.constexpr(64)
_EPSILON = tl.constexpr(ADAGRAD_EPSILON)
_MOST_PROGRAMS = 16384
"""Most groups are padding, so programs take the real ones in turns rather than one tile each."""


def sum_rows(gradient: RowGradient) -> Tensor:
    shape = len(gradient.groups.rows), gradient.values.shape[1]
    sums = gradient.values.new_empty(shape, dtype=torch.float32)
    _for_groups(_sum_rows, gradient, sums)
    return sums


def update_rows(
    weight: Tensor, state: Tensor | None, gradient: RowGradient, rule: UpdateRule
) -> None:
    rows = gradient.groups.rows.contiguous()
    noise_rows = rows if gradient.noise_rows is None else gradient.noise_rows.contiguous()
    settings = rule.lr, float(rule.weight_decay), rule.key, rule.name == "rowwise_adagrad"
    _for_groups(_update_rows, gradient, weight, state, rows, noise_rows, *settings)


def _for_groups(kernel: Any, gradient: RowGradient, *arguments: Any) -> None:
    """Sums the carries, and then runs a kernel that calls `_sum_groups`."""
    groups, values = gradient.groups, gradient.values.contiguous()
    dim, cuts = values.shape[1], triton.cdiv(len(groups.bags), _CHUNK.value)
    carries = values.new_empty((cuts, dim), dtype=torch.float32)
    # Row-wise Adagrad needs a whole row in one program, so wide rows get more warps.
    lines, columns = tile_shape(dim, widest=tl.TRITON_MAX_TENSOR_NUMEL)
    warps = min(4 * lines * columns // TILE, 16)
    # Without a stated limit, ptxas would rather spill than go just past a round number.
    tiling = {"num_warps": warps, "maxnreg": min(2048 // warps, 255)}
    tiling |= {"DIM": dim, "LINES": lines, "COLUMNS": columns}
    source = carries, groups.starts.contiguous(), groups.bags.contiguous(), groups.count
    source_and_values = *source, values, gradient.first_bag, len(values), cuts
    if cuts > 1:
        launch(_sum_carries, (triton.cdiv(cuts, lines),), *source_and_values, **tiling)
    programs = min(triton.cdiv(len(groups.rows), lines), _MOST_PROGRAMS)
    launch(kernel, (programs,), *source_and_values, *arguments, **tiling)


@triton.jit
def _sum_carries(
    carries, starts, bags, count, values, first_bag, held, cuts,
    DIM: tl.constexpr, LINES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    cut = span(tl.program_id(0), LINES)
    start = (cut * _CHUNK).to(tl.int32)
    # Bisects for the first group that starts at the cut or after it, or else the end of the last.
    left = tl.load(count).to(tl.int32)
    low = tl.full((LINES,), 0, tl.int32)
    high = low + left
    while left > 0:
        middle = low + (high - low) // 2
        earlier = tl.load(starts + middle) < start
        low = tl.where(earlier, tl.minimum(middle + 1, high), low)
        high = tl.where(earlier, high, middle)
        left //= 2
    stop = tl.minimum(tl.load(starts + low), start + _CHUNK)
    column = tl.arange(0, COLUMNS)
    total = sum_runs(values, None, bags, first_bag, held, start, stop, column, DIM)
    used = (start < stop)[:, None] & (column < DIM)[None, :]
    tl.store(carries + cut[:, None] * DIM + column[None, :], total, used)


@triton.jit
def _sum_groups(
    carries, starts, bags, values, first_bag, held, cuts, number, real, column, DIM: tl.constexpr
):
    start = tl.load(starts + number, real, 0)
    stop = tl.load(starts + number + 1, real, 0)
    first_cut = start // _CHUNK + 1
    head_stop = tl.minimum(stop, first_cut * _CHUNK)
    head = sum_runs(values, None, bags, first_bag, held, start, head_stop, column, DIM)
    stop_cut = (stop + _CHUNK - 1) // _CHUNK
    return head + sum_runs(carries, None, None, 0, cuts, first_cut, stop_cut, column, DIM)


@triton.jit
def _sum_rows(
    carries, starts, bags, count, values, first_bag, held, cuts, sums,
    DIM: tl.constexpr, LINES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, COLUMNS)
    groups = tl.load(count)
    tile = tl.program_id(0)
    while tile * LINES < groups:
        number = span(tile, LINES)
        real = number < groups
        total = _sum_groups(
            carries, starts, bags, values, first_bag, held, cuts, number, real, column, DIM
        )
        inside = real[:, None] & (column < DIM)[None, :]
        tl.store(sums + number[:, None] * DIM + column[None, :], total, inside)
        tile += tl.num_programs(0)


@triton.jit
def _update_rows(
    carries, starts, bags, count, values, first_bag, held, cuts,
    weight, state, rows, noise_rows, lr, decay, key,
    ROWWISE: tl.constexpr, DIM: tl.constexpr, LINES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, COLUMNS)
    rate = tl.load(lr)
    groups = tl.where(rate == 0, 0, tl.load(count))
    tile = tl.program_id(0)
    while tile * LINES < groups:
        number = span(tile, LINES)
        real = number < groups
        row = tl.load(rows + number, real, 0)
        cell = row[:, None] * DIM + column[None, :]
        inside = real[:, None] & (column < DIM)[None, :]
        # Asked for first, so that the rows arrive while the gradient is summed.
        old = tl.load(weight + cell, inside, 0.0)
        step = _sum_groups(
            carries, starts, bags, values, first_bag, held, cuts, number, real, column, DIM
        )
        if ROWWISE:
            squares = tl.load(state + row, real, 0.0) + tl.sum(step * step, 1) / DIM
            # Many threads read a row's accumulator, and all must have it before one overwrites it.
            tl.debug_barrier()
            tl.store(state + row, squares, real)
            step = _scaled(step, squares[:, None])
        elif state is not None:
            step = _adagrad(state + cell, step, inside)
        new = _stepped(old.to(tl.float32), step, rate, decay)
        if weight.dtype.element_ty == tl.bfloat16:
            nudge = noise(key, tl.load(noise_rows + number, real, 0), column) & 0xFFFF
            upper_half = (new.to(tl.uint32, bitcast=True) + nudge) >> 16
            new = upper_half.to(tl.uint16).to(tl.bfloat16, bitcast=True)
        tl.store(weight + cell, new, inside)
        tile += tl.num_programs(0)


def update_dense(weight: Tensor, state: Tensor | None, gradient: Tensor, rule: UpdateRule) -> None:
    inputs = weight, state, gradient.contiguous(), len(weight), rule.lr, float(rule.weight_decay)
    launch(_update_dense, (triton.cdiv(len(weight), TILE),), *inputs, TILE)


@triton.jit
def _update_dense(weight, state, gradient, size, lr, decay, VALUES: tl.constexpr):
    cell = span(tl.program_id(0), VALUES)
    rate = tl.load(lr)
    inside = cell < tl.where(rate == 0, 0, size)
    step = tl.load(gradient + cell, inside, 0.0)
    if state is not None:
        step = _adagrad(state + cell, step, inside)
    old = tl.load(weight + cell, inside, 0.0)
    tl.store(weight + cell, _stepped(old, step, rate, decay), inside)


@triton.jit
def _adagrad(state, gradient, inside):
    squares = tl.load(state, inside, 0.0) + gradient * gradient
    tl.store(state, squares, inside)
    return _scaled(gradient, squares)


@triton.jit
def _scaled(gradient, squares):
    return gradient / (tl.sqrt_rn(squares) + _EPSILON)


@triton.jit
def _stepped(weight, step, rate, decay):
    return (1 - rate * decay) * weight - rate * step
