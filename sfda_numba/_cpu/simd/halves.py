"""Half precision, as a format in memory only: a view of it loads and stores float32.

The conversions are in integer arithmetic, as LLVM would call a runtime library on processors that
lack the instructions. They round to nearest even, and don't depend on the floating-point mode.
"""

from typing import Any

import ml_dtypes
import numpy as np
from llvmlite import ir
from numba import types

from .tiles import constant

#: What an element is loaded and stored as, before and after its conversion.
BITS = ir.IntType(16)

_I32 = ir.IntType(32)
_SIGN, _INFINITY = 1 << 31, 0xFF << 23
# float32's exponent bias less float16's, in the place of float32's exponent.
_REBIAS = 112 << 23
# As float32 bits: float16's least normal number, and the least power of two that overflows it.
_LEAST_NORMAL, _TOO_LARGE = 113 << 23, 143 << 23
# The last place of a float32 of this size is the spacing of float16's denormal numbers.
_DENORMAL_SHIFTER = 0.5


class HalfType(types.Type):
    """The element of a view of bfloat16 or float16."""

    def __init__(self, name: str) -> None:
        super().__init__(name)

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype(ml_dtypes.bfloat16 if self == BFLOAT16 else np.float16)

    def widened(self, builder: ir.IRBuilder, row: ir.Value) -> ir.Value:
        """A vector of `BITS` as float32."""
        lanes = _Lanes(builder, row.type.count)
        bits = builder.shl(builder.zext(row, lanes.integer), lanes.of(16))
        return lanes.as_float(bits if self == BFLOAT16 else _from_float16(lanes, bits))

    def narrowed(self, builder: ir.IRBuilder, row: ir.Value) -> ir.Value:
        """A vector of float32 as `BITS`."""
        lanes = _Lanes(builder, row.type.count)
        bits = (_to_bfloat16 if self == BFLOAT16 else _to_float16)(lanes, row)
        return builder.trunc(bits, ir.VectorType(BITS, row.type.count))


#: For `holds` and `typed`.
BFLOAT16, FLOAT16 = HalfType("bfloat16"), HalfType("half")


class _Lanes:
    """Emits operations on vectors of 32-bit lanes."""

    def __init__(self, builder: ir.IRBuilder, count: int) -> None:
        self.builder, self.integer = builder, ir.VectorType(_I32, count)

    def of(self, number: int) -> ir.Value:
        return ir.Constant(self.integer, [number] * self.integer.count)

    def as_float(self, bits: ir.Value) -> ir.Value:
        return self.builder.bitcast(bits, ir.VectorType(ir.FloatType(), self.integer.count))

    def as_bits(self, row: ir.Value) -> ir.Value:
        return self.builder.bitcast(row, self.integer)

    def below(self, bits: ir.Value, limit: int, small: ir.Value, large: ir.Value) -> ir.Value:
        """``where(bits < limit, small, large)``."""
        is_below = self.builder.icmp_signed("<", bits, self.of(limit))
        return self.builder.select(is_below, small, large)

    def rounded_shift(self, bits: ir.Value, places: int) -> ir.Value:
        """Adding just under half a unit, and the last bit that is kept, rounds ties to even."""
        builder, count = self.builder, self.of(places)
        is_odd = builder.and_(builder.lshr(bits, count), self.of(1))
        return builder.lshr(
            builder.add(bits, builder.add(is_odd, self.of(2**places // 2 - 1))), count
        )


def _to_bfloat16(lanes: _Lanes, row: ir.Value) -> ir.Value:
    is_nan = lanes.builder.fcmp_unordered("uno", row, row)
    return lanes.builder.select(
        is_nan, lanes.of(0x7FC0), lanes.rounded_shift(lanes.as_bits(row), 16)
    )


def _from_float16(lanes: _Lanes, bits: ir.Value) -> ir.Value:
    """From bits in the upper half of each lane."""
    builder, sign = lanes.builder, lanes.builder.and_(bits, lanes.of(_SIGN))
    normal = builder.add(builder.lshr(builder.xor(bits, sign), lanes.of(3)), lanes.of(_REBIAS))
    with_one = lanes.as_float(builder.add(normal, lanes.of(1 << 23)))
    denormal = builder.fsub(with_one, lanes.as_float(lanes.of(_LEAST_NORMAL)))
    finite = lanes.below(normal, _LEAST_NORMAL, lanes.as_bits(denormal), normal)
    size = lanes.below(normal, _TOO_LARGE, finite, builder.or_(normal, lanes.of(_INFINITY)))
    return builder.or_(size, sign)


def _to_float16(lanes: _Lanes, row: ir.Value) -> ir.Value:
    builder, bits = lanes.builder, lanes.as_bits(row)
    sign = builder.and_(bits, lanes.of(_SIGN))
    size, shifter = builder.xor(bits, sign), constant(row, _DENORMAL_SHIFTER)
    shifted = lanes.as_bits(builder.fadd(lanes.as_float(size), shifter))
    denormal = builder.sub(shifted, lanes.as_bits(shifter))
    normal = lanes.rounded_shift(builder.sub(size, lanes.of(_REBIAS)), 13)
    finite = lanes.below(size, _LEAST_NORMAL, denormal, normal)
    special = lanes.below(size, _INFINITY + 1, lanes.of(0x7C00), lanes.of(0x7E00))
    result = lanes.below(size, _TOO_LARGE, finite, special)
    return builder.or_(result, builder.lshr(sign, lanes.of(16)))
