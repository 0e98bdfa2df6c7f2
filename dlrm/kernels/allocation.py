"""Memory for tables."""

import math

import numpy as np
import torch
from torch import Tensor


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros for random access. On a CPU they come from NumPy, which asks for huge pages."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or not size:
        return torch.zeros(shape, dtype=dtype, device=device)
    cache_line = 64
    memory = np.zeros(size + cache_line, np.uint8)
    start = -memory.ctypes.data % cache_line
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)
