"""Stacks of tiles, in registers or in memory, where they keep their lanes' order."""

import math
import operator
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba.cuda import types
from numba.cuda.models import PrimitiveModel, register_model

from .. import ptx, vectors, views
from ..extending import I32, I64, StaticType, cast, operation, primitive
from ..views import GLOBAL, SHARED, Parts, ViewType
from .layout import Form, Grid, TileType, converted, is_first_copy, value_of, widened

#: In annotations, tiles of one form, indexed by their number.
Stack: TypeAlias = Any


class StackType(types.Type):
    """In the address space None, a stack is in registers, as long as its indices are constants."""

    def __init__(self, form: Form, space: int | None) -> None:
        self.form, self.space = form, space
        self.lanes = (8 if form.rows > 1 else 1) * (4 if form.columns > 1 else 1)
        #: The bytes of one tile in one lane, and the most of them that lie together.
        self.size = math.prod(form.grid) * vectors.BYTES[form.element]
        self.run = min(self.size, vectors.WIDEST)
        super().__init__(f"Stack({tuple(form)}, {space})")


@register_model(StackType)
class _StackModel(PrimitiveModel):
    def __init__(self, manager: Any, tiles: StackType) -> None:
        kind = I64 if tiles.space else tiles.form.element.as_pointer()
        super().__init__(manager, tiles, kind)


def _in_registers(form: Form, count: int) -> Any:
    def emit(builder: ir.IRBuilder, *_: ir.Value) -> ir.Value:
        with builder.goto_entry_block():
            storage = builder.alloca(ir.ArrayType(form.element, count * math.prod(form.grid)))
        return builder.gep(storage, [I32(0), I32(0)])

    return StackType(form, None), emit


@primitive
def registers(like: TileType, count: Any) -> Any:
    """A stack of `count` tiles of this form, for loops that are unrolled."""
    return _in_registers(like.form, count.literal_value)


@primitive
def in_registers(tiles: StackType, count: Any) -> Any:
    """A new stack of `count` such tiles in registers, or if that is 0, the given stack itself."""
    if not count.literal_value:
        return tiles, lambda _, start, __: start
    return _in_registers(tiles.form, count.literal_value)


@primitive
def stack(memory: ViewType, like: TileType) -> Any:
    """A stack of tiles of this form, from the start of a view that is aligned to 16 bytes."""
    return StackType(like.form, memory.space), lambda b, view, _: b.extract_value(view, 0)


@primitive
def workspace(scratch: Any) -> Any:
    """A block's scratch bytes: its row of a matrix, or if a `Static` is given, shared memory."""
    is_shared = isinstance(scratch, StaticType)

    def emit(builder: ir.IRBuilder, given: ir.Value) -> ir.Value:
        if is_shared:
            address = views.shared_address(builder)
        else:
            start, _, (stride, _) = Parts.of(builder, scratch, given)
            block = builder.zext(ptx.call(builder, "llvm.nvvm.read.ptx.sreg.ctaid.x", I32), I64)
            address = builder.add(start, builder.mul(block, stride))
        return Parts(address, [I64(2**62)], [I64(1)]).value(builder)

    return ViewType("uint8", 1, True, SHARED if is_shared else GLOBAL), emit


def _address(builder: ir.IRBuilder, tiles: StackType, start: ir.Value, i: ir.Value) -> ir.Value:
    """Where a lane's first run of tile `i` is. The lanes' runs are adjacent, so no banks clash."""
    lane = ptx.lane(builder)
    lane = builder.lshr(lane, I32(2)) if tiles.form.columns == 1 else lane
    own = builder.mul(builder.zext(builder.and_(lane, I32(tiles.lanes - 1)), I64), I64(tiles.run))
    return builder.add(builder.add(start, own), builder.mul(i, I64(tiles.lanes * tiles.size)))


def _regrouped(form: Form, values: Any) -> Grid:
    """From a tile's order to a stack's or back. A stack has the fours that the tensor cores sum."""
    flat = np.fromiter(values, object)
    return flat.reshape(-1, 2, 2, 2).swapaxes(1, 2).ravel() if form.grid[1:] == (2, 4) else flat


def _slots(builder: ir.IRBuilder, tiles: StackType, start: ir.Value, i: ir.Value) -> list[ir.Value]:
    count = math.prod(tiles.form.grid)
    first = builder.mul(i, I64(count))
    return [builder.gep(start, [builder.add(first, I64(place))], True) for place in range(count)]


@operation(operator.getitem, StackType, 2)
def _get(tiles: StackType, index: Any) -> Any:
    form = tiles.form

    def emit(builder: ir.IRBuilder, start: ir.Value, i: ir.Value) -> ir.Value:
        i = cast(builder, i, index, types.int64)
        if tiles.space:
            place = tiles.space, _address(builder, tiles, start, i), form.element
            values = vectors.load(builder, *place, math.prod(form.grid), tiles.lanes * tiles.run)
        else:
            values = [builder.load(slot) for slot in _slots(builder, tiles, start, i)]
        return value_of(builder, _regrouped(form, values))

    return TileType(form), emit


@operation(operator.setitem, StackType, 3)
def _set(tiles: StackType, index: Any, tile: TileType) -> Any:
    form = tiles.form

    def emit(builder: ir.IRBuilder, start: ir.Value, i: ir.Value, value: ir.Value) -> None:
        i = cast(builder, i, index, types.int64)
        values = list(_regrouped(form, widened(converted(builder, tile, value, form), form).flat))
        if tiles.space:
            with builder.if_then(is_first_copy(builder, form)):
                address = _address(builder, tiles, start, i)
                vectors.store(builder, tiles.space, address, values, tiles.lanes * tiles.run)
        else:
            for entry, slot in zip(values, _slots(builder, tiles, start, i), strict=True):
                builder.store(entry, slot)

    return types.none, emit
