# mypy: allow-untyped-defs, allow-incomplete-defs
"""The dot interaction as small matrix products, one sample to a warp.

A sample's vectors are the bottom output and then its bags. They are cut into tiles both ways, so
any number of tables and any dimension fit. Tiles are [samples, vectors, columns].
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlrm.kernels.gpu.launch import INTERPRETED, block_indices, launch, row_major, store_rounded
from dlrm.kernels.gpu.padding import padded_width, unpad

_SAMPLES = 16 if INTERPRETED else 1
"""Samples per program: several cause bank conflicts on a GPU, but speed up the interpreter."""


def interact(bottom: Tensor, bags: Tensor, itself: bool) -> Tensor:
    samples, tables, dim = bags.shape
    width = dim + (tables + 1) * (tables + 2 * itself) // 2
    out = bottom.new_empty(samples, padded_width(width, bottom.dtype))
    grid, tiling = _tiling(bags, itself)
    inputs = bottom.contiguous(), bags.contiguous(), samples
    launch(_interact, grid, out, *inputs, width, out.shape[1], **tiling)
    return unpad(out, width)


def interact_backward(
    grad: Tensor, bottom: Tensor, bags: Tensor, itself: bool
) -> tuple[Tensor, Tensor]:
    grad, bottom, bags = row_major(grad), bottom.contiguous(), bags.contiguous()
    grads = bottom.new_empty(bottom.shape), bags.new_empty(bags.shape)
    grid, tiling = _tiling(bags, itself)
    inputs = grad, bottom, bags, len(bags), grad.stride(0)
    launch(_interact_backward, grid, *grads, *inputs, **tiling)
    return grads


def _tiling(bags: Tensor, itself: bool) -> tuple[tuple[int, int], dict[str, int]]:
    samples, tables, dim = bags.shape
    # `tl.dot` takes nothing under 16, and fp32 tiles stay there: they are multiplied in registers.
    vectors = columns = 16
    if bags.dtype != torch.float32:
        vectors = 32 if tables >= 16 else 16
        # Only whole tiles are sure to load 16 bytes at a time, with few registers for addresses.
        columns = max(math.gcd(dim, 64), 16)
    grid = triton.cdiv(samples, _SAMPLES), triton.cdiv(tables + 1, vectors)
    shape = {"TABLES": tables, "DIM": dim, "ITSELF": int(itself)}
    return grid, shape | {
        "SAMPLES": _SAMPLES,
        "VECTORS": vectors,
        "COLUMNS": columns,
        "num_warps": 1,
    }


@triton.jit
def _tile_pointers(
    bottom, bags, sample, samples, vector, column, TABLES: tl.constexpr, DIM: tl.constexpr
):
    """A tile's pointers into `bottom` and `bags`, and its mask."""
    first = tl.where(
        vector == 0, bottom + sample * DIM, bags + (sample * TABLES + vector - 1) * DIM
    )
    return first + column, (sample < samples) & (vector <= TABLES) & (column < DIM)


@triton.jit
def _load_vectors(bottom, bags, sample, samples, vector, column, TABLES, DIM):
    pointers, mask = _tile_pointers(bottom, bags, sample, samples, vector, column, TABLES, DIM)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def _pair_column(later, earlier, TABLES: tl.constexpr, DIM: tl.constexpr, ITSELF: tl.constexpr):
    """A pair's column in the output, and whether it has one."""
    column = DIM + later * (later - 1 + 2 * ITSELF) // 2 + earlier
    return column, (later <= TABLES) & (earlier < later + ITSELF)


@triton.jit
def _dot_add(total, left, right):
    if INTERPRETED:  # The interpreter would multiply the bits of bf16 as integers.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def _interact(
    out, bottom, bags, samples, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    TABLES: tl.constexpr, DIM: tl.constexpr, ITSELF: tl.constexpr,
    SAMPLES: tl.constexpr, VECTORS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Writes the dot products of one tile of vectors with all earlier vectors."""
    sample = block_indices(tl.program_id(0), SAMPLES)[:, None, None]
    row, sample_mask = out + sample * PADDED, sample < samples
    within, columns = tl.arange(0, VECTORS), tl.arange(0, COLUMNS)[None, None, :]
    first_own = tl.program_id(1) * VECTORS if TABLES >= VECTORS else 0
    own = (first_own + within)[None, :, None]

    for first_other in range(0, TABLES + 1, VECTORS):
        if first_other <= first_own:
            others = first_other + within
            products = tl.full((SAMPLES, VECTORS, VECTORS), 0, tl.float32)
            for first in range(0, DIM, COLUMNS):
                column = first + columns
                left = _load_vectors(bottom, bags, sample, samples, own, column, TABLES, DIM)
                right = left
                if TABLES >= VECTORS:
                    other = others[None, :, None]
                    right = _load_vectors(bottom, bags, sample, samples, other, column, TABLES, DIM)
                products = _dot_add(products, left, tl.permute(right, (0, 2, 1)))
            pair, pair_mask = _pair_column(own, others[None, None, :], TABLES, DIM, ITSELF)
            store_rounded(row + pair, products, sample_mask & pair_mask)

    if tl.program_id(1) == 0:
        for first in range(0, DIM, 128):
            at = first + tl.arange(0, 128)[None, None, :]
            copied = sample_mask & (at < DIM)
            tl.store(row + at, tl.load(bottom + sample * DIM + at, copied), copied)
        if PADDED > WIDTH:
            padding = WIDTH + tl.arange(0, 8)[None, None, :]
            tl.store(row + padding, 0.0, sample_mask & (padding < PADDED))


@triton.jit
def _pair_gradients(row, sample_mask, own, others, TABLES, DIM, ITSELF):
    """A tile of the symmetric matrix that maps the vectors to their gradients."""
    later, earlier = tl.maximum(own, others), tl.minimum(own, others)
    pair, pair_mask = _pair_column(later, earlier, TABLES, DIM, ITSELF)
    values = tl.load(row + pair, sample_mask & pair_mask, 0.0)
    if ITSELF:
        values = (values.to(tl.float32) * tl.where(own == others, 2.0, 1.0)).to(values.dtype)
    return values


@triton.jit
def _interact_backward(
    bottom_grad, bags_grad, grad, bottom, bags, samples, STRIDE: tl.constexpr,
    TABLES: tl.constexpr, DIM: tl.constexpr, ITSELF: tl.constexpr,
    SAMPLES: tl.constexpr, VECTORS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Writes the gradients of one tile of vectors."""
    sample = block_indices(tl.program_id(0), SAMPLES)[:, None, None]
    row, sample_mask = grad + sample * STRIDE, sample < samples
    within, columns = tl.arange(0, VECTORS), tl.arange(0, COLUMNS)[None, None, :]
    first_own = tl.program_id(1) * VECTORS if TABLES >= VECTORS else 0
    own = (first_own + within)[None, :, None]
    if TABLES < VECTORS:  # The only tile, so it is gathered once for all columns.
        pairs = _pair_gradients(row, sample_mask, own, within[None, None, :], TABLES, DIM, ITSELF)

    for first in range(0, DIM, COLUMNS):
        column = first + columns
        total = tl.full((SAMPLES, VECTORS, COLUMNS), 0, tl.float32)
        for first_other in range(0, TABLES + 1, VECTORS):
            others = first_other + within
            if TABLES >= VECTORS:
                across = others[None, None, :]
                pairs = _pair_gradients(row, sample_mask, own, across, TABLES, DIM, ITSELF)
            other = others[None, :, None]
            vectors = _load_vectors(bottom, bags, sample, samples, other, column, TABLES, DIM)
            total = _dot_add(total, pairs, vectors)
        # The output starts with a copy of the bottom vector, which adds to its gradient.
        skip_grad = tl.load(row + column, sample_mask & (column < DIM), 0.0).to(tl.float32)
        total += tl.where(own == 0, skip_grad, 0.0)
        pointers, mask = _tile_pointers(
            bottom_grad, bags_grad, sample, samples, own, column, TABLES, DIM
        )
        store_rounded(pointers, total, mask)
