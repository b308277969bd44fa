"""Operations on each entry of a tile. A scalar takes the tile's precision, and never raises it."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from .. import ptx
from ..extending import F32, StaticType, operation, primitive
from .layout import Form, Grid, TileType, converted, each, filled, value_of, widened

_RANKS = ["bool", "int", "half", "single", "double"]


def _common(*kinds: Any) -> Form:
    forms = [x.form.unrounded for x in kinds if isinstance(x, TileType)]
    precisions, *others = zip(*forms, strict=True)
    return Form(max(precisions, key=_RANKS.index), *map(max, others))


def _entrywise(kinds: tuple[Any, ...], compute: Callable[..., Grid], **changes: Any) -> Any:
    """A definition from ``compute(builder, *grids)``. The result has the common form, changed."""
    common = _common(*kinds)
    result = TileType(common, **changes)

    def emit(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        grids = [converted(builder, *pair, common) for pair in zip(kinds, values, strict=True)]
        return value_of(builder, widened(compute(builder, *grids), result.form))

    return result, emit


def _zeros(mode: StaticType, rows: Any, columns: Any, is_complex: bool) -> Any:
    form = Form(mode.value.precision, is_complex, rows.literal_value, columns.literal_value)
    return TileType(form), lambda builder, *_: value_of(builder, filled(form.grid, form.element(0)))


@primitive
def zeros(mode: StaticType, rows: Any, columns: Any) -> Any:
    return _zeros(mode, rows, columns, mode.value.is_complex)


@primitive
def real_zeros(mode: StaticType, rows: Any, columns: Any) -> Any:
    return _zeros(mode, rows, columns, False)


def _is_float(grid: Grid) -> bool:
    return not isinstance(grid.flat[0].type, ir.IntType)


def negated(builder: ir.IRBuilder, x: Grid) -> Grid:
    return each(lambda entry: builder.fsub(entry.type(-0.0), entry), x)


def _add(builder: ir.IRBuilder, x: Grid, y: Grid) -> Grid:
    x, y = sorted([x, y], key=len)
    shared = each(builder.fadd if _is_float(x) else builder.add, x, y[: len(x)])
    return np.concatenate(
        [shared, np.broadcast_to(y[len(x) :], (len(y) - len(x), *shared.shape[1:]))]
    )


def _subtract(builder: ir.IRBuilder, x: Grid, y: Grid) -> Grid:
    return _add(builder, x, negated(builder, y)) if _is_float(x) else each(builder.sub, x, y)


def _multiply(builder: ir.IRBuilder, x: Grid, y: Grid) -> Grid:
    if len(x) == len(y) == 2:
        turned = np.stack([negated(builder, y[1]), y[0]])
        return _add(builder, each(builder.fmul, x[:1], y), each(builder.fmul, x[1:], turned))
    return each(builder.fmul, x, y)


def _compare(symbol: str, builder: ir.IRBuilder, x: Grid, y: Grid) -> Grid:
    compare = builder.fcmp_ordered if _is_float(x) else builder.icmp_signed
    return each(functools.partial(compare, symbol), x, y)


def _define(name: str, compute: Callable[..., Grid], **changes: Any) -> None:
    for function in getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__", None):
        if function:
            operation(function, TileType, 2, 2)(lambda *x: _entrywise(x, compute, **changes))


_define("add", _add)
_define("sub", _subtract)
_define("mul", _multiply)
_define("truediv", lambda builder, x, y: each(builder.fdiv, x, y))  # by a real divisor
_define("and", lambda builder, x, y: each(builder.and_, x, y))
_define("xor", lambda builder, x, y: each(builder.xor, x, y))
for _name, _symbol in {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    _define(_name, functools.partial(_compare, _symbol), precision="bool")
operation(operator.neg, TileType, 1)(lambda x: _entrywise((x,), negated))


@primitive
def where(condition: TileType, x: Any, y: Any) -> Any:
    """At least one of `x` and `y` is a tile."""
    form = _common(condition, x, y)

    def emit(builder: ir.IRBuilder, mask: ir.Value, *values: ir.Value) -> ir.Value:
        pairs = zip((x, y), values, strict=True)
        choices = [widened(converted(builder, *pair, form), form) for pair in pairs]
        mask = converted(builder, condition, mask, condition.form)
        return value_of(builder, each(builder.select, mask, *choices))

    return TileType(form), emit


def part(tile: TileType, number: int) -> Any:
    """The definition of the real part (0) or the imaginary one (1)."""

    def compute(_: Any, x: Grid) -> Grid:
        return widened(x, tile.form.unrounded._replace(is_complex=True))[number : number + 1]

    return _entrywise((tile,), compute, is_complex=False)


@primitive
def complex_of(real: TileType, imag: TileType) -> Any:
    return _entrywise((real, imag), lambda _, *x: np.concatenate(x), is_complex=True)


@primitive
def conj(tile: TileType) -> Any:
    return _entrywise((tile,), lambda b, x: np.concatenate([x[:1], negated(b, x[1:])]))


def _library(name: str, builder: ir.IRBuilder, x: Grid) -> Grid:
    name = f"__nv_{name}f" if x.flat[0].type == F32 else f"__nv_{name}"
    return each(lambda entry: ptx.call(builder, name, entry.type, entry), x)


@primitive
def is_finite(tile: TileType) -> Any:
    def compute(builder: ir.IRBuilder, x: Grid) -> Grid:
        infinity = filled((1,), x.flat[0].type(math.inf))
        parts = _compare("<", builder, _library("fabs", builder, x), infinity)
        return each(builder.and_, parts[:1], parts[-1:])

    return _entrywise((tile,), compute, precision="bool", is_complex=False)


@primitive
def exp(tile: TileType) -> Any:
    def compute(builder: ir.IRBuilder, x: Grid) -> Grid:
        if tile.form.element != F32:
            return _library("exp", builder, x)
        return each(lambda g: ptx.exp2(builder, builder.fmul(g, F32(math.log2(math.e)))), x)

    return _entrywise((tile,), compute)


@primitive
def reciprocal(tile: TileType) -> Any:
    """Of a real tile. In half precision it is one instruction, and may be off by a unit."""

    def compute(builder: ir.IRBuilder, x: Grid) -> Grid:
        if tile.form.precision == "half":
            return each(functools.partial(ptx.approximate, builder, "rcp"), x)
        return each(lambda entry: builder.fdiv(entry.type(1), entry), x)

    return _entrywise((tile,), compute)


def _full_like(tile: TileType, value: int) -> Any:
    return _entrywise((tile,), lambda _, x: filled((1, 1, 1), x.flat[0].type(value)))


@primitive
def zeros_like(tile: TileType) -> Any:
    return _full_like(tile, 0)


@primitive
def ones_like(tile: TileType) -> Any:
    return _full_like(tile, 1)


@primitive
def expm1(tile: TileType) -> Any:
    return _entrywise((tile,), functools.partial(_library, "expm1"))


@primitive
def rsqrt(tile: TileType) -> Any:
    """``1 / sqrt(tile)``. In half precision it is one instruction, and may be off by two units."""

    def compute(builder: ir.IRBuilder, x: Grid) -> Grid:
        if tile.form.precision == "half":
            return each(functools.partial(ptx.approximate, builder, "rsqrt"), x)
        return each(lambda root: builder.fdiv(root.type(1), root), _library("sqrt", builder, x))

    return _entrywise((tile,), compute)


@primitive
def like(mode: StaticType, tile: TileType) -> Any:
    """The tile as a complex one if the mode is complex."""
    result = TileType(tile.form.unrounded, is_complex=mode.value.is_complex)

    def emit(builder: ir.IRBuilder, _: ir.Value, value: ir.Value) -> ir.Value:
        return value_of(builder, widened(converted(builder, tile, value, result.form), result.form))

    return result, emit
