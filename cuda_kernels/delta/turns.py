"""Angles as integers, in units of 2⁻⁶⁴ of a circle. Sums are exact, and wrap by themselves."""

from typing import Any

from llvmlite import ir
from numba.cuda import libdevice, types

from .. import ptx
from ..extending import F32, F64, I32, I64, StaticType, array, primitive
from ..jit import device
from .mode import Mode

# 1 / 2π as a sum of two floats.
_PER_RADIAN, _PER_RADIAN_LOW = 0.15915494309189535, -9.839338337591243e-18


@device
def turn_of(radians: float) -> int:
    """To within a few units, up to 10¹² radians."""
    circles = libdevice.dmul_rn(radians, _PER_RADIAN)  # not to be fused with the subtraction below
    lost = libdevice.fma(radians, _PER_RADIAN, -circles) + radians * _PER_RADIAN_LOW
    part = libdevice.double2ll_rn((circles - libdevice.rint(circles)) * 2.0**63)
    return 2 * part + libdevice.double2ll_rn(lost * 2.0**64)


@primitive
def sincos(mode: StaticType, turn: Any) -> Any:
    is_double = mode.value.precision == "double"

    def emit(builder: ir.IRBuilder, _: ir.Value, value: ir.Value) -> ir.Value:
        if is_double:
            x, names = builder.fmul(builder.sitofp(value, F64), F64(2.0**-63)), ("sinpi", "cospi")
        else:
            top = builder.sitofp(builder.trunc(builder.ashr(value, I64(32)), I32), F32)
            x, names = builder.fmul(top, F32(2.0**-31)), ("sinpif", "cospif")
        return array(builder, [ptx.call(builder, f"__nv_{name}", x.type, x) for name in names])

    return types.UniTuple(types.float64 if is_double else types.float32, 2), emit


@device
def turned(mode: Mode, vector: Any, i: int, angle: tuple[float, float]) -> complex:
    """Entry i of a vector after the mode's kind of turn, by this `sincos`."""
    (sine, cosine), own = angle, vector[i]
    if mode.has_rotation:
        return cosine * own + (sine if i & 1 else -sine) * vector[i ^ 1]
    return cosine * own + sine * complex(-own.imag, own.real) if mode.has_phase else own
