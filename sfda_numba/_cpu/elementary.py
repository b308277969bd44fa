"""The exponential, sine and cosine of real tiles, to within two units in the last place."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .jit import inline
from .simd import Tile, astype, fma, polynomial, rint, shift_into_exponent, where

#: What `math.pi` lacks.
PI_LOW = 1.2246467991473532e-16

_LOG2_E = 1 / math.log(2)
# ln 2, split so that the product of the first part with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4

# Each pair below holds a value for single precision and one for double.
# Taylor coefficients, up to the last that matters on |x| ≤ ln(2)/2 and |x| ≤ π/2.
_EXP = tuple(tuple(1 / math.factorial(n) for n in range(terms)) for terms in (8, 14))
_SIN, _COS = (
    tuple(tuple((-1) ** n / math.factorial(2 * n + odd) for n in range(terms)) for terms in (7, 11))
    for odd in (1, 0)
)
_FORMATS = np.finfo(np.float32), np.finfo(np.float64)
# The argument whose power of two has a biased exponent of zero, and so is zero.
_UNDERFLOW = tuple((1 - info.maxexp) * math.log(2) for info in _FORMATS)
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
    biased = fma(x, _LOG2_E, rounder)
    power = biased - rounder
    rest = fma(power, -_LN2_LOW, fma(power, -_LN2_HIGH, x))
    return polynomial(rest, _for_precision(x, _EXP)) * shift_into_exponent(biased)


@inline
def sincos(angle: Tile, like: Any) -> tuple[Tile, Tile]:
    """The sine and cosine of a float64 angle within ±1.5π, in the precision of `like`."""
    half_turns = rint(angle * (1 / math.pi))
    x = astype(fma(half_turns, -PI_LOW, fma(half_turns, -math.pi, angle)), like)
    sign = fma(abs(astype(half_turns, like)), -2.0, 1.0)
    square = x * x
    sine = polynomial(square, _for_precision(x, _SIN)) * (x * sign)
    return sine, polynomial(square, _for_precision(x, _COS)) * sign
