"""The operations that these kernels need beyond numba.cuda's."""

import math
from typing import Any

from llvmlite import ir
from numba.cuda import types

from .. import ptx, vectors
from ..extending import F64, I32, I64, array, cast, members, primitive
from ..views import PACKET, Parts, ViewType, pointer

LOG2_E = 1 / math.log(2)
#: The low bits of a float64, in which `pack_argmax` puts a position.
_POSITION = 2**32 - 1
_EXPONENT = 0x7FF << 52


@primitive
def scalar_type(view: ViewType) -> Any:
    """The type of a view's elements, to convert to or to make a local array of."""
    return types.NumberClass(view.scalar), lambda *_: None


def _address(builder: ir.IRBuilder, row: ViewType, value: ir.Value, number: ir.Value) -> ir.Value:
    """Where the packet with this number starts."""
    start = builder.mul(number, I64(PACKET * row.itemsize))
    return builder.add(Parts.of(builder, row, value).address, start)


@primitive
def packet(row: ViewType, number: Any) -> Any:
    """The packet with this number in a row that is contiguous and aligned."""

    def emit(builder: ir.IRBuilder, value: ir.Value, place: ir.Value) -> ir.Value:
        address = _address(builder, row, value, cast(builder, place, number, types.int64))
        kind = builder.context.get_value_type(row.scalar)
        return array(builder, vectors.load(builder, row.space, address, kind, PACKET))

    return types.UniTuple(row.scalar, PACKET), emit


@primitive
def set_packet(row: ViewType, number: Any, given: Any) -> Any:
    """Convert a packet to the row's type, and store it."""

    def emit(builder: ir.IRBuilder, value: ir.Value, place: ir.Value, whole: ir.Value) -> None:
        address = _address(builder, row, value, cast(builder, place, number, types.int64))
        entries = [cast(builder, x, given.dtype, row.scalar) for x in members(builder, whole)]
        vectors.store(builder, row.space, address, entries)

    return types.none, emit


@primitive
def add_scaled(total: Any, factor: Any, other: Any) -> Any:
    """``total + factor * other``, for two packets."""

    def emit(builder: ir.IRBuilder, sums: ir.Value, x: ir.Value, terms: ir.Value) -> ir.Value:
        pairs = zip(members(builder, sums), members(builder, terms), strict=True)
        return array(builder, [builder.fadd(y, builder.fmul(x, z)) for y, z in pairs])

    return (total, emit) if total == other and factor == total.dtype else None


@primitive
def unravel(number: Any, shape: Any) -> Any:
    """The index of an entry of an array in C order, for numbers below 2³²."""

    def emit(builder: ir.IRBuilder, rest: ir.Value, sizes: ir.Value) -> ir.Value:
        rest, index = cast(builder, rest, number, types.uint32), []
        for size in reversed([builder.trunc(x, I32) for x in members(builder, sizes)]):
            index.append(builder.zext(builder.urem(rest, size), I64))
            rest = builder.udiv(rest, size)
        return array(builder, index[::-1])

    return shape, emit


@primitive
def binade(x: Any) -> Any:
    """The greatest power of two that is at most a positive, normal float64."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return builder.bitcast(builder.and_(builder.bitcast(value, I64), I64(_EXPONENT)), F64)

    return (x, emit) if x == types.float64 else None


@primitive
def exp2(x: Any) -> Any:
    """In the argument's precision. A float32 takes one instruction; see `ptx.exp2`."""
    if x == types.float32:
        return x, ptx.exp2
    return x, lambda builder, value: ptx.call(builder, "__nv_exp2", F64, value)


def _over_warp(builder: ir.IRBuilder, x: ir.Value, combine: Any) -> ir.Value:
    for distance in 16, 8, 4, 2, 1:
        x = combine(x, ptx.shuffle(builder, "bfly", x, I32(distance)))
    return x


@primitive
def warp_sum(x: Any) -> Any:
    """The sum of a float over the warp, in every lane."""
    return x, lambda builder, value: _over_warp(builder, value, builder.fadd)


@primitive
def warp_max(x: Any) -> Any:
    """The maximum of a float over the warp, in every lane."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return _over_warp(
            builder, value, lambda y, z: builder.select(builder.fcmp_ordered(">", z, y), z, y)
        )

    return x, emit


@primitive
def atomic_max(row: ViewType, index: Any, x: Any) -> Any:
    """For float64. Its bits are in order as integers if it is positive, and in reverse if not."""

    def emit(builder: ir.IRBuilder, value: ir.Value, place: ir.Value, number: ir.Value) -> None:
        address, _, (stride,) = Parts.of(builder, row, value)
        offset = builder.mul(cast(builder, place, index, types.int64), stride)
        target = pointer(builder, row.space, builder.add(address, offset), I64)
        bits = builder.bitcast(number, I64)
        with builder.if_else(builder.icmp_signed("<", bits, I64(0))) as branches:
            for branch, update in zip(branches, ("umin", "max"), strict=True):
                with branch:
                    builder.atomic_rmw(update, target, bits, "monotonic")

    return (types.none, emit) if row.scalar == x == types.float64 else None


@primitive
def pack_argmax(score: Any, position: Any) -> Any:
    """A positive float64 with a position in its low bits, so that a maximum is an argmax too."""

    def emit(builder: ir.IRBuilder, x: ir.Value, place: ir.Value) -> ir.Value:
        high = builder.and_(builder.bitcast(x, I64), I64(~_POSITION))
        return builder.bitcast(builder.or_(high, cast(builder, place, position, types.int64)), F64)

    return types.float64, emit


@primitive
def unpack_argmax(best: Any) -> Any:
    """The position that `pack_argmax` stored, or 0 for -inf."""
    return types.int64, lambda builder, x: builder.and_(builder.bitcast(x, I64), I64(_POSITION))
