"""Elementary functions of real tiles, to within two units in the last place."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.polynomial import Chebyshev, Polynomial

from ..runtime.jit import inline
from ..simd import Tile, astype, fma, maximum, polynomial, rint, shift_into_exponent, where
from ..simd.tiles import call_on_rows

#: π − `math.pi`.
PI_LOW = 1.2246467991473532e-16

LOG2_E = 1 / math.log(2)
# ln 2, split so that the product of the first part with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4

# Each pair below holds a value for single precision and one for double.
# Taylor coefficients, up to the last that matters on |x| ≤ ln(2)/2 and |x| ≤ π/2.
_EXP = tuple(tuple(1 / math.factorial(n) for n in range(terms)) for terms in (8, 14))
_SIN, _COS = (
    tuple(tuple((-1) ** n / math.factorial(2 * n + odd) for n in range(terms)) for terms in (7, 11))
    for odd in (1, 0)
)
# 2**x on |x| ≤ 1/2, interpolated at Chebyshev points: within 1.2e-7 and 1e-15, relatively.
_EXP2 = tuple(
    tuple(
        Chebyshev.interpolate(np.exp2, degree, (-0.5, 0.5)).convert(kind=Polynomial).coef.tolist()
    )
    for degree in (5, 11)
)
_FORMATS = np.finfo(np.float32), np.finfo(np.float64)
# The argument whose power of two has a biased exponent of zero, and so is zero.
_UNDERFLOW = tuple((1 - info.maxexp) * math.log(2) for info in _FORMATS)
_LEAST_POWER = tuple(1.0 - info.maxexp for info in _FORMATS)
# Adding this rounds to a whole number, and leaves it biased in the lowest bits.
_ROUNDER = tuple(1.5 * 2.0**info.nmant + info.maxexp - 1 for info in _FORMATS)


@intrinsic
def _for_precision(_: Any, x: Any, pair: Any) -> Any:
    choice = int(x.part == types.float64)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.extract_value(values[1], choice)

    return pair[choice](x, pair), emit


@inline
def exp(x: Tile) -> Tile:
    """``e**x``, for `x` below the point of overflow. Exactly 1 at 0, and exactly 0 at ``-inf``."""
    underflow, rounder = _for_precision(x, _UNDERFLOW), _for_precision(x, _ROUNDER)
    x = where(x < underflow, underflow, x)
    biased = fma(x, LOG2_E, rounder)
    power = biased - rounder
    rest = fma(power, -_LN2_LOW, fma(power, -_LN2_HIGH, x))
    return polynomial(rest, _for_precision(x, _EXP)) * shift_into_exponent(biased)


@inline
def exp2(x: Tile) -> Tile:
    """``2**x``, for `x` below the point of overflow. Cheaper than `exp`, but not exact at 0."""
    x, rounder = maximum(_for_precision(x, _LEAST_POWER), x), _for_precision(x, _ROUNDER)
    biased = x + rounder
    rest = x - (biased - rounder)
    return polynomial(rest, _for_precision(x, _EXP2)) * shift_into_exponent(biased)


@inline
def power_of_two(n: Tile) -> Tile:
    """``2**n`` exactly, for whole numbers below the point of overflow."""
    n = maximum(_for_precision(n, _LEAST_POWER), n)
    return shift_into_exponent(n + _for_precision(n, _ROUNDER))


@intrinsic
def log(_: Any, x: Any) -> Any:
    """The natural logarithm, which the C library takes a lane at a time."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        row = call_on_rows(builder, "log", builder.extract_value(values[0], 0))
        return builder.insert_value(values[0], row, 0)

    return x.height == 1 and (x(x), emit)


@inline
def sincos(angle: Tile, like: Any) -> tuple[Tile, Tile]:
    """The sine and cosine of a float64 angle within ±1.5π, in the precision of `like`."""
    half_turns = rint(angle * (1 / math.pi))
    x = astype(fma(half_turns, -PI_LOW, fma(half_turns, -math.pi, angle)), like)
    sign = fma(abs(astype(half_turns, like)), -2.0, 1.0)
    square = x * x
    sine = polynomial(square, _for_precision(x, _SIN)) * (x * sign)
    return sine, polynomial(square, _for_precision(x, _COS)) * sign
