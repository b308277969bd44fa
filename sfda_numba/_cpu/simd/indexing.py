"""Reading and writing views with square brackets.

====================== =========================================================
``a[i, j]``            a scalar
``a[i]``, ``a[i, m:n]`` a view; slices have a step of 1 and stop at the view's end
``a[i, columns]``      a tile of one row
``a[rows, columns]``   a tile of several rows
``a[rows, j, None]``   a tile of one column; the span may be on any axis
====================== =========================================================

Stores convert and broadcast their value. A view of half precision loads float32.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from ..runtime.machine import call_llvm
from .halves import BITS, HalfType
from .spans import SpanType
from .tiles import TileType, constant, rows_of, shuffle, suffix, vector
from .views import ViewType, itemsize, loaded_type

_I32 = ir.IntType(32)


def _entries(index: types.Type) -> list[types.Type]:
    return list(index) if isinstance(index, types.BaseTuple) else [index]


def _selected_type(view: types.Type, index: types.Type) -> types.Type | None:
    """The type of ``view[index]``."""
    if not isinstance(view, ViewType):
        return None
    entries, element = _entries(index), loaded_type(view.dtype)
    widths = [entry.width for entry in entries if isinstance(entry, SpanType)]
    if entries[-1] == types.none:
        return TileType(element, widths[0], 1) if len(entries) == view.ndim + 1 else None
    if widths:
        is_valid = len(entries) == view.ndim and isinstance(entries[-1], SpanType)
        return TileType(element, *[1, *widths][-2:]) if is_valid else None
    ndim = view.ndim - sum(isinstance(entry, types.Integer) for entry in entries)
    keeps_last = len(entries) < view.ndim or isinstance(entries[-1], types.SliceType)
    return ViewType(view.dtype, ndim, view.dense and keeps_last) if ndim else element


class _Access:
    """The addresses that ``view[index]`` stands for."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        self.context, self.builder = context, builder
        view_type, index_type = signature.args[:2]
        self.result: Any = _selected_type(view_type, index_type)
        self.view = context.make_helper(builder, view_type, values[0])
        self.address = self.view.data
        self.half = view_type.dtype if isinstance(view_type.dtype, HalfType) else None
        #: The length and stride of each axis that the result keeps.
        self.axes: list[tuple[ir.Value, ir.Value]] = []
        #: How many lanes a clipped span has left; None for any other index.
        self.remaining: ir.Value = None

        shape = cgutils.unpack_tuple(builder, self.view.shape)
        strides = cgutils.unpack_tuple(builder, self.view.strides)
        if view_type.dense:
            strides[-1] = strides[-1].type(itemsize(view_type.dtype))
        entries = [entry for entry in _entries(index_type) if entry != types.none]
        is_tuple = isinstance(index_type, types.BaseTuple)
        for axis, entry in enumerate(entries):
            value = builder.extract_value(values[1], axis) if is_tuple else values[1]
            self._select(entry, value, shape[axis], strides[axis])
        self.axes += list(zip(shape, strides, strict=True))[len(entries) :]

    def _select(self, entry: types.Type, value: ir.Value, size: ir.Value, stride: ir.Value) -> None:
        builder = self.builder
        if isinstance(entry, types.Integer):
            start = self.context.cast(builder, value, entry, types.intp)
            stop = builder.add(start, start.type(1))
        else:
            start, stop = cgutils.unpack_tuple(builder, value, 2)
            if isinstance(entry, types.SliceType):
                stop = self._minimum(stop, size)
            elif entry.clipped:
                self.remaining = builder.sub(stop, start)
                stop = self._minimum(stop, builder.add(start, start.type(entry.width)))
            # A slice that starts past its end is empty.
            self.axes.append((builder.sub(stop, self._minimum(start, stop)), stride))
        if config.BOUNDSCHECK:
            before = builder.icmp_signed("<", start, start.type(0))
            with builder.if_then(builder.or_(before, builder.icmp_signed(">", stop, size))):
                self.context.call_conv.return_user_exc(builder, IndexError, ("out of bounds",))
        self.address = builder.gep(self.address, [builder.mul(start, stride, flags=["nsw"])])

    def _minimum(self, x: ir.Value, y: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed("<", x, y), x, y)

    def pointer(self, element: ir.Type, row: int = 0) -> ir.Value:
        """The address of a row of the selection."""
        address = self.address
        if row:
            stride = self.axes[0][1]
            address = self.builder.gep(address, [self.builder.mul(stride, stride.type(row))])
        return self.builder.bitcast(address, element.as_pointer())

    def subview(self) -> ir.Value:
        part = self.context.make_helper(self.builder, self.result)
        part.data = self.address
        part.shape, part.strides = (
            cgutils.pack_array(self.builder, extents) for extents in zip(*self.axes, strict=True)
        )
        if self.result.dtype is None:
            part.kind, part.itemsize = self.view.kind, self.view.itemsize
        return part._getvalue()

    def _is_whole(self) -> ir.Value:
        return self.builder.icmp_signed(
            ">=", self.remaining, self.remaining.type(self.result.width)
        )

    def _mask(self) -> ir.Value:
        builder, size = self.builder, self.result.size
        # A span that starts far past its cut must not wrap around in 32 bits.
        negative = builder.icmp_signed("<", self.remaining, self.remaining.type(0))
        count = builder.select(negative, _I32(0), builder.trunc(self.remaining, _I32))
        counts = shuffle(builder, vector(builder, [count]), [0] * size)
        positions = [part * self.result.width // size for part in range(size)]
        return builder.icmp_signed("<", constant(counts, positions), counts)

    def load_row(self, row_type: ir.VectorType, row: int) -> ir.Value:
        if self.half is None:
            return self._load(row_type, row)
        return self.half.widened(self.builder, self._load(ir.VectorType(BITS, len(row_type)), row))

    def _load(self, row_type: ir.VectorType, row: int) -> ir.Value:
        builder, pointer = self.builder, self.pointer(row_type, row)
        if self.result.width == 1 and self.remaining is None:
            # Loaded as scalars, these become broadcasts straight from memory.
            first = builder.bitcast(pointer, row_type.element.as_pointer())
            scalars = [builder.gep(first, [_I32(part)]) for part in range(len(row_type))]
            return vector(builder, [builder.load(scalar, align=1) for scalar in scalars])
        if self.remaining is None:
            return builder.load(pointer, align=1)
        slot = cgutils.alloca_once(builder, row_type)
        with builder.if_else(self._is_whole()) as (whole, partial):
            with whole:
                builder.store(builder.load(pointer, align=1), slot)
            with partial:
                arguments = pointer, _I32(1), self._mask(), ir.Constant(row_type, None)
                name = f"masked.load.{suffix(row_type)}.p0"
                builder.store(call_llvm(builder, name, row_type, *arguments), slot)
        return builder.load(slot)

    def store_row(self, value: ir.Value, row: int) -> None:
        value = self.half.narrowed(self.builder, value) if self.half else value
        builder, pointer = self.builder, self.pointer(value.type, row)
        if self.remaining is None:
            builder.store(value, pointer, align=1)
            return
        # Masked stores are slow on AMD even when every lane is on.
        with builder.if_else(self._is_whole()) as (whole, partial):
            with whole:
                builder.store(value, pointer, align=1)
            with partial:
                name = f"masked.store.{suffix(value.type)}.p0"
                call_llvm(builder, name, ir.VoidType(), value, pointer, _I32(1), self._mask())


@type_callable(operator.getitem)
def _type_getitem(_: Any) -> Any:
    return _selected_type


@type_callable(operator.setitem)
def _type_setitem(_: Any) -> Any:
    return lambda view, index, value: types.none if _selected_type(view, index) else None


@lower_builtin(operator.getitem, ViewType, types.Any)
def _getitem(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    access = _Access(context, builder, signature, values)
    result = signature.return_type
    if isinstance(result, ViewType):
        return access.subview()
    if isinstance(result, TileType):
        row_type = context.get_value_type(result).element
        rows = [access.load_row(row_type, row) for row in range(result.height)]
        return cgutils.pack_array(builder, rows)
    if access.half:
        bits = vector(builder, [builder.load(access.pointer(BITS), align=1)])
        return builder.extract_element(access.half.widened(builder, bits), _I32(0))
    return context.unpack_value(builder, result, access.pointer(context.get_data_type(result)), 1)


@intrinsic
def each(_: Any, views: Any, index: Any) -> Any:
    """A named tuple of views, with every one of them indexed by the same integer or slice."""
    items: list[Any] = [_selected_type(view, index) for view in views]
    result = types.BaseTuple.from_types(items, views.instance_class)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        fields = zip(items, views, cgutils.unpack_tuple(builder, values[0]), strict=True)
        parts = [
            _getitem(context, builder, item(view, index), (value, values[1]))
            for item, view, value in fields
        ]
        return context.make_tuple(builder, result, parts)

    return result(views, index), emit


@lower_builtin(operator.setitem, ViewType, types.Any, types.Any)
def _setitem(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    access = _Access(context, builder, signature, values)
    target, source = access.result, signature.args[2]
    if isinstance(target, TileType):
        for row, value in enumerate(rows_of(context, builder, values[2], source, target)):
            access.store_row(value, row)
    elif access.half:
        access.store_row(vector(builder, [context.cast(builder, values[2], source, target)]), 0)
    else:
        value = context.cast(builder, values[2], source, target)
        context.pack_value(builder, target, value, access.pointer(context.get_data_type(target)), 1)
    return context.get_dummy_value()
