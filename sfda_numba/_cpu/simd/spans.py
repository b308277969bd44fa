"""Spans: slices whose length is part of their type."""

from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import (
    intrinsic,
    lower_builtin,
    make_attribute_wrapper,
    models,
    register_model,
)

from .tiles import TileType, constant, rows_of

#: In annotations, a span. Spans exist only in compiled code.
Span: TypeAlias = Any


class SpanType(types.Type):
    """`width` indices from ``.start``. If `clipped`, those from ``.stop`` on are left out."""

    def __init__(self, width: int, clipped: bool = False) -> None:
        self.width, self.clipped = width, clipped
        super().__init__(f"Span({width}, {clipped})")


class _SpansType(types.SimpleIteratorType):
    def __init__(self, width: int) -> None:
        super().__init__(f"Spans({width})", SpanType(width))


@register_model(SpanType)
class _SpanModel(models.StructModel):
    def __init__(self, manager: Any, span: SpanType) -> None:
        super().__init__(manager, span, [("start", types.intp), ("stop", types.intp)])


@register_model(_SpansType)
class _SpansModel(models.StructModel):
    def __init__(self, manager: Any, spans: _SpansType) -> None:
        members = [("next", types.EphemeralPointer(types.intp)), ("stop", types.intp)]
        super().__init__(manager, spans, members)


make_attribute_wrapper(SpanType, "start", "start")
make_attribute_wrapper(SpanType, "stop", "stop")


def _make_span(builder: ir.IRBuilder, start: ir.Value, width: int) -> ir.Value:
    stop = builder.add(start, start.type(width), flags=["nsw"])
    return cgutils.make_anonymous_struct(builder, [start, stop])


@intrinsic(prefer_literal=True)
def span(_: Any, start: Any, width: Any) -> Any:
    """``slice(start, start + width)``, for a `width` that is a constant or another span's."""
    size = width.width if isinstance(width, SpanType) else width.literal_value

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return _make_span(builder, values[0], size)

    return SpanType(size)(types.intp, width), emit


@intrinsic
def clip(_: Any, columns: Any, stop: Any) -> Any:
    """The span, cut off at `stop`. The lanes past the cut load as zero and are not stored."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.insert_value(values[0], values[1], 1)

    return SpanType(columns.width, clipped=True)(columns, types.intp), emit


@intrinsic
def positions(_: Any, columns: Any) -> Any:
    """The indices of a span, as a float64 tile."""
    result = TileType(types.float64, 1, columns.width)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        (row,) = rows_of(context, builder, builder.extract_value(values[0], 0), types.intp, result)
        return cgutils.pack_array(builder, [builder.fadd(row, constant(row, range(columns.width)))])

    return result(columns), emit


@intrinsic(prefer_literal=True)
def spans(_: Any, stop: Any, width: Any) -> Any:
    """Spans of a constant `width` that cover ``range(stop)``. The last may overhang."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        cursor = cgutils.alloca_once_value(builder, values[0].type(0))
        return cgutils.make_anonymous_struct(builder, [cursor, values[0]])

    return _SpansType(width.literal_value)(types.intp, width), emit


@intrinsic
def unrolled(typing: Any, function: Any, indices: Any, value: Any, arguments: Any) -> Any:
    """``for i in indices: value = function(i, value, *arguments)``, over a span, with no loop."""
    each = typing.resolve_function_type(function, (types.intp, value, *arguments), {})

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        call, rest = context.get_function(function, each), cgutils.unpack_tuple(builder, values[3])
        start, result = builder.extract_value(values[1], 0), values[2]
        for offset in range(indices.width):
            result = call(builder, (builder.add(start, start.type(offset)), result, *rest))
        return result

    return value(function, indices, value, arguments), emit


@lower_builtin("iternext", _SpansType)
@iternext_impl(RefType.UNTRACKED)
def _next_span(
    context: Any, builder: ir.IRBuilder, signature: Any, values: Any, result: Any
) -> None:
    cursor, stop = cgutils.unpack_tuple(builder, values[0], 2)
    start = builder.load(cursor)
    current = _make_span(builder, start, signature.args[0].yield_type.width)
    builder.store(builder.extract_value(current, 1), cursor)
    result.set_valid(builder.icmp_signed("<", start, stop))
    result.yield_(current)
