"""Explicit SIMD for kernels: fp32 vectors of any fixed width, and pointer arithmetic.

These are generic LLVM vectors. LLVM splits each over as many registers as the CPU needs, so a wide
one is a whole register tile. Widths must be constants.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import templates
from numba.extending import intrinsic, lower_builtin, models, register_model

Vector: TypeAlias = Any

_FLOAT, _BYTE, _INT, _LONG = ir.FloatType(), ir.IntType(8), ir.IntType(32), ir.IntType(64)
_BF16 = ir.IntType(16)
_FLOATS = types.CPointer(types.float32)


class VectorType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"vector{width}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.width))


def simd_intrinsic(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *values)`, which writes LLVM instructions, callable from kernels.

    `result` gives the result's type from the arguments' types. Numbers arrive as int64 or fp32.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values, given = [], cgutils.unpack_tuple(builder, packed[0])
            for arg_type, value in zip(signature.args[0], given, strict=True):
                if isinstance(arg_type, types.IntegerLiteral):
                    value = _LONG(arg_type.literal_value)
                elif isinstance(arg_type, types.Number):
                    wanted = types.float32 if isinstance(arg_type, types.Float) else types.int64
                    value = context.cast(builder, value, arg_type, wanted)
                values.append(value)
            return emit(builder, *values) or context.get_dummy_value()

        def typed(_: Any, *arg_types: Any) -> Any:
            return result(*arg_types)(types.StarArgTuple(arg_types)), generate

        return intrinsic(prefer_literal=True)(typed)

    return define


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    function = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function, name), values)


def shuffle(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_INT, len(lanes))(lanes))


def _broadcast(builder: Any, value: Any, width: int) -> Any:
    lone = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT(0))
    return shuffle(builder, lone, lone, [0] * width)


def fmuladd(builder: Any, factor: Any, values: Any, addend: Any) -> Any:
    name = f"llvm.fmuladd.v{values.type.count}f32"
    return call_llvm(builder, name, values.type, factor, values, addend)


def _first_lanes(builder: Any, count: Any, width: int) -> Any:
    limit = _broadcast(builder, builder.trunc(count, _INT), width)
    return builder.icmp_signed("<", limit.type(list(range(width))), limit)


def _of_width(*arg_types: Any) -> VectorType:
    return VectorType(arg_types[1].literal_value)


def _like_first(*arg_types: Any) -> Any:
    return arg_types[0]


def returns_void(*arg_types: Any) -> Any:
    return types.void


@simd_intrinsic(_of_width)
def splat(builder: Any, value: Any, width: Any) -> Any:
    return _broadcast(builder, value, width.constant)


@simd_intrinsic(_of_width)
def load(builder: Any, pointer: Any, width: Any, count: Any = None) -> Any:
    """`width` values of fp32, bf16 or int8. If only `count` exist, the other lanes are zero."""
    lanes, stored = width.constant, pointer.type.pointee
    vector, floats = ir.VectorType(stored, lanes), ir.VectorType(_FLOAT, lanes)
    pointer = builder.bitcast(pointer, vector.as_pointer())
    slot = cgutils.alloca_once(builder, vector)
    is_whole = builder.icmp_signed(">=", count or width, width)
    with builder.if_else(is_whole, likely=True) as (whole, partial):
        with whole:
            builder.store(builder.load(pointer, align=1), slot)
        with partial:
            name = f"llvm.masked.load.v{lanes}{stored.intrinsic_name}.p0"
            mask = _first_lanes(builder, count or width, lanes)
            builder.store(
                call_llvm(builder, name, vector, pointer, _INT(1), mask, vector(None)), slot
            )
    values = builder.load(slot)
    if stored == _BYTE:
        return builder.sitofp(values, floats)
    if stored == _BF16:
        bits = builder.zext(values, ir.VectorType(_INT, lanes))
        return builder.bitcast(builder.shl(bits, bits.type(16)), floats)
    return values


def _round_to_bf16(builder: Any, values: Any) -> Any:
    """To nearest, ties to even. NaN stays NaN."""
    words = ir.VectorType(_INT, values.type.count)
    bits = builder.bitcast(values, words)
    is_odd = builder.and_(builder.lshr(bits, words(16)), words(1))
    rounded = builder.add(builder.add(bits, words(0x7FFF)), is_odd)
    is_nan = builder.fcmp_unordered("uno", values, values)
    high_half = builder.lshr(builder.select(is_nan, words(0x7FC00000), rounded), words(16))
    return builder.trunc(high_half, ir.VectorType(_BF16, words.count))


@simd_intrinsic(returns_void)
def store(builder: Any, pointer: Any, values: Any, count: Any = None) -> None:
    """Writes `values` as fp32 or bf16, or at most the first `count` of them."""
    lanes, itemsize = values.type.count, 4
    if pointer.type.pointee == _BF16:
        values, itemsize = _round_to_bf16(builder, values), 2
    elif pointer.type.pointee != _FLOAT:
        raise TypeError("the numba kernels compute in fp32 or bf16")
    pointer = builder.bitcast(pointer, values.type.as_pointer())
    count = count or _LONG(lanes)
    with builder.if_else(builder.icmp_signed(">=", count, _LONG(lanes)), True) as (whole, partial):
        with whole:
            builder.store(values, pointer, align=1)
        with partial:
            # Masked stores are several times slower than this on AMD CPUs.
            slot = cgutils.alloca_once(builder, values.type)
            builder.store(values, slot)
            cgutils.raw_memcpy(builder, pointer, slot, count, itemsize)


@simd_intrinsic(lambda *arg_types: arg_types[1])
def fma(builder: Any, factor: Any, values: Any, addend: Any) -> Any:
    """`factor * values + addend`, where `factor` is a vector or a number."""
    lanes = values.type.count
    factor = factor if factor.type == values.type else _broadcast(builder, factor, lanes)
    return fmuladd(builder, factor, values, addend)


@simd_intrinsic(_like_first)
def sqrt(builder: Any, values: Any) -> Any:
    return call_llvm(builder, f"llvm.sqrt.v{values.type.count}f32", values.type, values)


@simd_intrinsic(_like_first)
def relu_lanes(builder: Any, values: Any) -> Any:
    """ReLU, which leaves NaN as it is."""
    zero = values.type(None)
    return builder.select(builder.fcmp_ordered("<", values, zero), zero, values)


@simd_intrinsic(_like_first)
def where_positive(builder: Any, values: Any, condition: Any, otherwise: Any = None) -> Any:
    """`values` where `condition` is positive. Elsewhere `otherwise`, or 0."""
    zero = values.type(None)
    return builder.select(builder.fcmp_ordered(">", condition, zero), values, otherwise or zero)


@simd_intrinsic(_like_first)
def exp(builder: Any, values: Any) -> Any:
    """For values up to 0, within 1e-7 of the result. Below -80 it is 0, and NaN stays NaN.

    LLVM's own would call the C library for each lane.
    """
    floats, words = values.type, ir.VectorType(_INT, values.type.count)
    # Adding this rounds to a whole number, and leaves that number in the lowest bits.
    rounder = floats(1.5 * 2**23)
    rounded = fmuladd(builder, values, floats(1 / math.log(2)), rounder)
    power, rest = builder.fsub(rounded, rounder), values
    for part in 355 / 512, math.log(2) - 355 / 512:  # The first product is exact.
        rest = fmuladd(builder, power, floats(-part), rest)
    series = floats(None)
    for degree in range(7, -1, -1):
        series = fmuladd(builder, series, rest, floats(1 / math.factorial(degree)))
    exponent = builder.shl(builder.add(builder.bitcast(rounded, words), words(127)), words(23))
    result = builder.fmul(series, builder.bitcast(exponent, floats))
    return builder.select(builder.fcmp_ordered("<", values, floats(-80)), floats(None), result)


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _reduce(builder: Any, combine: Callable[..., Any], values: Any) -> Any:
    while half := values.type.count // 2:
        halves = (list(range(start, start + half)) for start in (0, half))
        values = combine(builder, *(shuffle(builder, values, values, lanes) for lanes in halves))
    return builder.extract_element(values, _INT(0))


maximum = simd_intrinsic(_like_first)(_larger)
"""By lane. Where either is NaN, the second."""


@simd_intrinsic(lambda _: types.float32)
def reduce_max(builder: Any, values: Any) -> Any:
    return _reduce(builder, _larger, values)


@simd_intrinsic(lambda _: types.float32)
def reduce_sum(builder: Any, values: Any) -> Any:
    return _reduce(builder, ir.IRBuilder.fadd, values)


def _prefetch(builder: Any, pointer: Any, to_write: int) -> None:
    address = builder.bitcast(pointer, _BYTE.as_pointer())
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, *map(_INT, (to_write, 3, 1)))


@simd_intrinsic(returns_void)
def prefetch(builder: Any, pointer: Any) -> None:
    _prefetch(builder, pointer, to_write=0)


@simd_intrinsic(returns_void)
def prefetch_to_write(builder: Any, pointer: Any) -> None:
    """Also takes the cache line from any other core that has read it."""
    _prefetch(builder, pointer, to_write=1)


@simd_intrinsic(lambda _: _FLOATS)
def stack_alloc(builder: Any, count: Any) -> Any:
    """Uninitialized memory of a constant size on this thread's stack."""
    memory = cgutils.alloca_once(builder, _FLOAT, size=count.constant)
    memory.align = 64
    return memory


@simd_intrinsic(lambda: _FLOATS)
def null(builder: Any) -> Any:
    return _FLOAT.as_pointer()(None)


@simd_intrinsic(lambda _: types.CPointer(types.int64))
def as_int64(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, _LONG.as_pointer())


@simd_intrinsic(lambda _: types.int64)
def nonzero_bits(builder: Any, values: Any) -> Any:
    """One bit for each of 64 values. NaN is not zero."""
    return builder.bitcast(builder.fcmp_unordered("!=", values, values.type(None)), _LONG)


@simd_intrinsic(lambda *_: types.int64)
def which_have(builder: Any, words: Any, bits: Any) -> Any:
    """One bit for each of the 64 int64 values at `words`: whether it has any of `bits`."""
    vector = ir.VectorType(_LONG, 64)
    values = builder.load(builder.bitcast(words, vector.as_pointer()), align=1)
    common = builder.and_(values, _broadcast(builder, bits, 64))
    return builder.bitcast(builder.icmp_unsigned("!=", common, vector(None)), _LONG)


@simd_intrinsic(lambda _: types.int64)
def popcount(builder: Any, bits: Any) -> Any:
    return builder.ctpop(bits)


@simd_intrinsic(lambda _: types.int64)
def trailing_zeros(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, cgutils.true_bit)


@simd_intrinsic(lambda vector: types.IntegerLiteral(vector.width))
def width_of(builder: Any, values: Any) -> Any:
    return _LONG(values.type.count)


@templates.infer_global(operator.truth)
@templates.infer_global(bool)
class _PointerTruth(templates.AbstractTemplate):
    def generic(self, arg_types: Any, _: Any) -> Any:
        return types.boolean(*arg_types) if isinstance(arg_types[0], types.CPointer) else None


@lower_builtin(operator.truth, types.CPointer)
@lower_builtin(bool, types.CPointer)
def _is_not_null(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return cgutils.is_not_null(builder, values[0])


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    @templates.infer_global(function)
    class Typing(templates.AbstractTemplate):
        def generic(self, arg_types: Any, _: Any) -> Any:
            left, right = arg_types
            if isinstance(left, VectorType) and left == right:
                return left(left, right)
            if isinstance(left, types.CPointer) and instruction == "fadd":
                return left(left, types.int64)
            return None

    @lower_builtin(function, VectorType, VectorType)
    def on_vectors(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*values)


@lower_builtin(operator.add, types.CPointer, types.int64)
@lower_builtin(operator.iadd, types.CPointer, types.int64)
def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], values[1:])


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
