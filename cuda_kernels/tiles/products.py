"""Matrix products on the tensor cores."""

import itertools
from typing import Any

import numpy as np
from llvmlite import ir

from .. import ptx
from ..extending import F32, I32, primitive
from .arithmetic import negated
from .layout import (
    Form,
    Grid,
    TileType,
    converted,
    each,
    filled,
    packed,
    to_form,
    unpacked,
    value_of,
    widened,
)

_BOTH_SIGNS = 0x8000_8000


def _as_factor(form: Form) -> Form:
    return form._replace(precision="bf16") if form.precision == "half" else form


@primitive
def rounded(tile: TileType) -> Any:
    """As a product would take it. In half precision that has half the size, and is done once."""
    return to_form(tile, _as_factor(tile.form))


@primitive
def coarse(tile: TileType) -> Any:
    """In bfloat16, unless it is in double precision and so could be out of range."""
    is_double = tile.form.precision == "double"
    return to_form(tile, tile.form if is_double else tile.form._replace(precision="bf16"))


def _in_half(builder: ir.IRBuilder, a: Grid, b: Grid, total: list[Any]) -> list[Any]:
    return ptx.mma(builder, "bf16", list(a.T.flat), list(b), total)


def _thirds(builder: ir.IRBuilder, x: Grid) -> list[Grid]:
    """Three numbers in bfloat16 that add up to each float32, the largest first."""
    thirds = [packed(builder, "bf16", x)]
    for _ in range(2):
        x = each(builder.fsub, x, unpacked(builder, "bf16", thirds[-1]))
        thirds.append(packed(builder, "bf16", x))
    return thirds


def _in_single(builder: ir.IRBuilder, a: Grid, b: Grid, total: list[Any]) -> list[Any]:
    """By the six products of thirds that reach the last bit, which cost as much as three in tf32.

    The tensor cores round their sums towards zero, a bias that a repeated key would compound. The
    largest product has so few bits that its sum is all but exact, so it is kept on its own.
    """
    (a1, a2, a3), (b1, b2, b3) = _thirds(builder, a), _thirds(builder, b)
    small = nothing = [F32(0)] * 4
    for factors in (a1, b3), (a3, b1), (a2, b2), (a1, b2), (a2, b1):
        small = _in_half(builder, *factors, small)
    term = map(builder.fadd, _in_half(builder, a1, b1, nothing), small)
    return list(map(builder.fadd, total, term))


def _in_double(builder: ir.IRBuilder, a: Grid, b: Grid, total: list[Any]) -> list[Any]:
    halves = [total[:2], total[2:]]
    for i, k in itertools.product(range(2), range(4)):
        halves[i] = ptx.mma(builder, "f64", [a[i, k]], [b[k]], halves[i])
    return halves[0] + halves[1]


_METHODS = {"bf16": _in_half, "single": _in_single, "double": _in_double}


@primitive
def dot(a: TileType, b: TileType, start: TileType | None = None) -> Any:
    """``a @ b.T``, with no conjugate, plus any `start`."""
    kinds = [a, b] if start is None else [a, b, start]
    factor = _as_factor(a.form)
    result = a.form.unrounded._replace(is_complex=any(x.form.is_complex for x in kinds))

    def emit(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, *rest: ir.Value) -> ir.Value:
        x, y = converted(builder, a, first, factor), converted(builder, b, second, factor)
        total = filled(result.grid, result.element(0))
        if rest:
            total[:] = widened(converted(builder, start, rest[0], result), result)
        for p, q in itertools.product(range(len(x)), range(len(y))):
            left = x[p]
            if p and q and factor.precision == "bf16":
                left = each(lambda pair: builder.xor(pair, I32(_BOTH_SIGNS)), left)
            elif p and q:
                left = negated(builder, left)
            for n in range(2):  # eight rows of b at a time
                block = total[p ^ q, :, 2 * n : 2 * n + 2]
                sums = _METHODS[factor.precision](builder, left, y[q, n], list(block.flat))
                block[:] = np.fromiter(sums, object).reshape(2, 2)
        return value_of(builder, total)

    return TileType(result), emit
