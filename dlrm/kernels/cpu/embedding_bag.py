"""The forward pass of `nn.EmbeddingBag`: checks ids, maps them to rows, and sums each bag."""

import torch
from torch import Tensor

from dlrm.kernels.cpu.buffers import empty
from dlrm.kernels.cpu.launch import Kernel, Pointer, Status, inlined, run_or_record, thread_range
from dlrm.kernels.cpu.simd import fma, load, prefetch, prefetch_to_write, splat, store

_NO_OFFSETS = empty(0, dtype=torch.int64)
"""A null int64 pointer: None would be typed as fp32 and compile a second variant."""

_ERRORS = {1: "offsets must rise, and stay within the ids", 2: "an id lies outside its table"}


def bag_layout(ids: Tensor, offsets: Tensor | None) -> tuple[Tensor, int]:
    """The offsets to give a kernel, and the number of bags."""
    if offsets is None:
        return _NO_OFFSETS, ids.numel()
    return offsets.contiguous(), offsets.numel() - 1


@inlined
def bag_start(offsets: Pointer, bag: int) -> int:
    return offsets[bag] if offsets else bag


@inlined
def prefetch_distance(dim: int) -> int:
    """How many rows ahead to prefetch. Most are cached, so it takes many to keep memory busy."""
    return 8 + 8192 // max(dim, 48)


@inlined
def _prefetch_part(values: Pointer, count: int) -> None:
    for column in range(0, count, 16):
        prefetch(values + column)
    prefetch(values + (count - 1))


@inlined
def gather_sum(
    total: Pointer,
    matrix: Pointer,
    scales: Pointer,
    dim: int,
    indices: Pointer,
    start: int,
    stop: int,
    end: int,
    ahead: int,
) -> None:
    """Writes the sum of the rows `indices[start:stop]`. Prefetches later ones, up to `end`."""
    # Four cache lines at a time where the row is that wide, then one at a time.
    wide_columns = dim // 64 * 64
    for column in range(0, wide_columns, 64):
        wide = splat(0.0, 64)
        for k in range(start, stop):
            _prefetch_part(matrix + indices[min(k + ahead, end - 1)] * dim + column, 64)
            values = load(matrix + indices[k] * dim + column, 64)
            wide = fma(scales[indices[k]], values, wide) if scales else wide + values
        store(total + column, wide)
    for column in range(wide_columns, dim, 16):
        narrow = splat(0.0, 16)
        for k in range(start, stop):
            _prefetch_part(matrix + indices[min(k + ahead, end - 1)] * dim + column, 16)
            some = load(matrix + indices[k] * dim + column, 16, dim - column)
            narrow = fma(scales[indices[k]], some, narrow) if scales else narrow + some
        store(total + column, narrow, dim - column)


@Kernel
def _locate(
    rows: Pointer,
    status: Pointer,
    ids: Pointer,
    count: int,
    offsets: Pointer,
    bags: int,
    table_starts: Pointer,
    tables: int,
) -> None:
    if not 0 <= bag_start(offsets, 0) <= bag_start(offsets, bags) <= count:
        status[0] = 1
    first, last = thread_range(bags)
    table = first % max(tables, 1)
    for bag in range(first, last):
        start, stop = bag_start(offsets, bag), bag_start(offsets, bag + 1)
        if not 0 <= start <= stop <= count:
            status[0] = 1
            return
        first_row, outside = table_starts[table], False
        size = table_starts[table + 1] - first_row
        for k in range(start, stop):
            outside |= (ids[k] < 0) | (ids[k] >= size)
            rows[k] = first_row + ids[k]
        if outside:
            status[0] = 2
        table = table + 1 if table + 1 < tables else 0


def locate(ids: Tensor, offsets: Tensor | None, table_starts: Tensor) -> Tensor:
    count, tables = ids.numel(), table_starts.numel() - 1
    offsets, bags = bag_layout(ids, offsets)
    if bags < 0 or (bags and not tables):
        raise IndexError("the bags do not match the tables")
    rows, status = empty(count, dtype=torch.int64), Status()
    _locate(count, rows, status, ids.contiguous(), count, offsets, bags, table_starts, tables)

    def check() -> None:
        code, status.value = status.value, 0
        if code:
            raise IndexError(_ERRORS[code])

    run_or_record(check)
    return rows


@Kernel
def _lookup(
    sums: Pointer,
    weight: Pointer,
    scales: Pointer,
    dim: int,
    rows: Pointer,
    offsets: Pointer,
    bags: int,
) -> None:
    first, last = thread_range(bags)
    end, ahead = bag_start(offsets, last), prefetch_distance(dim)
    if not offsets and not scales:  # A plain copy, whose short loop keeps more rows in flight.
        for bag in range(first, last):
            row, later = weight + rows[bag] * dim, weight + rows[min(bag + ahead, end - 1)] * dim
            prefetch(later + (dim - 1))
            for k in range(0, dim, 16):
                prefetch(later + k)
                prefetch_to_write(sums + bag * dim + k + 512)
                store(sums + bag * dim + k, load(row + k, 16, dim - k), dim - k)
        return
    for bag in range(first, last):
        start, stop = bag_start(offsets, bag), bag_start(offsets, bag + 1)
        gather_sum(sums + bag * dim, weight, scales, dim, rows, start, stop, end, ahead)


def lookup(
    weight: Tensor, scales: Tensor | None, rows: Tensor, offsets: Tensor | None, dtype: torch.dtype
) -> Tensor:
    offsets, bags = bag_layout(rows, offsets)
    dim = weight.shape[1]
    sums = empty(bags, dim, dtype=dtype)
    _lookup(rows.numel() * dim // 2, sums, weight, scales, dim, rows.contiguous(), offsets, bags)
    return sums
