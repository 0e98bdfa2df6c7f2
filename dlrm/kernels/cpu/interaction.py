"""The dot interaction: one small dense product per sample, forward and backward."""

import torch
from torch import Tensor

from dlrm.kernels.cpu.buffers import empty
from dlrm.kernels.cpu.launch import Kernel, Pointer, inlined, share, thread
from dlrm.kernels.cpu.tiles import add_product_of_four_rows, round_up, transpose
from dlrm.kernels.cpu.vectors import load, splat, store

STRIP = 16


@inlined
def multiply_four_rows(left, left_stride, right, right_stride, depth):
    zero = splat(0.0, STRIP)
    return add_product_of_four_rows(
        (zero, zero, zero, zero), left, left_stride, right, right_stride, depth
    )


@inlined
def _copy_padded(out: Pointer, source: Pointer, count: int) -> None:
    """Copies `count` values, and zeros after them up to a whole strip."""
    for k in range(0, count, STRIP):
        store(out + k, load(source + k, STRIP, count - k))


@inlined
def _copy(out: Pointer, source: Pointer, count: int) -> None:
    for k in range(0, count, STRIP):
        store(out + k, load(source + k, STRIP), count - k)


@inlined
def _stack(
    vectors: Pointer, stride: int, bottom: Pointer, bags: Pointer, tables: int, dim: int
) -> None:
    for i in range(tables + 1):
        _copy_padded(vectors + i * stride, bags + (i - 1) * dim if i else bottom, dim)


@inlined
def _cleared(scratch: Pointer, size: int) -> Pointer:
    """This thread's part of `scratch`. Stale bits in the padding could be slow denormals."""
    mine = scratch + thread() * size
    for k in range(0, size, STRIP):
        store(mine + k, splat(0.0, STRIP))
    return mine


@Kernel
def _interact(
    out: Pointer,
    bottom: Pointer,
    bags: Pointer,
    scratch: Pointer,
    scratch_size: int,
    samples: int,
    tables: int,
    dim: int,
    itself: bool,
    outputs: int,
) -> None:
    count = tables + 1
    side, stride = round_up(count, STRIP), round_up(dim, STRIP)
    vectors = _cleared(scratch, scratch_size)
    flipped = vectors + side * stride
    square = flipped + side * stride
    line = square + side * side
    first, last = share(samples)
    for sample in range(first, last):
        _stack(vectors, stride, bottom + sample * dim, bags + sample * tables * dim, tables, dim)
        transpose(flipped, side, vectors, stride, count, dim)
        for i in range(0, count, 4):
            for j in range(0, i + 4, STRIP):
                dots = multiply_four_rows(vectors + i * stride, stride, flipped + j, side, dim)
                for below in range(4):
                    store(square + (i + below) * side + j, dots[below])
        # Whole strips are far quicker to store than parts, and the next row overwrites the excess.
        _copy_padded(line, vectors, stride)
        pairs = line + dim
        for i in range(count):
            _copy_padded(pairs, square + i * side, round_up(i + itself, STRIP))
            pairs += i + itself
        _copy(out + sample * outputs, line, outputs)


@Kernel
def _interact_backward(
    bottom_grad: Pointer,
    bags_grad: Pointer,
    grad: Pointer,
    bottom: Pointer,
    bags: Pointer,
    scratch: Pointer,
    scratch_size: int,
    samples: int,
    tables: int,
    dim: int,
    itself: bool,
    outputs: int,
) -> None:
    count = tables + 1
    side, stride = round_up(count, STRIP), round_up(dim, STRIP)
    vectors = _cleared(scratch, scratch_size)
    lower = vectors + side * stride
    square = lower + side * side
    first, last = share(samples)
    for sample in range(first, last):
        own, own_bags = sample * dim, sample * tables * dim
        _stack(vectors, stride, bottom + own, bags + own_bags, tables, dim)
        pairs = grad + sample * outputs + dim
        for i in range(count):
            _copy_padded(lower + i * side, pairs, i + itself)
            pairs += i + itself
        transpose(square, side, lower, side, side, count)
        for k in range(0, count * side, STRIP):
            store(square + k, load(square + k, STRIP) + load(lower + k, STRIP))
        for i in range(0, count, 4):
            for k in range(0, dim, STRIP):
                sums = multiply_four_rows(square + i * side, side, vectors + k, stride, count)
                for below in range(4):
                    if i + below == 0:
                        direct = load(grad + sample * outputs + k, STRIP, dim - k)
                        store(bottom_grad + own + k, sums[0] + direct, dim - k)
                    elif i + below < count:
                        store(
                            bags_grad + own_bags + (i + below - 1) * dim + k, sums[below], dim - k
                        )


def _plan(bottom: Tensor, bags: Tensor, itself: bool) -> tuple[int, int, tuple[Tensor | int, ...]]:
    """The work, the output's width, and the arguments that both kernels end with."""
    samples, tables, dim = bags.shape
    if bottom.shape != (samples, dim):
        raise ValueError(f"bags of {list(bags.shape)} do not go with {list(bottom.shape)}")
    outputs = dim + (tables + 1) * (tables + 2 * itself) // 2
    side, stride = tables + STRIP - tables % STRIP, dim + -dim % STRIP
    size = 2 * side * (side + stride) + stride + STRIP
    scratch = empty(torch.get_num_threads(), size)
    inputs = bottom.contiguous(), bags.contiguous(), scratch
    return (
        samples * side * side * stride // 32,
        outputs,
        (*inputs, size, samples, tables, dim, itself, outputs),
    )


def interact(bottom: Tensor, bags: Tensor, itself: bool) -> Tensor:
    work, outputs, arguments = _plan(bottom, bags, itself)
    out = empty(bottom.shape[0], outputs)
    _interact(work, out, *arguments)
    return out


def interact_backward(
    grad: Tensor, bottom: Tensor, bags: Tensor, itself: bool
) -> tuple[Tensor, Tensor]:
    work, _, arguments = _plan(bottom, bags, itself)
    grads = empty(*bottom.shape), empty(*bags.shape)
    _interact_backward(work, *grads, grad.contiguous(), *arguments)
    return grads
