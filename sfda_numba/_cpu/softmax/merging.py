"""Combining softmax results over disjoint sets of keys, as `_merging` does."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._core.problems import Array
from ...softmax._merging import LARGEST
from ..primitives.elementary import exp, log
from ..runtime.fork_join import ForkJoinPool, pieces
from ..runtime.jit import inline, kernel
from ..runtime.machine import VECTOR_BYTES
from ..simd import Span, Tile, View, clip, fma, lanes, maximum, minimum, span, spans, where, zeros

# The rows that are merged at once, one in each lane.
_ROWS = VECTOR_BYTES // 4
# The parts are stacked in pieces of this many entries, which stay in the cache.
_PIECE = 2**17
# The dtypes of the parts and of the result. The dense method has parts in double precision.
_DTYPES = "ff", "dd", "df"


def merge(
    outputs: Sequence[Array], lses: Sequence[Array], dtype: np.dtype[Any], workers: int
) -> tuple[Array, Array]:
    """Merge outputs (..., dv) by their `lse` (...)."""
    shape, parts = outputs[0].shape, len(outputs)
    n, dv = lses[0].size, shape[-1]
    output, lse = np.empty((n, dv), dtype), np.empty(n)

    def merge_piece(rows: slice) -> None:
        means = np.array([x[rows] for x in outputs], dtype)
        merge_stacked(means, np.array([x[rows] for x in lses], float), output[rows], lse[rows])

    if len(shape) != 2:
        outputs, lses = [x.reshape(n, dv) for x in outputs], [x.reshape(n) for x in lses]
    if n <= (size := _PIECE // (parts * (dv + 2))):
        merge_stacked(np.array(outputs, dtype), np.array(lses, float), output, lse)
    else:
        ForkJoinPool(workers).map(merge_piece, pieces(n, size))
    return output.reshape(shape), lse.reshape(shape[:-1])


def merge_stacked(outputs: Array, lses: Array, output: Array, lse: Array) -> None:
    """Write `output` and `lse`, from contiguous stacks of parts."""
    _merge(outputs, lses, output, lse, np.empty((len(lses), _ROWS)))


@kernel(
    key=lambda outputs, lses, output, *_: outputs.dtype.char + output.dtype.char, variants=_DTYPES
)
def _merge(outputs: View, lses: View, output: View, lse: View, shares: View) -> None:
    (n, dv), wide, narrow = output.shape, lanes(shares, 4), lanes(shares, 1)
    whole = dv // wide * wide
    for rows in spans(n, _ROWS):
        _share(lses, clip(rows, n), shares, lse)
        for i in range(rows.start, min(rows.stop, n)):
            own, parts = shares[:, i - rows.start], outputs[:, i]
            for c in spans(whole, wide):
                output[i, c] = _mean(own, parts, c)
            for start in range(whole, dv, narrow):
                last = clip(span(start, narrow), dv)
                output[i, last] = _mean(own, parts, last)


@inline
def _share(lses: View, rows: Span, shares: View, lse: View) -> None:
    """Each part's share of these rows' weight, and their `lse`."""
    c, top = span(0, rows), lses[0, rows]
    for part in range(1, lses.shape[0]):
        top = maximum(lses[part, rows], top)
    base, total = where(top > -math.inf, top, 0.0), zeros(shares, c)
    for part in range(lses.shape[0]):
        shares[part, c] = exp(lses[part, rows] - base)
        total += shares[part, c]
    total = maximum(1.0, total)
    for part in range(lses.shape[0]):
        shares[part, c] *= 1.0 / total
    lse[rows] = top + log(total)


@inline
def _mean(shares: View, parts: View, c: Span) -> Tile:
    """A part with no key has no effect, whatever it holds."""
    total = non_finite = zeros(shares, c)
    for part in range(shares.shape[0]):
        if shares[part] != 0:
            x = parts[part, c]
            total, non_finite = fma(shares[part], x, total), fma(0.0, x, non_finite)
    return where(non_finite == 0.0, minimum(LARGEST, maximum(-LARGEST, total)), total)
