"""Blocks of dot products between rows, in registers."""

import itertools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from dlrm.kernels.cpu.simd import VectorType, fmuladd, shuffle, simd_intrinsic
from dlrm.kernels.instructions import HAS_AVX512

BLOCK_ROWS, BLOCK_COLUMNS = 4, 4 if HAS_AVX512 else 2
"""A block's sums take half of the registers, and in the end the lanes of one."""

_LANES = BLOCK_ROWS * BLOCK_COLUMNS
_FLOATS = ir.VectorType(ir.FloatType(), _LANES)


def _sum_each(builder: Any, vectors: list[Any]) -> Any:
    """The sums of `_LANES` vectors, as one. Each round adds neighbours and halves the vectors."""
    while len(vectors) > 1:
        if len(vectors) > _LANES // 4:  # Within groups of four lanes, where shuffles are cheapest.
            gap = 1
            lanes = [k + side for k in range(0, _LANES, 4) for side in (0, 2, _LANES, _LANES + 2)]
        else:
            gap = 4
            lanes = [k + lane for k in range(0, 2 * _LANES, 8) for lane in range(4)]
        neighbours = [lane + gap for lane in lanes]
        vectors = [
            builder.fadd(shuffle(builder, *two, lanes), shuffle(builder, *two, neighbours))
            for two in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


@simd_intrinsic(lambda *_: types.UniTuple(VectorType(BLOCK_COLUMNS), BLOCK_ROWS))
def dot_block(builder: Any, left: Any, right: Any, width: Any) -> Any:
    """`left` [BLOCK_ROWS, width] times the transpose of `right` [BLOCK_COLUMNS, width].

    `width` is a multiple of 16.
    """
    index = width.type

    def load_rows(matrix: Any, count: int, column: Any) -> list[Any]:
        starts = (builder.add(builder.mul(width, index(row)), column) for row in range(count))
        rows = (builder.bitcast(builder.gep(matrix, [k]), _FLOATS.as_pointer()) for k in starts)
        return [builder.load(row, align=1) for row in rows]

    slots = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in range(_LANES)]
    with cgutils.for_range_slice(builder, index(0), width, index(_LANES)) as (column, _):
        rows = load_rows(left, BLOCK_ROWS, column), load_rows(right, BLOCK_COLUMNS, column)
        for slot, (one, other) in zip(slots, itertools.product(*rows), strict=True):
            builder.store(fmuladd(builder, one, other, builder.load(slot)), slot)
    dots = _sum_each(builder, [builder.load(slot) for slot in slots])
    lanes = (range(k, k + BLOCK_COLUMNS) for k in range(0, _LANES, BLOCK_COLUMNS))
    return cgutils.pack_array(builder, [shuffle(builder, dots, dots, [*row]) for row in lanes])
