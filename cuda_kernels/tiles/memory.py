"""Tiles in memory: as parts of matrices, and in stacks, where they keep their lanes' order."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.models import PrimitiveModel, register_model

from .. import ptx, views
from ..extending import F32, F64, I32, I64, StaticType, cast, operation, primitive
from ..views import GLOBAL, HALVES, PACKET, SHARED, Parts, ViewType, pointer
from .layout import (
    Form,
    Grid,
    TileType,
    converted,
    each,
    filled,
    lane_columns,
    lane_rows,
    merged,
    packed,
    unpacked,
    value_of,
    widened,
)

#: In annotations, tiles of one form, indexed by their number.
Stack: TypeAlias = Any

_WIDEST_ACCESS, _CACHE_LINE = 16, 128
_BYTES = {I32: 4, F32: 4, F64: 8}


def _accesses(
    builder: ir.IRBuilder, space: int, address: ir.Value, kind: ir.Type, count: int, step: int
) -> Iterator[tuple[ir.Value, slice, int]]:
    """Split so many values into vectors `step` bytes apart: their pointers, values and sizes."""
    size = min(count, _WIDEST_ACCESS // _BYTES[kind])
    for number in range(count // size):
        place = builder.add(address, I64(number * step))
        vector = pointer(builder, space, place, ir.VectorType(kind, size))
        yield vector, slice(number * size, (number + 1) * size), size * _BYTES[kind]


def _load(builder: ir.IRBuilder, *where: Any) -> list[ir.Value]:
    vectors = [builder.load(vector, align=size) for vector, _, size in _accesses(builder, *where)]
    return [builder.extract_element(x, I32(i)) for x in vectors for i in range(x.type.count)]


def _store(
    builder: ir.IRBuilder, space: int, address: ir.Value, values: Sequence[ir.Value], step: int
) -> None:
    for target, part, size in _accesses(builder, space, address, values[0].type, len(values), step):
        vector = target.type.pointee(ir.Undefined)
        for place, value in enumerate(values[part]):
            vector = builder.insert_element(vector, value, I32(place))
        builder.store(vector, target, align=size)


def _runs(
    builder: ir.IRBuilder, view: ViewType, matrix: ir.Value, form: Form
) -> Iterator[tuple[int, slice, ir.Value, ir.Value]]:
    """The entries that a lane moves at once: their row and columns, address, and if they exist."""
    address, shape, strides = Parts.of(builder, view, matrix)
    rows = lane_rows(builder) if form.rows > 1 else [I32(0)]
    columns = lane_columns(builder) if form.columns > 1 else [I32(0)]
    run = PACKET if view.packed and form.columns > 1 else 1
    width = builder.trunc(shape[1], I32) if view.packed else shape[1]
    for i, j in np.ndindex(len(rows), len(columns) // run):
        down, across = builder.zext(rows[i], I64), builder.zext(columns[j * run], I64)
        offset = builder.add(builder.mul(down, strides[0]), builder.mul(across, strides[1]))
        has_row = builder.icmp_signed("<", down, shape[0])
        has_column = builder.icmp_signed("<", columns[j * run] if view.packed else across, width)
        place = builder.add(address, offset)
        yield i, slice(j * run, (j + 1) * run), place, builder.and_(has_row, has_column)


def _floats(view: ViewType) -> tuple[ir.Type, int]:
    """The type of an element's parts once they are read, and their number."""
    parts = 1 + isinstance(view.scalar, types.Complex)
    return (F64 if view.itemsize == 8 * parts else F32), parts


def _resized(builder: ir.IRBuilder, grid: Grid, kind: ir.Type) -> Grid:
    if grid.flat[0].type == kind:
        return grid
    return each(lambda x: (builder.fpext if kind == F64 else builder.fptrunc)(x, kind), grid)


@primitive
def read(mode: StaticType, matrix: ViewType, rows: Any, columns: Any) -> Any:
    """The top left corner of a matrix of floats, with zeros for what it lacks."""
    kind, parts = _floats(matrix)
    form = Form(mode.value.precision, parts == 2, rows.literal_value, columns.literal_value)

    def fetch(builder: ir.IRBuilder, address: ir.Value, count: int) -> list[ir.Value]:
        if matrix.element not in HALVES:
            return _load(builder, matrix.space, address, kind, count * parts, _WIDEST_ACCESS)
        if count == 1:
            return [views.load(builder, matrix, address)]
        return _load(builder, matrix.space, address, I32, count // 2, 0)

    def emit(builder: ir.IRBuilder, _: ir.Value, value: ir.Value, *sizes: ir.Value) -> ir.Value:
        grid = filled(form.grid, None)
        for i, run, address, exists in _runs(builder, matrix, value, form):
            before = builder.block
            with builder.if_then(exists):
                found = np.fromiter(fetch(builder, address, run.stop - run.start), object)
                inside = builder.block
            found = merged(builder, (found, inside), (filled((1,), found[0].type(0)), before))
            if found[0].type == I32:  # outside the branch, so that nothing there waits for the load
                found = unpacked(builder, HALVES[matrix.element], found)
            grid[:, i, run] = found.reshape(-1, parts).T
        return value_of(builder, _resized(builder, grid, form.element))

    return TileType(form), emit


def _is_first_copy(builder: ir.IRBuilder, form: Form) -> ir.Value:
    """Several lanes hold each entry of a row or a column, and one of them writes it."""
    copies = 28 * (form.rows == 1) + 3 * (form.columns == 1)
    return builder.icmp_unsigned("==", builder.and_(ptx.lane(builder), I32(copies)), I32(0))


@primitive
def write(matrix: ViewType, tile: TileType) -> Any:
    """As much of the tile as the matrix has room for. A real matrix takes the real part."""
    (kind, parts), form = _floats(matrix), tile.form.unrounded

    def emit(builder: ir.IRBuilder, target: ir.Value, value: ir.Value) -> None:
        grid = widened(converted(builder, tile, value, form), form._replace(is_complex=True))
        grid = _resized(builder, grid[:parts], kind)
        for i, run, address, exists in _runs(builder, matrix, target, form):
            entries = grid[:, i, run].T.ravel()
            with builder.if_then(builder.and_(exists, _is_first_copy(builder, form))):
                if matrix.element in HALVES and len(entries) == 1:
                    views.store(builder, matrix, address, entries[0])
                    continue
                if matrix.element in HALVES:
                    entries = packed(builder, HALVES[matrix.element], entries)
                _store(builder, matrix.space, address, list(entries), _WIDEST_ACCESS)

    return types.none, emit


@primitive
def prefetch(matrix: ViewType) -> Any:
    """Start to bring a matrix of up to 16 rows into the second-level cache, if it is packed."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> None:
        if not matrix.packed:
            return
        address, (rows, columns), (stride, size) = Parts.of(builder, matrix, value)
        lane = builder.zext(ptx.lane(builder), I64)
        i, first = builder.lshr(lane, I64(1)), builder.and_(lane, I64(1))
        start = builder.add(address, builder.mul(i, stride))
        end = builder.select(builder.icmp_signed("<", i, rows), builder.mul(columns, size), I64(0))
        span = builder.mul(first, I64(_CACHE_LINE)), end, I64(2 * _CACHE_LINE)
        with cgutils.for_range_slice(builder, *span) as (offset, _):
            ptx.prefetch(builder, builder.add(start, offset))

    return types.none, emit


class StackType(types.Type):
    """In the address space None, a stack is in registers, as long as its indices are constants."""

    def __init__(self, form: Form, space: int | None) -> None:
        self.form, self.space = form, space
        self.lanes = (8 if form.rows > 1 else 1) * (4 if form.columns > 1 else 1)
        #: The bytes of one tile in one lane, and the most of them that lie together.
        self.size = math.prod(form.grid) * _BYTES[form.element]
        self.run = min(self.size, _WIDEST_ACCESS)
        super().__init__(f"Stack({tuple(form)}, {space})")


@register_model(StackType)
class _StackModel(PrimitiveModel):
    def __init__(self, manager: Any, tiles: StackType) -> None:
        kind = I64 if tiles.space else tiles.form.element.as_pointer()
        super().__init__(manager, tiles, kind)


@primitive
def registers(like: TileType, count: Any) -> Any:
    """A stack of so many tiles of this form, for loops that are unrolled."""
    size = count.literal_value * math.prod(like.form.grid)

    def emit(builder: ir.IRBuilder, *_: ir.Value) -> ir.Value:
        with builder.goto_entry_block():
            room = builder.alloca(ir.ArrayType(like.form.element, size))
        return builder.gep(room, [I32(0), I32(0)])

    return StackType(like.form, None), emit


@primitive
def stack(memory: ViewType, like: TileType) -> Any:
    """A stack of tiles of this form, from the start of a view that is aligned to 16 bytes."""
    return StackType(like.form, memory.space), lambda b, view, _: b.extract_value(view, 0)


@primitive
def workspace(rooms: Any) -> Any:
    """A block's scratch bytes: its row of a matrix, or if a `Static` is given, shared memory."""
    is_shared = isinstance(rooms, StaticType)

    def emit(builder: ir.IRBuilder, given: ir.Value) -> ir.Value:
        if is_shared:
            address = views.shared_address(builder)
        else:
            start, _, (stride, _) = Parts.of(builder, rooms, given)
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
            values = _load(builder, *place, math.prod(form.grid), tiles.lanes * tiles.run)
        else:
            values = [builder.load(slot) for slot in _slots(builder, tiles, start, i)]
        return value_of(builder, np.fromiter(values, object))

    return TileType(form), emit


@operation(operator.setitem, StackType, 3)
def _set(tiles: StackType, index: Any, tile: TileType) -> Any:
    form = tiles.form

    def emit(builder: ir.IRBuilder, start: ir.Value, i: ir.Value, value: ir.Value) -> None:
        i = cast(builder, i, index, types.int64)
        values = list(widened(converted(builder, tile, value, form), form).flat)
        if tiles.space:
            with builder.if_then(_is_first_copy(builder, form)):
                address = _address(builder, tiles, start, i)
                _store(builder, tiles.space, address, values, tiles.lanes * tiles.run)
        else:
            for entry, slot in zip(values, _slots(builder, tiles, start, i), strict=True):
                builder.store(entry, slot)

    return types.none, emit
