"""A query's walk through the trees, depth first, with the heavier child first.

A node is pruned, summed by its moments, or opened; a leaf is summed key by key, as an online
softmax. The errors of the weights are added up, and at every step they are within `tolerance` of
the total weight so far. So the bound holds whatever the heuristics choose.
"""

import math
from typing import NamedTuple

import numpy as np

from ...softmax._planning.splines import AXES
from ..primitives.elementary import exp
from ..primitives.packing import gather
from ..runtime.jit import inline, kernel, step
from ..runtime.scratch import aligned, padded
from ..simd import (
    AnyView,
    Tile,
    View,
    astype,
    clip,
    fma,
    holds,
    lane_max,
    lane_sum,
    maximum,
    positions,
    prefetch,
    span,
    spans,
    transposed,
    typed,
    where,
    zeros,
)
from ..softmax.prefix import float_at
from . import expansion
from .expansion import CURVATURE, PEAK, SLOPE, Series
from .moments import BLOCK, HIGH, KEYS, LOW, Basis
from .store import MODERATE
from .tree import (
    BIAS,
    CHILD,
    DEPTH,
    MASS,
    OVERHANG,
    SLOT,
    START,
    STOP,
    Tree,
    joint_weight,
    weigh_keys,
)

# The entries of `Workspace.state`. Weights are in units of exp(common bias + shift).
_COMMON_BIAS, _SHIFT, _TOTAL, _ERROR, _SHARES, _SECONDS = range(6)
# A node may spend one share of the unspent tolerance. There are this many shares at first, and this
# many more for each that is spent, so that a long walk doesn't run out.
_FIRST_SHARES, _MORE_SHARES = 8.0, 2.0
# A series aims at this fraction of the tolerance of its own keys, and leaves the rest for pruning.
_OWN_FRACTION = 0.5
# A node with at most this many keys fetches them when it is opened, as it is close to its leaves.
_PREFETCHED_KEYS = 3 * KEYS
_GREATEST_SINGLE = float(np.finfo(np.float32).max)

# Rough times: a node's bound; a key, and each of its entries; a series, and each moment.
_NODE_SECONDS, _KEY_SECONDS, _ENTRY_SECONDS = 3e-8, 1.5e-9, 2.5e-10
_SERIES_SECONDS, _MOMENT_SECONDS = 3e-7, 5e-10


class Request(NamedTuple):
    """What is asked of each query."""

    #: (d,): a Gaussian kernel's bandwidths, or empty for attention at this `scale`.
    widths: View
    scale: float
    #: The most that the sizes of the weights' errors may add up to, as a fraction of their total.
    tolerance: float
    #: Whether `lse` is to be a Gaussian log density.
    is_density: bool
    #: It is taken from each bias before that is added to a score, which it would otherwise round.
    common_bias: float


class Recent(NamedTuple):
    """A store's arrays, and the range of their rows that is in no tree."""

    keys: AnyView
    values: AnyView
    bias: View
    start: int
    stop: int


class Workspace(NamedTuple):
    #: (2, ·): the query, and the factor on each axis, which is the scale or an inverse bandwidth.
    query: View
    state: View
    #: (1 + dv, OVERHANG): the sums of the weights, and of the values times them, each spread over
    #: some lanes; and what rounding has left out of those.
    sums: View
    carries: View
    #: (KEYS,): the scores of a leaf, and then its weights.
    weights: View
    #: (d + dv, KEYS): recent keys, laid out as in a tree.
    keys: View
    #: (DEPTH,): the nodes to visit, and a bound on the scores in each.
    stack: View
    tops: View
    series: Series


def scratch(d: int, dv: int, points: int, blocks: int) -> Workspace:
    shapes = (2, padded(d, AXES)), (6,), *[(1 + dv, OVERHANG)] * 2, (KEYS,), (d + dv, KEYS)
    arrays = (aligned(np.float64, *shape) for shape in shapes)
    stack, series = np.empty(DEPTH, np.intp), expansion.scratch(points, BLOCK * blocks)
    return Workspace._make([*arrays, stack, np.empty(DEPTH), series])


@kernel()
def solve(
    queries: AnyView,
    request: Request,
    trees: tuple[Tree, ...],
    recent: Recent,
    basis: Basis,
    limit: float,
    work: Workspace,
    output: AnyView,
    lse: AnyView,
) -> float:
    """Write the results, and return an estimate of the seconds that they took.

    Give up and return inf if that passes `limit`, or if a query or a gain isn't `MODERATE`.
    """
    (n, d), dv, state = queries.shape, output.shape[1], work.state
    is_gaussian, c = request.widths.shape[0] > 0, span(0, OVERHANG)
    bias, offset = _normaliser(request.widths, trees, recent) if request.is_density else (0.0, 0.0)
    state[_COMMON_BIAS], state[_SECONDS] = request.common_bias, 0.0
    bias -= request.common_bias
    for i in range(n):
        size = non_finite = 0.0
        for axis in range(d):
            x = float_at(queries[i], axis)
            gain = 1 / request.widths[axis] if is_gaussian else request.scale
            work.query[0, axis], work.query[1, axis] = x, gain
            size, non_finite = max(size, abs(x), abs(gain)), non_finite + (x - x)
        if non_finite:
            for column in range(dv):
                _write(math.nan, output, i, column)
            typed(lse, np.float64)[i] = math.nan
            continue
        if size > MODERATE:
            return math.inf

        state[_SHIFT], state[_TOTAL], state[_ERROR] = -math.inf, 0.0, 0.0
        state[_SHARES] = _FIRST_SHARES
        for channel in range(1 + dv):
            work.sums[channel, c], work.carries[channel, c] = 0.0, 0.0
        _sum_recent(recent, is_gaussian, dv, work)
        for tree in trees:
            if tree.links.shape[0]:
                _walk(tree, basis, d, dv, is_gaussian, request.tolerance, limit, work)
        if state[_SECONDS] > limit:
            return math.inf
        total = lane_sum(work.sums[0, c])
        for column in range(dv):
            _write(lane_sum(work.sums[1 + column, c]) / total, output, i, column)
        typed(lse, np.float64)[i] = (state[_SHIFT] - bias) + (math.log(total) - offset)
    return float(state[_SECONDS])


@inline
def _write(mean: float, output: View, i: int, column: int) -> None:
    if holds(output, np.float64):
        typed(output, np.float64)[i, column] = mean
    else:  # a mean's error mustn't make it overflow when it is rounded
        is_beyond = abs(mean) > _GREATEST_SINGLE
        single = math.copysign(_GREATEST_SINGLE, mean) if is_beyond else mean
        typed(output, np.float32)[i, column] = single


@step
def _normaliser(widths: View, trees: tuple[Tree, ...], recent: Recent) -> tuple[float, float]:
    """Two numbers whose sum is the logarithm of the kernels' total integral."""
    bias, mass = weigh_keys(recent.bias[recent.start : recent.stop])
    for tree in trees:
        if tree.links.shape[0]:
            bias, mass = joint_weight(bias, mass, tree.weights[0])
    offset = math.log(mass)
    for axis in range(widths.shape[0]):
        offset += math.log(widths[axis]) + math.log(2 * math.pi) / 2
    return bias, offset


@step
def _sum_recent(recent: Recent, is_gaussian: bool, dv: int, work: Workspace) -> None:
    d = recent.keys.shape[1]
    for first in range(recent.start, recent.stop, KEYS):
        rows = slice(first, min(first + KEYS, recent.stop))
        gather(transposed(recent.keys[rows]), work.keys)
        gather(transposed(recent.values[rows])[:dv], work.keys[d:])
        bias = recent.bias[rows]
        _sum_keys(work.keys[: d + dv], bias, bias.shape[0], d, is_gaussian, work)


@step
def _walk(
    tree: Tree,
    basis: Basis,
    d: int,
    dv: int,
    is_gaussian: bool,
    tolerance: float,
    limit: float,
    work: Workspace,
) -> None:
    state, stack, tops = work.state, work.stack, work.tops
    stack[0], tops[0], pending = 0, _top(tree, 0, d, is_gaussian, work), 1
    while pending and state[_SECONDS] <= limit:
        pending -= 1
        node, top = stack[pending], tops[pending]
        link = tree.links[node]
        state[_SECONDS] += _NODE_SECONDS
        upper = tree.weights[node, MASS] * math.exp(top - state[_SHIFT])
        share = max(tolerance * state[_TOTAL] - state[_ERROR], 0.0) / state[_SHARES]
        if upper <= share:
            state[_ERROR] += upper
            state[_SHARES] += _MORE_SHARES * upper / share if upper else 0.0
            continue
        if link[SLOT] >= 0:
            _set_factors(tree.boxes[node], is_gaussian, work)
            moments = tree.moments[link[SLOT], : 1 + dv]
            if _sum_moments(moments, basis, d, top, tolerance, share / upper, work):
                continue
        if link[CHILD]:
            if link[STOP] - link[START] <= _PREFETCHED_KEYS:
                for row in range(d + dv):
                    prefetch(tree.keys[row, link[START] : link[STOP]])
            first, second = link[CHILD], link[CHILD] + 1
            high = _top(tree, first, d, is_gaussian, work)
            low = _top(tree, second, d, is_gaussian, work)
            if low > high:
                first, second, high, low = second, first, low, high
            stack[pending], tops[pending] = second, low
            stack[pending + 1], tops[pending + 1] = first, high
            pending += 2
        else:
            start, count = link[START], link[STOP] - link[START]
            keys, bias = tree.keys[: d + dv, start:], tree.bias[start:]
            if holds(keys, np.float32):
                _sum_keys(typed(keys, np.float32), bias, count, d, is_gaussian, work)
            else:
                _sum_keys(typed(keys, np.float64), bias, count, d, is_gaussian, work)


@inline
def _top(tree: Tree, node: int, d: int, is_gaussian: bool, work: Workspace) -> float:
    """The greatest score that a key in this node could have."""
    box, total = tree.boxes[node], zeros(work.query, span(0, AXES))
    for c in spans(d, AXES):
        x, gain = work.query[0, c], work.query[1, c]
        if is_gaussian:
            gap = maximum(maximum(box[LOW, c] - x, x - box[HIGH, c]), 0.0) * gain
            total = fma(-0.5 * gap, gap, total)
        else:
            total += maximum(gain * x * box[LOW, c], gain * x * box[HIGH, c])
    return float(lane_sum(total) + (tree.weights[node, BIAS] - work.state[_COMMON_BIAS]))


@inline
def _set_factors(box: View, is_gaussian: bool, work: Workspace) -> None:
    c = span(0, AXES)
    x, gain, half = work.query[0, c], work.query[1, c], 0.5 * (box[HIGH, c] - box[LOW, c])
    if is_gaussian:
        gap, radius = gain * ((x - box[LOW, c]) - half), gain * half
        expansion.set_factors(gap * radius, radius * radius, work.series)
    else:
        expansion.set_factors(gain * x * half, zeros(box, c), work.series)


@inline
def _raise_shift(top: float, work: Workspace) -> None:
    state = work.state
    if top > state[_SHIFT]:
        shrink = math.exp(state[_SHIFT] - top)
        state[_SHIFT] = top
        state[_TOTAL] *= shrink
        state[_ERROR] *= shrink
        for channel in range(work.sums.shape[0]):
            work.sums[channel, span(0, OVERHANG)] *= shrink
            work.carries[channel, span(0, OVERHANG)] *= shrink


@inline
def _add(terms: Tile, channel: int, work: Workspace) -> None:
    """Kahan summation, since many leaves that are alike would all round the same way."""
    c = span(0, OVERHANG)
    before, terms = work.sums[channel, c], terms + work.carries[channel, c]
    work.sums[channel, c] = after = before + terms
    work.carries[channel, c] = terms - (after - before)


@step
def _sum_moments(
    moments: View, basis: Basis, d: int, top: float, tolerance: float, share: float, work: Workspace
) -> bool:
    """Add a node by its moments, if their error is within its own tolerance and one `share`.

    The share and the errors are fractions of the node's upper bound, ``mass · exp(top)``.
    """
    state, series, factors = work.state, work.series, work.series.factors
    errors = expansion.interpolation_errors(series, basis.points.shape[0])
    if not lane_sum(errors) < tolerance + share:  # before any moment is fetched
        return False
    # Jensen's inequality, less the spread of a Gaussian's scores: the kernel at the mean key.
    mass, score = moments[0, 0], 0.0
    for axis in range(d):
        mean = moments[0, basis.means[axis]] / mass
        score += mean * (factors[SLOPE, axis] - factors[CURVATURE, axis] * mean / 2)
        score -= factors[PEAK, axis] + factors[CURVATURE, axis] / 6
    target = _OWN_FRACTION * tolerance * math.exp(score) + share
    count, error = expansion.expand(d, basis, target, series)
    state[_SECONDS] += _SERIES_SECONDS + _MOMENT_SECONDS * count
    if not error <= target / _OWN_FRACTION:
        return False
    total = expansion.contract(series, count, moments[0])
    excess = error - tolerance * total / mass
    if excess > share:
        return False

    _raise_shift(top, work)
    unit = math.exp(top - state[_SHIFT])
    state[_TOTAL] += unit * total
    state[_ERROR] += unit * mass * error
    state[_SHARES] += _MORE_SHARES * excess / share if excess > 0 else 0.0
    spread = zeros(moments, span(0, OVERHANG)) + unit / OVERHANG
    _add(spread * total, 0, work)
    for channel in range(1, moments.shape[0]):
        _add(spread * expansion.contract(series, count, moments[channel]), channel, work)
        state[_SECONDS] += _MOMENT_SECONDS * count
    return True


@step
def _sum_keys(
    keys: View, bias: View, count: int, d: int, is_gaussian: bool, work: Workspace
) -> None:
    """Add the first `count` columns of `keys`, which are at most `KEYS`."""
    state, weights, total = work.state, work.weights, zeros(work.weights, span(0, OVERHANG))
    state[_SECONDS] += count * (_KEY_SECONDS + _ENTRY_SECONDS * keys.shape[0])
    peak = total - math.inf
    for c in spans(count, OVERHANG):
        scores = zeros(weights, c)
        for axis in range(d):
            x, gain = work.query[0, axis], work.query[1, axis]
            coordinates = astype(keys[axis, c], weights)
            if is_gaussian:
                gaps = (coordinates - x) * gain
                scores = fma(-0.5 * gaps, gaps, scores)
            else:
                scores = fma(gain * x, coordinates, scores)
        if bias.shape[0]:
            scores += bias[clip(c, count)] - state[_COMMON_BIAS]
        weights[c] = scores = where(positions(c) < count, scores, -math.inf)
        peak = maximum(scores, peak)
    if lane_max(peak) == -math.inf:
        return
    _raise_shift(lane_max(peak), work)
    shift = state[_SHIFT]
    for c in spans(count, OVERHANG):
        weights[c] = exponentials = exp(weights[c] - shift)
        total += exponentials
    state[_TOTAL] += lane_sum(total)
    _add(total, 0, work)
    for column in range(keys.shape[0] - d):
        total = zeros(weights, span(0, OVERHANG))
        for c in spans(count, OVERHANG):
            total = fma(weights[c], keys[d + column, c], total)
        _add(total, 1 + column, work)
