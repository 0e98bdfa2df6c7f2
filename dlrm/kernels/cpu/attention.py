"""Attention of one query over a sample's keys, which stay in the cache between its passes."""

import numpy as np
import torch
from torch import Tensor

from dlrm.kernels.cpu.buffers import empty, scratch
from dlrm.kernels.cpu.launch import Kernel, Pointer, inlined, thread_id, thread_range
from dlrm.kernels.cpu.simd import (
    exp,
    fma,
    load,
    maximum,
    prefetch,
    prefetch_to_write,
    reduce_max,
    reduce_sum,
    splat,
    store,
    where_positive,
)

_LANES = 16
_GAP = 3 * _LANES
"""After a thread's shares: room for a whole last vector, and no cache line in common."""


@inlined
def _dots(out: Pointer, vector: Pointer, keys: Pointer, length: int, dim: int) -> None:
    """`keys` [length, dim] times `vector`. Prefetches the next sample's keys."""
    for position in range(length):
        key, total = keys + position * dim, splat(0.0, _LANES)
        for k in range(0, dim, _LANES):
            prefetch(key + length * dim + k)
            total = fma(load(vector + k, _LANES, dim - k), load(key + k, _LANES, dim - k), total)
        out[position] = reduce_sum(total)


@inlined
def _weighted_sum(out: Pointer, weights: Pointer, keys: Pointer, length: int, dim: int) -> None:
    for k in range(0, dim, _LANES):
        total = splat(0.0, _LANES)
        for position in range(length):
            total = fma(weights[position], load(keys + position * dim + k, _LANES, dim - k), total)
        store(out + k, total, dim - k)


@inlined
def _softmax(shares: Pointer, bias: Pointer, mask: Pointer, scale: float, length: int) -> None:
    """Turns dot products into shares, in place."""
    highest, totals = splat(-3e38, _LANES), splat(0.0, _LANES)
    for n in range(0, length, _LANES):
        dots = load(shares + n, _LANES, length - n) + load(bias + n, _LANES, length - n)
        present = load(mask + n, _LANES, length - n)
        scores = where_positive(splat(scale, _LANES) * dots, present, splat(-np.inf, _LANES))
        store(shares + n, scores)
        highest = maximum(scores, highest)
    shift = splat(-reduce_max(highest), _LANES)
    for n in range(0, length, _LANES):
        powers = exp(load(shares + n, _LANES) + shift)
        store(shares + n, powers)
        totals += powers
    total = reduce_sum(totals)
    for n in range(0, length if total else 0, _LANES):
        store(shares + n, load(shares + n, _LANES) / splat(total, _LANES))


@Kernel
def _attend(
    out: Pointer,
    all_shares: Pointer,
    workspace: Pointer,
    query: Pointer,
    all_keys: Pointer,
    key_stride: int,
    bias: Pointer,
    mask: Pointer,
    scale: float,
    samples: int,
    length: int,
    dim: int,
) -> None:
    first, last = thread_range(samples)
    shares = workspace + thread_id() * (length + _GAP)
    for sample in range(first, last):
        keys = all_keys + sample * key_stride
        _dots(shares, query + sample * dim, keys, length, dim)
        _softmax(shares, bias, mask + sample * length, scale, length)
        for n in range(length):
            all_shares[sample * length + n] = shares[n]
        _weighted_sum(out + sample * dim, shares, keys, length, dim)


@Kernel
def _attend_backward(
    query_grad: Pointer,
    keys_grad: Pointer,
    bias_grads: Pointer,
    grad: Pointer,
    query: Pointer,
    all_keys: Pointer,
    key_stride: int,
    all_shares: Pointer,
    scale: float,
    samples: int,
    length: int,
    dim: int,
) -> None:
    first, last = thread_range(samples)
    for sample in range(first, last):
        shares, keys = all_shares + sample * length, all_keys + sample * key_stride
        scores, row = bias_grads + sample * length, sample * dim
        _dots(scores, grad + row, keys, length, dim)
        # Where one share is nearly all, its product and the mean cancel, and rounding would show.
        mean = whole = 0.0
        for n in range(length):
            mean += np.float64(shares[n]) * scores[n]
            whole += shares[n]
        mean /= whole or 1.0
        for n in range(length):
            scores[n] = scale * shares[n] * (scores[n] - mean)
        _weighted_sum(query_grad + row, scores, keys, length, dim)
        for n in range(length):
            for k in range(0, dim, _LANES):
                as_value = splat(shares[n], _LANES) * load(grad + row + k, _LANES, dim - k)
                total = fma(scores[n], load(query + row + k, _LANES, dim - k), as_value)
                store(keys_grad + (sample * length + n) * dim + k, total, dim - k)
                prefetch_to_write(keys_grad + ((sample + 1) * length + n) * dim + k)


def _strided(keys: Tensor) -> tuple[Tensor, int]:
    """The keys, and the step between samples: 0 where one copy is expanded to all."""
    if keys.stride(0) == 0:
        return keys[:1].contiguous(), 0
    return keys.contiguous(), keys.shape[1] * keys.shape[2]


def attend(
    query: Tensor, keys: Tensor, bias: Tensor, mask: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    samples, length, dim = keys.shape
    out, shares = empty(samples, dim, dtype=keys.dtype), empty(samples, length)
    inputs = query.contiguous(), *_strided(keys), bias, mask.contiguous().view(torch.int8)
    workspace = scratch(torch.get_num_threads() * (length + _GAP))
    _attend(keys.numel() // 2, out, shares, workspace, *inputs, float(scale), *keys.shape)
    return out, shares


def attend_backward(
    grad: Tensor,
    query: Tensor,
    keys: Tensor,
    shares: Tensor,
    scale: float,
    keys_grad: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    keys_grad = empty(*keys.shape, dtype=keys.dtype) if keys_grad is None else keys_grad
    grads = empty(*query.shape, dtype=keys.dtype), keys_grad, empty(*shares.shape)
    inputs = grad.contiguous(), query.contiguous(), *_strided(keys), shares, float(scale)
    _attend_backward(keys.numel() // 2, *grads, *inputs, *keys.shape)
    return grads
