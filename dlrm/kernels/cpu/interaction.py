"""The dot interaction: one small dense product per sample, forward and backward."""

import torch
from torch import Tensor

from dlrm.kernels.cpu.buffers import empty, scratch
from dlrm.kernels.cpu.launch import Kernel, Pointer, inlined, share, thread
from dlrm.kernels.cpu.tiles import FourRows, add_product_of_four_rows, round_up, transpose
from dlrm.kernels.cpu.vectors import load, splat, store

_STRIP = 16


@inlined
def _multiply_four_rows(
    left: Pointer, left_stride: int, right: Pointer, right_stride: int, depth: int
) -> FourRows:
    zero = splat(0.0, _STRIP)
    sums = zero, zero, zero, zero
    return add_product_of_four_rows(sums, left, left_stride, right, right_stride, depth)


@inlined
def _copy_padded(out: Pointer, source: Pointer, count: int) -> None:
    """Copies `count` values, and zeros after them up to a whole strip."""
    for k in range(0, count, _STRIP):
        store(out + k, load(source + k, _STRIP, count - k))


@inlined
def _copy(out: Pointer, source: Pointer, count: int) -> None:
    for k in range(0, count, _STRIP):
        store(out + k, load(source + k, _STRIP), count - k)


@inlined
def _stack(
    vectors: Pointer, stride: int, bottom: Pointer, bags: Pointer, tables: int, dim: int
) -> None:
    for i in range(tables + 1):
        _copy_padded(vectors + i * stride, bags + (i - 1) * dim if i else bottom, dim)


@inlined
def _cleared(memory: Pointer, size: int) -> Pointer:
    """This thread's part of `memory`. Stale bits in the padding could be slow denormals."""
    mine = memory + thread() * size
    for k in range(0, size, _STRIP):
        store(mine + k, splat(0.0, _STRIP))
    return mine


@Kernel
def _interact(
    out: Pointer,
    bottom: Pointer,
    bags: Pointer,
    memory: Pointer,
    memory_size: int,
    samples: int,
    tables: int,
    dim: int,
    itself: bool,
    outputs: int,
) -> None:
    """Multiplies a sample's vectors by their transpose, as far as the lower triangle needs."""
    count = tables + 1
    side, stride = round_up(count, _STRIP), round_up(dim, _STRIP)
    vectors = _cleared(memory, memory_size)
    flipped = vectors + side * stride
    square = flipped + side * stride
    line = square + side * side
    first, last = share(samples)
    for sample in range(first, last):
        _stack(vectors, stride, bottom + sample * dim, bags + sample * tables * dim, tables, dim)
        transpose(flipped, side, vectors, stride, count, dim)
        for i in range(0, count, 4):
            for j in range(0, i + 4, _STRIP):
                dots = _multiply_four_rows(vectors + i * stride, stride, flipped + j, side, dim)
                for below in range(4):
                    store(square + (i + below) * side + j, dots[below])
        # Whole strips are far quicker to store than parts, and the next row overwrites the excess.
        _copy_padded(line, vectors, stride)
        pairs = line + dim
        for i in range(count):
            _copy_padded(pairs, square + i * side, round_up(i + itself, _STRIP))
            pairs += i + itself
        _copy(out + sample * outputs, line, outputs)


@Kernel
def _interact_backward(
    bottom_grad: Pointer,
    bags_grad: Pointer,
    grad: Pointer,
    bottom: Pointer,
    bags: Pointer,
    memory: Pointer,
    memory_size: int,
    samples: int,
    tables: int,
    dim: int,
    itself: bool,
    outputs: int,
) -> None:
    """Mirrors a sample's triangle of gradients into a square, which multiplies its vectors."""
    count = tables + 1
    side, stride = round_up(count, _STRIP), round_up(dim, _STRIP)
    vectors = _cleared(memory, memory_size)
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
        for k in range(0, count * side, _STRIP):
            store(square + k, load(square + k, _STRIP) + load(lower + k, _STRIP))
        for i in range(0, count, 4):
            for k in range(0, dim, _STRIP):
                sums = _multiply_four_rows(square + i * side, side, vectors + k, stride, count)
                for below in range(4):
                    if i + below == 0:
                        direct = load(grad + sample * outputs + k, _STRIP, dim - k)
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
    side, stride = tables + _STRIP - tables % _STRIP, dim + -dim % _STRIP
    size = 2 * side * (side + stride) + stride + _STRIP
    memory = scratch(torch.get_num_threads() * size)
    inputs = bottom.contiguous(), bags.contiguous(), memory, size
    work = samples * side * side * stride // 32
    return work, outputs, (*inputs, samples, tables, dim, itself, outputs)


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
