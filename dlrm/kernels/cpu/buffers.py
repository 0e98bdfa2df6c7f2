"""A caching allocator for results and scratch space: each fresh page would cost a page fault."""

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
_MIN_POOLED_BYTES, _MAX_POOLED_BYTES = 1 << 15, 1 << 28
_NUMPY_DTYPES = {
    torch.float32: np.float32,
    torch.int16: np.int16,
    torch.int32: np.int32,
    torch.int64: np.int64,
}

_free_blocks: dict[int, list[np.ndarray]] = collections.defaultdict(list)
_thread_state = threading.local()


class _PooledArray(np.ndarray):
    """A view of a pooled block, which it returns once the last tensor made from it is freed."""

    block: np.ndarray
    pool: list[np.ndarray]

    def __del__(self) -> None:
        self.pool.append(self.block)


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Like `torch.empty`. A large tensor's memory returns to a pool once nothing refers to it."""
    if dtype is torch.bfloat16:  # NumPy has no such type.
        return empty(*shape, dtype=torch.int16).view(dtype)
    size = math.prod(shape) * dtype.itemsize
    if 0 < size < _MIN_POOLED_BYTES:
        return torch.from_numpy(np.empty(shape, _NUMPY_DTYPES[dtype]))
    if not 0 < size <= _MAX_POOLED_BYTES:
        return zeros(shape, dtype, _CPU)
    capacity = 1 << (size - 1).bit_length()
    pool = _free_blocks[capacity]
    try:
        block = pool.pop()
    except IndexError:
        block = zeros((capacity,), torch.uint8, _CPU).numpy()
    array = _PooledArray(shape, _NUMPY_DTYPES[dtype], block)
    array.block, array.pool = block, pool
    return torch.from_numpy(array)


def scratch(floats: int) -> Tensor:
    """At least this many fp32 values, valid until this Python thread next calls `scratch`."""
    if floats <= getattr(_thread_state, "floats", -1):
        return _thread_state.scratch
    memory = zeros((floats,), torch.float32, _CPU)
    if memory.nbytes <= _MAX_POOLED_BYTES:
        _thread_state.scratch, _thread_state.floats = memory, floats
    return memory


@contextmanager
def private_scratch() -> Iterator[None]:
    """Gives the calls inside their own scratch buffer, so that any thread can replay them."""
    _thread_state.floats = -1
    try:
        yield
    finally:
        _thread_state.floats = -1
