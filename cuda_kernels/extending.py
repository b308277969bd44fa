"""The one way in which this package adds operations and compile-time values to numba.cuda."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba.cuda import cudadecl, cudaimpl, types
from numba.cuda.models import StructModel, register_model
from numba.cuda.typing.templates import AbstractTemplate, AttributeTemplate

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F32, F64, VOID = ir.FloatType(), ir.DoubleType(), ir.VoidType()

#: From the types of the arguments, the result's type and ``emit(builder, *values)``; or None.
Definition: TypeAlias = Callable[..., tuple[Any, Callable[..., Any]] | None]


def _register(function: Any, define: Definition, patterns: Sequence[tuple[Any, ...]]) -> None:
    class Template(AbstractTemplate):
        key = function
        prefer_literal = True

        def generic(self, arguments: Any, keywords: Any) -> Any:
            found = None if keywords else define(*arguments)
            return found and found[0](*arguments)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        found = define(*signature.args)
        assert found
        builder.context = context
        result = found[1](builder, *values)
        return context.get_dummy_value() if result is None else result

    cudadecl.registry.register_global(function, types.Function(Template))
    for pattern in patterns:
        cudaimpl.registry.lower(function, *pattern)(lower)


def primitive(define: Definition) -> Callable[..., Any]:
    """Make a function for kernels from its definition.

    Unlike a device function, it isn't compiled on its own, and so costs next to no time.
    """

    @functools.wraps(define)
    def stub(*_: Any) -> Any:
        raise NotImplementedError(f"{define.__name__} exists only in kernels")

    _register(stub, define, [(types.VarArg(types.Any),)])
    return stub


def operation(operator: Any, kind: type, arity: int, places: int = 1) -> Callable[[Any], Any]:
    """Define an operator for when one of its first `places` operands is of this kind."""

    def decorate(define: Definition) -> Definition:
        def guarded(*operands: Any) -> Any:
            applies = len(operands) == arity and any(isinstance(x, kind) for x in operands[:places])
            return define(*operands) if applies else None

        heads = [x for x in itertools.product((kind, types.Any), repeat=places) if kind in x]
        _register(operator, guarded, [x + (types.Any,) * (arity - places) for x in heads])
        return define

    return decorate


def attributes(kind: type) -> Callable[[Any], Any]:
    """Define the attributes of a kind of type, by a definition that also takes their name."""

    def decorate(define: Definition) -> Definition:
        @cudadecl.registry.register_attr
        class Template(AttributeTemplate):
            key = kind

            def generic_resolve(self, owner: Any, name: str) -> Any:
                found = define(owner, name)
                return found and found[0]

        @cudaimpl.registry.lower_getattr_generic(kind)
        def lower(context: Any, builder: Any, owner: Any, value: Any, name: str) -> ir.Value:
            found = define(owner, name)
            assert found
            builder.context = context
            return found[1](builder, value)

        return define

    return decorate


def cast(builder: ir.IRBuilder, value: ir.Value, source: Any, target: Any) -> ir.Value:
    return builder.context.cast(builder, value, source, target)


def struct(builder: ir.IRBuilder, members: Sequence[ir.Value]) -> ir.Value:
    return _filled(builder, ir.LiteralStructType([x.type for x in members]), members)


def array(builder: ir.IRBuilder, members: Sequence[ir.Value], element: ir.Type = I64) -> ir.Value:
    """The value of a homogeneous tuple. `element` is needed only for an empty one."""
    return _filled(
        builder, ir.ArrayType(members[0].type if members else element, len(members)), members
    )


def _filled(builder: ir.IRBuilder, kind: ir.Type, members: Sequence[ir.Value]) -> ir.Value:
    value = kind(ir.Undefined)
    for place, member in enumerate(members):
        value = builder.insert_value(value, member, place)
    return value


def members(builder: ir.IRBuilder, value: ir.Value) -> list[ir.Value]:
    return [builder.extract_value(value, place) for place in range(len(value.type))]


class StaticType(types.Type):
    """A value that is compiled in. Its attributes are constants, and can be the sizes of tiles."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"Static({value})")


@register_model(StaticType)
class _StaticModel(StructModel):
    def __init__(self, manager: Any, static: StaticType) -> None:
        super().__init__(manager, static, [])


@attributes(StaticType)
def _constant(static: StaticType, name: str) -> Any:
    value = getattr(static.value, name)
    if isinstance(value, bool):
        return types.boolean, lambda *_: I1(value)
    if isinstance(value, int):
        return types.literal(value), lambda *_: I64(value)
    if isinstance(value, float):
        return types.float64, lambda *_: F64(value)
    return StaticType(value), lambda builder, _: struct(builder, [])
