"""Matrix products that skip the left matrix's zeros, of which ReLU makes about half.

The left matrix is first packed into square tiles, with a bit mask of each row's nonzeros. A row of
the result then adds up only those rows of the right matrix that the mask picks, from a panel that
stays in the L1 cache. Tiles with few zeros take a dense product.
"""

import torch
from torch import Tensor

from dlrm.kernels.cpu.buffers import scratch
from dlrm.kernels.cpu.launch import Kernel, Pointer, barrier, inlined, share, threads
from dlrm.kernels.cpu.tiles import add_product_of_four_rows, round_up, transpose
from dlrm.kernels.cpu.vectors import (
    as_longs,
    count_bits,
    fma,
    load,
    lowest_bit,
    nonzero_bits,
    prefetch,
    rectify,
    splat,
    stack_floats,
    store,
    where_positive,
)

_TILE = 64
_AREA = _TILE * _TILE
_EIGHT_ROWS = 8 * _TILE
_PACKED = _AREA + 2 * _TILE + 16
"""The floats in a packed tile: its values, a 64-bit mask per row, and the count of nonzeros."""

_PANEL = 128 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 64
"""A panel's columns fill eight registers, which is what keeps two FMA units busy."""
_STRIP = _PANEL // 4
_PANEL_AREA = _TILE * _PANEL

_BAND = 8
"""The most tiles of rows that share one copy of a panel. Their sums stay in the L2 cache."""
_BAND_AREA = _BAND * _PANEL_AREA


@inlined
def _tiles(count: int) -> int:
    return (count + _TILE - 1) // _TILE


@inlined
def _extent(count: int, tile: int) -> int:
    return min(count - tile * _TILE, _TILE)


@inlined
def _mark_nonzeros(tile: Pointer, rows: int) -> None:
    masks, count = as_longs(tile + _AREA), 0
    for row in range(rows):
        masks[row] = nonzero_bits(load(tile + row * _TILE, _TILE))
        count += count_bits(masks[row])
    masks[_TILE] = count


@inlined
def _pack(
    packed: Pointer,
    flipped: Pointer,
    tile_sums: Pointer,
    matrix: Pointer,
    gate: Pointer,
    rows: int,
    columns: int,
) -> None:
    """Packs `matrix`, and if `flipped` is given also its transpose and each tile's column sums."""
    down, across = _tiles(rows), _tiles(columns)
    first, last = share(down * across)
    while first < last:
        i, left = first // across, first % across
        right, height = min(left + last - first, across), _extent(rows, i)
        first += right - left
        for row in range(round_up(height, 8)):
            for j in range(left, right):
                values = splat(0.0, _TILE)
                if row < height:
                    at, width = (i * _TILE + row) * columns + j * _TILE, _extent(columns, j)
                    values = load(matrix + at, _TILE, width)
                    if gate:
                        values = where_positive(values, load(gate + at, _TILE, width))
                store(packed + (j * down + i) * _PACKED + row * _TILE, values)
        for j in range(left, right):
            tile, width = packed + (j * down + i) * _PACKED, _extent(columns, j)
            _mark_nonzeros(tile, height)
            if flipped:
                flipped_tile = flipped + (i * across + j) * _PACKED
                transpose(flipped_tile, _TILE, tile, _TILE, height, width)
                for row in range(width):
                    for column in range(round_up(height, 8), _TILE, 8):
                        store(flipped_tile + row * _TILE + column, splat(0.0, 8))
                _mark_nonzeros(flipped_tile, width)
                sums = splat(0.0, _TILE)
                for row in range(height):
                    sums += load(tile + row * _TILE, _TILE)
                store(tile_sums + (i * across + j) * _TILE, sums)


@inlined
def _copy_panel(
    panel: Pointer, source: Pointer, stride: int, depth: int, width: int, transposed: bool
) -> None:
    """Fills `depth` rows with `width` values each, and zeros after them."""
    if transposed:
        eight_rows = stack_floats(_EIGHT_ROWS)
        for column in range(_PANEL):
            values = load(source + column * stride, _TILE, depth if column < width else 0)
            store(eight_rows + column % 8 * _TILE, values)
            if column % 8 == 7:
                transpose(panel + (column - 7), _PANEL, eight_rows, _TILE, 8, depth)
    else:
        for k in range(depth):
            store(panel + k * _PANEL, load(source + k * stride, _PANEL, width))


@inlined
def _add_product(
    out: Pointer,
    out_stride: int,
    addend: Pointer,
    addend_stride: int,
    tile: Pointer,
    panel: Pointer,
    height: int,
    depth: int,
    width: int,
    relu: bool,
    upcoming: Pointer,
    stride: int,
) -> None:
    """`out = addend + tile @ panel`, by whichever way is cheaper."""
    masks = as_longs(tile + _AREA)
    if depth and 1.4 * masks[_TILE] * _PANEL < height * depth * round_up(width, _STRIP):
        for row in range(height):
            sums, mask = load(addend + row * addend_stride, _PANEL), masks[row]
            if stride:
                for line in range(0, _TILE, 16):
                    prefetch(upcoming + row * stride + line)
            while mask:
                k = lowest_bit(mask)
                sums = fma(tile[row * _TILE + k], load(panel + k * _PANEL, _PANEL), sums)
                mask &= mask - 1
            store(out + row * out_stride, rectify(sums) if relu else sums, width)
        return
    for row in range(0, height, 4):
        for column in range(0, width, _STRIP):
            if stride:
                for line in range(4):
                    prefetch(upcoming + (row + line) * stride + column)
            start = addend + row * addend_stride + column
            strips = (
                load(start, _STRIP),
                load(start + addend_stride, _STRIP),
                load(start + 2 * addend_stride, _STRIP),
                load(start + 3 * addend_stride, _STRIP),
            )
            left, right = tile + row * _TILE, panel + column
            strips = add_product_of_four_rows(strips, left, _TILE, right, _PANEL, depth)
            for below in range(4):
                if row + below < height:
                    strip = rectify(strips[below]) if relu else strips[below]
                    store(out + (row + below) * out_stride + column, strip, width - column)


@inlined
def _multiply(
    out: Pointer,
    packed: Pointer,
    right: Pointer,
    transposed: bool,
    bias: Pointer,
    relu: bool,
    rows: int,
    depth: int,
    columns: int,
) -> None:
    """Threads share out blocks of the result, each a band of rows by a panel of columns."""
    panel, band_sums = stack_floats(_PANEL_AREA), stack_floats(_BAND_AREA)
    biases = stack_floats(_PANEL)
    down, deep, panels = _tiles(rows), max(_tiles(depth), 1), (columns + _PANEL - 1) // _PANEL
    bands = (down + _BAND - 1) // _BAND
    while bands < down and bands * panels % threads() and bands * panels < 8 * threads():
        bands += 1
    first, last = share(bands * panels)
    for block in range(first, last):
        band, column = block // panels, block % panels * _PANEL
        top, bottom = down * band // bands, down * (band + 1) // bands
        width = min(columns - column, _PANEL)
        store(biases, load(bias + column, _PANEL, width) if bias else splat(0.0, _PANEL))
        for k in range(deep):
            length, is_last = _extent(depth, k), k == deep - 1
            corner = column * depth + k * _TILE if transposed else k * _TILE * columns + column
            stride = depth if transposed else columns
            _copy_panel(panel, right + corner, stride, length, width, transposed)
            for i in range(top, bottom):
                sums = band_sums + (i - top) * _PANEL_AREA
                _add_product(
                    out + i * _TILE * columns + column if is_last else sums,
                    columns if is_last else _PANEL,
                    sums if k else biases,
                    _PANEL if k else 0,
                    packed + (k * down + i) * _PACKED,
                    panel,
                    _extent(rows, i),
                    length,
                    width if is_last else round_up(width, _STRIP),
                    relu if is_last else False,
                    right + corner + (_TILE if transposed else _TILE * columns),
                    stride if i == bottom - 1 and not is_last else 0,
                )


@Kernel
def _products(
    memory: Pointer,
    left: Pointer,
    gate: Pointer,
    rows: int,
    depth: int,
    columns: int,
    out: Pointer,
    right: Pointer,
    transposed: bool,
    bias: Pointer,
    relu: bool,
    flipped_out: Pointer,
    flipped_right: Pointer,
    column_sums: Pointer,
) -> None:
    down, across = _tiles(rows), _tiles(depth)
    flipped, tile_sums = memory + down * across * _PACKED, memory + 2 * down * across * _PACKED
    _pack(memory, flipped if flipped_out else flipped_out, tile_sums, left, gate, rows, depth)
    barrier()
    first, last = share(across if column_sums else 0)
    for j in range(first, last):
        sums = splat(0.0, _TILE)
        for i in range(down):
            sums += load(tile_sums + (i * across + j) * _TILE, _TILE)
        store(column_sums + j * _TILE, sums, _extent(depth, j))
    for _ in range(2):
        if out:
            _multiply(out, memory, right, transposed, bias, relu, rows, depth, columns)
        out, memory, right, rows, depth = flipped_out, flipped, flipped_right, depth, rows


def _memory(rows: int, depth: int, copies: int) -> Tensor:
    return scratch(-(-rows // _TILE) * -(-depth // _TILE) * copies * (_PACKED + _TILE))


def forward(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> None:
    """`y = x @ weight.T + bias`, then ReLU if asked."""
    (rows, depth), columns = x.shape, weight.shape[0]
    _products(
        rows * depth * columns // 32,
        *(_memory(rows, depth, 1), x, None, rows, depth, columns),
        *(y, weight, True, bias, relu),
        *(None, None, None),
    )


def backward(
    x_grad: Tensor | None,
    weight_grad: Tensor,
    bias_grad: Tensor | None,
    grad: Tensor,
    gate: Tensor | None,
    x: Tensor,
    weight: Tensor,
) -> None:
    """With `g` as `grad` where `gate` is positive: `g @ weight`, `g.T @ x` and `g.sum(0)`."""
    (rows, depth), columns = grad.shape, x.shape[1]
    _products(
        rows * depth * columns // 16,
        *(_memory(rows, depth, 2), grad, gate, rows, depth, columns),
        *(x_grad, weight, False, None, False),
        *(weight_grad, x, bias_grad),
    )
