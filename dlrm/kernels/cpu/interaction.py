"""The dot interaction: one small dense product per sample, forward and backward."""

import torch
from torch import Tensor

from dlrm.kernels.cpu.buffers import empty, scratch
from dlrm.kernels.cpu.dots import BLOCK_COLUMNS, BLOCK_ROWS, dot_block
from dlrm.kernels.cpu.launch import Kernel, Pointer, inlined, thread_id, thread_range
from dlrm.kernels.cpu.microkernels import (
    add_outer_product,
    matmul_add_four_rows,
    round_up,
    transpose,
)
from dlrm.kernels.cpu.simd import Vector, load, prefetch, splat, store
from dlrm.kernels.instructions import HAS_AVX512

_LANES = 16
_ROWS = 8 if HAS_AVX512 else 4
"""A block's sums fill eight registers, which is what keeps two FMA units busy."""


@inlined
def _matmul_block(
    left: Pointer, left_stride: int, right: Pointer, right_stride: int, depth: int
) -> tuple[Vector, ...]:
    """`left` [_ROWS, depth] times `right` [depth, _LANES], as the first `_ROWS` results."""
    zero = splat(0.0, _LANES)
    upper = lower = zero, zero, zero, zero
    if _ROWS == 4:
        return matmul_add_four_rows(upper, left, left_stride, right, right_stride, depth) + lower
    for k in range(depth):
        strip = right + k * right_stride
        upper = add_outer_product(upper, left + k, left_stride, strip)
        lower = add_outer_product(lower, left + 4 * left_stride + k, left_stride, strip)
    return upper + lower


@inlined
def _copy_padded(out: Pointer, source: Pointer, count: int) -> None:
    """Copies `count` values, and zeros after them up to a multiple of `_LANES`."""
    for k in range(0, count, _LANES):
        store(out + k, load(source + k, _LANES, count - k))


@inlined
def _copy(out: Pointer, source: Pointer, count: int) -> None:
    for k in range(0, count, _LANES):
        store(out + k, load(source + k, _LANES), count - k)


@inlined
def _stack(
    vectors: Pointer, stride: int, bottom: Pointer, bags: Pointer, tables: int, dim: int
) -> None:
    """Copies a sample's bottom output and bags into the rows of `vectors`."""
    for i in range(tables + 1):
        _copy_padded(vectors + i * stride, bags + (i - 1) * dim if i else bottom, dim)


@inlined
def _zeroed_workspace(workspace: Pointer, size: int) -> Pointer:
    """This thread's part of `workspace`. Stale bits in the padding could be slow denormals."""
    local = workspace + thread_id() * size
    for k in range(0, size, _LANES):
        store(local + k, splat(0.0, _LANES))
    return local


@Kernel
def _interact(
    out: Pointer,
    bottom: Pointer,
    bags: Pointer,
    workspace: Pointer,
    workspace_size: int,
    samples: int,
    tables: int,
    dim: int,
    itself: bool,
    outputs: int,
) -> None:
    """Per sample, the lower triangle of `V @ V.T`, where V is [tables + 1, dim]."""
    count, stride = tables + 1, round_up(dim, _LANES)
    vectors = _zeroed_workspace(workspace, workspace_size)
    out_row = vectors + round_up(count, BLOCK_ROWS) * stride
    first, last = thread_range(samples)
    for sample in range(first, last):
        _stack(vectors, stride, bottom + sample * dim, bags + sample * tables * dim, tables, dim)
        _copy_padded(out_row, bottom + sample * dim, dim)
        for i in range(0, count, BLOCK_ROWS):
            for k in range(i * dim, (i + BLOCK_ROWS) * dim, _LANES):
                prefetch(bags + (sample + 1) * tables * dim + k)
            # Right to left, so that what a row writes past its end is overwritten by the next row.
            for j in range(i + BLOCK_ROWS - BLOCK_COLUMNS, -1, -BLOCK_COLUMNS):
                dots = dot_block(vectors + i * stride, vectors + j * stride, stride)
                for r in range(BLOCK_ROWS):
                    pairs_above = (i + r) * (i + r - 1 + 2 * itself) >> 1
                    store(out_row + dim + pairs_above + j, dots[r])
        _copy(out + sample * outputs, out_row, outputs)


@Kernel
def _interact_backward(
    bottom_grad: Pointer,
    bags_grad: Pointer,
    grad: Pointer,
    bottom: Pointer,
    bags: Pointer,
    workspace: Pointer,
    workspace_size: int,
    samples: int,
    tables: int,
    dim: int,
    itself: bool,
    outputs: int,
) -> None:
    """Per sample, `(L + L.T) @ V`, where the lower triangle L holds the pairs' gradients."""
    count = tables + 1
    padded_count, stride = round_up(count, _LANES), round_up(dim, _LANES)
    vectors = _zeroed_workspace(workspace, workspace_size)
    lower = vectors + padded_count * stride
    symmetric = lower + padded_count * padded_count
    first, last = thread_range(samples)
    for sample in range(first, last):
        bottom_offset, bags_offset = sample * dim, sample * tables * dim
        _stack(vectors, stride, bottom + bottom_offset, bags + bags_offset, tables, dim)
        pairs = grad + sample * outputs + dim
        for i in range(count):
            _copy_padded(lower + i * padded_count, pairs, i + itself)
            pairs += i + itself
        transpose(symmetric, padded_count, lower, padded_count, padded_count, count)
        for k in range(0, count * padded_count, _LANES):
            store(symmetric + k, load(symmetric + k, _LANES) + load(lower + k, _LANES))
        for i in range(0, count, _ROWS):
            for k in range(0, dim, _LANES):
                sums = _matmul_block(
                    symmetric + i * padded_count, padded_count, vectors + k, stride, count
                )
                for r in range(_ROWS):
                    if i + r == 0:
                        direct = load(grad + sample * outputs + k, _LANES, dim - k)
                        store(bottom_grad + bottom_offset + k, sums[0] + direct, dim - k)
                    elif i + r < count:
                        at = bags_offset + (i + r - 1) * dim + k
                        store(bags_grad + at, sums[r], dim - k)
                        prefetch(bags + at + tables * dim)


def _launch_arguments(
    bottom: Tensor, bags: Tensor, itself: bool
) -> tuple[int, int, tuple[Tensor | int, ...]]:
    """The estimated cost, the output's width, and the arguments that both kernels end with."""
    samples, tables, dim = bags.shape
    if bottom.shape != (samples, dim):
        raise ValueError(f"bags of {list(bags.shape)} do not go with {list(bottom.shape)}")
    outputs = dim + (tables + 1) * (tables + 2 * itself) // 2
    padded_count, stride = tables + _LANES - tables % _LANES, dim + -dim % _LANES
    size = padded_count * (2 * padded_count + stride) + stride
    workspace = scratch(torch.get_num_threads() * size)
    inputs = bottom.contiguous(), bags.contiguous(), workspace, size
    cost_ns = samples * padded_count * padded_count * stride // 32
    return cost_ns, outputs, (*inputs, samples, tables, dim, itself, outputs)


def interact(bottom: Tensor, bags: Tensor, itself: bool) -> Tensor:
    cost_ns, outputs, arguments = _launch_arguments(bottom, bags, itself)
    out = empty(bottom.shape[0], outputs, dtype=bags.dtype)
    _interact(cost_ns, out, *arguments)
    return out


def interact_backward(
    grad: Tensor, bottom: Tensor, bags: Tensor, itself: bool
) -> tuple[Tensor, Tensor]:
    cost_ns, _, arguments = _launch_arguments(bottom, bags, itself)
    grads = empty(*bottom.shape, dtype=bags.dtype), empty(*bags.shape, dtype=bags.dtype)
    _interact_backward(cost_ns, *grads, grad.contiguous(), *arguments)
    return grads
