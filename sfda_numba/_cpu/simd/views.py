"""Views: the form that NumPy arrays take inside a kernel.

A view borrows its array's memory for the length of the call. Unlike Numba's arrays it has no
reference count to maintain, and its type says nothing of layout or writability, so one compiled
kernel serves every array.
"""

from typing import Annotated, Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, make_attribute_wrapper, models, register_model
from numba.np.numpy_support import as_dtype

from ..runtime.machine import CACHE_LINE, VECTOR_BYTES, call_llvm
from .halves import HalfType
from .tiles import TileType

#: In annotations, an array as a kernel sees it.
View: TypeAlias = Any
#: An array argument, or a field of one, with any strides and a dtype known only at run time. The
#: kernel tests the dtype with `holds`, and then reads the array through `typed`.
AnyView: TypeAlias = Annotated[Any, "any dtype"]


class ViewType(types.Type):
    """`dtype` is None for an `AnyView`. A `dense` view's last axis is known to be contiguous."""

    def __init__(self, dtype: types.Type | None, ndim: int, dense: bool) -> None:
        self.dtype, self.ndim, self.dense = dtype, ndim, dense
        super().__init__(f"View({dtype}, {ndim}, {dense})")


@register_model(ViewType)
class _ViewModel(models.StructModel):
    def __init__(self, manager: Any, view: ViewType) -> None:
        extents = types.UniTuple(types.intp, view.ndim)
        members = [("data", types.voidptr), ("shape", extents), ("strides", extents)]
        if view.dtype is None:
            members += [("kind", types.uint8), ("itemsize", types.intp)]
        super().__init__(manager, view, members)


make_attribute_wrapper(ViewType, "shape", "shape")


def numpy_dtype(dtype: types.Type) -> np.dtype[Any]:
    return dtype.numpy_dtype if isinstance(dtype, HalfType) else as_dtype(dtype)


def itemsize(dtype: types.Type) -> int:
    """The size of one element in memory, in bytes."""
    return numpy_dtype(dtype).itemsize


def loaded_type(dtype: types.Type) -> types.Type:
    """The type of an element in a register."""
    return types.float32 if isinstance(dtype, HalfType) else dtype


@intrinsic
def holds(_: Any, any_view: Any, scalar_type: Any) -> Any:
    """Whether an `AnyView` has elements of this NumPy type, or `BFLOAT16` or `FLOAT16`."""
    dtype = numpy_dtype(scalar_type.instance_type)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        view = context.make_helper(builder, any_view, values[0])
        return builder.and_(
            builder.icmp_unsigned("==", view.kind, view.kind.type(ord(dtype.kind))),
            builder.icmp_unsigned("==", view.itemsize, view.itemsize.type(dtype.itemsize)),
        )

    return types.boolean(any_view, scalar_type), emit


@intrinsic
def typed(_: Any, any_view: Any, like: Any) -> Any:
    """Cast an `AnyView` to the dtype that it `holds`, given as a NumPy type or another view."""
    dtype = like.dtype if isinstance(like, ViewType) else like.instance_type
    result = ViewType(dtype, any_view.ndim, dense=False)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return cgutils.make_anonymous_struct(builder, cgutils.unpack_tuple(builder, values[0], 3))

    return result(any_view, like), emit


@intrinsic
def transposed(_: Any, matrix: Any) -> Any:
    """``matrix.T``."""
    result = ViewType(matrix.dtype, 2, dense=False)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        data, shape, strides, *rest = cgutils.unpack_tuple(builder, values[0], len(values[0].type))
        swapped = (
            cgutils.pack_array(builder, cgutils.unpack_tuple(builder, extents)[::-1])
            for extents in (shape, strides)
        )
        return cgutils.make_anonymous_struct(builder, [data, *swapped, *rest])

    return result(matrix), emit


@intrinsic
def has_step(_: Any, view: Any, step: Any) -> Any:
    """Whether neighbours on the last axis lie `step` elements apart. Spans need a step of 1."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        strides = context.make_helper(builder, view, values[0]).strides
        expected = builder.mul(values[1], values[1].type(itemsize(view.dtype)))
        return builder.icmp_signed("==", builder.extract_value(strides, view.ndim - 1), expected)

    return types.boolean(view, types.intp), emit


@intrinsic(prefer_literal=True)
def lanes(_: Any, view: Any, registers: Any) -> Any:
    """How many of the view's elements fill `registers` registers, as a compile-time constant."""
    count = registers.literal_value * VECTOR_BYTES // itemsize(loaded_type(view.dtype))

    def emit(context: Any, *_: Any) -> ir.Value:
        return context.get_constant(types.intp, count)

    return types.literal(count)(view, registers), emit


@intrinsic
def zeros(_: Any, view: Any, index: Any) -> Any:
    """A tile of zeros like ``view[index]``, for one span or a pair of them."""
    rows, columns = index if isinstance(index, types.BaseTuple) else (None, index)
    result = TileType(loaded_type(view.dtype), rows.width if rows else 1, columns.width)
    return result(view, index), lambda context, *_: context.get_constant_null(result)


@intrinsic
def prefetch(_: Any, row: Any) -> Any:
    """Start bringing a one-dimensional view into the second-level cache, if it is contiguous."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        view = context.make_helper(builder, row, values[0])
        length, stride = (builder.extract_value(x, 0) for x in (view.shape, view.strides))
        size = view.itemsize if row.dtype is None else stride.type(itemsize(row.dtype))
        start = builder.ptrtoint(view.data, stride.type)
        stop = builder.add(start, builder.mul(length, size))
        first = builder.and_(start, start.type(-CACHE_LINE))
        read, second_level, data = (ir.IntType(32)(flag) for flag in (0, 2, 1))
        with (
            builder.if_then(builder.icmp_signed("==", stride, size)),
            cgutils.for_range_slice(builder, first, stop, start.type(CACHE_LINE)) as (line, _),
        ):
            address = builder.inttoptr(line, cgutils.voidptr_t)
            call_llvm(builder, "prefetch.p0", ir.VoidType(), address, read, second_level, data)

    return types.void(row), emit
