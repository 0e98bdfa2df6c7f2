# mypy: allow-untyped-defs, allow-incomplete-defs
"""Matrices whose rows are padded with zeros to 16 bytes, which cuBLAS's fastest kernels need."""

import weakref

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlrm.kernels.gpu.launch import block_indices, launch, row_major, store_rounded, tile_shape

_UNPADDED_WIDTHS: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
"""For each storage that `unpad` has sliced, the column at which its zero padding starts."""


def padded_width(width: int, dtype: torch.dtype) -> int:
    """fp32 products do not run on tensor cores, and gain nothing from padding."""
    return width if dtype == torch.float32 else width + -width % 8


def unpad(matrix: Tensor, width: int) -> Tensor:
    """A view of a new matrix without its zero padding, which `pad` restores without a copy."""
    if width == matrix.shape[1]:
        return matrix
    _UNPADDED_WIDTHS[matrix.untyped_storage()] = width
    return matrix[:, :width]


def pad(matrix: Tensor) -> Tensor:
    """The matrix with zeros up to its padded width."""
    rows, width = matrix.shape
    padded = padded_width(width, matrix.dtype)
    layout = (
        _UNPADDED_WIDTHS.get(matrix.untyped_storage()),
        matrix.stride(),
        matrix.storage_offset(),
    )
    if layout == (width, (padded, 1), 0):
        return matrix.as_strided((rows, padded), (padded, 1))
    return cast_and_pad(matrix, None, matrix.dtype)[0]


def cast_and_pad(
    matrix: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """The padded `matrix` [rows, width] and its `bias` [rows], as `dtype` in at most one launch."""
    rows, width = matrix.shape
    padded = padded_width(width, dtype)
    if (matrix.dtype, width) == (dtype, padded):
        return matrix, bias
    matrix = row_major(matrix)
    copy = matrix.new_empty((rows, padded), dtype=dtype)
    bias_copy = None if bias is None else bias.new_empty(rows, dtype=dtype)
    tile_rows, columns = tile_shape(padded)
    grid = triton.cdiv(rows, tile_rows), triton.cdiv(max(padded, 1), columns)
    sources = matrix, matrix.stride(0), None if bias is None else bias.contiguous()
    launch(_cast_and_pad, grid, copy, bias_copy, *sources, rows, width, padded, tile_rows, columns)
    return copy, bias_copy


@triton.jit
def _cast_and_pad(
    copy, bias_copy, matrix, stride, bias, rows,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = block_indices(tl.program_id(0), ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(matrix + row * stride + column, (row < rows) & (column < WIDTH), 0.0)
    store_rounded(copy + row * PADDED + column, values, (row < rows) & (column < PADDED))
    if bias is not None:
        bias_mask = (row < rows) & (tl.program_id(1) == 0)
        store_rounded(bias_copy + row, tl.load(bias + row, bias_mask, 0.0), bias_mask)
