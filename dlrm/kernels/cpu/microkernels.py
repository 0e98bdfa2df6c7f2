"""Register-level transposes and matrix products, for tiles that fit in the L1 cache."""

from typing import Any

from llvmlite import ir

from dlrm.kernels.cpu.launch import Pointer, inlined
from dlrm.kernels.cpu.simd import Vector, fma, load, returns_void, shuffle, simd_intrinsic, width_of

FourRows = tuple[Vector, Vector, Vector, Vector]


@inlined
def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@simd_intrinsic(returns_void)
def _transpose_eight(builder: Any, out: Any, out_stride: Any, source: Any, stride: Any) -> None:
    def at(pointer: Any, stride: Any, row: int, column: int, width: int) -> Any:
        start = builder.add(builder.mul(stride, stride.type(row)), stride.type(column))
        vector = ir.VectorType(ir.FloatType(), width)
        return builder.bitcast(builder.gep(pointer, [start]), vector.as_pointer())

    # Loads pair row `r` with row `r + 4`, so that no shuffle crosses a 128-bit lane.
    for column in 0, 4:
        halves = [builder.load(at(source, stride, row, column, 4), align=1) for row in range(8)]
        rows = [shuffle(builder, halves[row], halves[row + 4], [*range(8)]) for row in range(4)]
        for _ in range(2):
            rows = [
                shuffle(builder, rows[row], rows[row + 2], [lane + half for lane in _INTERLEAVE])
                for row in (0, 1)
                for half in (0, 2)
            ]
        for row, values in enumerate(rows):
            builder.store(values, at(out, out_stride, column + row, 0, 8), align=1)


_INTERLEAVE = 0, 8, 1, 9, 4, 12, 5, 13


@inlined
def transpose(
    out: Pointer, out_stride: int, source: Pointer, stride: int, rows: int, columns: int
) -> None:
    """Works in blocks of 8 by 8, so both matrices must be padded to them."""
    for row in range(0, rows, 8):
        for column in range(0, columns, 8):
            block = source + row * stride + column
            _transpose_eight(out + column * out_stride + row, out_stride, block, stride)


@inlined
def add_outer_product(sums: FourRows, left: Pointer, stride: int, right: Pointer) -> FourRows:
    strip = load(right, width_of(sums[0]))
    return (
        fma(left[0], strip, sums[0]),
        fma(left[stride], strip, sums[1]),
        fma(left[2 * stride], strip, sums[2]),
        fma(left[3 * stride], strip, sums[3]),
    )


@inlined
def matmul_add_four_rows(
    sums: FourRows,
    left: Pointer,
    left_stride: int,
    right: Pointer,
    right_stride: int,
    depth: int,
    step: int = 1,
) -> FourRows:
    """`sums` [4, width] plus `left` [4, depth] times `right` [depth, width], in registers."""
    unrolled = depth & ~3
    for first in range(0, unrolled, 4):
        for n in range(4):
            k = first + n
            sums = add_outer_product(sums, left + k * step, left_stride, right + k * right_stride)
    for k in range(unrolled, depth):
        sums = add_outer_product(sums, left + k * step, left_stride, right + k * right_stride)
    return sums
