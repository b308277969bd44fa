"""The tile type, and how its values are laid out, converted and broadcast in LLVM IR.

A tile is an array of LLVM vectors, one for each row. Complex rows interleave real and imaginary
parts, as NumPy does, so they load and store with no shuffling.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from ..runtime.machine import call_llvm

#: In annotations, a tile. Tiles exist only in compiled code.
Tile: TypeAlias = Any

_I32 = ir.IntType(32)


class TileType(types.Type):
    """`height` rows of `width` lanes of `dtype`."""

    def __init__(self, dtype: types.Type, height: int, width: int) -> None:
        self.dtype, self.height, self.width = dtype, height, width
        self.is_complex = isinstance(dtype, types.Complex)
        #: The type of one real component.
        self.part = dtype.underlying_float if self.is_complex else dtype
        #: Real components in a row.
        self.size = width * (1 + self.is_complex)
        super().__init__(f"Tile({dtype}, {height}, {width})")

    def of(self, dtype: types.Type) -> "TileType":
        """The same shape with another dtype."""
        return TileType(dtype, self.height, self.width)


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        row = ir.VectorType(manager.lookup(tile.part).get_value_type(), tile.size)
        super().__init__(manager, tile, ir.ArrayType(row, tile.height))


def number_type(part: types.Type, is_complex: bool) -> types.Type:
    """The real or complex type with these components."""
    return getattr(types, f"complex{2 * part.bitwidth}") if is_complex else part


def broadcast_type(operands: Sequence[types.Type]) -> TileType | None:
    """The type of an elementwise result, if a tile takes part. Scalars don't raise precision."""
    tiles = [x for x in operands if isinstance(x, TileType)]
    if not tiles or not all(isinstance(x, TileType | types.Number) for x in operands):
        return None
    height, width = max(x.height for x in tiles), max(x.width for x in tiles)
    if any(x.height not in (1, height) or x.width not in (1, width) for x in tiles):
        return None
    part = max((x.part for x in tiles), key=lambda part: getattr(part, "bitwidth", 0))
    dtype = number_type(part, any(_as_tile(x).is_complex for x in operands))
    return TileType(dtype, height, width)


def _as_tile(operand: types.Type) -> TileType:
    return operand if isinstance(operand, TileType) else TileType(types.unliteral(operand), 1, 1)


def constant(like: ir.Value, value: float | Sequence[float]) -> ir.Constant:
    """A vector of the same type as `like` that repeats a number, or a pattern of numbers."""
    pattern = list(value) if isinstance(value, Sequence) else [value]
    return ir.Constant(like.type, pattern * (like.type.count // len(pattern)))


def shuffle(
    builder: ir.IRBuilder, row: ir.Value, lanes: Iterable[int], other: ir.Value | None = None
) -> ir.Value:
    """Pick lanes from `row`, followed by `other` or else by zeros."""
    picks = list(lanes)
    mask = ir.Constant(ir.VectorType(_I32, len(picks)), picks)
    return builder.shuffle_vector(row, other or ir.Constant(row.type, None), mask)


def vector(builder: ir.IRBuilder, scalars: Sequence[ir.Value]) -> ir.Value:
    """Gather scalars into a vector."""
    row = ir.Constant(ir.VectorType(scalars[0].type, len(scalars)), None)
    for lane, scalar in enumerate(scalars):
        row = builder.insert_element(row, scalar, _I32(lane))
    return row


def suffix(row_type: ir.VectorType) -> str:
    """How the name of an LLVM intrinsic spells this vector type."""
    return f"v{row_type.count}{row_type.element.intrinsic_name}"


def call_on_rows(builder: ir.IRBuilder, name: str, *rows: ir.Value) -> ir.Value:
    """Call an elementwise LLVM intrinsic."""
    return call_llvm(builder, f"{name}.{suffix(rows[0].type)}", rows[0].type, *rows)


def rows_of(
    context: Any, builder: ir.IRBuilder, value: ir.Value, source: types.Type, target: TileType
) -> list[ir.Value]:
    """The rows of a tile or scalar, converted and broadcast to the type `target`."""
    have = _as_tile(source)
    if isinstance(source, TileType):
        rows = cgutils.unpack_tuple(builder, value, have.height)
    else:
        have = have.of(number_type(target.part, have.is_complex))
        scalar = context.cast(builder, value, source, have.dtype)
        parts = cgutils.unpack_tuple(builder, scalar, 2) if have.is_complex else [scalar]
        rows = [vector(builder, parts)]
    if have.is_complex and not target.is_complex:
        raise TypeError(f"{source} doesn't fit {target}")
    if have.part != target.part:
        convert = builder.fpext if have.part.bitwidth < target.part.bitwidth else builder.fptrunc
        converted = ir.VectorType(context.get_value_type(target.part), have.size)
        rows = [convert(row, converted) for row in rows]
    if have.size != target.size or have.is_complex != target.is_complex:
        picks = [lane % have.width for lane in range(target.width)]
        if have.is_complex:
            picks = [2 * lane + part for lane in picks for part in (0, 1)]
        elif target.is_complex:
            picks = [pick for lane in picks for pick in (lane, have.size)]
        rows = [shuffle(builder, row, picks) for row in rows]
    return rows * (target.height // have.height)
