"""Dropout, and the counter-based random bits that stochastic rounding also uses."""

import numpy as np
import torch
from torch import Tensor

from dlrm.kernels.cpu.bf16 import converted
from dlrm.kernels.cpu.buffers import empty
from dlrm.kernels.cpu.launch import Kernel, Pointer, inlined, thread_range


@inlined
def _mix(bits: int) -> int:
    bits &= 0xFFFFFFFF
    bits = (bits ^ bits >> 16) * 0x7FEB352D & 0xFFFFFFFF
    bits = (bits ^ bits >> 15) * 0x846CA68B & 0xFFFFFFFF
    return bits ^ bits >> 16


@inlined
def random_bits(key: int, row: int, column: int) -> int:
    """32 bits that depend only on the arguments, and equal the reference kernels'."""
    return _mix(_mix(_mix(key) ^ row) + column)


@Kernel
def _dropout(
    y: Pointer, x: Pointer, samples: int, width: int, rate: float, key: Pointer, first_sample: int
) -> None:
    threshold, keep_probability, step_key = int(rate * 2**32), np.float32(1 - rate), key[0]
    first, last = thread_range(samples)
    for sample in range(first, last):
        for column in range(width):
            value = x[sample * width + column] / keep_probability
            dropped = random_bits(step_key, first_sample + sample, column) < threshold
            y[sample * width + column] = np.float32(0) if dropped else value


def dropout(x: Tensor, rate: float, key: Tensor, first_sample: int) -> Tensor:
    y, values = empty(*x.shape), converted(x.contiguous(), torch.float32)
    _dropout(x.numel(), y, values, *x.shape, float(rate), key, first_sample)
    return converted(y, x.dtype)
