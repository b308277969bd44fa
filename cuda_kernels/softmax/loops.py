"""A loop that stays a loop.

The compiler unrolls a loop of unknown length four times over. Most of these run over a few axes or
columns, where that gains nothing and takes the registers that would keep more warps resident.
"""

from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, cudaimpl, types
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.models import StructModel, register_model

from ..extending import I64, VOID, cast, members, primitive, struct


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
    """`range`, with any step positive."""

    def emit(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        given = [cast(builder, *x, types.int64) for x in zip(values, kinds, strict=True)]
        start, stop, step = ([I64(0)] * (len(given) == 1) + given + [I64(1)])[:3]
        return struct(builder, [cgutils.alloca_once_value(builder, start), stop, step])

    return _Rolled(), emit


@cudaimpl.registry.lower("iternext", _Rolled)
@iternext_impl(RefType.UNTRACKED)
def _next(context: Any, builder: ir.IRBuilder, signature: Any, values: Any, result: Any) -> None:
    place, stop, step = members(builder, values[0])
    index = builder.load(place)
    builder.store(builder.add(index, step), place)
    result.set_valid(builder.icmp_signed("<", index, stop))
    result.yield_(index)
    # The text is for the assembler. LLVM leaves alone a loop of unknown length that is convergent.
    pragma = ir.InlineAsm(ir.FunctionType(VOID, []), ".pragma \\22nounroll\\22;", "", True)
    builder.call(pragma, [], attrs=("convergent",))
