"""A GEMM that skips the left matrix's zeros, of which ReLU makes about half.

The left matrix is first packed into square tiles, with a bit mask of each row's nonzeros. A row of
the result then adds up only those rows of the right matrix that the mask picks, from a panel that
stays in the L1 cache. Tiles with few zeros take a dense product. With a mask of each column too,
the same tiles serve as the transpose.
"""

from llvmlite import binding
from torch import Tensor

from dlrm.kernels.cpu.buffers import scratch
from dlrm.kernels.cpu.launch import Kernel, Pointer, barrier, inlined, thread_count, thread_range
from dlrm.kernels.cpu.microkernels import matmul_add_four_rows, round_up, transpose
from dlrm.kernels.cpu.simd import (
    Vector,
    as_int64,
    fma,
    load,
    nonzero_bits,
    null,
    popcount,
    prefetch,
    relu_lanes,
    splat,
    stack_alloc,
    store,
    trailing_zeros,
    where_positive,
    which_have,
    width_of,
)
from dlrm.kernels.instructions import HAS_AVX512

_TILE = 64
_TILE_AREA = _TILE * _TILE
_EIGHT_ROWS = 8 * _TILE
_MASKS = 2 * _TILE + 16
"""The floats that hold a 64-bit mask for each row or column, and how many values they pick."""
_PACKED_SIZE = _TILE_AREA + 2 * _MASKS
"""A packed tile: its values, its rows' masks and its columns'."""

_PANEL = 128 if HAS_AVX512 else 64
"""A panel's columns fill eight registers, which is what keeps two FMA units busy."""
_STRIP = _PANEL // 4
_WIDE_STRIP = 2 * _STRIP if HAS_AVX512 else _STRIP
"""The dense loop's columns. Four rows of them fill half of the registers."""
_PANEL_AREA = _TILE * _PANEL

_IS_BOUND_BY_LOADS = HAS_AVX512 and not binding.get_host_cpu_features().get("sse4a")
"""Intel's cores multiply two such vectors a cycle, but load about one. Only AMD's have SSE4a."""
_GROUP = 2 if _IS_BOUND_BY_LOADS else 1
"""How many rows share a mask, and so each load from the panel. Sharing skips fewer zeros."""
_SPARSE_COST = 1.15 if _IS_BOUND_BY_LOADS else 1.4
"""The time of a product that a mask picks, where one in the dense loop takes 1."""

_BAND = 8
"""How many row tiles at most share one copy of a panel, so that their sums fit in L2."""
_BAND_AREA = _BAND * _PANEL_AREA

Left = tuple[Pointer, int, int, int]
"""A packed tile, its steps by row and by `k`, which a transpose swaps, and its depth."""
Result = tuple[Pointer, int, Pointer, int, int, int, bool]
"""`out` and its stride, `addend` and its stride, their height and width, and whether to ReLU."""
Upcoming = tuple[Pointer, Pointer, int, int]
"""What to prefetch: a packed tile or null, and in the right matrix a panel's corner, its stride or
0 for none, and its tiles' distance."""


@inlined
def _tile_count(count: int) -> int:
    return (count + _TILE - 1) // _TILE


@inlined
def _tile_size(count: int, tile: int) -> int:
    return min(count - tile * _TILE, _TILE)


@inlined
def _mark_nonzeros(tile: Pointer, height: int, columns: int) -> None:
    """Writes the masks of the rows, and of so many columns. A group's is at its first."""
    masks, count = as_int64(tile + _TILE_AREA), 0
    for row in range(_TILE):
        masks[row] = nonzero_bits(load(tile + row * _TILE, _TILE)) if row < height else 0
    column_masks = as_int64(tile + _TILE_AREA + _MASKS)
    for column in range(0, columns, _GROUP):
        column_masks[column] = which_have(masks, (1 << _GROUP) - 1 << column)
        count += _GROUP * popcount(column_masks[column])
    column_masks[_TILE], count = count, 0
    for row in range(0, height, _GROUP):
        masks[row] |= masks[row + _GROUP - 1]
        count += _GROUP * popcount(masks[row])
    masks[_TILE] = count


@inlined
def _pack(
    packed: Pointer,
    tile_sums: Pointer,
    matrix: Pointer,
    relu_output: Pointer,
    rows: int,
    columns: int,
) -> None:
    """Packs `matrix` [rows, columns] into tiles, zeroed where `relu_output` is not positive.

    If `tile_sums` is given, also marks and sums each tile's columns.
    """
    row_tiles, column_tiles = _tile_count(rows), _tile_count(columns)
    first, last = thread_range(row_tiles * column_tiles)
    while first < last:
        i, left = first // column_tiles, first % column_tiles
        right, height = min(left + last - first, column_tiles), _tile_size(rows, i)
        first += right - left
        for row in range(round_up(height, 4)):
            for j in range(left, right):
                values = splat(0.0, _TILE)
                if row < height:
                    at, width = (i * _TILE + row) * columns + j * _TILE, _tile_size(columns, j)
                    values = load(matrix + at, _TILE, width)
                    if relu_output:
                        values = where_positive(values, load(relu_output + at, _TILE, width))
                store(packed + (j * row_tiles + i) * _PACKED_SIZE + row * _TILE, values)
        for j in range(left, right):
            tile = packed + (j * row_tiles + i) * _PACKED_SIZE
            _mark_nonzeros(tile, height, _tile_size(columns, j) if tile_sums else 0)
            if tile_sums:
                sums = splat(0.0, _TILE)
                for row in range(height):
                    sums += load(tile + row * _TILE, _TILE)
                store(tile_sums + (i * column_tiles + j) * _TILE, sums)


@inlined
def _copy_panel(
    panel: Pointer, source: Pointer, stride: int, depth: int, width: int, right_transposed: bool
) -> None:
    """Fills `depth` rows with `width` values each, and zeros after them."""
    if right_transposed:
        eight_rows = stack_alloc(_EIGHT_ROWS)
        for column in range(_PANEL):
            values = load(source + column * stride, _TILE, depth if column < width else 0)
            store(eight_rows + column % 8 * _TILE, values)
            if column % 8 == 7:
                transpose(panel + (column - 7), _PANEL, eight_rows, _TILE, 8, depth)
    else:
        for k in range(depth):
            store(panel + k * _PANEL, load(source + k * stride, _PANEL, width))


@inlined
def _prefetch_row(upcoming: Upcoming, row: int) -> None:
    tile, corner, stride, between_tiles = upcoming
    for line in range(0, _TILE, 16):
        if tile:
            prefetch(tile + row * _TILE + line)
        if stride:
            for half in range(_PANEL // _TILE):
                prefetch(corner + half * between_tiles + row * stride + line)


@inlined
def _dense_strip(
    like: Vector, result: Result, left: Left, panel: Pointer, row: int, column: int
) -> int:
    """Four rows of the result, as many columns as `like` has. Returns the next column."""
    out, out_stride, addend, stride, height, width, relu = result
    (tile, row_step, k_step, depth), start = left, addend + row * stride + column
    strips = (
        load(start, width_of(like)),
        load(start + stride, width_of(like)),
        load(start + 2 * stride, width_of(like)),
        load(start + 3 * stride, width_of(like)),
    )
    rows, right = tile + row * row_step, panel + column
    strips = matmul_add_four_rows(strips, rows, row_step, right, _PANEL, depth, k_step)
    for r in range(4):
        if row + r < height:
            strip = relu_lanes(strips[r]) if relu else strips[r]
            store(out + (row + r) * out_stride + column, strip, width - column)
    return column + width_of(like)


@inlined
def _matmul_add_tile(
    result: Result, tile: Pointer, transposed: bool, panel: Pointer, depth: int, upcoming: Upcoming
) -> None:
    """`out = addend + tile @ panel`: by the masks, unless a dense product is cheaper."""
    out, out_stride, addend, addend_stride, height, width, relu = result
    masks = as_int64(tile + _TILE_AREA + _MASKS * transposed)
    row_step, k_step = (1, _TILE) if transposed else (_TILE, 1)
    left = tile, row_step, k_step, depth
    if depth and _SPARSE_COST * masks[_TILE] * _PANEL < height * depth * round_up(width, _STRIP):
        for row in range(0, height, _GROUP):
            sums, mask = load(addend + row * addend_stride, _PANEL), masks[row]
            more = load(addend + (row + _GROUP - 1) * addend_stride, _PANEL)
            for r in range(_GROUP):
                _prefetch_row(upcoming, row + r)
            while mask:
                k = trailing_zeros(mask)
                values = load(panel + k * _PANEL, _PANEL)
                sums = fma(tile[row * row_step + k * k_step], values, sums)
                if _GROUP == 2:
                    more = fma(tile[(row + 1) * row_step + k * k_step], values, more)
                mask &= mask - 1
            store(out + row * out_stride, relu_lanes(sums) if relu else sums, width)
            if _GROUP == 2 and row + 1 < height:
                store(out + (row + 1) * out_stride, relu_lanes(more) if relu else more, width)
        return
    for row in range(0, height, 4):
        for r in range(4):
            _prefetch_row(upcoming, row + r)
        column = 0
        while width - column > _WIDE_STRIP - _STRIP:
            column = _dense_strip(splat(0.0, _WIDE_STRIP), result, left, panel, row, column)
        if _WIDE_STRIP > _STRIP and column < width:
            _dense_strip(splat(0.0, _STRIP), result, left, panel, row, column)


@inlined
def _matmul_packed(
    out: Pointer,
    packed: Pointer,
    transposed: bool,
    right: Pointer,
    right_transposed: bool,
    bias: Pointer,
    relu: bool,
    rows: int,
    depth: int,
    columns: int,
) -> None:
    """`out` [rows, columns] = `packed` [rows, depth] @ `right` [depth, columns] + `bias`.

    If `transposed`, it was packed as [depth, rows]. Each thread takes whole blocks of `out`: a band
    of rows by a panel of columns.
    """
    panel, band_sums = stack_alloc(_PANEL_AREA), stack_alloc(_BAND_AREA)
    biases = stack_alloc(_PANEL)
    row_tiles, depth_tiles = _tile_count(rows), max(_tile_count(depth), 1)
    bands, panels = (row_tiles + _BAND - 1) // _BAND, (columns + _PANEL - 1) // _PANEL
    # Uses more bands until the blocks divide evenly among the threads, or are plenty.
    # A narrow last panel is less work than the others, so then the bands themselves must.
    threads, equal_blocks = thread_count(), 1 if 0 < columns % _PANEL <= _PANEL // 2 else panels
    while bands < row_tiles and bands * equal_blocks % threads and bands * panels < 8 * threads:
        bands += 1
    stride = depth if right_transposed else columns
    down, across = (_TILE, _TILE * stride) if right_transposed else (_TILE * stride, _TILE)
    tile_below, tile_beside = (depth_tiles, 1) if transposed else (1, row_tiles)
    first, last = thread_range(bands * panels)
    for block in range(first, last):
        band, column = block // panels, block % panels * _PANEL
        top, bottom = row_tiles * band // bands, row_tiles * (band + 1) // bands
        width = min(columns - column, _PANEL)
        store(biases, load(bias + column, _PANEL, width) if bias else splat(0.0, _PANEL))
        for k in range(depth_tiles):
            length, is_last = _tile_size(depth, k), k == depth_tiles - 1
            corner = k * down + column // _TILE * across
            _copy_panel(panel, right + corner, stride, length, width, right_transposed)
            for i in range(top, bottom):
                sums, is_bottom = band_sums + (i - top) * _PANEL_AREA, i == bottom - 1
                result = (
                    out + i * _TILE * columns + column if is_last else sums,
                    columns if is_last else _PANEL,
                    sums if k else biases,
                    _PANEL if k else 0,
                    _tile_size(rows, i),
                    width if is_last else round_up(width, _STRIP),
                    relu if is_last else False,
                )
                tile = packed + (i * tile_below + k * tile_beside) * _PACKED_SIZE
                later = (top - i) * tile_below + tile_beside if is_bottom else tile_below
                upcoming = (
                    tile + later * _PACKED_SIZE if transposed else null(),
                    right + corner + down,
                    stride if is_bottom and not is_last else 0,
                    across,
                )
                _matmul_add_tile(result, tile, transposed, panel, length, upcoming)


@Kernel
def _gemm(
    packed: Pointer,
    left: Pointer,
    relu_output: Pointer,
    rows: int,
    depth: int,
    columns: int,
    out: Pointer,
    right: Pointer,
    right_transposed: bool,
    bias: Pointer,
    relu: bool,
    weight_grad: Pointer,
    x: Pointer,
    bias_grad: Pointer,
) -> None:
    """`out = left @ right + bias`, `weight_grad = left.T @ x` and `bias_grad = left.sum(0)`.

    A null output is skipped. `left` [rows, depth] is packed once for all three.
    """
    row_tiles, column_tiles = _tile_count(rows), _tile_count(depth)
    tile_sums = packed + row_tiles * column_tiles * _PACKED_SIZE if weight_grad else null()
    _pack(packed, tile_sums, left, relu_output, rows, depth)
    barrier()
    first, last = thread_range(column_tiles if bias_grad else 0)
    for j in range(first, last):
        sums = splat(0.0, _TILE)
        for i in range(row_tiles):
            sums += load(tile_sums + (i * column_tiles + j) * _TILE, _TILE)
        store(bias_grad + j * _TILE, sums, _tile_size(depth, j))
    # A loop, so that the large inlined body is compiled once for both products.
    for transposed in range(2):
        if out:
            _matmul_packed(
                out, packed, transposed, right, right_transposed, bias, relu, rows, depth, columns
            )
        out, right, rows, depth = weight_grad, x, depth, rows


def _workspace(rows: int, depth: int) -> Tensor:
    return scratch(-(-rows // _TILE) * -(-depth // _TILE) * (_PACKED_SIZE + _TILE))


def forward(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> None:
    """`y = x @ weight.T + bias`, then ReLU if asked."""
    (rows, depth), columns = x.shape, weight.shape[0]
    _gemm(
        rows * depth * columns // 32,
        *(_workspace(rows, depth), x, None, rows, depth, columns),
        *(y, weight, True, bias, relu),
        *(None, None, None),
    )


def backward(
    x_grad: Tensor | None,
    weight_grad: Tensor,
    bias_grad: Tensor | None,
    grad: Tensor,
    relu_output: Tensor | None,
    x: Tensor,
    weight: Tensor,
) -> None:
    """With `g` as `grad` masked by `relu_output > 0`: `g @ weight`, `g.T @ x` and `g.sum(0)`."""
    (rows, depth), columns = grad.shape, x.shape[1]
    _gemm(
        rows * depth * columns // 16,
        *(_workspace(rows, depth), grad, relu_output, rows, depth, columns),
        *(x_grad, weight, False, None, False),
        *(weight_grad, x, bias_grad),
    )
