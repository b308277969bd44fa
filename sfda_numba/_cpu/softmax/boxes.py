"""The geometry of a cell: the boxes around its queries and keys, and its local scores.

Queries are the rows of a matrix: d coordinates, padding, and last an id. Keys are the columns of
another: d coordinates, the bias and an id. All are float64.

Around a cell's centre c and a reference key r, both kinds of score take one form:

    score(q, k) = score(q, r) + Σ gain·(q − c)·(k − r) + local(k)

so `local(k)` is the lead of k over r at the centre.
"""

import math
from typing import NamedTuple

from ...softmax._planning.cells import ROUNDING
from ..runtime.jit import inline, step
from ..simd import (
    Span,
    Tile,
    View,
    fma,
    lane_max,
    lanes,
    maximum,
    minimum,
    positions,
    span,
    spans,
    where,
    zeros,
)

#: The rows of a `box`, which has a column for each axis.
CENTRE, HALF, REFERENCE, KEY_CENTRE, KEY_HALF = range(5)
#: Query rows are padded to a multiple of this.
ROW = 4


class Scores(NamedTuple):
    """``Σ gain·q·k + bias``, or if `is_gaussian`, ``bias − Σ gain·(q − k)²/2``."""

    gain: View
    is_gaussian: bool
    #: Whether each query ignores the key that has its id.
    skips_own: bool


@inline
def score_of(query: View, key: View, scores: Scores) -> float:
    """A score without its bias."""
    total = 0.0
    for axis in range(scores.gain.shape[0]):
        x, y = query[axis], key[axis]
        total += scores.gain[axis] * (-0.5 * (x - y) ** 2 if scores.is_gaussian else x * y)
    return total


@inline
def local_scores(keys: View, c: Span, box: View, bias: float, scores: Scores) -> tuple[Tile, Tile]:
    """Some keys' leads over a reference with this bias, and how far they vary within the cell."""
    d = scores.gain.shape[0]
    lead = keys[d, c] - bias
    variation = ROUNDING * minimum(abs(lead), 1e308)
    for axis in range(d):
        gap = keys[axis, c] - box[REFERENCE, axis]
        slope = box[CENTRE, axis] - (box[REFERENCE, axis] if scores.is_gaussian else 0.0)
        scaled_gap = gap * scores.gain[axis]
        lead = fma(scaled_gap, fma(gap, -0.5 if scores.is_gaussian else 0.0, slope), lead)
        half = box[HALF, axis]
        variation = fma(abs(scaled_gap), half + ROUNDING * d * (abs(slope) + half), variation)
    return lead, variation


@inline
def _set_extent(box: View, centre: int, half: int, axis: int, low: float, high: float) -> None:
    box[centre, axis] = middle = 0.5 * low + 0.5 * high
    box[half, axis] = max(high - middle, middle - low)


@step
def enclose_queries(queries: View, d: int, box: View) -> None:
    for c in spans(d, ROW):
        low = high = queries[0, c]
        for i in range(queries.shape[0]):
            low, high = minimum(queries[i, c], low), maximum(queries[i, c], high)
        box[CENTRE, c], box[HALF, c] = low, high
    for axis in range(d):
        _set_extent(box, CENTRE, HALF, axis, box[CENTRE, axis], box[HALF, axis])


@step
def enclose_keys(keys: View, d: int, box: View) -> None:
    m, width = keys.shape[1], lanes(keys, 2)
    for axis in range(d):
        row = keys[axis]
        lows = highs = zeros(keys, span(0, width)) + row[0]
        for c in spans(m // width * width, width):
            lows, highs = minimum(row[c], lows), maximum(row[c], highs)
        low, high = -lane_max(-lows), lane_max(highs)
        for j in range(m // width * width, m):
            low, high = min(low, row[j]), max(high, row[j])
        _set_extent(box, KEY_CENTRE, KEY_HALF, axis, low, high)


@inline
def existing(x: Tile, c: Span, m: int) -> Tile:
    """The lanes past the last key as -inf."""
    return where(positions(c) < m, x, -math.inf) if c.stop > m else x


@inline
def widest_axis(box: View, scores: Scores) -> int:
    """The axis along which the scores vary most."""
    best, widest = 0, -1.0
    for axis in range(scores.gain.shape[0]):
        width = scores.gain[axis] * box[HALF, axis] * box[KEY_HALF, axis]
        if width > widest:
            best, widest = axis, width
    return best


@step
def partition(queries: View, axis: int, pivot: float) -> int:
    """Move the queries below the pivot to the front, and return where to cut. No side is empty."""
    n, below = queries.shape[0], 0
    for i in range(n):
        is_below = queries[i, axis] < pivot
        for c in spans(queries.shape[1], ROW):  # swapping every time avoids a branch
            queries[i, c], queries[below, c] = queries[below, c], queries[i, c]
        below += is_below
    return below if 0 < below < n else n // 2
