# mypy: allow-untyped-defs, allow-incomplete-defs
"""Matrices whose lines are padded with zeros to 16 bytes, which cuBLAS's fastest kernels need."""

import weakref

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlrm.kernels.gpu.launch import by_lines, launch, span, store_rounded, tile_shape

_WIDTHS: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
"""The buffers that `narrowed` has cut, each with the width from which it holds zeros."""


def padded_width(width: int, dtype: torch.dtype) -> int:
    """fp32 products do not run on tensor cores, and gain nothing from padding."""
    return width if dtype == torch.float32 else width + -width % 8


def narrowed(matrix: Tensor, width: int) -> Tensor:
    """A view of a new matrix without its columns of zeros, which `widened` restores for free."""
    if width == matrix.shape[1]:
        return matrix
    _WIDTHS[matrix.untyped_storage()] = width
    return matrix[:, :width]


def widened(matrix: Tensor) -> Tensor:
    """The matrix with zeros up to its padded width."""
    lines, width = matrix.shape
    padded = padded_width(width, matrix.dtype)
    layout = _WIDTHS.get(matrix.untyped_storage()), matrix.stride(), matrix.storage_offset()
    if layout == (width, (padded, 1), 0):
        return matrix.as_strided((lines, padded), (padded, 1))
    return converted(matrix, None, matrix.dtype)[0]


def converted(
    matrix: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """The padded matrix, and a value for each of its lines, as `dtype` in at most one launch."""
    lines, width = matrix.shape
    padded = padded_width(width, dtype)
    if (matrix.dtype, width) == (dtype, padded):
        return matrix, bias
    matrix = by_lines(matrix)
    copy = matrix.new_empty((lines, padded), dtype=dtype)
    bias_copy = None if bias is None else bias.new_empty(lines, dtype=dtype)
    height, columns = tile_shape(padded)
    grid = triton.cdiv(lines, height), triton.cdiv(max(padded, 1), columns)
    sources = matrix, matrix.stride(0), None if bias is None else bias.contiguous()
    launch(_convert, grid, copy, bias_copy, *sources, lines, width, padded, height, columns)
    return copy, bias_copy


@triton.jit
def _convert(
    copy, bias_copy, matrix, stride, bias, lines,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, LINES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    line = span(tl.program_id(0), LINES)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(matrix + line * stride + column, (line < lines) & (column < WIDTH), 0.0)
    store_rounded(copy + line * PADDED + column, values, (line < lines) & (column < PADDED))
    if bias is not None:
        mine = (line < lines) & (tl.program_id(1) == 0)
        store_rounded(bias_copy + line, tl.load(bias + line, mine, 0.0), mine)
