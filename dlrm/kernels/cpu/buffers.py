"""Memory for results and scratch work, reused because fresh pages cost a fault each."""

import collections
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from dlrm.kernels.allocation import zeros

_CPU = torch.device("cpu")
_SMALLEST_POOLED, _LARGEST_KEPT = 1 << 15, 1 << 28
_NUMPY_DTYPES = {torch.float32: np.float32, torch.int32: np.int32, torch.int64: np.int64}

_idle: dict[int, list[np.ndarray]] = collections.defaultdict(list)
_thread_state = threading.local()


class _Loan(np.ndarray):
    """An array on a pooled block. It lives as long as any tensor made from it."""

    block: np.ndarray
    pool: list[np.ndarray]

    def __del__(self) -> None:
        self.pool.append(self.block)


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Like `torch.empty`. A large tensor's memory returns to a pool once nothing refers to it."""
    size = math.prod(shape) * dtype.itemsize
    if 0 < size < _SMALLEST_POOLED:
        return torch.from_numpy(np.empty(shape, _NUMPY_DTYPES[dtype]))
    if not 0 < size <= _LARGEST_KEPT:
        return zeros(shape, dtype, _CPU)
    capacity = 1 << (size - 1).bit_length()
    pool = _idle[capacity]
    try:
        block = pool.pop()
    except IndexError:
        block = zeros((capacity,), torch.uint8, _CPU).numpy()
    loan = _Loan(shape, _NUMPY_DTYPES[dtype], block)
    loan.block, loan.pool = block, pool
    return torch.from_numpy(loan)


def scratch(floats: int) -> Tensor:
    """At least this many fp32 values, which this thread's next call hands out again."""
    if floats <= getattr(_thread_state, "floats", -1):
        return _thread_state.scratch
    memory = zeros((floats,), torch.float32, _CPU)
    if memory.nbytes <= _LARGEST_KEPT:
        _thread_state.scratch, _thread_state.floats = memory, floats
    return memory


@contextmanager
def private_scratch() -> Iterator[None]:
    """No call outside shares the scratch of those inside, so any thread may replay them."""
    _thread_state.floats = -1
    try:
        yield
    finally:
        _thread_state.floats = -1
