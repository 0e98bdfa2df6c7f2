"""Summing gradients by row, and the optimizers' updates.

One thread computes each row or weight, in a fixed order, so the thread count changes no bit.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dlrm.kernels.cpu.buffers import empty, scratch
from dlrm.kernels.cpu.dropout import random_bits
from dlrm.kernels.cpu.embedding_bag import gather_sum, prefetch_distance
from dlrm.kernels.cpu.launch import Kernel, Pointer, inlined, thread_id, thread_range
from dlrm.kernels.cpu.simd import fma, load, null, prefetch_to_write, reduce_sum, splat, sqrt, store
from dlrm.kernels.interface import ADAGRAD_EPSILON, RowGradient, UpdateRule

_ROW_COST = 4
"""Writing a row takes about as long as adding this many gradients to its sum."""
_ROWS_AHEAD = 24
"""How far ahead to prefetch the rows to update. They are distinct, so few are cached."""
_DENSE_AHEAD = 1024
"""The same for dense weights, which every core has read."""
_LANES = 16
_SCRATCH_GAP = 64
"""The floats between two threads' scratch rows, which must not share a cache line."""
_NO_BF16 = empty(0).bfloat16()
"""A null bf16 pointer, so that fp32 and bf16 tables share one compiled kernel."""

Gradient = tuple[Pointer, int, Pointer, Pointer, Pointer]
"""A `RowGradient` in a kernel: values, dim, count, starts and bags."""


def _kernel_arguments(gradient: RowGradient) -> Gradient:
    (_, starts, bags, count), values = gradient.groups, gradient.values
    return values.contiguous(), values.shape[1], count, starts, bags


@inlined
def _thread_groups(gradient: Gradient) -> tuple[int, int]:
    """This thread's `(start, stop)` among the groups, by their cost: their sizes vary by table."""
    _, _, count, starts, _ = gradient
    low, high = thread_range(starts[count[0]] + _ROW_COST * count[0])
    return _first_group_from(low, starts, count[0]), _first_group_from(high, starts, count[0])


@inlined
def _first_group_from(cost: int, starts: Pointer, count: int) -> int:
    """Bisects for the first group that has at least `cost` before it."""
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        if starts[middle] + _ROW_COST * middle < cost:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def _sum_group(total: Pointer, group: int, gradient: Gradient, ahead: int) -> None:
    values, dim, count, starts, bags = gradient
    start, stop = np.int64(starts[group]), np.int64(starts[group + 1])
    gather_sum(total, values, null(), dim, bags, start, stop, starts[count[0]], ahead)


@Kernel
def _sum_rows(sums: Pointer, *gradient: Any) -> None:
    dim, (first, last) = gradient[1], _thread_groups(gradient)
    ahead = prefetch_distance(dim)
    for group in range(first, last):
        _sum_group(sums + group * dim, group, gradient, ahead)


def sum_rows(gradient: RowGradient) -> Tensor:
    dim = gradient.values.shape[1]
    sums = empty(gradient.groups.rows.numel(), dim)
    _sum_rows(gradient.groups.bags.numel() * dim // 2, sums, *_kernel_arguments(gradient))
    return sums


@inlined
def _prefetch_row(matrix: Pointer, row: int, dim: int) -> None:
    for column in range(0, dim, _LANES):
        prefetch_to_write(matrix + row * dim + column)
    prefetch_to_write(matrix + (row * dim + dim - 1))


@inlined
def _optimizer_step(
    out: Pointer,
    weight: Pointer,
    state: Pointer,
    gradient: Pointer,
    count: int,
    decay_factor: float,
    lr: float,
) -> None:
    """`out = decay_factor * weight - lr * step`: Adagrad's step given a `state`, else SGD's."""
    for k in range(0, count, _LANES):
        step = load(gradient + k, _LANES, count - k)
        if state:
            squares = fma(step, step, load(state + k, _LANES, count - k))
            store(state + k, squares, count - k)
            step = step / (sqrt(squares) + splat(ADAGRAD_EPSILON, _LANES))
        decayed = splat(decay_factor, _LANES) * load(weight + k, _LANES, count - k)
        store(out + k, fma(-lr, step, decayed), count - k)


@inlined
def _rowwise_denominator(accumulator: Pointer, gradient: Pointer, dim: int) -> float:
    """Adds the mean square to the accumulator, and returns Adagrad's denominator."""
    squares = splat(0.0, _LANES)
    for k in range(0, dim, _LANES):
        values = load(gradient + k, _LANES, dim - k)
        squares = fma(values, values, squares)
    accumulator[0] += reduce_sum(squares) / np.float32(dim)
    return np.sqrt(accumulator[0]) + ADAGRAD_EPSILON


@inlined
def _round_stochastically(bf16: Pointer, values: Pointer, dim: int, key: int, row: int) -> None:
    for column in range(dim):
        bits = np.float32(values[column]).view(np.int32)
        bf16[column] = (bits + (random_bits(key, row, column) & 0xFFFF)) >> 16


@Kernel
def _update_rows(
    fp32: Pointer,
    bf16: Pointer,
    state: Pointer,
    row_state: Pointer,
    rows: Pointer,
    rounding_rows: Pointer,
    workspace: Pointer,
    lr_pointer: Pointer,
    weight_decay: float,
    key: Pointer,
    *gradient: Any,
) -> None:
    """The weights are either `fp32` or `bf16`, and at most one of the two states is given."""
    dim, (first, last) = gradient[1], _thread_groups(gradient)
    lr, decay_factor = lr_pointer[0], 1 - lr_pointer[0] * weight_decay
    if lr == 0:
        return
    total, ahead = workspace + thread_id() * (dim + _SCRATCH_GAP), prefetch_distance(dim)
    for group in range(first, last):
        row, prefetched_row = rows[group], rows[min(group + _ROWS_AHEAD, last - 1)]
        _sum_group(total, group, gradient, ahead)
        row_lr, squares = lr, state
        if state:
            _prefetch_row(state, prefetched_row, dim)
            squares = state + row * dim
        if row_state:
            _prefetch_row(row_state, prefetched_row, 1)
            row_lr = lr / _rowwise_denominator(row_state + row, total, dim)
        if fp32:
            _prefetch_row(fp32, prefetched_row, dim)
            _optimizer_step(
                fp32 + row * dim, fp32 + row * dim, squares, total, dim, decay_factor, row_lr
            )
        else:
            _prefetch_row(bf16, prefetched_row, dim)
            _optimizer_step(total, bf16 + row * dim, squares, total, dim, decay_factor, row_lr)
            _round_stochastically(bf16 + row * dim, total, dim, key[0], rounding_rows[group])


def update_rows(
    weight: Tensor, state: Tensor | None, gradient: RowGradient, rule: UpdateRule
) -> None:
    dim, rows = weight.shape[1], gradient.groups.rows
    _update_rows(
        gradient.groups.bags.numel() * dim,
        *((None, weight) if weight.dtype is torch.bfloat16 else (weight, _NO_BF16)),
        *((None, state) if rule.name == "rowwise_adagrad" else (state, None)),
        rows,
        rows if gradient.rounding_rows is None else gradient.rounding_rows,
        scratch(torch.get_num_threads() * (dim + _SCRATCH_GAP)),
        *(rule.lr, float(rule.weight_decay), rule.key),
        *_kernel_arguments(gradient),
    )


@Kernel
def _update_dense(
    weight: Pointer,
    state: Pointer,
    gradient: Pointer,
    count: int,
    lr_pointer: Pointer,
    weight_decay: float,
) -> None:
    lr, decay_factor = lr_pointer[0], 1 - lr_pointer[0] * weight_decay
    if lr == 0:
        return
    first, last = thread_range((count + _LANES - 1) // _LANES)
    for k in range(first * _LANES, last * _LANES, _LANES):
        prefetch_to_write(weight + k + _DENSE_AHEAD)
        squares, lanes = state + k if state else state, min(count - k, _LANES)
        _optimizer_step(weight + k, weight + k, squares, gradient + k, lanes, decay_factor, lr)


def update_dense(weight: Tensor, state: Tensor | None, gradient: Tensor, rule: UpdateRule) -> None:
    count = weight.numel()
    _update_dense(count // 4, weight, state, gradient, count, rule.lr, float(rule.weight_decay))
