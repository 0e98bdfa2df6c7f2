# mypy: allow-untyped-defs, allow-incomplete-defs
"""Groups bags by row with a stable sort, in shapes that the number of ids alone decides."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlrm.kernels.gpu.launch import TILE, launch, span
from dlrm.kernels.gpu.tables import BAG_TILE
from dlrm.kernels.interface import RowGroups


def group(rows: Tensor, offsets: Tensor | None, row_limit: int) -> RowGroups:
    # A radix sort makes one pass per byte of its keys.
    narrow = next(
        t for t in (torch.int16, torch.int32, torch.int64) if row_limit <= torch.iinfo(t).max
    )
    ids, owners = len(rows), None
    if offsets is None:
        keys = rows.to(narrow)
    else:
        # Padding keeps the key `row_limit`, and so sorts last.
        keys = torch.full_like(rows, row_limit, dtype=narrow)
        owners, bags = torch.empty_like(keys, dtype=torch.int32), len(offsets) - 1
        grid = (triton.cdiv(bags, BAG_TILE["BAGS"]),)
        inputs = rows.contiguous(), offsets.contiguous()
        launch(_claim_ids, grid, keys, owners, *inputs, bags, **BAG_TILE)
    keys, order = keys.sort(stable=True)
    changes = (keys[1:] != keys[:-1]).cumsum(0, dtype=torch.int32)

    most = min(ids, row_limit)
    groups = RowGroups(
        rows=rows.new_empty(most, dtype=torch.int64),
        starts=rows.new_empty(most + 1, dtype=torch.int32),
        bags=rows.new_empty(ids, dtype=torch.int32),
        count=rows.new_empty((), dtype=torch.int64),
    )
    grid = (triton.cdiv(ids + 1, TILE),)
    launch(_write_groups, grid, *groups, keys, order, owners, changes, ids, row_limit, TILE)
    return groups


@triton.jit
def _claim_ids(keys, owners, rows, offsets, bags, BAGS: tl.constexpr, IDS: tl.constexpr):
    bag = span(tl.program_id(0), BAGS)[:, None]
    start = tl.load(offsets + bag, bag < bags, 0)
    stop = tl.load(offsets + bag + 1, bag < bags, 0)
    position = start + tl.arange(0, IDS)[None, :]
    left = tl.max(stop - start)
    while left > 0:
        wanted = position < stop
        tl.store(keys + position, tl.load(rows + position, wanted), wanted)
        tl.store(owners + position, bag, wanted)
        position += IDS
        left -= IDS


@triton.jit
def _write_groups(
    rows, starts, bags, count, keys, order, owners, changes, ids, row_limit, IDS: tl.constexpr
):
    """Each position where the key changes opens a group. One past the end counts as padding."""
    position = span(tl.program_id(0), IDS)
    key = tl.load(keys + position, position < ids, row_limit)
    before = tl.load(keys + position - 1, (position > 0) & (position <= ids), -1)
    opens = (key != before) & (position <= ids)
    real = key < row_limit
    # `changes[p - 1]` is the group of position p.
    number = tl.load(changes + position - 2, opens & (position > 1), 0) + (position > 0)
    tl.store(starts + number, position, opens)
    tl.store(rows + number, key, opens & real)
    tl.store(count + tl.full((IDS,), 0, tl.int32), number, opens & ~real)

    bag = tl.load(order + position, real, 0)
    if owners is not None:
        bag = tl.load(owners + bag, real, 0)
    tl.store(bags + position, bag, position < ids)
