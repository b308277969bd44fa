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
    #: A query sees the keys whose ids are at most this above its own. Keys are in order of id.
    diagonal: float = math.inf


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


@inline
def count_seen(keys: View, query_id: float, scores: Scores) -> int:
    """How many of the keys the query with this id sees."""
    ids, last = keys[keys.shape[0] - 1], query_id + scores.diagonal
    low, high = 0 if ids[ids.shape[0] - 1] > last else ids.shape[0], ids.shape[0]
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if ids[middle] > last else (middle + 1, high)
    return low


@step
def partition(queries: View, axis: int, pivot: float, spare: View) -> int:
    """Move the queries below the pivot to the front, and return where to cut. No side is empty.

    Each side keeps its order. `spare` has the shape of `queries`.
    """
    n, below = queries.shape[0], 0
    for i in range(n):
        is_below = queries[i, axis] < pivot
        for c in spans(queries.shape[1], ROW):  # writing to both sides avoids a branch
            queries[below, c] = spare[i - below, c] = queries[i, c]
        below += is_below
    for i in range(below, n):
        for c in spans(queries.shape[1], ROW):
            queries[i, c] = spare[i - below, c]
    return below if 0 < below < n else n // 2
