"""Attention of one query over a sample's keys, which stay in the cache between its passes."""

import math

import numpy as np
import torch
from torch import Tensor

from dlrm.kernels.cpu.buffers import empty
from dlrm.kernels.cpu.launch import Kernel, Pointer, inlined, thread_range
from dlrm.kernels.cpu.simd import fma, load, prefetch, prefetch_to_write, reduce_sum, splat, store

_LANES = 16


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


@Kernel
def _attend(
    out: Pointer,
    all_shares: Pointer,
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
    for sample in range(first, last):
        shares, keys = all_shares + sample * length, all_keys + sample * key_stride
        _dots(shares, query + sample * dim, keys, length, dim)
        highest, total = np.float32(-np.inf), np.float32(0)
        for n in range(length):
            shares[n] = scale * (shares[n] + bias[n])
            highest = max(highest, shares[n]) if mask[sample * length + n] else highest
        for n in range(length):
            shares[n] = math.exp(shares[n] - highest) if mask[sample * length + n] else 0
            total += shares[n]
        for n in range(length if total else 0):
            shares[n] /= total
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
        scores, row, mean = bias_grads + sample * length, sample * dim, np.float32(0)
        _dots(scores, grad + row, keys, length, dim)
        for n in range(length):
            mean += shares[n] * scores[n]
        for n in range(length):
            scores[n] = np.float32(scale) * shares[n] * (scores[n] - mean)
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
    _attend(keys.numel() // 2, out, shares, *inputs, float(scale), samples, length, dim)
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
