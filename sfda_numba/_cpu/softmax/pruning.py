"""Pruning: dropping the keys that can't matter to any query in a box."""

import math
from typing import NamedTuple

import numpy as np

from ...softmax._planning.cells import BISECTIONS, MARGIN
from ..primitives.elementary import exp
from ..runtime.jit import inline, step
from ..simd import (
    View,
    astype,
    clip,
    lane_max,
    lane_sum,
    lanes,
    maximum,
    minimum,
    span,
    spans,
    where,
    zeros,
)
from .boxes import REFERENCE, Scores, existing, local_scores

#: What `prune` needs beyond a column for each key.
SLACK = 64
# Keys are copied only if at most this fraction is left, which bounds the copies along a branch.
_WORTH_COPYING = 0.75


class Pruned(NamedTuple):
    #: How many keys can matter.
    kept: int
    #: How many would matter to a query at the centre. No amount of splitting does much better.
    near: int
    #: How many of those every query sees.
    near_seen: int
    #: The fraction of each row's weight that is still free to drop.
    tail: float
    reference_bias: float
    #: How far a key that some query doesn't see leads the reference at the centre, or else 0.
    greatest_lead: float


@step
def _choose_reference(keys: View, box: View, scores: Scores) -> float:
    """Make the best key at the centre the reference, and return its bias."""
    d, m, width = scores.gain.shape[0], keys.shape[1], lanes(keys, 4)
    best = 0
    # A distant reference rounds away the gaps among the best keys, so the argmax is repeated.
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


@step
def prune(
    keys: View,
    seen: int,
    box: View,
    scores: Scores,
    tail: float,
    share: float,
    work: View,
    fits_grid: bool,
) -> Pruned:
    """Find the keys to keep. If there are few enough to copy, list them in `work[1]`.

    Each key's weight, relative to the reference's, has an upper and a lower bound over the box.
    The lightest keys are dropped for as long as their upper bounds add up to `share` of `tail`,
    times the sum of the lower bounds. The reference and the lower bounds come from the first `seen`
    keys, which every query sees. `work` is (3, m + `SLACK`).

    With `fits_grid`, even a few keys are dropped if that shrinks the box that a grid must cover.
    """
    m, width = keys.shape[1], lanes(keys, 4)
    bias = _choose_reference(keys[:, : max(seen, 1)], box, scores)
    upper, lower, leads = work[0], work[1], work[2]
    for c in spans(m, width):
        lead, variation = local_scores(keys, clip(c, m), box, bias, scores)
        leads[c] = lead = existing(lead, c, m)
        upper[c], lower[c] = lead + variation, existing(lead - variation, c, seen)
    allowed, greatest = share * tail, _greatest(leads, m) if seen < m else 0.0
    has_outliers = fits_grid and _has_outliers(upper, leads, m, math.log(allowed / m))
    most = m - 1.0 if has_outliers else _WORTH_COPYING * m
    # The sum of the lower bounds is at most m, which often settles the matter.
    if _count_above(upper, m, math.log(allowed * m)) > most:
        near, near_seen = _count_near(leads, m, seen, math.log(allowed))
        return Pruned(m, near, near_seen, tail, bias, greatest)
    floor = _log_least_total(lower, m, scores.skips_own) + math.log(allowed)

    # From here on, weights are in units of what may be dropped. Any cut below 1/m will do.
    for c in spans(m, width):
        upper[c] = exp(astype(minimum(upper[c] - floor, 1.0), np.float32))
    low, high = -math.log(m + 1), 0.0
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if _below(upper, m, middle)[0] <= 1 else (low, middle)
    spent, kept = _below(upper, m, low)

    near, near_seen = _count_near(leads, m, seen, floor + low)
    if kept > most:
        return Pruned(m, near, near_seen, tail, bias, greatest)
    kept, cut = 0, math.exp(low)
    for j in range(m):
        lower[kept] = j
        kept += upper[j] >= cut
    return Pruned(kept, near, near_seen, tail - allowed * spent, bias, greatest)


@inline
def _has_outliers(upper: View, leads: View, m: int, level: float) -> bool:
    """Whether the keys that can't reach this level lie much farther out than the others."""
    width = lanes(upper, 4)
    inner = outer = zeros(upper, span(0, width))
    for c in spans(m, width):
        variation = upper[c] - leads[c]
        inner = maximum(where(upper[c] > level, variation, 0.0), inner)
        outer = maximum(variation, outer)
    return lane_max(inner) < _WORTH_COPYING * lane_max(outer)


@inline
def _count_above(row: View, m: int, level: float) -> int:
    width = lanes(row, 4)
    counts = nothing = zeros(row, span(0, width))
    for c in spans(m, width):
        counts += where(existing(row[c], c, m) > level, 1.0, nothing)
    return int(lane_sum(counts))


@inline
def _count_near(leads: View, m: int, seen: int, level: float) -> tuple[int, int]:
    """The leads above this level, and those of them that are seen, which include the reference."""
    near = max(_count_above(leads, m, level), 1)
    return near, near if seen == m else max(_count_above(leads, seen, level), min(seen, 1))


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
def copy_kept(keys: View, work: View, target: View) -> None:
    for row in range(keys.shape[0]):
        for j in range(target.shape[1]):
            target[row, j] = keys[row, int(work[1, j])]
