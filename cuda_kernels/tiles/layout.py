"""Which lane holds which entry of a tile.

Lane 4g + t has columns 4t to 4t + 3 of the rows 4(g // 2) + g % 2 + (0, 2). That is the layout of
the tensor cores' sums with rows and columns renumbered alike, which no product or transpose can
tell, and it lets a lane move its part of a row in one access.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir
from numba.cuda import types
from numba.cuda.models import PrimitiveModel, register_model

from .. import ptx
from ..extending import F32, F64, I1, I16, I32, array, cast, members

#: In annotations, a tile.
Tile: TypeAlias = Any
#: A lane's values, as an array of objects: (real and imaginary parts, rows, columns).
Grid: TypeAlias = np.ndarray[Any, Any]

TILE = 16

# "bf16" is a tile of half precision that has been rounded, with two entries to a register.
_ELEMENTS = {"bool": I1, "int": I32, "bf16": I32, "half": F32, "single": F32, "double": F64}
_SCALARS = {I1: types.boolean, I32: types.int32, F32: types.float32, F64: types.float64}


class Form(NamedTuple):
    precision: str
    is_complex: bool
    rows: int
    columns: int

    @property
    def element(self) -> ir.Type:
        return _ELEMENTS[self.precision]

    @property
    def grid(self) -> tuple[int, int, int]:
        across = min(self.columns, 2 if self.precision == "bf16" else 4)
        return 1 + self.is_complex, min(self.rows, 2), across

    @property
    def unrounded(self) -> "Form":
        return self._replace(precision="half") if self.precision == "bf16" else self


class TileType(types.Type):
    def __init__(self, form: Form, **changes: Any) -> None:
        self.form = form._replace(**changes)
        super().__init__(f"Tile{tuple(self.form)}")


@register_model(TileType)
class _TileModel(PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        super().__init__(
            manager, tile, ir.ArrayType(tile.form.element, np.prod(tile.form.grid).item())
        )


def each(function: Callable[..., Any], *grids: Any) -> Grid:
    """Emit an operation for each entry, with broadcasting."""
    return np.frompyfunc(function, len(grids), 1)(*grids)


def filled(shape: tuple[int, ...], value: ir.Value) -> Grid:
    grid = np.empty(shape, object)
    grid.fill(value)
    return grid


def merged(builder: ir.IRBuilder, *paths: tuple[Grid, ir.Block]) -> Grid:
    """After a branch, the values from whichever block was taken."""

    def merge(*values: ir.Value) -> ir.Value:
        phi = builder.phi(values[0].type)
        for value, (_, block) in zip(values, paths, strict=True):
            phi.add_incoming(value, block)
        return phi

    return each(merge, *(grid for grid, _ in paths))


def grid_of(builder: ir.IRBuilder, form: Form, value: ir.Value) -> Grid:
    return np.fromiter(members(builder, value), object).reshape(form.grid)


def value_of(builder: ir.IRBuilder, grid: Grid) -> ir.Value:
    return array(builder, list(grid.flat))


def converted(builder: ir.IRBuilder, kind: Any, value: ir.Value, target: Form) -> Grid:
    """A tile or a real scalar in the target's precision, with its own shape and parts."""
    if not isinstance(kind, TileType):
        return filled((1, 1, 1), cast(builder, value, kind, _SCALARS[target.element]))
    grid = grid_of(builder, kind.form, value)
    if kind.form.precision == target.precision:
        return grid
    if kind.form.precision == "bf16":
        return unpacked(builder, "bf16", grid)
    if target.precision == "bf16":
        return packed(builder, "bf16", grid)
    scalars = _SCALARS[kind.form.element], _SCALARS[target.element]
    return each(lambda x: cast(builder, x, *scalars), grid)


def to_form(tile: TileType, form: Form) -> Any:
    """The definition of a change of precision."""
    return TileType(form), lambda builder, x: value_of(builder, converted(builder, tile, x, form))


def widened(grid: Grid, form: Form) -> Grid:
    """Broadcast to this form, with an imaginary part of zero if it needs one."""
    if len(grid) < form.grid[0]:
        grid = np.concatenate([grid, filled(grid.shape, form.element(0))])
    return np.broadcast_to(grid, form.grid)


def packed(builder: ir.IRBuilder, kind: str, grid: Grid) -> Grid:
    return each(lambda *pair: ptx.to_halves(builder, kind, *pair), grid[..., ::2], grid[..., 1::2])


def unpacked(builder: ir.IRBuilder, kind: str, grid: Grid) -> Grid:
    def half(pair: ir.Value, shift: int) -> ir.Value:
        return ptx.from_half(builder, kind, builder.trunc(builder.lshr(pair, I32(shift)), I16))

    return each(half, grid[..., None], np.array([0, 16], object)).reshape(*grid.shape[:-1], -1)


def lane_rows(builder: ir.IRBuilder) -> list[ir.Value]:
    g = builder.lshr(ptx.lane(builder), I32(2))
    first = builder.or_(builder.shl(builder.and_(g, I32(6)), I32(1)), builder.and_(g, I32(1)))
    return [first, builder.or_(first, I32(2))]


def lane_columns(builder: ir.IRBuilder) -> list[ir.Value]:
    first = builder.shl(builder.and_(ptx.lane(builder), I32(3)), I32(2))
    return [builder.or_(first, I32(place)) for place in range(4)]


def is_first_copy(builder: ir.IRBuilder, form: Form) -> ir.Value:
    """Several lanes hold each entry of a row or a column, and one of them writes it."""
    copies = 28 * (form.rows == 1) + 3 * (form.columns == 1)
    return builder.icmp_unsigned("==", builder.and_(ptx.lane(builder), I32(copies)), I32(0))
