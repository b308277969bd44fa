"""Floating-point formats and roundings. Every value is worked on as a float64."""

import math

import numpy as np

from .bytecode import BF16, DOWN, F16, F32, F64, FTZ, NEAREST, SAT, TO_ZERO, UP
from .primitives import as_double, as_single, compiled, double_bits, inlined, single_bits

_LEAST_NORMAL = 2.0**-126


@inlined
def decode(bits, kind, flags):
    if kind == F64:
        return as_double(bits)
    if kind == F16:
        is_special = bits & 0x7C00 == 0x7C00
        x = np.float64(as_single((bits & 0x7FFF) << 13 | 0x7F800000 * is_special)) * 2.0**112
        return -x if bits & 0x8000 else x
    x = np.float64(as_single(bits << 16 if kind == BF16 else bits))
    return x * 0.0 if flags & FTZ and abs(x) < _LEAST_NORMAL else x


@inlined
def encode(x, kind, flags):
    """Half precision must have been `rounded`. A NaN loses its payload, as on a GPU."""
    if flags & SAT:
        x = min(x, 1.0) if x > 0 else 0.0
    if kind == F64:
        return double_bits(x)
    if x != x:
        return 0x7FFFFFFF if kind == F32 else 0x7FFF
    if kind == F16:
        bits = single_bits(x * 2.0**-112)
        return bits >> 16 & 0x8000 | min((bits & 0x7FFFFFFF) >> 13, 0x7C00)
    bits = single_bits(x * 0.0 if flags & FTZ and abs(x) < _LEAST_NORMAL else x)
    return bits >> 16 if kind == BF16 else bits


@inlined
def integral(x, rounding):
    if rounding == NEAREST:
        return np.rint(x)
    return np.trunc(x) if rounding == TO_ZERO else np.floor(x) if rounding == DOWN else np.ceil(x)


@inlined
def two_sum(x, y):
    total = x + y
    part = total - x
    return total, (x - (total - part)) + (y - part)


@compiled
def rounded(x, rest, kind, rounding):
    """Round a real number, of which `x` is the nearest float64 and `rest` has the error's sign."""
    if not math.isfinite(x):
        return x
    is_outward = rounding == (UP if x > 0 else DOWN)
    if abs(rest) > 0 and x:
        step = 1 if (rest > 0) == (x > 0) else -1
        if kind != F64:  # an odd last bit stands for the rest, and breaks ties
            x = as_double(double_bits(x) + step * (~double_bits(x) & 1))
        elif rounding != NEAREST and is_outward == (step > 0):
            x = as_double(double_bits(x) + step)
    if kind == F64:
        return x
    digits, top = (23, 127) if kind == F32 else (7, 127) if kind == BF16 else (10, 15)
    exponent = max((double_bits(x) >> 52 & 0x7FF) - 1023, 1 - top)
    unit = as_double(exponent - digits + 1023 << 52)
    x = integral(x / unit, rounding) * unit
    largest = as_double((top + 1024 << 52) - (1 << 52 - digits))
    if abs(x) <= largest:
        return x
    return math.copysign(math.inf if is_outward or rounding == NEAREST else largest, x)
