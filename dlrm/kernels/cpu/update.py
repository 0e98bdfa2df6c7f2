"""Summing gradients by row, and the optimizers' updates.

One thread computes each row or weight, in a fixed order, so the thread count changes no bit.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dlrm.kernels.cpu.buffers import empty, scratch
from dlrm.kernels.cpu.launch import Kernel, Pointer, inlined, share, thread, threads
from dlrm.kernels.cpu.noise import noise
from dlrm.kernels.cpu.tables import add_rows, prefetch_row, rows_ahead
from dlrm.kernels.cpu.vectors import fma, load, null, splat, sqrt, store, sum_lanes
from dlrm.kernels.interface import ADAGRAD_EPSILON, RowGradient, UpdateRule

_RUN = 256
"""Threads take turns at runs of this many groups, since some tables' groups are far larger."""
_LANES = 16
_APART = 64
"""The floats between two threads' scratch rows, which must not share a cache line."""
_NO_BF16 = empty(0).bfloat16()

Gradient = tuple[Pointer, int, Pointer, Pointer, Pointer, int, int]
"""A `RowGradient` in a kernel: values, dim, count, starts, bags, and the range of bags held."""


def _flattened(gradient: RowGradient) -> Gradient:
    groups, values, first_bag, _ = gradient
    (held, dim), (_, starts, bags, count) = values.shape, groups
    return values.contiguous(), dim, count, starts, bags, first_bag, first_bag + held


@inlined
def _sum_group(total: Pointer, group: int, gradient: Gradient, ahead: int) -> None:
    values, dim, count, starts, bags, first_bag, last_bag = gradient
    start, stop = np.int64(starts[group]), np.int64(starts[group + 1])
    while start < stop and bags[start] < first_bag:
        start += 1
    while start < stop and bags[stop - 1] >= last_bag:
        stop -= 1
    by_bag = values + -first_bag * dim
    add_rows(total, by_bag, null(), dim, bags, start, stop, starts[count[0]], ahead)


@Kernel
def _sum_rows(sums: Pointer, *gradient: Any) -> None:
    dim, count = gradient[1], gradient[2][0]
    ahead = rows_ahead(dim)
    for run in range(thread() * _RUN, count, threads() * _RUN):
        for group in range(run, min(run + _RUN, count)):
            _sum_group(sums + group * dim, group, gradient, ahead)


def sum_rows(gradient: RowGradient) -> Tensor:
    dim = gradient.values.shape[1]
    sums = empty(gradient.groups.rows.numel(), dim)
    _sum_rows(gradient.groups.bags.numel() * dim // 2, sums, *_flattened(gradient))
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
    """Adds the mean square to the accumulator, and returns what divides the step."""
    squares = splat(0.0, _LANES)
    for k in range(0, dim, _LANES):
        values = load(gradient + k, _LANES, dim - k)
        squares = fma(values, values, squares)
    accumulator[0] += sum_lanes(squares) / np.float32(dim)
    return np.sqrt(accumulator[0]) + ADAGRAD_EPSILON


@inlined
def _round_randomly(bf16: Pointer, values: Pointer, dim: int, key: int, row: int) -> None:
    for column in range(dim):
        bits = np.float32(values[column]).view(np.int32)
        bf16[column] = (bits + (noise(key, row, column) & 0xFFFF)) >> 16


@Kernel
def _update_rows(
    fp32: Pointer,
    bf16: Pointer,
    state: Pointer,
    row_state: Pointer,
    rows: Pointer,
    noise_rows: Pointer,
    memory: Pointer,
    rate: Pointer,
    weight_decay: float,
    key: Pointer,
    *gradient: Any,
) -> None:
    """The weights are either `fp32` or `bf16`, and at most one of the two states is given."""
    dim, count = gradient[1], gradient[2][0]
    lr, kept = rate[0], 1 - rate[0] * weight_decay
    if lr == 0:
        return
    total, ahead = memory + thread() * (dim + _APART), rows_ahead(dim)
    for run in range(thread() * _RUN, count, threads() * _RUN):
        for group in range(run, min(run + _RUN, count)):
            row, later = rows[group], rows[min(group + ahead, count - 1)]
            _sum_group(total, group, gradient, ahead)
            row_lr, squares = lr, state
            if state:
                prefetch_row(state, later, dim)
                squares = state + row * dim
            if row_state:
                prefetch_row(row_state, later, 1)
                row_lr = lr / _rowwise_root(row_state + row, total, dim)
            if fp32:
                prefetch_row(fp32, later, dim)
                _apply(fp32 + row * dim, fp32 + row * dim, squares, total, dim, kept, row_lr)
            else:
                prefetch_row(bf16, later, dim)
                _apply(total, bf16 + row * dim, squares, total, dim, kept, row_lr)
                _round_randomly(bf16 + row * dim, total, dim, key[0], noise_rows[group])


def update_rows(
    weight: Tensor, state: Tensor | None, gradient: RowGradient, rule: UpdateRule
) -> None:
    dim, rows = weight.shape[1], gradient.groups.rows
    _update_rows(
        gradient.groups.bags.numel() * dim,
        *((None, weight) if weight.dtype is torch.bfloat16 else (weight, _NO_BF16)),
        *((None, state) if rule.name == "rowwise_adagrad" else (state, None)),
        rows,
        rows if gradient.noise_rows is None else gradient.noise_rows,
        scratch(torch.get_num_threads() * (dim + _APART)),
        *(rule.lr, float(rule.weight_decay), rule.key),
        *_flattened(gradient),
    )


@Kernel
def _update_dense(
    weight: Pointer,
    state: Pointer,
    gradient: Pointer,
    count: int,
    rate: Pointer,
    weight_decay: float,
) -> None:
    lr, kept = rate[0], 1 - rate[0] * weight_decay
    if lr == 0:
        return
    first, last = share((count + _LANES - 1) // _LANES)
    start, stop = first * _LANES, min(last * _LANES, count)
    squares = state + start if state else state
    _apply(weight + start, weight + start, squares, gradient + start, stop - start, kept, lr)


def update_dense(weight: Tensor, state: Tensor | None, gradient: Tensor, rule: UpdateRule) -> None:
    count = weight.numel()
    _update_dense(count // 4, weight, state, gradient, count, rule.lr, float(rule.weight_decay))
