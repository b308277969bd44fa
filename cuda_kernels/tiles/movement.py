"""Operations that move a tile's entries between lanes, or depend on where they are."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import types

from .. import ptx
from ..extending import I1, I32, attributes, cast, primitive
from .arithmetic import part
from .layout import (
    TILE,
    Form,
    Grid,
    TileType,
    each,
    grid_of,
    lane_columns,
    lane_rows,
    value_of,
    widened,
)


def _moved(tile: TileType, compute: Callable[..., Grid], *index: Any, **changes: Any) -> Any:
    """A definition from ``compute(builder, grid)``, which also gets any index as an int32."""

    def emit(builder: ir.IRBuilder, value: ir.Value, *given: ir.Value) -> ir.Value:
        numbers = [cast(builder, *x, types.int32) for x in zip(given, index, strict=False)]
        return value_of(builder, compute(builder, grid_of(builder, tile.form, value), *numbers))

    return TileType(tile.form, **changes), emit


def _shuffled(builder: ir.IRBuilder, mode: str, grid: Grid, source: ir.Value) -> Grid:
    return each(lambda x: ptx.shuffle(builder, mode, x, source), grid)


def _chosen(builder: ir.IRBuilder, number: ir.Value, bit: int, off: Grid, on: Grid) -> Grid:
    is_set = builder.trunc(builder.lshr(number, I32(bit)), I1)
    return each(functools.partial(builder.select, is_set), on, off)


@primitive
def row_numbers() -> Any:
    """The column 0, 1, ..., 15."""
    form = Form("int", False, TILE, 1)
    return TileType(form), lambda b: value_of(b, np.fromiter(lane_rows(b), object))


@primitive
def column_numbers() -> Any:
    """The row 0, 1, ..., 15."""
    form = Form("int", False, 1, TILE)
    return TileType(form), lambda b: value_of(b, np.fromiter(lane_columns(b), object))


@primitive
def row(tile: TileType, index: Any) -> Any:
    def compute(builder: ir.IRBuilder, x: Grid, i: ir.Value) -> Grid:
        high, low = builder.and_(i, I32(12)), builder.and_(i, I32(1))
        group = builder.or_(builder.shl(high, I32(1)), builder.shl(low, I32(2)))
        source = builder.or_(group, builder.and_(ptx.lane(builder), I32(3)))
        return _shuffled(builder, "idx", _chosen(builder, i, 1, x[:, :1], x[:, 1:]), source)

    return _moved(tile, compute, index, rows=1)


@primitive
def any_row(tile: TileType) -> Any:
    """Of a tile whose rows are all the same."""
    return _moved(tile, lambda _, x: x[:, :1], rows=1)


@primitive
def column(tile: TileType, index: Any) -> Any:
    def compute(builder: ir.IRBuilder, x: Grid, j: ir.Value) -> Grid:
        for bit in 0, 1:
            x = _chosen(builder, j, bit, x[..., ::2], x[..., 1::2])
        source = builder.or_(builder.and_(ptx.lane(builder), I32(28)), builder.lshr(j, I32(2)))
        return _shuffled(builder, "idx", x, source)

    return _moved(tile, compute, index, columns=1)


@primitive
def partners(tile: TileType, distance: Any) -> Any:
    """Row i becomes row ``i ^ distance``, for a distance of 1, 2, 4 or 8."""

    def compute(builder: ir.IRBuilder, x: Grid, size: ir.Value) -> Grid:
        is_first = builder.icmp_unsigned("==", size, I32(1))
        lanes = builder.select(is_first, I32(4), builder.shl(size, I32(1)))
        return _chosen(builder, size, 1, _shuffled(builder, "bfly", x, lanes), x[:, ::-1])

    return _moved(tile, compute, distance)


@primitive
def neighbours(tile: TileType) -> Any:
    """Column j becomes column ``j ^ 1``."""
    return _moved(tile, lambda _, x: x[..., [1, 0, 3, 2]])


def _sums(axis: int, lanes: Any, builder: ir.IRBuilder, x: Grid) -> Grid:
    x = functools.reduce(functools.partial(each, builder.fadd), np.split(x, x.shape[axis], axis))
    for distance in lanes:
        x = each(builder.fadd, x, _shuffled(builder, "bfly", x, I32(distance)))
    return x


@primitive
def row_sums(tile: TileType) -> Any:
    return _moved(tile, functools.partial(_sums, 2, (1, 2)), columns=1)


@primitive
def column_sums(tile: TileType) -> Any:
    return _moved(tile, functools.partial(_sums, 1, (4, 8, 16)), rows=1)


@primitive
def everywhere(condition: TileType) -> Any:
    """``condition.all()``, which is the same in every lane."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        own = functools.reduce(builder.and_, grid_of(builder, condition.form, value).flat)
        return ptx.every_lane(builder, own)

    return types.boolean, emit


def _transpose(form: Form, builder: ir.IRBuilder, x: Grid) -> Grid:
    """By blocks of 8 × 8, of which a lane has two entries of one row."""
    if form.precision == "bf16":
        return each(functools.partial(ptx.transpose_halves, builder), x.swapaxes(1, 2))
    x = widened(x, form._replace(rows=TILE, columns=TILE)).reshape(-1, 2, 2, 2).swapaxes(1, 2)
    # A lane wants the entries (2t, g) and (2t + 1, g). It first takes the one whose row has the
    # parity of g, so that each lane knows which of its own two to send.
    lane = ptx.lane(builder)
    quad = builder.shl(builder.and_(lane, I32(3)), I32(3))
    source = builder.or_(builder.or_(quad, builder.and_(lane, I32(4))), builder.lshr(lane, I32(3)))
    sent = _chosen(builder, lane, 2, x, x[..., ::-1])
    first = _shuffled(builder, "idx", sent[..., :1], source)
    second = _shuffled(builder, "idx", sent[..., 1:], builder.xor(source, I32(4)))
    x = np.concatenate([first, second], axis=-1)
    x = _chosen(builder, lane, 2, x, x[..., ::-1]).reshape(-1, 2, 4)
    return x[:, : form.columns, : form.rows]


@attributes(TileType)
def _attribute(tile: TileType, name: str) -> Any:
    if name == "T":
        form = tile.form
        transpose = functools.partial(_transpose, form)
        return _moved(tile, transpose, rows=form.columns, columns=form.rows)
    return part(tile, name == "imag") if name in ("real", "imag") else None
