# mypy: allow-untyped-defs, allow-incomplete-defs
"""Tile shapes and kernel launches.

Loops over a bound that is known only at run time are `while` loops throughout the kernels, because
Triton 3.6's interpreter cannot take such a `range` under NumPy 2.4.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlrm.errors import DlrmError

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
TILE = 1024
"""Values per program: with four warps, each thread has 16 bytes of bf16."""


def launch(kernel: Any, grid: tuple[int, ...], /, *arguments: Any, **options: Any) -> None:
    """Runs `kernel` on the current stream of its first argument's device."""
    if arguments[0].is_cpu and not INTERPRETED:
        raise DlrmError("kernels=triton needs a GPU: set kernels=auto, or TRITON_INTERPRET=1")
    if all(grid):
        with torch.cuda.device_of(arguments[0]):
            kernel[grid](*arguments, **options)


def tile_shape(width: int, max_columns: int = TILE, size: int = TILE) -> tuple[int, int]:
    """The rows and columns of a tile of about `size` values, over a matrix of this width."""
    columns = min(triton.next_power_of_2(max(width, 1)), max_columns)
    return max(size // columns, 1), columns


def row_major(matrix: Tensor) -> Tensor:
    """The matrix with each row contiguous. Kernels take the row stride."""
    return matrix if matrix.stride(1) == 1 else matrix.clone(memory_format=torch.contiguous_format)


@triton.jit
def block_indices(block, SIZE: tl.constexpr):
    """The 64-bit indices in block number `block`."""
    return block.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def store_rounded(pointers, values, mask):
    """Stores `values`, rounded to nearest as a GPU does. The interpreter alone would truncate."""
    if INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        values = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    tl.store(pointers, values, mask)
