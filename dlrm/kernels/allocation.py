"""Memory for tables, and for other large tensors."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros for random access. On a CPU they come from NumPy, which asks for huge pages."""
    if device.type != "cpu" or 0 in shape:
        return torch.zeros(shape, dtype=dtype, device=device)
    return _from_numpy(np.zeros, shape, dtype)


def uninitialized(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The same with any values. Fresh huge pages also cost far fewer faults."""
    if device.type != "cpu" or 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device)
    return _from_numpy(np.empty, shape, dtype)


def _from_numpy(
    allocate: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    size, cache_line = math.prod(shape) * dtype.itemsize, 64
    memory = allocate(size + cache_line, np.uint8)
    start = -memory.ctypes.data % cache_line
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)
