"""Cells: boxes of queries, each with the keys that can matter to it.

Queries are the rows of a matrix: d coordinates, padding, and last an id. Keys are the columns of
another: d coordinates, the bias and an id. All are float64.

Around a cell's centre c and a reference key r, both kinds of score take one form:

    score(q, k) = score(q, r) + Σ gain·(q − c)·(k − r) + local(k)

so `local(k)` is the lead of k over r at the centre.
"""

import math
from typing import NamedTuple

import numpy as np

from ..._planning.cells import BISECTIONS, MARGIN, ROUNDING, SPENDING
from ..._problems import Array
from ..elementary import exp
from ..jit import inline, kernel, step
from ..simd import (
    Span,
    Tile,
    View,
    astype,
    clip,
    fma,
    lane_max,
    lane_sum,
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

#: What `trim` needs beyond a column for each key.
SLACK = 64
# Keys are copied only if at most this fraction is left, which bounds the copies along a branch.
_WORTH_COPYING = 0.75


class Scores(NamedTuple):
    """``Σ gain·q·k + bias``, or if `is_gaussian`, ``bias − Σ gain·(q − k)²/2``."""

    gain: View
    is_gaussian: bool
    #: Whether each query ignores the key that has its id.
    skips_own: bool


class Trimmed(NamedTuple):
    #: How many keys can matter.
    kept: int
    #: How many would matter to a query at the centre. No amount of splitting does much better.
    near: int
    #: The fraction of each row's weight that is still free to drop.
    tail: float
    reference_bias: float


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
    swing = ROUNDING * minimum(abs(lead), 1e308)
    for axis in range(d):
        gap = keys[axis, c] - box[REFERENCE, axis]
        slope = box[CENTRE, axis] - (box[REFERENCE, axis] if scores.is_gaussian else 0.0)
        pull = gap * scores.gain[axis]
        lead = fma(pull, fma(gap, -0.5 if scores.is_gaussian else 0.0, slope), lead)
        half = box[HALF, axis]
        swing = fma(abs(pull), half + ROUNDING * d * (abs(slope) + half), swing)
    return lead, swing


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


@step
def choose_reference(keys: View, box: View, scores: Scores) -> float:
    """Make the best key at the centre the reference, and return its bias."""
    d, m, width = scores.gain.shape[0], keys.shape[1], lanes(keys, 4)
    best = 0
    # A far reference can round away the gaps among the leaders, so the winner is tried again.
    for _ in range(4):
        for axis in range(d):
            box[REFERENCE, axis] = keys[axis, best]
        bias, top, start = keys[d, best], 0.0, -1
        for c in spans(m, width):
            lead = lane_max(existing(local_scores(keys, clip(c, m), box, bias, scores)[0], c, m))
            if lead > top:
                top, start = lead, c.start
        if start < 0:
            return bias
        for j in range(start, min(start + width, m)):
            if lane_max(local_scores(keys, span(j, 1), box, bias, scores)[0]) >= top:
                best = j
        if top < 1e9:
            break
    for axis in range(d):
        box[REFERENCE, axis] = keys[axis, best]
    return keys[d, best]


@inline
def existing(x: Tile, c: Span, m: int) -> Tile:
    """The lanes past the last key as -inf."""
    return where(positions(c) < m, x, -math.inf) if c.stop > m else x


@step
def trim(
    keys: View, box: View, scores: Scores, tail: float, room: View, fits_grid: bool
) -> Trimmed:
    """Find the keys to keep. If there are few enough to copy, list them in `room[1]`.

    Each key's weight, beside the reference's, has an upper and a lower bound over the box. The
    lightest keys are dropped for as long as their upper bounds add up to a small enough part of the
    sum of all lower bounds. `room` has three rows, as long as the keys and `SLACK` more.

    If the cell `fits_grid` to its keys, a few outliers are worth a copy too.
    """
    m, width = keys.shape[1], lanes(keys, 4)
    bias = choose_reference(keys, box, scores)
    upper, lower, leads = room[0], room[1], room[2]
    for c in spans(m, width):
        lead, swing = local_scores(keys, clip(c, m), box, bias, scores)
        leads[c] = lead = existing(lead, c, m)
        upper[c], lower[c] = lead + swing, lead - swing
    has_outliers = fits_grid and _has_outliers(upper, leads, m, math.log(SPENDING * tail / m))
    most = m - 1.0 if has_outliers else _WORTH_COPYING * m
    # The sum of the lower bounds is at most m, which often settles the matter.
    if _count_above(upper, m, math.log(SPENDING * tail * m)) > most:
        return Trimmed(m, _count_above(leads, m, math.log(SPENDING * tail)), tail, bias)
    floor = _log_least_total(lower, m, scores.skips_own) + math.log(SPENDING * tail)

    # From here on, weights are in units of what may be dropped. Any cut below 1/m will do.
    for c in spans(m, width):
        upper[c] = exp(astype(minimum(upper[c] - floor, 1.0), np.float32))
    low, high = -math.log(m + 1), 0.0
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if _below(upper, m, middle)[0] <= 1 else (low, middle)
    spent, kept = _below(upper, m, low)

    near = _count_above(leads, m, floor + low)
    if kept > most:
        return Trimmed(m, near, tail, bias)
    kept, cut = 0, math.exp(low)
    for j in range(m):
        lower[kept] = j
        kept += upper[j] >= cut
    return Trimmed(kept, near, tail * (1 - SPENDING * spent), bias)


@inline
def _has_outliers(upper: View, leads: View, m: int, level: float) -> bool:
    """Whether the keys that can't reach this level lie much farther out than the others."""
    width = lanes(upper, 4)
    inner = outer = zeros(upper, span(0, width))
    for c in spans(m, width):
        swing = upper[c] - leads[c]
        inner, outer = maximum(where(upper[c] > level, swing, 0.0), inner), maximum(swing, outer)
    return lane_max(inner) < _WORTH_COPYING * lane_max(outer)


@inline
def _count_above(row: View, m: int, level: float) -> int:
    width = lanes(row, 4)
    counts = nothing = zeros(row, span(0, width))
    for c in spans(m, width):
        counts += where(row[c] > level, 1.0, nothing)
    return int(lane_sum(counts))


@inline
def _below(weights: View, m: int, log_cut: float) -> tuple[float, float]:
    """The sum of the weights that are below the cut, and the number of the others."""
    cut, width = math.exp(log_cut), lanes(weights, 4)
    total = others = nothing = zeros(weights, span(0, width))
    for c in spans(m, width):
        is_light = weights[c] < cut
        total += where(is_light, weights[c], nothing)
        others += where(is_light, nothing, 1.0)
    return lane_sum(total), lane_sum(others)


@inline
def _log_least_total(lower: View, m: int, skips_own: bool) -> float:
    """log Σ exp(lower), without its greatest term if a query may ignore a key."""
    top = _greatest(lower, m)
    if skips_own:
        for j in range(m):
            if lower[j] == top:
                lower[j] = -math.inf
                break
        top = _greatest(lower, m)
    width = lanes(lower, 4)
    total = zeros(lower, span(0, width))
    for c in spans(m, width):
        total += exp(astype(lower[c] - top, np.float32))
    return top + math.log(MARGIN * lane_sum(total)) if top > -math.inf else -1e300


@inline
def _greatest(row: View, m: int) -> float:
    top = row[span(0, lanes(row, 2))]
    for c in spans(m, lanes(row, 2)):
        top = maximum(row[c], top)
    return lane_max(top)


@step
def copy_kept(keys: View, room: View, target: View) -> None:
    for row in range(keys.shape[0]):
        for j in range(target.shape[1]):
            target[row, j] = keys[row, int(room[1, j])]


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


@kernel(key=lambda *_: None)
def _survey(
    queries: View, keys: View, box: View, scores: Scores, tail: float, room: View
) -> tuple[int, int, float, float]:
    enclose_queries(queries, scores.gain.shape[0], box)
    kept, near, tail, bias = trim(keys, box, scores, tail, room, True)
    return kept, near, tail, bias


@kernel(key=lambda *_: None)
def _gather(keys: View, room: View, target: View, box: View, scores: Scores) -> int:
    if target.shape[1] < keys.shape[1]:
        copy_kept(keys, room, target)
    enclose_keys(target, scores.gain.shape[0], box)
    return widest_axis(box, scores)


@kernel(key=lambda *_: None)
def split(queries: View, axis: int, pivot: float) -> int:
    """`partition`, from Python."""
    return partition(queries, axis, pivot)


@kernel(key=lambda *_: None)
def _enclose(queries: View, keys: View, d: int, box: View) -> None:
    enclose_queries(queries, d, box)
    enclose_keys(keys, d, box)


def enclose(queries: Array, keys: Array, d: int) -> Array:
    """The box of these queries and keys, with the origin as its reference."""
    box = np.zeros((5, queries.shape[1]))
    _enclose(queries, keys, d, box)
    return box


class Cell(NamedTuple):
    """Queries, and their keys after trimming."""

    queries: Array
    keys: Array
    box: Array
    trimmed: Trimmed
    widest_axis: int

    @classmethod
    def around(cls, queries: Array, keys: Array, scores: Scores, tail: float) -> "Cell":
        box, room = np.empty((5, queries.shape[1])), np.empty((3, keys.shape[1] + SLACK))
        trimmed = Trimmed(*_survey(queries, keys, box, scores, tail, room))
        kept = keys if trimmed.kept == keys.shape[1] else np.empty((len(keys), trimmed.kept))
        return cls(queries, kept, box, trimmed, _gather(keys, room, kept, box, scores))
