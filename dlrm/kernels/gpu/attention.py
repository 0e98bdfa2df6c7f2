# mypy: allow-untyped-defs, allow-incomplete-defs
"""Attention of one query over a sample's keys. A program has one sample, and all its positions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlrm.kernels.gpu.launch import TILE, launch, store_rounded


def attend(
    query: Tensor, keys: Tensor, bias: Tensor, mask: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    out, shares = keys.new_empty(query.shape), keys.new_empty(mask.shape, dtype=torch.float32)
    keys, tiling = _tiled(keys)
    inputs = query.contiguous(), keys, bias, mask.contiguous(), float(scale)
    launch(_attend, (len(out),), out, shares, *inputs, **tiling)
    return out, shares


def attend_backward(
    grad: Tensor,
    query: Tensor,
    keys: Tensor,
    shares: Tensor,
    scale: float,
    keys_grad: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    keys_grad = keys.new_empty(keys.shape) if keys_grad is None else keys_grad
    grads = keys.new_empty(query.shape), keys_grad, torch.empty_like(shares)
    keys, tiling = _tiled(keys)
    inputs = grad.contiguous(), query.contiguous(), keys, shares, float(scale)
    launch(_attend_backward, (len(grad),), *grads, *inputs, **tiling)
    return grads


def _tiled(keys: Tensor) -> tuple[Tensor, dict[str, int]]:
    """The keys, read in place if they are some columns of wider ones or one expanded copy."""
    _, length, dim = keys.shape
    keys = keys if keys.stride(2) == 1 else keys.clone(memory_format=torch.contiguous_format)
    positions = triton.next_power_of_2(max(length, 1))
    columns = min(triton.next_power_of_2(max(dim, 1)), max(2 * TILE // positions, 1))
    shape = {"LENGTH": length, "DIM": dim, "STRIDE": keys.stride(0), "STEP": keys.stride(1)}
    return keys, shape | {"POSITIONS": positions, "COLUMNS": columns}


@triton.jit
def _load_keys(keys, position, column, LENGTH, DIM, STEP):
    inside = (position < LENGTH)[:, None] & (column < DIM)[None, :]
    return tl.load(keys + position[:, None] * STEP + column[None, :], inside, 0.0).to(tl.float32)


@triton.jit
def _load_vector(vector, column, DIM):
    return tl.load(vector + column, column < DIM, 0.0).to(tl.float32)[None, :]


@triton.jit
def _dots(vector, keys, position, LENGTH, DIM: tl.constexpr, STEP, COLUMNS: tl.constexpr):
    total = tl.full(position.shape, 0, tl.float32)
    for first in range(0, DIM, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        tile = _load_keys(keys, position, column, LENGTH, DIM, STEP)
        total += tl.sum(tile * _load_vector(vector, column, DIM), 1)
    return total


@triton.jit
def _attend(
    out, all_shares, query, keys, bias, mask, scale,
    LENGTH: tl.constexpr, DIM: tl.constexpr, STRIDE: tl.constexpr, STEP: tl.constexpr,
    POSITIONS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    sample, position = tl.program_id(0).to(tl.int64), tl.arange(0, POSITIONS)
    keys, inside = keys + sample * STRIDE, position < LENGTH
    present = tl.load(mask + sample * LENGTH + position, inside, 0) != 0
    dots = _dots(query + sample * DIM, keys, position, LENGTH, DIM, STEP, COLUMNS)
    scores = tl.where(present, scale * (dots + tl.load(bias + position, inside, 0.0)), -3e38)
    shares = tl.where(present, tl.exp(scores - tl.max(scores)), 0.0)
    shares /= tl.maximum(tl.sum(shares), 1.0)  # The highest is 1, unless there is none.
    tl.store(all_shares + sample * LENGTH + position, shares, inside)
    for first in range(0, DIM, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        tile = _load_keys(keys, position, column, LENGTH, DIM, STEP)
        store_rounded(out + sample * DIM + column, tl.sum(tile * shares[:, None], 0), column < DIM)


@triton.jit
def _attend_backward(
    query_grad, keys_grad, bias_grads, grad, query, keys, all_shares, scale,
    LENGTH: tl.constexpr, DIM: tl.constexpr, STRIDE: tl.constexpr, STEP: tl.constexpr,
    POSITIONS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    sample, position = tl.program_id(0).to(tl.int64), tl.arange(0, POSITIONS)
    keys, row, inside = keys + sample * STRIDE, sample * DIM, position < LENGTH
    shares = tl.load(all_shares + sample * LENGTH + position, inside, 0.0)
    dots = _dots(grad + row, keys, position, LENGTH, DIM, STEP, COLUMNS)
    scores = scale * shares * (dots - tl.sum(shares * dots))
    tl.store(bias_grads + sample * LENGTH + position, scores, inside)
    for first in range(0, DIM, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        tile = _load_keys(keys, position, column, LENGTH, DIM, STEP)
        store_rounded(query_grad + row + column, tl.sum(tile * scores[:, None], 0), column < DIM)
        total = shares[:, None] * _load_vector(grad + row, column, DIM)
        total += scores[:, None] * _load_vector(query + row, column, DIM)
        pointers = keys_grad + (sample * LENGTH + position[:, None]) * DIM + column[None, :]
        store_rounded(pointers, total, inside[:, None] & (column < DIM)[None, :])
