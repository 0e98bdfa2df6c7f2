"""Matrix products that skip the left matrix's zeros, of which ReLU makes at least half.

The left matrix is first compressed in square tiles. A row of a tile then adds up only those rows of
the right matrix that its nonzeros pick, from a panel that stays in the L1 cache.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from dlrm.kernels.cpu.buffers import empty
from dlrm.kernels.cpu.launch import Kernel, Pointer, inlined, share, threads
from dlrm.kernels.cpu.tiles import STRIP, multiply_four_rows, round_up, transpose
from dlrm.kernels.cpu.vectors import (
    as_bytes,
    call_llvm,
    fma,
    load,
    operation,
    prefetch,
    rectify,
    splat,
    stack_floats,
    store,
    where_positive,
)

TILE = 64
_AREA = TILE * TILE
_BAND = 8
"""The most tiles of rows that share one copy of a panel."""
_BAND_AREA = _BAND * _AREA

# A compressed tile is its nonzeros row by row, then as bytes their columns, each row's count, and
# whether the tile was so full that its values were left as they are.
_COLUMNS = 4 * _AREA
_COUNTS = _COLUMNS + _AREA
_IS_DENSE = _COUNTS + TILE
_RECORD = _IS_DENSE // 4 + 16

_SET_BITS = np.array(
    [sorted(range(8), key=lambda bit: not byte >> bit & 1) for byte in range(256)], np.uint8
)


@operation(lambda *_: types.int64)
def _append_nonzeros(builder: Any, values: Any, columns: Any, eight: Any, first: Any) -> Any:
    """Writes the nonzeros among `eight` values and their columns, and returns how many they are."""
    byte, long = ir.IntType(8), ir.IntType(64)
    bytes_ = ir.VectorType(byte, 8)
    nonzero = builder.fcmp_unordered("!=", eight, eight.type(None))
    mask = builder.zext(builder.bitcast(nonzero, byte), long)
    table = ir.ArrayType(long, 256)(_SET_BITS.view(np.int64).ravel().tolist())
    table = cgutils.global_constant(builder, builder.module.get_unique_name("set_bits"), table)
    lanes = builder.load(builder.gep(table, [long(0), mask]))
    picks = builder.zext(builder.bitcast(lanes, bytes_), ir.VectorType(ir.IntType(32), 8))
    packed = eight
    for lane in map(long, range(8)):
        picked = builder.extract_element(eight, builder.extract_element(picks, lane))
        packed = builder.insert_element(packed, picked, lane)
    builder.store(packed, builder.bitcast(values, eight.type.as_pointer()), align=1)
    lanes = builder.add(lanes, builder.mul(first, long(0x0101010101010101)))
    builder.store(lanes, builder.bitcast(columns, long.as_pointer()), align=1)
    return builder.ctpop(mask)


@inlined
def _tiles(count: int) -> int:
    return (count + TILE - 1) // TILE


@inlined
def _copy_tile(tile: Pointer, source: Pointer, stride: int, rows: int, columns: int) -> None:
    """Pads with zeros, to whole rows and to a multiple of 8 rows."""
    for row in range(round_up(rows, 8)):
        values = splat(0.0, TILE)
        if row < rows:
            values = load(source + row * stride, TILE, columns)
        store(tile + row * TILE, values)


@inlined
def _compress_tile(record: Pointer, tile: Pointer, rows: int, columns: int) -> None:
    places, count = as_bytes(record), 0
    for row in range(rows):
        before = count
        for column in range(0, columns, 8):
            eight = load(tile + row * TILE + column, 8)
            count += _append_nonzeros(record + count, places + _COLUMNS + count, eight, column)
        places[_COUNTS + row] = count - before
    places[_IS_DENSE] = count > 0.8 * rows * columns
    if places[_IS_DENSE]:
        for row in range(round_up(rows, 4)):
            store(record + row * TILE, load(tile + row * TILE, TILE))


@Kernel
def _compress(
    by_row: Pointer,
    by_column: Pointer,
    column_sums: Pointer,
    matrix: Pointer,
    gate: Pointer,
    rows: int,
    columns: int,
) -> None:
    tile, flipped = stack_floats(_AREA), stack_floats(_AREA)
    down, across = _tiles(rows), _tiles(columns)
    first, last = share(down * across)
    for number in range(first, last):
        i, j = number // across, number % across
        height, width = min(rows - i * TILE, TILE), min(columns - j * TILE, TILE)
        corner = (i * columns + j) * TILE
        _copy_tile(tile, matrix + corner, columns, height, width)
        if gate:
            for row in range(height):
                gates = load(gate + corner + row * columns, TILE, width)
                store(tile + row * TILE, where_positive(load(tile + row * TILE, TILE), gates))
        if column_sums:
            sums = splat(0.0, TILE)
            for row in range(height):
                sums += load(tile + row * TILE, TILE)
            store(column_sums + i * columns + j * TILE, sums, width)
        if by_row:
            _compress_tile(by_row + (j * down + i) * _RECORD, tile, height, width)
        if by_column:
            transpose(flipped, TILE, tile, TILE, height, width)
            _compress_tile(by_column + (i * across + j) * _RECORD, flipped, width, height)


@inlined
def _add_sparse(sums: Pointer, record: Pointer, panel: Pointer, rows: int) -> None:
    places, end = as_bytes(record), 0
    for row in range(rows):
        start, end = end, end + places[_COUNTS + row]
        total = load(sums + row * TILE, TILE)
        for k in range(start, end):
            total = fma(record[k], load(panel + places[_COLUMNS + k] * TILE, TILE), total)
        store(sums + row * TILE, total)


@inlined
def _add_dense(
    sums: Pointer, tile: Pointer, panel: Pointer, rows: int, depth: int, columns: int
) -> None:
    for row in range(0, rows, 4):
        for column in range(0, columns, STRIP):
            strips = multiply_four_rows(tile + row * TILE, TILE, panel + column, TILE, depth)
            for below in range(4):
                strip = sums + (row + below) * TILE + column
                store(strip, load(strip, STRIP) + strips[below])


@Kernel
def _multiply(
    out: Pointer,
    left: Pointer,
    right: Pointer,
    bias: Pointer,
    rows: int,
    depth: int,
    columns: int,
    transposed: bool,
    relu: bool,
) -> None:
    panel, tile, band_sums = stack_floats(_AREA), stack_floats(_AREA), stack_floats(_BAND_AREA)
    down, across, deep = _tiles(rows), _tiles(columns), max(_tiles(depth), 1)
    bands = (down + _BAND - 1) // _BAND
    while bands < down and bands * across % threads() and bands * across < 4 * threads():
        bands += 1
    first, last = share(bands * across)
    for number in range(first, last):
        band, column = number // across, number % across * TILE
        top, bottom = down * band // bands, down * (band + 1) // bands
        width = min(columns - column, TILE)
        start = load(bias + column, TILE, width) if bias else splat(0.0, TILE)
        for k in range(deep):
            length = min(depth - k * TILE, TILE)
            if transposed:
                _copy_tile(tile, right + column * depth + k * TILE, depth, width, length)
                transpose(panel, TILE, tile, TILE, width, length)
            else:
                _copy_tile(panel, right + k * TILE * columns + column, columns, length, width)
            for i in range(top, bottom):
                sums, record = band_sums + (i - top) * _AREA, left + (k * down + i) * _RECORD
                height = min(rows - i * TILE, TILE)
                if k == 0:
                    for row in range(TILE):
                        store(sums + row * TILE, start)
                if length and as_bytes(record)[_IS_DENSE]:
                    _add_dense(sums, record, panel, height, length, width)
                elif length:
                    _add_sparse(sums, record, panel, height)
                if k == deep - 1:
                    for row in range(height):
                        total = load(sums + row * TILE, TILE)
                        at = out + (i * TILE + row) * columns + column
                        store(at, rectify(total) if relu else total, width)


def compressed(rows: int, columns: int) -> Tensor:
    return empty(-(-rows // TILE), -(-columns // TILE), _RECORD)
