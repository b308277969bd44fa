"""Arithmetic on tiles: the Python operators, and functions named after NumPy's.

No operation carries a fast-math flag. NaN and infinity behave as IEEE 754 says, and only `fma` and
complex products are contracted.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from ..runtime.machine import call_llvm
from .tiles import (
    TileType,
    broadcast_type,
    call_on_rows,
    constant,
    number_type,
    rows_of,
    shuffle,
    suffix,
)

_Emit = Callable[..., ir.Value]
_I32 = ir.IntType(32)


def _each_row(emit_row: _Emit) -> _Emit:
    """Lower an operation that maps the rows of its broadcast operands to rows."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        common = broadcast_type(signature.args)
        assert common is not None
        operands = [
            rows_of(context, builder, value, source, common)
            for value, source in zip(values, signature.args, strict=True)
        ]
        rows = [emit_row(builder, *row) for row in zip(*operands, strict=True)]
        return cgutils.pack_array(builder, rows)

    return emit


def _negate_where(builder: ir.IRBuilder, row: ir.Value, pattern: Sequence[bool]) -> ir.Value:
    signs = builder.bitcast(constant(row, [-0.0 if flip else 0.0 for flip in pattern]), _bits(row))
    return builder.bitcast(builder.xor(builder.bitcast(row, signs.type), signs), row.type)


def _bits(row: ir.Value) -> ir.VectorType:
    return ir.VectorType(
        ir.IntType(32 if row.type.element == ir.FloatType() else 64), len(row.type)
    )


def _swap_and_negate(builder: ir.IRBuilder, row: ir.Value, group: int = 1) -> ir.Value:
    """(a, b) → (−b, a), where a and b are `group` components each."""
    swapped = shuffle(builder, row, (lane ^ group for lane in range(len(row.type))))
    return _negate_where(builder, swapped, [True] * group + [False] * group)


def _multiply_add(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    """Lower x·y or x·y + z. A complex x costs two real products: Re x · y + Im x · iy."""
    result = signature.return_type
    operands = list(zip(values, signature.args, strict=True))
    real = [not isinstance(getattr(x, "dtype", x), types.Complex) for x in signature.args]
    if real[1] and not real[0]:
        operands[:2] = operands[1], operands[0]
    xs, ys, *addends = (rows_of(context, builder, *operand, result) for operand in operands)

    rows = []
    for x, y, *addend in zip(xs, ys, *addends, strict=True):
        terms = [(x, y)]
        if result.is_complex:
            terms = [(shuffle(builder, x, (lane & ~1 for lane in range(result.size))), y)]
        if not any(real[:2]):
            imaginary = shuffle(builder, x, (lane | 1 for lane in range(result.size)))
            terms.append((imaginary, _swap_and_negate(builder, y)))
        row = addend[0] if addend else builder.fmul(*terms.pop())
        for term in terms:
            row = call_on_rows(builder, "fmuladd", *term, row)
        rows.append(row)
    return cgutils.pack_array(builder, rows)


def _define_binary(functions: Sequence[Any], emit: _Emit, dtype: Any = None) -> None:
    def result(x: types.Type, y: types.Type) -> TileType | None:
        common = broadcast_type((x, y))
        return common.of(dtype) if common and dtype else common

    for function in functions:
        type_callable(function)(lambda _: result)
        for pair in (TileType, TileType), (TileType, types.Number), (types.Number, TileType):
            lower_builtin(function, *pair)(emit)


def _define_unary(function: Any, emit_row: _Emit) -> None:
    type_callable(function)(lambda _: lambda x: x if isinstance(x, TileType) else None)
    lower_builtin(function, TileType)(_each_row(emit_row))


def _comparison(symbol: str) -> _Emit:
    compare = ir.IRBuilder.fcmp_unordered if symbol == "!=" else ir.IRBuilder.fcmp_ordered
    return _each_row(lambda builder, x, y: compare(builder, symbol, x, y))


_define_binary([operator.add, operator.iadd], _each_row(ir.IRBuilder.fadd))
_define_binary([operator.sub, operator.isub], _each_row(ir.IRBuilder.fsub))
_define_binary([operator.mul, operator.imul], _multiply_add)
_define_binary([operator.truediv], _each_row(ir.IRBuilder.fdiv))  # real tiles only
_define_binary([operator.or_, operator.ior], _each_row(ir.IRBuilder.or_))
_define_binary([operator.lt], _comparison("<"), types.boolean)
_define_binary([operator.gt], _comparison(">"), types.boolean)
_define_binary([operator.eq], _comparison("=="), types.boolean)
_define_binary([operator.ne], _comparison("!="), types.boolean)
_define_unary(operator.neg, ir.IRBuilder.fneg)
_define_unary(abs, lambda builder, x: call_on_rows(builder, "fabs", x))  # real tiles only


@intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    """``x * y + z``, fused where the processor can. Put the operand that is reused first."""
    result = broadcast_type((x, y, z))
    return result and (result(x, y, z), _multiply_add)


@intrinsic
def fused(_: Any, x: Any, y: Any, z: Any) -> Any:
    """Real ``x * y + z`` with a single rounding on every processor, however slow."""
    result = broadcast_type((x, y, z))
    emit = _each_row(lambda builder, *rows: call_on_rows(builder, "fma", *rows))
    return result and (result(x, y, z), emit)


@intrinsic
def polynomial(_: Any, x: Any, coefficients: Any) -> Any:
    """A real polynomial by Horner's rule, from a tuple that starts with the constant term."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        rows = []
        for row in cgutils.unpack_tuple(builder, values[0], x.height):
            value, *rest = (
                rows_of(context, builder, coefficient, coefficients.dtype, x)[0]
                for coefficient in reversed(cgutils.unpack_tuple(builder, values[1]))
            )
            for coefficient in rest:
                value = call_on_rows(builder, "fmuladd", row, value, coefficient)
            rows.append(value)
        return cgutils.pack_array(builder, rows)

    return x(x, coefficients), emit


@intrinsic
def where(_: Any, condition: Any, x: Any, y: Any) -> Any:
    """`x` where the condition holds, else `y`."""
    result = broadcast_type((condition, x, y))

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        assert result is not None
        targets = result.of(types.boolean), result, result
        operands = [
            rows_of(context, builder, *operand)
            for operand in zip(values, signature.args, targets, strict=True)
        ]
        if result.is_complex:
            twice = [lane // 2 for lane in range(result.size)]
            operands[0] = [shuffle(builder, mask, twice) for mask in operands[0]]
        rows = [builder.select(*row) for row in zip(*operands, strict=True)]
        return cgutils.pack_array(builder, rows)

    return result and (result(condition, x, y), emit)


def _pick(symbol: str) -> _Emit:
    return lambda builder, x, y: builder.select(builder.fcmp_ordered(symbol, x, y), x, y)


@intrinsic
def maximum(_: Any, x: Any, y: Any) -> Any:
    """The greater of two reals, or `y` if either is NaN."""
    result = broadcast_type((x, y))
    return result and (result(x, y), _each_row(_pick(">")))


@intrinsic
def minimum(_: Any, x: Any, y: Any) -> Any:
    """The lesser of two reals, or `y` if either is NaN."""
    result = broadcast_type((x, y))
    return result and (result(x, y), _each_row(_pick("<")))


@intrinsic
def astype(_: Any, x: Any, like: Any) -> Any:
    """`x` in the precision of a view, a tile or a NumPy scalar type."""
    dtype = like.instance_type if isinstance(like, types.NumberClass) else like.dtype
    result = x.of(number_type(getattr(dtype, "underlying_float", dtype), x.is_complex))

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return cgutils.pack_array(builder, rows_of(context, builder, values[0], x, result))

    return result(x, like), emit


@intrinsic
def rint(_: Any, x: Any) -> Any:
    """The nearest whole numbers."""
    return x(x), _each_row(lambda builder, row: call_on_rows(builder, "rint", row))


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    """The square roots of a real tile."""
    return x(x), _each_row(lambda builder, row: call_on_rows(builder, "sqrt", row))


@intrinsic
def conj(_: Any, x: Any) -> Any:
    """The complex conjugate."""
    pattern = [False, True] if x.is_complex else [False]
    return x(x), _each_row(lambda builder, row: _negate_where(builder, row, pattern))


def _component(x: TileType, which: int) -> Any:
    picks = range(which, x.size, 2) if x.is_complex else range(which * x.size, (which + 1) * x.size)
    return x.of(x.part)(x), _each_row(lambda builder, row: shuffle(builder, row, picks))


@intrinsic
def real(_: Any, x: Any) -> Any:
    """The real part."""
    return _component(x, 0)


@intrinsic
def imag(_: Any, x: Any) -> Any:
    """The imaginary part, which is zero for a real tile."""
    return _component(x, 1)


@intrinsic
def times_i(_: Any, x: Any) -> Any:
    """``1j * x`` for a complex tile."""
    return x.is_complex and (x(x), _each_row(_swap_and_negate))


@intrinsic
def quarter_turn(_: Any, x: Any) -> Any:
    """Each pair of neighbouring lanes (a, b) as (−b, a)."""
    return x(x), _each_row(lambda builder, row: _swap_and_negate(builder, row, 1 + x.is_complex))


@intrinsic
def repeat_lanes(_: Any, x: Any) -> Any:
    """``np.repeat(x, 2, axis=1)`` for a real tile."""
    picks = [lane // 2 for lane in range(2 * x.width)]
    result = TileType(x.dtype, x.height, 2 * x.width)
    return result(x), _each_row(lambda builder, row: shuffle(builder, row, picks))


@intrinsic
def parts(_: Any, x: Any) -> Any:
    """The real components of `x`, as a real tile: twice as wide if `x` is complex."""
    return TileType(x.part, x.height, x.size)(x), _each_row(lambda builder, row: row)


@intrinsic
def shift_into_exponent(_: Any, x: Any) -> Any:
    """The powers of two whose biased exponents are the lowest bits of `x`."""
    mantissa = 23 if x.part == types.float32 else 52

    def emit_row(builder: ir.IRBuilder, row: ir.Value) -> ir.Value:
        bits = builder.bitcast(row, _bits(row))
        return builder.bitcast(builder.shl(bits, constant(bits, mantissa)), row.type)

    return x(x), _each_row(emit_row)


@intrinsic
def transposed_tile(_: Any, x: Any) -> Any:
    """``x.T``, for a real square tile whose side is a power of two."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        rows, side = cgutils.unpack_tuple(builder, values[0], x.height), x.height
        for block in (2**level for level in range(side.bit_length() - 1)):
            # Each pair of rows swaps the blocks that lie off its diagonal.
            picks = [lane + (side - block if lane & block else 0) for lane in range(side)]
            rows = [
                shuffle(
                    builder, rows[i & ~block], (p + (i & block) for p in picks), rows[i | block]
                )
                for i in range(side)
            ]
        return cgutils.pack_array(builder, rows)

    return x(x), emit


def _fold(builder: ir.IRBuilder, tile: TileType, value: ir.Value, combine: _Emit) -> ir.Value:
    """Reduce each row, merging rows as they shrink so that every operation fills a register."""
    rows, run = cgutils.unpack_tuple(builder, value, tile.height), tile.size
    while run > 1 + tile.is_complex or len(rows) > 1:
        pairs = zip(rows[::2], rows[1::2], strict=True) if len(rows) > 1 else [(rows[0], None)]
        lanes = range(len(rows[0].type) * min(len(rows), 2))
        if run == 1 + tile.is_complex:
            rows = [shuffle(builder, x, lanes, y) for x, y in pairs]
            continue
        run //= 2
        low = [lane for lane in lanes if not lane & run]
        high = [lane + run for lane in low]
        rows = [
            combine(builder, shuffle(builder, x, low, y), shuffle(builder, x, high, y))
            for x, y in pairs
        ]
    return rows[0]


@intrinsic
def row_sums(_: Any, x: Any) -> Any:
    """``x.sum(axis=1)``, as one row. Both sides of `x` are powers of two."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return cgutils.pack_array(builder, [_fold(builder, x, values[0], ir.IRBuilder.fadd)])

    return TileType(x.dtype, 1, x.height)(x), emit


def _down_columns(x: TileType, combine: _Emit) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        rows = cgutils.unpack_tuple(builder, values[0], x.height)
        while len(rows) > 1:
            rows = [*rows[2:], combine(builder, *rows[:2])]
        return cgutils.pack_array(builder, rows)

    return TileType(x.dtype, 1, x.width)(x), emit


@intrinsic
def column_sum(_: Any, x: Any) -> Any:
    """``x.sum(axis=0)``."""
    return _down_columns(x, ir.IRBuilder.fadd)


@intrinsic
def column_max(_: Any, x: Any) -> Any:
    """``x.max(axis=0)``, for a real tile."""
    return _down_columns(x, _pick(">"))


def _reduction(x: TileType, combine: _Emit) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        row = _fold(builder, x, values[0], combine)
        scalars = [builder.extract_element(row, _I32(lane)) for lane in range(len(row.type))]
        return cgutils.make_anonymous_struct(builder, scalars) if x.is_complex else scalars[0]

    return x.height == 1 and (x.dtype(x), emit)


@intrinsic
def lane_sum(_: Any, x: Any) -> Any:
    """The sum of a single row, as a scalar."""
    return _reduction(x, ir.IRBuilder.fadd)


@intrinsic
def lane_max(_: Any, x: Any) -> Any:
    """The greatest lane of a single real row."""
    return _reduction(x, _pick(">"))


@intrinsic
def any_lane(_: Any, mask: Any) -> Any:
    """Whether any lane of a single row is true."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        row = builder.extract_value(values[0], 0)
        return call_llvm(builder, f"vector.reduce.or.{suffix(row.type)}", ir.IntType(1), row)

    return mask.height == 1 and (types.boolean(mask), emit)
