"""Summing gradients by row, and the optimizers' updates.

One thread computes each row or weight, in a fixed order, so the thread count changes no bit.
"""

import numpy as np
import torch
from torch import Tensor

from dlrm.kernels.cpu.buffers import empty
from dlrm.kernels.cpu.launch import Kernel, Pointer, inlined, share, thread, threads
from dlrm.kernels.cpu.noise import noise
from dlrm.kernels.cpu.tables import AHEAD, add_rows, prefetch_row
from dlrm.kernels.cpu.vectors import fma, load, splat, sqrt, store, sum_lanes
from dlrm.kernels.interface import ADAGRAD_EPSILON, RowGradient, UpdateRule

_RUN = 256
"""Threads take turns at runs of this many groups, since some tables' groups are far larger."""
_LANES = 16


@inlined
def _sum_group(
    total: Pointer,
    values: Pointer,
    dim: int,
    bags: Pointer,
    start: int,
    stop: int,
    end: int,
    first_bag: int,
    last_bag: int,
    no_scales: Pointer,
) -> None:
    while start < stop and bags[start] < first_bag:
        start += 1
    while start < stop and bags[stop - 1] >= last_bag:
        stop -= 1
    add_rows(total, values + -first_bag * dim, no_scales, dim, bags, start, stop, end)


@Kernel
def _sum_rows(
    sums: Pointer,
    dim: int,
    count: int,
    starts: Pointer,
    bags: Pointer,
    values: Pointer,
    first_bag: int,
    last_bag: int,
    none: Pointer,
) -> None:
    for run in range(thread() * _RUN, count, threads() * _RUN):
        for group in range(run, min(run + _RUN, count)):
            start, stop, total = starts[group], starts[group + 1], sums + group * dim
            _sum_group(
                total, values, dim, bags, start, stop, starts[count], first_bag, last_bag, none
            )


def _gradient_arguments(gradient: RowGradient) -> tuple[Tensor | int | None, ...]:
    groups, values, first_bag, _ = gradient
    bags, dim = values.shape
    return (
        dim,
        int(groups.count),
        groups.starts,
        groups.bags,
        values.contiguous(),
        first_bag,
        first_bag + bags,
        None,
    )


def sum_rows(gradient: RowGradient) -> Tensor:
    dim = gradient.values.shape[1]
    sums = empty(gradient.groups.rows.numel(), dim)
    _sum_rows(gradient.groups.bags.numel() * dim // 2, sums, *_gradient_arguments(gradient))
    return sums


@inlined
def _apply(
    out: Pointer,
    weight: Pointer,
    state: Pointer,
    gradient: Pointer,
    count: int,
    kept: float,
    lr: float,
) -> None:
    """`out = kept * weight - lr * step`, where the step is Adagrad's if there is a `state`."""
    for k in range(0, count, _LANES):
        step = load(gradient + k, _LANES, count - k)
        if state:
            squares = fma(step, step, load(state + k, _LANES, count - k))
            store(state + k, squares, count - k)
            step = step / (sqrt(squares) + splat(ADAGRAD_EPSILON, _LANES))
        decayed = splat(kept, _LANES) * load(weight + k, _LANES, count - k)
        store(out + k, fma(-lr, step, decayed), count - k)


@inlined
def _rowwise_root(accumulator: Pointer, gradient: Pointer, dim: int) -> float:
    squares = splat(0.0, _LANES)
    for k in range(0, dim, _LANES):
        values = load(gradient + k, _LANES, dim - k)
        squares = fma(values, values, squares)
    accumulator[0] += sum_lanes(squares) / np.float32(dim)
    return np.sqrt(accumulator[0]) + ADAGRAD_EPSILON


@Kernel
def _update_rows(
    fp32: Pointer,
    bf16: Pointer,
    state: Pointer,
    row_state: Pointer,
    rows: Pointer,
    noise_rows: Pointer,
    scratch: Pointer,
    kept: float,
    lr: float,
    key: int,
    dim: int,
    count: int,
    starts: Pointer,
    bags: Pointer,
    values: Pointer,
    first_bag: int,
    last_bag: int,
    none: Pointer,
) -> None:
    total = scratch + thread() * (dim + _APART)
    for run in range(thread() * _RUN, count, threads() * _RUN):
        for group in range(run, min(run + _RUN, count)):
            row, later = rows[group], rows[min(group + AHEAD, count - 1)]
            start, stop = starts[group], starts[group + 1]
            _sum_group(
                total, values, dim, bags, start, stop, starts[count], first_bag, last_bag, none
            )
            rate, squares = lr, state
            if state:
                prefetch_row(state, later, dim)
                squares = state + row * dim
            if row_state:
                prefetch_row(row_state, later, 1)
                rate = lr / _rowwise_root(row_state + row, total, dim)
            if fp32:
                prefetch_row(fp32, later, dim)
                _apply(fp32 + row * dim, fp32 + row * dim, squares, total, dim, kept, rate)
            else:
                prefetch_row(bf16, later, dim)
                _apply(total, bf16 + row * dim, squares, total, dim, kept, rate)
                for column in range(dim):
                    nudge = noise(key, noise_rows[group], column) & 0xFFFF
                    bf16[row * dim + column] = (
                        np.float32(total[column]).view(np.int32) + nudge >> 16
                    )


_APART = 64
_NO_BF16 = torch.empty(0, dtype=torch.bfloat16, device="cpu")


def update_rows(
    weight: Tensor, state: Tensor | None, gradient: RowGradient, rule: UpdateRule
) -> None:
    lr = float(rule.lr)
    if not lr:
        return
    dim, rows = weight.shape[1], gradient.groups.rows
    _update_rows(
        gradient.groups.bags.numel() * dim,
        *((None, weight) if weight.dtype is torch.bfloat16 else (weight, _NO_BF16)),
        *((None, state) if rule.name == "rowwise_adagrad" else (state, None)),
        rows,
        rows if gradient.noise_rows is None else gradient.noise_rows,
        empty(torch.get_num_threads(), dim + _APART),
        1 - lr * rule.weight_decay,
        lr,
        int(rule.key),
        *_gradient_arguments(gradient),
    )


@Kernel
def _update_dense(
    weight: Pointer, state: Pointer, gradient: Pointer, count: int, kept: float, lr: float
) -> None:
    first, last = share((count + _LANES - 1) // _LANES)
    start, stop = first * _LANES, min(last * _LANES, count)
    squares = state + start if state else state
    _apply(weight + start, weight + start, squares, gradient + start, stop - start, kept, lr)


def update_dense(weight: Tensor, state: Tensor | None, gradient: Tensor, rule: UpdateRule) -> None:
    if lr := float(rule.lr):
        count = weight.numel()
        _update_dense(count // 4, weight, state, gradient, count, 1 - lr * rule.weight_decay, lr)
