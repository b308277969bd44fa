"""Control flow that the compiler must be told about."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, cudaimpl, types
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.models import PrimitiveModel, StructModel, register_model

from . import ptx
from .extending import F32, I32, I64, array, cast, members, primitive, struct

# A stack of more tiles than this can't be in registers, so its loops may as well be short.
_LONGEST_UNROLLED = 16


@primitive
def warp_number() -> Any:
    """In the block. It comes by a shuffle, so that branches on it are known not to diverge."""

    def emit(builder: ir.IRBuilder) -> ir.Value:
        thread = ptx.call(builder, "llvm.nvvm.read.ptx.sreg.tid.x", I32)
        number = builder.bitcast(builder.lshr(thread, I32(5)), F32)
        return builder.zext(builder.bitcast(ptx.shuffle(builder, "idx", number, I32(0)), I32), I64)

    return types.int64, emit


@primitive
def barrier() -> Any:
    """`syncthreads` for warps that reach it by different branches."""
    return types.none, ptx.barrier


@primitive
def opaque(number: Any) -> Any:
    """An int64 that the optimiser can't see through, so what depends on it is recomputed here."""
    return types.int64, ptx.opaque


@primitive
def split(number: Any, size: Any) -> Any:
    """`divmod` for numbers below 2³², which takes a fifth of the instructions."""

    def emit(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        x, y = (
            cast(builder, *pair, types.uint32) for pair in zip(values, (number, size), strict=True)
        )
        return array(builder, [builder.zext(f(x, y), I64) for f in (builder.udiv, builder.urem)])

    return types.UniTuple(types.int64, 2), emit


class _Unrolled(types.SimpleIteratorType):
    def __init__(self, count: int, is_wanted: bool) -> None:
        self.count, self.is_wanted = count, is_wanted
        super().__init__(f"Unrolled({count}, {is_wanted})", types.int64)


@register_model(_Unrolled)
class _UnrolledModel(PrimitiveModel):
    def __init__(self, manager: Any, loop: _Unrolled) -> None:
        super().__init__(manager, loop, I64.as_pointer())


@primitive
def unrolled(count: Any, longest: Any = None) -> Any:
    """`range` of a constant, for a loop that indexes registers. Above `longest`, it is a loop."""
    is_wanted = count.literal_value <= (longest.literal_value if longest else _LONGEST_UNROLLED)
    loop = _Unrolled(count.literal_value, is_wanted)
    return loop, lambda builder, *_: cgutils.alloca_once_value(builder, I64(0))


@cudaimpl.registry.lower("iternext", _Unrolled)
@iternext_impl(RefType.UNTRACKED)
def _next(context: Any, builder: ir.IRBuilder, signature: Any, values: Any, result: Any) -> None:
    count, index = signature.args[0].count, builder.load(values[0])
    builder.store(builder.add(index, I64(1)), values[0])
    result.set_valid(builder.icmp_signed("<", index, I64(count)))
    result.yield_(index)
    if signature.args[0].is_wanted:
        _ask_to_unroll(builder)
    else:
        ptx.keep_rolled(builder)


def _ask_to_unroll(builder: ir.IRBuilder) -> None:
    """LLVM wants the request on the branches back to this block, which Numba has yet to emit."""
    header, add = builder.block, builder.module.add_metadata
    loop = add([f"{builder.function.name}.{header.name}"])
    loop.operands = loop, add(["llvm.loop.unroll.full"])

    def marking(emit: Callable[..., ir.Instruction]) -> Callable[..., ir.Instruction]:
        def mark(*operands: Any) -> ir.Instruction:
            branch = emit(*operands)
            if any(x is header for x in operands):
                branch.set_metadata("llvm.loop", loop)
            return branch

        return mark

    builder.branch, builder.cbranch = marking(builder.branch), marking(builder.cbranch)


class _Rolled(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("Rolled", types.int64)


@register_model(_Rolled)
class _RolledModel(StructModel):
    def __init__(self, manager: Any, loop: _Rolled) -> None:
        index = types.EphemeralPointer(types.int64)
        fields = [("index", index), ("stop", types.int64), ("step", types.int64)]
        super().__init__(manager, loop, fields)


@primitive
def rolled(*kinds: Any) -> Any:
    """`range` with a positive step, for a loop that isn't to be unrolled.

    The compiler would make four copies of it, which gains nothing over a few axes or columns, and
    takes the registers that would keep more warps resident.
    """

    def emit(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        given = [cast(builder, *x, types.int64) for x in zip(values, kinds, strict=True)]
        start, stop, step = ([I64(0)] * (len(given) == 1) + given + [I64(1)])[:3]
        return struct(builder, [cgutils.alloca_once_value(builder, start), stop, step])

    return _Rolled(), emit


@cudaimpl.registry.lower("iternext", _Rolled)
@iternext_impl(RefType.UNTRACKED)
def _roll(context: Any, builder: ir.IRBuilder, signature: Any, values: Any, result: Any) -> None:
    place, stop, step = members(builder, values[0])
    index = builder.load(place)
    builder.store(builder.add(index, step), place)
    result.set_valid(builder.icmp_signed("<", index, stop))
    result.yield_(index)
    ptx.keep_rolled(builder)
