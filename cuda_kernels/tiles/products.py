"""Matrix products on the tensor cores."""

import itertools
from typing import Any

import numpy as np
from llvmlite import ir

from .. import ptx
from ..extending import F32, I32, primitive
from .arithmetic import negated
from .layout import Form, Grid, TileType, converted, each, filled, value_of, widened

_BOTH_SIGNS = 0x8000_8000


def _as_factor(form: Form) -> Form:
    return form._replace(precision="bf16") if form.precision == "half" else form


@primitive
def rounded(tile: TileType) -> Any:
    """As a product would take it. In half precision that has half the size, and is done once."""
    form = _as_factor(tile.form)
    return TileType(form), lambda builder, x: value_of(builder, converted(builder, tile, x, form))


def _in_half(builder: ir.IRBuilder, a: Grid, b: Grid, total: list[Any]) -> list[Any]:
    return ptx.mma(builder, "bf16", list(a.T.flat), list(b), total)


def _in_single(builder: ir.IRBuilder, a: Grid, b: Grid, total: list[Any]) -> list[Any]:
    """Each factor is split into two of tf32's 11 bits, and the least of four products is left out.

    The tensor cores round their sums towards zero, so the large terms are added outside them.
    """

    def split(x: Grid) -> tuple[list[Any], list[Any]]:
        high = [ptx.to_tf32(builder, entry) for entry in x.flat]
        pairs = zip(x.flat, high, strict=True)
        low = [builder.fsub(entry, builder.bitcast(bits, F32)) for entry, bits in pairs]
        return high, [builder.bitcast(entry, I32) for entry in low]

    for k in 0, 2:
        (a_high, a_low), (b_high, b_low) = split(a[:, k : k + 2].T), split(b[k : k + 2])
        term = [F32(0)] * 4
        for factors in (a_low, b_high), (a_high, b_low), (a_high, b_high):
            term = ptx.mma(builder, "tf32", *factors, term)
        total = list(map(builder.fadd, total, term))
    return total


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
