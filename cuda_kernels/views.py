"""Views: the form that arrays take inside a kernel.

``x[i, j]`` reads or writes an element, and fewer indices, or slices without a step, give a view.
There are no negative indices, and only slices are clipped to the shape. A view has `shape` and `T`.
Half-precision elements are read as float32, and a value is converted as it is written.
"""

import operator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir
from numba.cuda import types
from numba.cuda.models import StructModel, register_model
from numba.cuda.np.numpy_support import as_dtype, from_dtype

from . import ptx
from .extending import (
    F32,
    I8,
    I16,
    I64,
    array,
    attributes,
    cast,
    members,
    operation,
    primitive,
    struct,
)

#: In annotations, an array as a kernel sees it.
View: TypeAlias = Any

GLOBAL, SHARED = 1, 3
#: PTX's names for the dtypes of half precision.
HALVES = {"float16": "f16", "bfloat16": "bf16"}
#: A `Packed` array is read in packets of this many elements.
PACKET = 4
_FARTHEST_ROW = 2**26


class Packed(NamedTuple):
    """Marks an array for which `is_packed` holds. Its last axis may be cut only between packets."""

    array: Any


def is_packed(x: Any) -> bool:
    """Whether the last axis consists of whole packets, each contiguous and aligned.

    Offsets within a few rows of any other axis but the first must also fit in 32 bits.
    """
    spacing = x.data.ptr
    for size, stride in zip(x.shape[:-1], x.strides, strict=False):
        spacing |= stride * (size > 1)
    is_aligned = not spacing % min(PACKET * x.itemsize, 16) and not x.shape[-1] % PACKET
    is_near = max(x.shape[-1], *map(abs, x.strides[1:])) < _FARTHEST_ROW
    return not x.size or (is_aligned and is_near and x.strides[-1] == x.itemsize)


class ViewType(types.Type):
    def __init__(self, element: str, ndim: int, packed: bool = False, space: int = GLOBAL) -> None:
        self.element, self.ndim, self.packed, self.space = element, ndim, packed, space
        super().__init__(f"View({element}, {ndim}, {packed}, {space})")

    @property
    def scalar(self) -> Any:
        """The type that an element is read as."""
        return types.float32 if self.element in HALVES else from_dtype(np.dtype(self.element))

    @property
    def itemsize(self) -> int:
        return 2 if self.element in HALVES else np.dtype(self.element).itemsize


@register_model(ViewType)
class _ViewModel(StructModel):
    def __init__(self, manager: Any, view: ViewType) -> None:
        extents = types.UniTuple(types.int64, view.ndim)
        fields = [("address", types.int64), ("shape", extents), ("strides", extents)]
        super().__init__(manager, view, fields)


class Parts(NamedTuple):
    """A view's fields, for code that emits accesses.

    Strides are in bytes. An empty slice may have a negative size, which saves clipping each one.
    """

    address: ir.Value
    shape: list[ir.Value]
    strides: list[ir.Value]

    @classmethod
    def of(cls, builder: ir.IRBuilder, view: ViewType, value: ir.Value) -> "Parts":
        address, shape, strides = members(builder, value)
        parts = cls(address, members(builder, shape), members(builder, strides))
        if view.packed:
            parts.strides[-1] = I64(view.itemsize)
        return parts

    def value(self, builder: ir.IRBuilder) -> ir.Value:
        return struct(builder, [self.address, *(array(builder, x) for x in self[1:])])


def pointer(builder: ir.IRBuilder, space: int, address: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.inttoptr(address, kind.as_pointer(space))


def load(builder: ir.IRBuilder, view: ViewType, address: ir.Value) -> ir.Value:
    """One element, as a `ViewType.scalar`."""
    if view.element in HALVES:
        bits = builder.load(pointer(builder, view.space, address, I16))
        return ptx.from_half(builder, HALVES[view.element], bits)
    model = builder.context.data_model_manager[view.scalar]
    place = pointer(builder, view.space, address, model.get_data_type())
    return model.from_data(builder, builder.load(place))


def store(builder: ir.IRBuilder, view: ViewType, address: ir.Value, value: ir.Value) -> None:
    if view.element in HALVES:
        value = builder.trunc(ptx.to_halves(builder, HALVES[view.element], value, F32(0)), I16)
    else:
        value = builder.context.data_model_manager[view.scalar].as_data(builder, value)
    builder.store(value, pointer(builder, view.space, address, value.type))


def _indexed(view: ViewType, index: Any) -> tuple[ViewType, Any]:
    """The type of the view that an index leaves, and a function that emits its `Parts`."""
    is_tuple = isinstance(index, types.BaseTuple)
    kinds = list(index) if is_tuple else [index]
    kinds += [None] * (view.ndim - len(kinds))
    is_kept = [not isinstance(kind, types.Integer) for kind in kinds]

    def emit(builder: ir.IRBuilder, value: ir.Value, given: ir.Value) -> Parts:
        address, shape, strides = Parts.of(builder, view, value)
        for axis, entry in enumerate(members(builder, given) if is_tuple else [given]):
            if is_kept[axis]:
                start, stop, _ = members(builder, entry)
                is_inside = builder.icmp_signed("<", stop, shape[axis])
                shape[axis] = builder.sub(builder.select(is_inside, stop, shape[axis]), start)
            else:
                start = cast(builder, entry, kinds[axis], types.int64)
            address = builder.add(address, builder.mul(start, strides[axis]))
        kept = [axis for axis in range(view.ndim) if is_kept[axis]]
        return Parts(address, [shape[axis] for axis in kept], [strides[axis] for axis in kept])

    return ViewType(view.element, sum(is_kept), view.packed and is_kept[-1], view.space), emit


@operation(operator.getitem, ViewType, 2)
def _getitem(view: ViewType, index: Any) -> Any:
    result, locate = _indexed(view, index)
    if result.ndim:
        return result, lambda builder, *values: locate(builder, *values).value(builder)
    return view.scalar, lambda builder, *values: load(builder, view, locate(builder, *values)[0])


@operation(operator.setitem, ViewType, 3)
def _setitem(view: ViewType, index: Any, scalar: Any) -> Any:
    """A real array takes the real part of a complex value."""
    result, locate = _indexed(view, index)

    def emit(builder: ir.IRBuilder, target: ir.Value, place: ir.Value, value: ir.Value) -> None:
        kind = scalar
        if isinstance(kind, types.Complex) and not isinstance(view.scalar, types.Complex):
            value, kind = builder.extract_value(value, 0), kind.underlying_float
        address = locate(builder, target, place).address
        store(builder, view, address, cast(builder, value, kind, view.scalar))

    return None if result.ndim else (types.none, emit)


@primitive
def window(view: ViewType, start: Any, size: Any) -> Any:
    """``view[start : start + size]``, unclipped. Several views then share their bounds checks."""
    locate = _indexed(view, start)[1]

    def emit(builder: ir.IRBuilder, value: ir.Value, first: ir.Value, count: ir.Value) -> ir.Value:
        _, (_, *shape), strides = Parts.of(builder, view, value)
        shape.insert(0, cast(builder, count, size, types.int64))
        return Parts(locate(builder, value, first).address, shape, strides).value(builder)

    return view, emit


@attributes(ViewType)
def _attribute(view: ViewType, name: str) -> Any:
    def transpose(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        address, shape, strides = Parts.of(builder, view, value)
        return Parts(address, shape[::-1], strides[::-1]).value(builder)

    def shape(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        sizes = Parts.of(builder, view, value).shape
        return array(builder, [ptx.call(builder, "__nv_llmax", I64, x, I64(0)) for x in sizes])

    return {
        "shape": (types.UniTuple(types.int64, view.ndim), shape),
        "T": (ViewType(view.element, view.ndim, False, view.space), transpose),
    }.get(name)


@primitive
def atomic_add(view: ViewType, index: Any, scalar: Any) -> Any:
    """``view[index] += scalar``, and the value before, for integers and floats of 4 or 8 bytes."""
    locate = _indexed(view, index)[1]

    def emit(builder: ir.IRBuilder, target: ir.Value, place: ir.Value, value: ir.Value) -> ir.Value:
        value = cast(builder, value, scalar, view.scalar)
        address = pointer(builder, view.space, locate(builder, target, place).address, value.type)
        if isinstance(view.scalar, types.Integer):
            return builder.atomic_rmw("add", address, value, "monotonic")
        kind = f"f{view.scalar.bitwidth}"
        name = f"llvm.nvvm.atomic.load.add.{kind}.p{view.space}{kind}"
        return ptx.call(builder, name, value.type, address, value)

    return view.scalar, emit


def shared_address(builder: ir.IRBuilder) -> ir.Value:
    """Where the shared memory that a launch asks for starts."""
    memory = builder.module.globals.get("scratch")
    if memory is None:
        memory = ir.GlobalVariable(builder.module, ir.ArrayType(I8, 0), "scratch", SHARED)
        memory.linkage, memory.align = "external", 16
    return builder.ptrtoint(memory, I64)


@primitive
def shared(scalar_type: Any, shape: Any, offset: Any) -> Any:
    """A contiguous view of shared memory, from `offset` bytes on.

    Its dtype is given as a NumPy scalar type, or as a view that has it.
    """
    is_view = isinstance(scalar_type, ViewType)
    element = scalar_type.element if is_view else as_dtype(scalar_type.instance_type).name
    view = ViewType(element, len(shape), False, SHARED)

    def emit(builder: ir.IRBuilder, _: ir.Value, sizes: ir.Value, start: ir.Value) -> ir.Value:
        pairs = zip(members(builder, sizes), shape, strict=True)
        extents = [cast(builder, size, kind, types.int64) for size, kind in pairs]
        strides = [I64(view.itemsize)]
        for size in extents[:0:-1]:
            strides.insert(0, builder.mul(size, strides[0]))
        address = builder.add(shared_address(builder), cast(builder, start, offset, types.int64))
        return Parts(address, extents, strides).value(builder)

    return view, emit
