# mypy: allow-untyped-defs, allow-incomplete-defs
"""The forward pass of `nn.EmbeddingBag`: checks ids, maps them to rows, and sums each bag."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlrm.kernels.gpu.launch import TILE, block_indices, launch, store_rounded, tile_shape
from dlrm.kernels.gpu.segment_sum import segment_sum

BAG_TILE = {"BAGS": 32, "IDS": 32}
"""The tile of the kernels that loop over ragged bags: bags per program, and ids per iteration."""


def locate(ids: Tensor, offsets: Tensor | None, table_starts: Tensor) -> Tensor:
    ids, tables = ids.contiguous(), len(table_starts) - 1
    rows = ids.new_empty(ids.numel(), dtype=torch.int64)
    valid = ids.new_ones((), dtype=torch.int32)
    arguments: tuple[object, ...] = table_starts.contiguous(), rows, valid, len(rows)
    if offsets is None:
        launch(_locate_single, (triton.cdiv(len(rows), TILE),), ids, *arguments, tables, TILE)
    else:
        bags = len(offsets) - 1
        grid = (triton.cdiv(len(offsets), BAG_TILE["BAGS"]),)
        arguments += offsets.contiguous(), bags, max(tables, 1)
        launch(_locate_ragged, grid, ids, *arguments, **BAG_TILE)
    message = "an id lies outside its table, or offsets fall or leave the ids"
    if valid.is_cpu and not valid:
        raise IndexError(message)
    # Triton's own assertions need its debug mode, which also checks every integer operation.
    torch._assert_async(valid, message)
    return rows


@triton.jit
def _write_rows(ids, starts, rows, valid, position, table, active):
    """Writes each id's row, clamped into its table, and clears `valid` if that changed any."""
    start = tl.load(starts + table)
    stop = tl.load(starts + table + 1)
    row = start + tl.load(ids + position, active, 0)
    clamped = tl.maximum(tl.minimum(row, stop - 1), start)
    tl.store(rows + position, clamped, active)
    _flag_invalid(valid, active & ((row < start) | (row >= stop)))


@triton.jit
def _flag_invalid(valid, invalid):
    tl.store(valid + tl.full(invalid.shape, 0, tl.int32), 0, invalid)


@triton.jit
def _locate_single(ids, starts, rows, valid, count, TABLES: tl.constexpr, IDS: tl.constexpr):
    position = block_indices(tl.program_id(0), IDS)
    _write_rows(ids, starts, rows, valid, position, position % TABLES, position < count)


@triton.jit
def _locate_ragged(
    ids, starts, rows, valid, count, offsets, bags,
    TABLES: tl.constexpr, BAGS: tl.constexpr, IDS: tl.constexpr,
):  # fmt: skip
    bag = block_indices(tl.program_id(0), BAGS)[:, None]
    start = tl.load(offsets + tl.minimum(bag, bags))
    stop = tl.load(offsets + tl.minimum(bag + 1, bags))
    invalid = (start < 0) | (stop < start) | (stop > count)
    _flag_invalid(valid, invalid)
    stop = tl.where(invalid, start, stop)
    position = start + tl.arange(0, IDS)[None, :]
    remaining = tl.max(stop - start)
    while remaining > 0:
        _write_rows(ids, starts, rows, valid, position, bag % TABLES, position < stop)
        position += IDS
        remaining -= IDS


def lookup(
    weight: Tensor, scales: Tensor | None, rows: Tensor, offsets: Tensor | None, dtype: torch.dtype
) -> Tensor:
    bags, dim = len(rows) if offsets is None else len(offsets) - 1, weight.shape[1]
    pooled = weight.new_empty((bags, dim), dtype=dtype)
    # A bag of one has no loop to keep several loads in flight, so its tile is taller.
    tile_rows, columns = tile_shape(dim, size=TILE * (2 if offsets is None else 1))
    grid = triton.cdiv(bags, tile_rows), triton.cdiv(dim, columns)
    inputs = (t if t is None else t.contiguous() for t in (weight, scales, rows, offsets))
    limit = None if offsets is None else 255  # Left to itself, ptxas spills a register on sm_89.
    launch(_lookup, grid, pooled, *inputs, bags, dim, tile_rows, columns, maxnreg=limit)
    return pooled


@triton.jit
def _lookup(
    pooled, weight, scales, rows, offsets, bags,
    DIM: tl.constexpr, BAGS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    bag = block_indices(tl.program_id(0), BAGS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = (bag < bags)[:, None] & (column < DIM)[None, :]
    if offsets is None:
        row = tl.load(rows + bag, bag < bags, 0).to(tl.int64)
        total = tl.load(weight + row[:, None] * DIM + column[None, :], mask, 0.0).to(tl.float32)
        if scales is not None:
            total *= tl.load(scales + row, bag < bags, 0.0)[:, None]
    else:
        start = tl.load(offsets + bag, bag < bags, 0)
        stop = tl.load(offsets + bag + 1, bag < bags, 0)
        total = segment_sum(weight, scales, rows, start, stop, column, DIM)
    store_rounded(pooled + bag[:, None] * DIM + column[None, :], total, mask)
