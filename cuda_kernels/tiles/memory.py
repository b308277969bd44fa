"""Tiles as parts of matrices in memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types

from .. import ptx, vectors, views
from ..extending import F32, F64, I32, I64, StaticType, primitive
from ..views import HALVES, PACKET, Parts, ViewType
from .layout import (
    Form,
    Grid,
    TileType,
    converted,
    each,
    filled,
    is_first_copy,
    lane_columns,
    lane_rows,
    merged,
    packed,
    unpacked,
    value_of,
    widened,
)

_CACHE_LINE = 128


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
            return vectors.load(builder, matrix.space, address, kind, count * parts)
        if count == 1:
            return [views.load(builder, matrix, address)]
        return vectors.load(builder, matrix.space, address, I32, count // 2)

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


@primitive
def write(matrix: ViewType, tile: TileType) -> Any:
    """As much of the tile as the matrix has room for. A real matrix takes the real part."""
    (kind, parts), form = _floats(matrix), tile.form.unrounded

    def emit(builder: ir.IRBuilder, target: ir.Value, value: ir.Value) -> None:
        grid = widened(converted(builder, tile, value, form), form._replace(is_complex=True))
        grid = _resized(builder, grid[:parts], kind)
        for i, run, address, exists in _runs(builder, matrix, target, form):
            entries = grid[:, i, run].T.ravel()
            with builder.if_then(builder.and_(exists, is_first_copy(builder, form))):
                if matrix.element in HALVES and len(entries) == 1:
                    views.store(builder, matrix, address, entries[0])
                    continue
                if matrix.element in HALVES:
                    entries = packed(builder, HALVES[matrix.element], entries)
                vectors.store(builder, matrix.space, address, list(entries))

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
