"""Explicit vector code for Numba kernels, in NumPy's notation.

LLVM's auto-vectoriser doesn't keep a block of a matrix in registers, so kernels do it explicitly:

- A `View` is an array argument: borrowed memory, with no reference count and no negative indices.
- A `Span` is a slice whose length is known at compile time.
- A `Tile` is what indexing a view with spans gives: a small matrix in registers, which broadcasts
  like a NumPy array.

A matrix product, for any real or complex dtype and any instruction set, is then::

    for rows in spans(m, 4):
        for columns in spans(n, lanes(b, 2)):
            total = zeros(b, (rows, columns))
            for i in range(depth):
                total = fma(a[rows, i, None], b[i, columns], total)
            c[rows, columns] = total

``NUMBA_BOUNDSCHECK=1`` checks every access through a view, vectors included.
"""

from .halves import BFLOAT16, FLOAT16
from .indexing import each
from .lanewise import (
    any_lane,
    astype,
    column_max,
    column_sum,
    conj,
    fma,
    fused,
    imag,
    lane_max,
    lane_sum,
    maximum,
    minimum,
    parts,
    polynomial,
    quarter_turn,
    real,
    repeat_lanes,
    rint,
    row_sums,
    shift_into_exponent,
    sqrt,
    times_i,
    transposed_tile,
    where,
)
from .spans import Span, clip, positions, span, spans, unrolled
from .tiles import Tile
from .views import AnyView, View, has_step, holds, lanes, prefetch, transposed, typed, zeros

__all__ = [
    "BFLOAT16",
    "FLOAT16",
    "AnyView",
    "Span",
    "Tile",
    "View",
    "any_lane",
    "astype",
    "clip",
    "column_max",
    "column_sum",
    "conj",
    "each",
    "fma",
    "fused",
    "has_step",
    "holds",
    "imag",
    "lane_max",
    "lane_sum",
    "lanes",
    "maximum",
    "minimum",
    "parts",
    "polynomial",
    "positions",
    "prefetch",
    "quarter_turn",
    "real",
    "repeat_lanes",
    "rint",
    "row_sums",
    "shift_into_exponent",
    "span",
    "spans",
    "sqrt",
    "times_i",
    "transposed",
    "transposed_tile",
    "typed",
    "unrolled",
    "where",
    "zeros",
]
