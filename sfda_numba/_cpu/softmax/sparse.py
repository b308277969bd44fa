"""The backward kernel for rows whose scores are too large to subtract `lse` from.

It takes each row about its own best key r. Scores are leads over r, and values and keys are gaps
from those of r, so nothing large is rounded, and a row with one key has gradients of exactly zero.
Such rows have few keys that matter, which are found in the lanes and then summed one by one.

Queries and keys are laid out as in `boxes`.
"""

import math
from typing import NamedTuple

from ...softmax._planning.cells import ROUNDING
from ...softmax._problem import SoftmaxGradients
from ..runtime.jit import inline, kernel, step
from ..simd import (
    Span,
    Tile,
    View,
    any_lane,
    clip,
    fma,
    lane_max,
    lanes,
    maximum,
    minimum,
    spans,
    where,
    zeros,
)
from .boxes import CENTRE, HALF, Scores, enclose_queries, existing

#: The rows of the scratch space, each as long as the keys and `pruning.SLACK` more: their leads
#: without their bias, the places of those that matter, and those keys' weights and dP = g·v.
_LEADS, _PLACES, _WEIGHTS, _D_PROBS = range(WORK_ROWS := 4)
# Each round narrows the best key's lead by 2⁻⁵⁰ or so, and none is above 2¹⁰²⁴.
_ARGMAX_ROUNDS = 24
_LARGEST_EXPONENT = 700


class Pruning(NamedTuple):
    #: Query i sees the keys whose ids are up to i + diagonal.
    diagonal: int
    #: A key matters unless it trails the best by this much.
    cut: float
    #: Pruning raises each bias to at least this, since even a weight of zero has a gradient.
    least_bias: float


class Sources(NamedTuple):
    """By the ids of the keys and the queries."""

    values: View  # (m, dv)
    d_output: View  # (n, dv)
    d_lse: View  # (n,)


@inline
def _count_seen(keys: View, last_id: float) -> int:
    """How many of the keys, which are in the order of their ids, have an id up to this."""
    low, high = 0, keys.shape[1]
    while low < high:
        middle = (low + high) // 2
        low, high = (
            (middle + 1, high) if keys[keys.shape[0] - 1, middle] <= last_id else (low, middle)
        )
    return low


@inline
def _leads(point: View, keys: View, c: Span, best: int, scores: Scores) -> Tile:
    """Over the key at `best`, without their bias. Exact ties of small numbers stay exact."""
    linear = square = zeros(keys, c)
    d = scores.gain.shape[0]
    if scores.is_gaussian:
        for axis in range(d):
            gap, gain = keys[axis, c] - keys[axis, best], scores.gain[axis]
            linear = linear + gap * (gain * (point[axis] - keys[axis, best]))
            square = fma(gap * gain, gap, square)
        return linear - 0.5 * square
    for axis in range(d):
        linear = fma(keys[axis, c] - keys[axis, best], point[axis], linear)
    return linear * (scores.gain[0] if d else 0.0)


@step
def _best_key(
    point: View, keys: View, eligible: int, skipped_id: float, scores: Scores, leads: View
) -> tuple[int, float]:
    """The best of the first `eligible` keys, or -1, and by how much another may still lead it.

    All keys get their `leads` over it. The one whose id is `skipped_id` gets -inf.
    """
    d, m, width = scores.gain.shape[0], keys.shape[1], lanes(keys, 4)
    best = winner = 0
    while winner < eligible and (keys[d, winner] == -math.inf or keys[d + 1, winner] == skipped_id):
        winner += 1
    if winner == eligible:
        return -1, 0.0
    top = 0.0
    # A distant key rounds away the gaps among the best ones, so the argmax is repeated.
    for _ in range(_ARGMAX_ROUNDS):
        best, top, start = winner, 0.0, 0
        for c in spans(m, width):
            some = clip(c, m)
            lead = _leads(point, keys, some, best, scores)
            leads[c] = lead = where(keys[d + 1, some] == skipped_id, -math.inf, lead)
            lead = existing(lead + (keys[d, some] - keys[d, best]), c, eligible)
            if any_lane(lead > top):
                top, start = lane_max(lead), c.start
        if top <= 1:
            break
        for j in range(start, min(start + width, eligible)):
            if leads[j] + (keys[d, j] - keys[d, best]) >= top:
                winner = j
    return best, top


@inline
def _variations(keys: View, c: Span, best: int, box: View, scores: Scores) -> Tile:
    """How far some keys' leads can be from those computed at the box's centre."""
    d = scores.gain.shape[0]
    variation = ROUNDING * minimum(abs(keys[d, c] - keys[d, best]), 1e308)
    for axis in range(d):
        gap, half = abs(keys[axis, c] - keys[axis, best]), box[HALF, axis]
        slope = abs(box[CENTRE, axis] - (keys[axis, best] if scores.is_gaussian else 0.0))
        terms = (slope + half) + (gap if scores.is_gaussian else 0.0 * gap)
        variation = fma(gap * abs(scores.gain[axis]), half + ROUNDING * d * terms, variation)
    return variation


@kernel(key=lambda *_: None)
def prune(
    queries: View, keys: View, box: View, scores: Scores, pruning: Pruning, work: View
) -> tuple[int, int]:
    """Enclose the queries, and list in `work[1]` the keys that can matter to any of them.

    Return how many there are, and how many of them all the queries see.
    """
    d, width, leads = scores.gain.shape[0], lanes(keys, 4), work[_LEADS]
    enclose_queries(queries, d, box)
    first, last = math.inf, -math.inf
    for i in range(queries.shape[0]):
        row = queries[i, queries.shape[1] - 1]
        first, last = min(first, row), max(last, row)
    common = _count_seen(keys, first + pruning.diagonal)
    m = _count_seen(keys, last + pruning.diagonal)
    best, _ = _best_key(box[CENTRE], keys[:, :m], common, -1.0, scores, leads)

    # `floor` bounds each query's best lead from below. With `skips_own`, the runner-up sets it.
    floor = -math.inf if best < 0 or scores.skips_own else 0.0
    for c in spans(m if best >= 0 else 0, width):
        some = clip(c, m)
        variation, bias = _variations(keys, some, best, box, scores), keys[d, some]
        if scores.skips_own:
            lower = existing(leads[c] + (bias - keys[d, best]) - variation, c, common)
            lower = where(keys[d + 1, some] == keys[d + 1, best], -math.inf, lower)
            floor = max(floor, min(lane_max(lower), 0.0))
        leads[c] += (maximum(bias, pruning.least_bias) - keys[d, best]) + variation
    kept = shared = 0
    for j in range(m):
        work[_PLACES, kept] = j
        kept += best < 0 or leads[j] >= floor - pruning.cut
        shared = kept if j < common else shared
    return kept, shared


@kernel(key=lambda *_: None)
def solve(
    queries: View,
    keys: View,
    sources: Sources,
    scores: Scores,
    pruning: Pruning,
    wants_covariance: bool,
    work: View,
    gradients: SoftmaxGradients,
) -> None:
    """Add to the gradients, which have a batch of one and a row for each query and key given."""
    d, width = scores.gain.shape[0], lanes(keys, 1)
    for i in range(queries.shape[0]):
        row = queries[i, queries.shape[1] - 1]
        m, skipped_id = _count_seen(keys, row + pruning.diagonal), row if scores.skips_own else -1.0
        best, top = _best_key(queries[i], keys[:, :m], m, skipped_id, scores, work[_LEADS])
        if best < 0:
            continue
        count, bias, least = 0, keys[d, best], -pruning.cut
        for c in spans(m, width):
            raised = maximum(keys[d, clip(c, m)], pruning.least_bias) - bias
            if any_lane(work[_LEADS, c] + raised > least):
                for j in range(c.start, min(c.stop, m)):
                    work[_PLACES, count] = j
                    count += work[_LEADS, j] + (max(keys[d, j], pruning.least_bias) - bias) > least
        own = work[:, :count]
        _weigh(i, int(row), keys, best, top, sources, pruning, work[_LEADS], own, gradients)
        if scores.is_gaussian:
            _add_spread(i, queries[i], keys, best, scores, wants_covariance, own, gradients)
        _add_coordinates(i, queries[i], keys, best, scores, own, gradients)


@step
def _weigh(
    i: int,
    row: int,
    keys: View,
    best: int,
    top: float,
    sources: Sources,
    pruning: Pruning,
    leads: View,
    work: View,
    gradients: SoftmaxGradients,
) -> None:
    """Add to the gradients of the values and weights, and leave the scores' in `work[_WEIGHTS]`."""
    d, g, d_lse = keys.shape[0] - 2, sources.d_output[row], sources.d_lse[row]
    origin, total, mean = sources.values[int(keys[d + 1, best])], 0.0, 0.0
    for place in range(work.shape[1]):
        j, d_prob = int(work[_PLACES, place]), 0.0
        values = sources.values[int(keys[d + 1, j])]
        for channel in range(g.shape[0]):
            d_prob += g[channel] * (values[channel] - origin[channel])
        weight = math.exp(leads[j] + (keys[d, j] - keys[d, best]) - top)
        work[_WEIGHTS, place], work[_D_PROBS, place] = weight, d_prob
        total, mean = total + weight, mean + (weight * d_prob if weight else 0.0)
    inverse, gradients.lse[0, i] = 1 / total, d_lse
    for place in range(work.shape[1]):
        j, p = int(work[_PLACES, place]), work[_WEIGHTS, place] * inverse
        slope = (work[_D_PROBS, place] - mean * inverse) + d_lse
        work[_WEIGHTS, place] = gradient = p * slope if p else 0.0
        gradients.bias[0, j] += gradient
        for channel in range(g.shape[0]):
            gradients.v[0, j, channel] += p * g[channel]
        if pruning.least_bias > -math.inf:
            gradients.weights[0, j] += _times_exp(slope * inverse, leads[j] - keys[d, best] - top)


@inline
def _times_exp(x: float, exponent: float) -> float:
    """``x * exp(exponent)``, which overflows only if the product does."""
    if exponent < _LARGEST_EXPONENT:
        return x * math.exp(exponent)
    return math.copysign(math.exp(exponent + math.log(abs(x))), x)


@inline
def _gap_moment(keys: View, axis: int, best: int, work: View) -> float:
    """The sum of the scores' gradients times the keys' gaps from the best, on one axis."""
    total = 0.0
    for place in range(work.shape[1]):
        total += work[_WEIGHTS, place] * (keys[axis, int(work[_PLACES, place])] - keys[axis, best])
    return total


@step
def _add_coordinates(
    i: int,
    query: View,
    keys: View,
    best: int,
    scores: Scores,
    work: View,
    gradients: SoftmaxGradients,
) -> None:
    for axis in range(scores.gain.shape[0]):
        gain, x = scores.gain[axis], query[axis]
        offset = keys[axis, best] - (x if scores.is_gaussian else 0.0)
        moment = _gap_moment(keys, axis, best, work)
        gradients.q[0, i, axis] = gain * (moment + gradients.lse[0, i] * offset)
        for place in range(work.shape[1]):
            j = int(work[_PLACES, place])
            slope = gain * (x - keys[axis, j] if scores.is_gaussian else x)
            gradients.k[0, j, axis] += work[_WEIGHTS, place] * slope


@step
def _add_spread(
    i: int,
    query: View,
    keys: View,
    best: int,
    scores: Scores,
    is_full: bool,
    work: View,
    gradients: SoftmaxGradients,
) -> None:
    """With z = gap + offset, only the cotangent of `lse` meets the square of the offset."""
    d, d_lse, near, far = scores.gain.shape[0], gradients.lse[0, i], 0.0, 0.0
    for a in range(d):
        offset, moment = keys[a, best] - query[a], _gap_moment(keys, a, best, work)
        for b in range(0 if is_full else a, a + 1):
            square = other_moment = 0.0
            for place in range(work.shape[1]):
                j = int(work[_PLACES, place])
                term = work[_WEIGHTS, place] * (keys[b, j] - keys[b, best])
                square = square + term * (keys[a, j] - keys[a, best])
                other_moment = other_moment + term
            other, unit = keys[b, best] - query[b], math.sqrt(scores.gain[a] * scores.gain[b])
            cross = moment * other + offset * other_moment + d_lse * offset * other
            gradients.spread[0, a, b] += unit * (square + cross)
            gradients.spread[0, b, a] = gradients.spread[0, a, b]
            if a == b:
                near, far = near + unit * square, far + unit * cross
    gradients.trace[0] += near + far
