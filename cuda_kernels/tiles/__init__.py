"""Tiles: small matrices that a warp holds in its registers, with NumPy's arithmetic.

A tile is 16 × 16, or one row or column that broadcasts, and is real or complex. Its `precision` is
that of its products on the tensor cores: "half" (bfloat16, with float32 sums), "single" or
"double". All 32 lanes must run each operation together. With `mode` a `Static` argument that has a
`precision` and says whether it `is_complex`, this is one tile of ``a @ b.T``::

    total = zeros(mode, TILE, TILE)
    for c in range(0, a.shape[1], TILE):
        total += dot(read(mode, a[:, c:], TILE, TILE), read(mode, b[:, c:], TILE, TILE))
    write(result, total)
"""

from .arithmetic import (
    complex_of,
    conj,
    exp,
    expm1,
    is_finite,
    like,
    ones_like,
    real_zeros,
    reciprocal,
    rsqrt,
    where,
    zeros,
    zeros_like,
)
from .layout import TILE, Tile
from .memory import PREFETCHED, prefetch, read, rounded_for, write
from .movement import (
    any_row,
    column,
    column_numbers,
    column_sums,
    everywhere,
    neighbours,
    partners,
    row,
    row_numbers,
    row_sums,
)
from .products import coarse, dot, rounded
from .stacks import Stack, in_registers, registers, stack, workspace

__all__ = [
    "PREFETCHED",
    "TILE",
    "Stack",
    "Tile",
    "any_row",
    "coarse",
    "column",
    "column_numbers",
    "column_sums",
    "complex_of",
    "conj",
    "dot",
    "everywhere",
    "exp",
    "expm1",
    "in_registers",
    "is_finite",
    "like",
    "neighbours",
    "ones_like",
    "partners",
    "prefetch",
    "read",
    "real_zeros",
    "reciprocal",
    "registers",
    "rounded",
    "rounded_for",
    "row",
    "row_numbers",
    "row_sums",
    "rsqrt",
    "stack",
    "where",
    "workspace",
    "write",
    "zeros",
    "zeros_like",
]
