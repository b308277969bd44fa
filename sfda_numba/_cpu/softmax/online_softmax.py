"""The online softmax: a block of keys at a time, with the queries in the lanes.

Scores are single or double as the budget allows, whereas the weights and their sums over a block
have the budget's dtype. Sums over blocks are always double.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ...softmax import _budget
from ...softmax._budget import LARGEST_SINGLE_SCORE, RUN, SingleScores
from ...softmax._planning.costs import CHANNELS
from ..primitives.elementary import LOG2_E, exp2, power_of_two
from ..runtime.jit import inline, step
from ..runtime.machine import REGISTERS, VECTOR_BYTES
from ..runtime.scratch import aligned, padded
from ..simd import (
    Span,
    Tile,
    View,
    any_lane,
    astype,
    column_max,
    column_sum,
    fma,
    lane_max,
    lanes,
    maximum,
    rint,
    span,
    spans,
    unrolled,
    where,
    zeros,
)

#: Keys in a block: few enough that its sums round little and its scores stay in the cache.
KEYS = 64
#: Queries that share the work of staging a block.
QUERIES = 256
#: Single scores are in base 2, and double ones in base 4, where the largest biases don't overflow.
LOG4_E = LOG2_E / 2

#: Which pairs are masked: none, those whose key has a greater id, or those with equal ids.
NO_PAIRS, LATER_KEYS, OWN_KEY = range(3)

# Keys that are scored at once.
_ROWS = REGISTERS // 4
LOWEST = float(np.finfo(np.float64).min)


class Operands(NamedTuple):
    """What scores are made of, in one precision."""

    queries: View  # (d, QUERIES)
    keys: View  # (KEYS, d) or (d, KEYS), as suits the caller
    bias: View  # (KEYS,)
    scores: View  # (KEYS, a strip of queries)


class SoftmaxState(NamedTuple):
    """The running sums of up to `QUERIES` queries, and the staged block of keys."""

    single: Operands
    double: Operands
    query_ids: View  # (QUERIES,)
    key_ids: View  # (KEYS,)
    values: View  # (KEYS, channels)
    weights: View  # (KEYS, a strip of queries)
    #: (QUERIES,): the greatest double score so far, rounded. Single scores leave it at 0.
    row_max: View
    row_sum: View  # (QUERIES,)
    weighted: View  # (channels, QUERIES)
    #: For the leaves of the tree: the current cell's box.
    axes: View
    #: d with `GradientMoments`, and otherwise 0. The keys then follow the values, as more columns.
    moment_axes: int
    cotangents: View  # (dv, QUERIES)
    d_probs: View  # (KEYS, a strip of queries): dP, each cotangent times each value
    zeros: View  # (KEYS,)


def scratch(
    dtype: np.dtype[Any], d: int, dv: int, has_cotangents: bool, keys_are_rows: bool
) -> SoftmaxState:
    """Allocate the state for weights of this dtype."""
    vector, strip = VECTOR_BYTES // 4, 2 * VECTOR_BYTES // dtype.itemsize
    channels = padded(dv + (2 * d + CHANNELS) * has_cotangents, vector)
    keys = (KEYS, padded(d, vector)) if keys_are_rows else (d, KEYS)
    # An odd number of cache lines in a row keeps the rows from competing for the same sets.
    width = QUERIES + 16

    def operands(real: type) -> Operands:
        shapes = (d, width), keys, (KEYS,), (KEYS, strip)
        return Operands(*(aligned(real, *shape) for shape in shapes))

    return SoftmaxState(
        single=operands(np.float32),
        double=operands(np.float64),
        query_ids=aligned(np.float64, QUERIES),
        key_ids=aligned(np.float64, KEYS),
        values=aligned(dtype, KEYS, channels),
        weights=aligned(dtype, KEYS, strip),
        row_max=aligned(np.float64, QUERIES),
        row_sum=aligned(np.float64, QUERIES),
        weighted=aligned(np.float64, channels, QUERIES + 8),
        axes=aligned(np.float64, 5, padded(d + 1, vector)),
        moment_axes=d * has_cotangents,
        cotangents=aligned(dtype, dv * has_cotangents, width),
        d_probs=aligned(dtype, KEYS, strip),
        zeros=aligned(dtype, KEYS),
    )


allows_single, relevant_bias = inline(_budget.allows_single), inline(_budget.relevant_bias)


@inline
def partial_limit(rates: SingleScores, product: float, runs: float, bias: float) -> float:
    """The limit on a dot product's partial sums for single scores. At 0, they must be double."""
    if allows_single(rates, product, bias):
        return math.inf
    left, within = 1 - rates.bias * bias, rates.runs * runs
    is_possible = within < left and product + bias <= LARGEST_SINGLE_SCORE
    return math.sqrt(left**2 - within**2) / rates.partial if is_possible else 0.0


@step
def begin(state: SoftmaxState, queries: int, columns: int, is_single: bool) -> None:
    for c in spans(queries, lanes(state.weights, 2)):
        state.row_max[c], state.row_sum[c] = 0.0 if is_single else LOWEST, 0.0
        for channel in range(columns):
            state.weighted[channel, c] = 0.0


@inline
def _add_term(axis: int, total: Tile, queries: View, keys: View, rows: Span, c: Span) -> Tile:
    return fma(keys[rows, axis, None], queries[axis, c], total)


@step
def score_products(queries: View, keys: View, bias: View, scores: View, tracks_peak: bool) -> float:
    """``keys @ queries + bias``, for one strip of queries.

    With `tracks_peak`, return the greatest absolute partial sum, taken after each `RUN` of axes.
    """
    d, width = keys.shape[1], lanes(scores, 2)
    peak, last = zeros(scores, span(0, width)), max(d - 1, 0) // RUN * RUN
    for c in spans(scores.shape[1], width):
        for rows in spans(keys.shape[0], _ROWS):
            nothing, operands = zeros(scores, (rows, c)), (queries, keys, rows, c)
            total = nothing
            for axis in range(last, d):
                total = _add_term(axis, total, *operands)
            for run in spans(last, RUN):
                scores[rows, c] = total
                total = unrolled(_add_term, run, nothing, operands) + scores[rows, c]
                if tracks_peak:
                    peak = maximum(column_max(abs(total)), peak)
            scores[rows, c] = total + bias[rows, None]
    return lane_max(peak)


@step
def score_distances(queries: View, keys: View, bias: View, scores: View, gain: View) -> None:
    """The Gaussian scores of one strip, from differences, so that nothing cancels."""
    for c in spans(scores.shape[1], lanes(scores, 2)):
        for rows in spans(keys.shape[1], 4):
            total = zeros(scores, (rows, c))
            for axis in range(keys.shape[0]):
                gap = keys[axis, rows, None] - queries[axis, c]
                total = fma(gap * (-0.5 * LOG4_E * gain[axis]), gap, total)
            scores[rows, c] = total + bias[rows, None]


@step
def mask(scores: View, count: int, state: SoftmaxState, first: int, rule: int) -> None:
    width = lanes(state.weights, 2)
    own, c = state.query_ids[span(first, width)], span(0, width)
    for j in range(count):
        is_out = own < state.key_ids[j] if rule == LATER_KEYS else own == state.key_ids[j]
        scores[j, c] = where(is_out, -math.inf, scores[j, c])


@inline
def _subtract_row_max(
    scores: View, count: int, state: SoftmaxState, strip: Span, columns: int
) -> None:
    """Put in `state.weights` the base-2 scores less the running maximum, and rescale the sums."""
    c = span(0, strip)
    peak = scores[0, c]
    for j in range(1, count):
        peak = maximum(peak, scores[j, c])
    top, peak = state.row_max[strip], rint(peak)
    if any_lane(peak > top):
        shrink = power_of_two(2.0 * (top - maximum(peak, top)))
        state.row_max[strip] = top = maximum(peak, top)
        state.row_sum[strip] *= shrink
        for channel in range(columns):
            state.weighted[channel, strip] *= shrink
    for j in range(count):
        state.weights[j, c] = 2.0 * (scores[j, c] - top)


@step
def accumulate(scores: View, count: int, state: SoftmaxState, first: int, columns: int) -> None:
    """Add `count` scored keys to the sums of the strip of queries that starts at `first`."""
    weights, width = state.weights, lanes(state.weights, 2)
    c, strip = span(0, width), span(first, width)

    is_double = lanes(scores, 1) == lanes(state.row_max, 1)
    if is_double:
        _subtract_row_max(scores, count, state, strip, columns)
    for keys in spans(count, 2):
        weights[keys, c] = exp2(weights[keys, c] if is_double else astype(scores[keys, c], weights))

    if count % 2:
        weights[count, c] = 0.0
    total = zeros(weights, (span(0, 2), c))
    for keys in spans(count, 2):
        total += weights[keys, c]
    state.row_sum[strip] += column_sum(total)

    d = state.moment_axes
    _add_weighted(state.values[:count], columns - d, weights, state.weighted, strip)
    if d:
        _add_gradient_moments(count, state, first, columns - 2 * d)


@inline
def _add_weighted(values: View, columns: int, weights: View, target: View, strip: Span) -> None:
    """Whole groups of channels are read and added, so zeros must follow the columns."""
    c = span(0, strip)
    for channels in spans(columns, CHANNELS):
        weighted = zeros(weights, (channels, c))
        for j in range(values.shape[0]):
            weighted = fma(values[j, channels, None], weights[j, c], weighted)
        target[channels, strip] += weighted


@step
def _add_gradient_moments(count: int, state: SoftmaxState, first: int, dv: int) -> None:
    """Add the keys again, weighted by the weights times dP."""
    d, d_probs, width = state.moment_axes, state.d_probs, lanes(state.weights, 2)
    values = state.values[: -(-count // _ROWS) * _ROWS, :dv]
    score_products(state.cotangents[:, first:], values, state.zeros, d_probs, False)
    for j in range(count):
        d_probs[j, span(0, width)] *= state.weights[j, span(0, width)]
    _add_weighted(
        state.values[:count, dv:], d, d_probs, state.weighted[dv + d :], span(first, width)
    )


@inline
def add_block(
    operands: Operands,
    keys: View,
    count: int,
    state: SoftmaxState,
    queries: int,
    columns: int,
    rule: int,
    tracks_peak: bool,
) -> float:
    """Add a staged block of `count` keys, given as (KEYS, d), to the sums of all the queries.

    With `tracks_peak`, return the greatest partial sum, to compare with `partial_limit`.
    """
    keys = keys[: -(-count // _ROWS) * _ROWS]
    query_ids, key_ids, scores = state.query_ids, state.key_ids, operands.scores
    peak = 0.0
    for strip in spans(queries, lanes(state.weights, 2)):
        first = strip.start
        if rule == LATER_KEYS and query_ids[min(strip.stop, queries) - 1] < key_ids[0]:
            continue
        own = operands.queries[:, first:]
        peak = max(peak, score_products(own, keys, operands.bias, scores, tracks_peak))
        if rule == OWN_KEY or (rule == LATER_KEYS and query_ids[first] < key_ids[count - 1]):
            mask(scores, count, state, first, rule)
        accumulate(scores, count, state, first, columns)
    return peak


@step
def normalize(state: SoftmaxState, queries: int, columns: int) -> None:
    """Turn `state.weighted` into means, which are zero for a query that has met no key."""
    for c in spans(queries, lanes(state.weights, 2)):
        factor = where(state.row_sum[c] == 0.0, 0.0, 1.0 / state.row_sum[c])
        for channel in range(columns):
            state.weighted[channel, c] *= factor


@inline
def log_total(state: SoftmaxState, i: int) -> float:
    """The natural logarithm of query i's sum of exponentials."""
    return state.row_max[i] / LOG4_E + math.log(state.row_sum[i])
