"""Tiles as parts of matrices in memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import types

from .. import ptx, vectors, views
from ..extending import F32, F64, I32, I64, StaticType, primitive
from ..views import HALVES, PACKET, Parts, ViewType
from .layout import (
    TILE,
    Form,
    Grid,
    TileType,
    converted,
    each,
    filled,
    grid_of,
    is_first_copy,
    lane_columns,
    lane_rows,
    merged,
    packed,
    to_form,
    unpacked,
    value_of,
    widened,
)

_CACHE_LINE = 128
#: The bytes of each row that `prefetch` asks for.
PREFETCHED = 4 * _CACHE_LINE


def _height(builder: ir.IRBuilder, rows: ir.Value) -> ir.Value:
    """How many of a tile's rows a matrix has, as an int32."""
    rows = ptx.call(builder, "__nv_llmax", I64, rows, I64(0))
    return builder.trunc(ptx.call(builder, "__nv_llmin", I64, rows, I64(TILE)), I32)


def _runs(
    builder: ir.IRBuilder, view: ViewType, matrix: ir.Value, form: Form
) -> Iterator[tuple[int, slice, ir.Value, ir.Value]]:
    """The entries that a lane moves at once: their row and columns, address, and if they exist."""
    address, shape, strides = Parts.of(builder, view, matrix)
    rows = lane_rows(builder) if form.rows > 1 else [I32(0)]
    columns = lane_columns(builder) if form.columns > 1 else [I32(0)]
    run = PACKET if view.packed and form.columns > 1 else 1
    height = _height(builder, shape[0])
    # Arithmetic in 32 bits takes a third of the instructions.
    index = I32 if view.packed else I64
    width, row_stride, column_stride = (builder.trunc(x, index) for x in (shape[1], *strides))
    for i, j in np.ndindex(len(rows), len(columns) // run):
        down, across = builder.zext(rows[i], index), builder.zext(columns[j * run], index)
        offset = builder.add(builder.mul(down, row_stride), builder.mul(across, column_stride))
        has_row = builder.icmp_signed("<", rows[i], height)
        has_column = builder.icmp_signed("<", across, width)
        place = builder.add(address, builder.sext(offset, I64))
        yield i, slice(j * run, (j + 1) * run), place, builder.and_(has_row, has_column)


def _floats(view: ViewType) -> tuple[ir.Type, int]:
    """The type of an element's parts once they are read, and their number."""
    parts = 1 + isinstance(view.scalar, types.Complex)
    return (F64 if view.itemsize == 8 * parts else F32), parts


def _resized(builder: ir.IRBuilder, grid: Grid, kind: ir.Type) -> Grid:
    if grid.flat[0].type == kind:
        return grid
    return each(lambda x: (builder.fpext if kind == F64 else builder.fptrunc)(x, kind), grid)


def _as_stored(matrix: ViewType, form: Form) -> Form:
    """A real 16 × 16 tile of half precision is rounded if the matrix holds bfloat16."""
    is_same = matrix.element == "bfloat16" and form == Form("half", False, TILE, TILE)
    return form._replace(precision="bf16") if is_same else form


@primitive
def read(mode: StaticType, matrix: ViewType, rows: Any, columns: Any) -> Any:
    """The top left corner of a matrix of floats, with zeros for what it lacks."""
    kind, parts = _floats(matrix)
    form = Form(mode.value.precision, parts == 2, rows.literal_value, columns.literal_value)
    result = _as_stored(matrix, form)

    def fetch(builder: ir.IRBuilder, address: ir.Value, count: int) -> list[ir.Value]:
        if matrix.element not in HALVES:
            return vectors.load(builder, matrix.space, address, kind, count * parts)
        if count == 1:
            return [views.load(builder, matrix, address)]
        return vectors.load(builder, matrix.space, address, I32, count // 2)

    def emit(builder: ir.IRBuilder, _: ir.Value, value: ir.Value, *sizes: ir.Value) -> ir.Value:
        entries: list[ir.Value] = []
        for _i, run, address, exists in _runs(builder, matrix, value, form):
            before = builder.block
            with builder.if_then(exists):
                found = np.fromiter(fetch(builder, address, run.stop - run.start), object)
                inside = builder.block
            entries += [*merged(builder, (found, inside), (filled((1,), found[0].type(0)), before))]
        grid = np.fromiter(entries, object).reshape(form.grid[1], -1, parts).transpose(2, 0, 1)
        # Conversions come after the branches, so that nothing in those waits for a load.
        is_paired = entries[0].type == I32
        if result != form:
            return value_of(builder, grid if is_paired else packed(builder, "bf16", grid))
        grid = unpacked(builder, HALVES[matrix.element], grid) if is_paired else grid
        return value_of(builder, _resized(builder, grid, form.element))

    return TileType(result), emit


@primitive
def rounded_for(matrix: ViewType, tile: TileType) -> Any:
    """The tile, rounded if writing it there would do that. It is then quicker to transpose."""
    result, convert = to_form(tile, _as_stored(matrix, tile.form))
    return result, lambda builder, _, value: convert(builder, value)


@primitive
def write(matrix: ViewType, tile: TileType) -> Any:
    """As much of the tile as the matrix has room for. A real matrix takes the real part."""
    (kind, parts), form = _floats(matrix), tile.form.unrounded
    is_paired = matrix.element in HALVES and matrix.packed and form.columns > 1

    def emit(builder: ir.IRBuilder, target: ir.Value, value: ir.Value) -> None:
        grid = widened(converted(builder, tile, value, form), form._replace(is_complex=True))
        grid = _resized(builder, grid[:parts], kind)
        if is_paired and tile.form == _as_stored(matrix, form) != form:
            grid = grid_of(builder, tile.form, value)
        elif is_paired:
            grid = packed(builder, HALVES[matrix.element], grid)
        for i, run, address, exists in _runs(builder, matrix, target, form):
            entries = grid[:, i, run].T.ravel()
            with builder.if_then(builder.and_(exists, is_first_copy(builder, form))):
                if matrix.element in HALVES and not is_paired:
                    views.store(builder, matrix, address, entries[0])
                else:
                    vectors.store(builder, matrix.space, address, list(entries))

    return types.none, emit


@primitive
def prefetch(matrix: ViewType) -> Any:
    """Start to bring the corner of a matrix into the second-level cache, if it is packed."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> None:
        address, (rows, columns), (stride, size) = Parts.of(builder, matrix, value)
        lane, stride = ptx.lane(builder), builder.trunc(stride, I32)
        i, half = builder.lshr(lane, I32(1)), builder.and_(lane, I32(1))
        first, end = builder.mul(half, I32(_CACHE_LINE)), builder.mul(columns, size)
        start = builder.add(address, builder.sext(builder.add(builder.mul(i, stride), first), I64))
        has_row = builder.icmp_signed("<", i, _height(builder, rows))
        left = builder.sub(builder.trunc(end, I32), first)
        for offset in (0, 2 * _CACHE_LINE) * matrix.packed:
            has_line = builder.icmp_signed(">", left, I32(offset))
            with builder.if_then(builder.and_(has_row, has_line)):
                ptx.prefetch(builder, builder.add(start, I64(offset)))

    return types.none, emit
