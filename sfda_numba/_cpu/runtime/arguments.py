"""The types of a kernel's arguments, and their passage from Python to compiled code.

A kernel is compiled for the types of one call, and later calls reach it with no type inference. So
its compiled entry point checks each array and each `Constant`, which costs a few instructions.
"""

import contextlib
import inspect
import sys
from typing import Any, TypeAlias

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox
from numba.np.numpy_support import as_dtype

from ..simd.views import AnyView, ViewType

Signature: TypeAlias = tuple[types.Type, ...]

# The offsets of `nd` and `descr` in NumPy's `PyArrayObject`, and of `kind` and `byteorder` in its
# `PyArray_Descr`.
_NDIM, _DESCRIPTOR, _KIND = (object.__basicsize__ + n * np.intp().itemsize for n in (1, 5, 1))
_BYTE_ORDER = _KIND + 2
_SWAPPED = ">" if sys.byteorder == "little" else "<"

# Code in the cache on disk finds the type by this name, as its address differs between processes.
_NDARRAY = "sfda_numba_ndarray"
llvm.add_symbol(_NDARRAY, id(np.ndarray))

_CHAR, _INT = ir.IntType(8), ir.IntType(32)


class Constant(int):
    """Marks an integer argument of a kernel that is compiled in, and so can be a span's width."""


class _ConstantType(types.IntegerLiteral):
    pass


register_model(_ConstantType)(models.IntegerModel)


def types_of(values: tuple[Any, ...], owner: Any) -> Signature:
    """The types of a function's arguments, or of a named tuple's fields."""
    annotations = [*inspect.get_annotations(owner, eval_str=True).values()] or [Any] * len(values)
    assert len(annotations) >= len(values)
    return tuple(map(_type_of, values, annotations))


def _type_of(value: Any, annotation: Any) -> types.Type:
    if isinstance(value, Constant):
        return _ConstantType(int(value))
    if annotation is float and isinstance(value, int):  # or a later call's float would be truncated
        return types.float64
    if annotation is AnyView:
        return ViewType(None, value.ndim, dense=False)
    if isinstance(value, np.ndarray):
        return ViewType(numba.from_dtype(value.dtype), value.ndim, dense=True)
    if isinstance(value, tuple):
        return types.BaseTuple.from_types(types_of(value, type(value)), type(value))
    return numba.typeof(value)


@unbox(_ConstantType)
def _check_constant(constant: _ConstantType, number: ir.Value, c: Any) -> NativeValue:
    value = c.unbox(constant.literal_type, number).value
    matches = c.builder.icmp_signed("==", value, value.type(constant.literal_value))
    return _refused_unless(matches, value, constant, c)


@unbox(ViewType)
def _borrow(view_type: ViewType, array: ir.Value, c: Any) -> NativeValue:
    """A view of the array's memory, if it has the view's dtype, number of axes and contiguity."""
    builder = c.builder
    view = c.context.make_helper(builder, view_type)
    native = c.context.make_helper(builder, types.Array(types.uint8, view_type.ndim, "A"))
    matches = cgutils.alloca_once_value(builder, cgutils.false_bit)

    with contextlib.ExitStack() as checks:

        def require(value: ir.Value, comparison: str, expected: int) -> None:
            passes = builder.icmp_signed(comparison, value, value.type(expected))
            checks.enter_context(builder.if_then(passes, likely=True))

        require(_is_array(array, c), "==", 1)
        require(_field(builder, array, _NDIM, _INT), "==", view_type.ndim)
        c.pyapi.numba_array_adaptor(array, builder.bitcast(native._getpointer(), c.pyapi.voidptr))
        view.data, view.shape, view.strides = native.data, native.shape, native.strides

        descriptor = _field(builder, array, _DESCRIPTOR, c.pyapi.pyobj)
        kind = _field(builder, descriptor, _KIND, _CHAR)
        require(_field(builder, descriptor, _BYTE_ORDER, _CHAR), "!=", ord(_SWAPPED))
        if view_type.dtype is None:
            view.kind, view.itemsize = kind, native.itemsize
        else:
            dtype = as_dtype(view_type.dtype)
            require(kind, "==", ord(dtype.kind))
            require(native.itemsize, "==", dtype.itemsize)
            require(_has_gaps(builder, native), "==", 0)
        builder.store(cgutils.true_bit, matches)

    return _refused_unless(builder.load(matches), view._getvalue(), view_type, c)


def _has_gaps(builder: ir.IRBuilder, native: Any) -> ir.Value:
    """Whether it has neighbours on its last axis that aren't so in memory."""
    last, one = len(native.shape.type) - 1, native.nitems.type(1)
    length, stride = (builder.extract_value(x, last) for x in (native.shape, native.strides))
    has_pairs = builder.and_(*(builder.icmp_signed(">", x, one) for x in (length, native.nitems)))
    return builder.and_(has_pairs, builder.icmp_signed("!=", stride, native.itemsize))


def _is_array(value: ir.Value, c: Any) -> ir.Value:
    signature = ir.FunctionType(_INT, [c.pyapi.pyobj] * 2)
    is_instance = cgutils.get_or_insert_function(c.builder.module, signature, "PyObject_IsInstance")
    return c.builder.call(is_instance, [value, c.pyapi.get_c_object(_NDARRAY)])


def _field(builder: ir.IRBuilder, start: ir.Value, offset: int, content: ir.Type) -> ir.Value:
    return builder.load(cgutils.pointer_add(builder, start, offset, content.as_pointer()))


def _refused_unless(matches: ir.Value, value: ir.Value, expected: types.Type, c: Any) -> Any:
    is_error = c.builder.not_(matches)
    with cgutils.if_unlikely(c.builder, is_error):
        message = f"a kernel was compiled for {expected}, and was given another type or layout"
        c.pyapi.err_set_string("PyExc_TypeError", message)
    return NativeValue(value, is_error)
