# mypy: allow-untyped-defs, allow-incomplete-defs
"""Groups bags by row with a stable sort, with output shapes that do not depend on the ids."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlrm.kernels.gpu.embedding_bag import BAG_TILE
from dlrm.kernels.gpu.launch import TILE, block_indices, launch
from dlrm.kernels.interface import RowGroups


def group(rows: Tensor, offsets: Tensor | None, row_limit: int) -> RowGroups:
    # A radix sort makes one pass per byte of its keys.
    key_dtype = next(
        t for t in (torch.int16, torch.int32, torch.int64) if row_limit <= torch.iinfo(t).max
    )
    ids, bag_of_id = len(rows), None
    if offsets is None:
        keys = rows.to(key_dtype)
    else:
        # Padding keeps the key `row_limit`, and so sorts last.
        keys = torch.full_like(rows, row_limit, dtype=key_dtype)
        bag_of_id, bags = torch.empty_like(keys, dtype=torch.int32), len(offsets) - 1
        grid = (triton.cdiv(bags, BAG_TILE["BAGS"]),)
        inputs = rows.contiguous(), offsets.contiguous()
        launch(_write_sort_keys, grid, keys, bag_of_id, *inputs, bags, **BAG_TILE)
    keys, order = keys.sort(stable=True)
    changes = (keys[1:] != keys[:-1]).cumsum(0, dtype=torch.int32)

    max_groups = min(ids, row_limit)
    groups = RowGroups(
        rows=rows.new_empty(max_groups, dtype=torch.int64),
        starts=rows.new_empty(max_groups + 1, dtype=torch.int32),
        bags=rows.new_empty(ids, dtype=torch.int32),
        count=rows.new_empty((), dtype=torch.int64),
    )
    grid = (triton.cdiv(ids + 1, TILE),)
    launch(_write_groups, grid, *groups, keys, order, bag_of_id, changes, ids, row_limit, TILE)
    return groups


@triton.jit
def _write_sort_keys(keys, bag_of_id, rows, offsets, bags, BAGS: tl.constexpr, IDS: tl.constexpr):
    """For each id in a ragged bag, writes its row as the sort key, and its bag."""
    bag = block_indices(tl.program_id(0), BAGS)[:, None]
    start = tl.load(offsets + bag, bag < bags, 0)
    stop = tl.load(offsets + bag + 1, bag < bags, 0)
    position = start + tl.arange(0, IDS)[None, :]
    remaining = tl.max(stop - start)
    while remaining > 0:
        active = position < stop
        tl.store(keys + position, tl.load(rows + position, active), active)
        tl.store(bag_of_id + position, bag, active)
        position += IDS
        remaining -= IDS


@triton.jit
def _write_groups(
    rows, starts, bags, count, keys, order, bag_of_id, changes, ids, row_limit, IDS: tl.constexpr
):
    """Each position where the key changes starts a group. One past the end counts as padding."""
    position = block_indices(tl.program_id(0), IDS)
    key = tl.load(keys + position, position < ids, row_limit)
    previous_key = tl.load(keys + position - 1, (position > 0) & (position <= ids), -1)
    is_start = (key != previous_key) & (position <= ids)
    real = key < row_limit
    # `changes[p - 1]` is the group of position p.
    group_index = tl.load(changes + position - 2, is_start & (position > 1), 0) + (position > 0)
    tl.store(starts + group_index, position, is_start)
    tl.store(rows + group_index, key, is_start & real)
    tl.store(count + tl.full((IDS,), 0, tl.int32), group_index, is_start & ~real)

    bag = tl.load(order + position, real, 0)
    if bag_of_id is not None:
        bag = tl.load(bag_of_id + bag, real, 0)
    tl.store(bags + position, bag, position < ids)
