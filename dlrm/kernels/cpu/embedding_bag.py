"""The forward pass of `nn.EmbeddingBag`: checks ids, maps them to rows, and sums each bag."""

import torch
from torch import Tensor

from dlrm.kernels.cpu.buffers import empty
from dlrm.kernels.cpu.launch import Kernel, Pointer, Status, inlined, run_or_record, thread_range
from dlrm.kernels.cpu.simd import (
    Vector,
    fma,
    load,
    prefetch,
    prefetch_to_write,
    splat,
    store,
    width_of,
)

_NO_OFFSETS = empty(0, dtype=torch.int64)
"""A null int64 pointer: None would be typed as fp32 and compile a second variant."""

_ERRORS = {1: "offsets must rise, and stay within the ids", 2: "an id lies outside its table"}

_WRITE_AHEAD = 512
"""How many values ahead to prefetch the sums, which are too many to be cached."""

Bag = tuple[Pointer, int, Pointer, int, int, int, int]
"""The arguments of `gather_sum`, from `scales` on."""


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
def _add_columns(sums: Vector, matrix: Pointer, count: int, bag: Bag) -> Vector:
    """Adds up to `count` columns of the bag's rows, as many as `sums` is wide."""
    scales, dim, indices, start, stop, end, ahead = bag
    for k in range(start, stop):
        later = matrix + indices[min(k + ahead, end - 1)] * dim
        for column in range(0, width_of(sums), 16):
            prefetch(later + column)
        prefetch(later + (width_of(sums) - 1))
        values = load(matrix + indices[k] * dim, width_of(sums), count)
        sums = fma(scales[indices[k]], values, sums) if scales else sums + values
    return sums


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
    # Each pass over a bag ends in a branch that the CPU cannot predict, so passes are wide.
    bag, column = (scales, dim, indices, start, stop, end, ahead), 0
    while dim - column >= 64:
        store(total + column, _add_columns(splat(0.0, 64), matrix + column, 64, bag))
        column += 64
    if dim - column >= 32:
        store(total + column, _add_columns(splat(0.0, 32), matrix + column, 32, bag))
        column += 32
    for k in range(column, dim, 16):
        store(total + k, _add_columns(splat(0.0, 16), matrix + k, dim - k, bag), dim - k)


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
                prefetch_to_write(sums + bag * dim + k + _WRITE_AHEAD)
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
