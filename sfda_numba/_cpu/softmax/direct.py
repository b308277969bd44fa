"""The streaming sum over pairs: a block of keys at a time, with the queries in the lanes.

Scores are in base 2. They are single or double as the budget allows, whereas the weights and their
sums over a block have the budget's dtype. Sums over blocks are always double.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._budget import RUN
from ..elementary import exp2, power_of_two
from ..jit import inline, step
from ..machine import REGISTERS, VECTOR_BYTES
from ..scratch import aligned, padded, reused
from ..simd import View, astype, fma, lanes, maximum, rint, span, spans, where, zeros

#: Keys in a block: few enough that its sums round little and its scores stay in the cache.
KEYS = 64
#: Queries that share the work of staging a block.
QUERIES = 256
#: Value columns are padded to a multiple of this.
CHANNELS = 4
LOG2_E = 1 / math.log(2)

#: Which pairs are left out: none, those whose key has a greater id, or those with equal ids.
NO_PAIRS, LATER_KEYS, OWN_KEY = range(3)

_ROWS = REGISTERS // 4
_LOWEST = float(np.finfo(np.float64).min)


class Operands(NamedTuple):
    """What scores are made of, in one precision."""

    queries: View  # (d, QUERIES)
    keys: View  # (KEYS, d) or (d, KEYS), as suits the caller
    bias: View  # (KEYS,)
    scores: View  # (KEYS + 1, a strip of queries)


class Sums(NamedTuple):
    single: Operands
    double: Operands
    query_ids: View  # (QUERIES,)
    key_ids: View  # (KEYS,)
    values: View  # (KEYS, channels)
    weights: View  # (KEYS + 1, a strip of queries)
    #: (QUERIES,): a whole number near the greatest score so far. Weights are relative to it.
    top: View
    total: View  # (QUERIES,)
    weighted: View  # (channels, QUERIES)
    #: (2, channels), in the dtype of the weights, and (rows of d), for the caller's own use.
    columns: View
    axes: View


@reused
def scratch(dtype: np.dtype[Any], d: int, dv: int, keys_are_rows: bool) -> Sums:
    """Room for sums with weights of this dtype."""
    vector = VECTOR_BYTES // 4
    strip, channels = 2 * VECTOR_BYTES // dtype.itemsize, padded(dv, vector)
    keys = (KEYS, padded(d, vector)) if keys_are_rows else (d, KEYS)
    # An odd number of cache lines in a row keeps the rows from competing for the same sets.
    width = QUERIES + 16

    def operands(real: type) -> Operands:
        shapes = (d, width), keys, (KEYS,), (KEYS + 1, strip)
        return Operands(*(aligned(real, *shape) for shape in shapes))

    return Sums(
        single=operands(np.float32),
        double=operands(np.float64),
        query_ids=aligned(np.float64, QUERIES),
        key_ids=aligned(np.float64, KEYS),
        values=aligned(dtype, KEYS, channels),
        weights=aligned(dtype, KEYS + 1, strip),
        top=aligned(np.float64, QUERIES),
        total=aligned(np.float64, QUERIES),
        weighted=aligned(np.float64, channels, QUERIES + 8),
        columns=aligned(dtype, 2, channels),
        axes=aligned(np.float64, 8, padded(d + 1, vector)),
    )


@inline
def allows_single(rates: tuple[float, float], product: float, bias: float) -> bool:
    """Whether scores may be single, given `Budget.single_scores` and the sizes of their terms."""
    return rates[0] * product + rates[1] * bias <= 1


@inline
def relevant_bias(spread: float, product: float, keys: int, rule: int) -> float:
    """How far below its greatest the bias of a typical weight can be."""
    return min(spread, 2 * product + math.log(keys + 1)) if rule == NO_PAIRS else spread


@step
def begin(sums: Sums, queries: int, dv: int) -> None:
    for c in spans(queries, lanes(sums.weights, 2)):
        sums.top[c], sums.total[c] = _LOWEST, 0.0
        for channel in range(dv):
            sums.weighted[channel, c] = 0.0


@step
def score_products(queries: View, keys: View, bias: View, scores: View) -> None:
    """``keys.T @ queries + bias``, for one strip of queries."""
    d = keys.shape[0]
    for c in spans(scores.shape[1], lanes(scores, 2)):
        for rows in spans(keys.shape[1], _ROWS):
            for first in range(0, max(d, 1), RUN):
                total = zeros(scores, (rows, c))
                for axis in range(first, min(first + RUN, d)):
                    total = fma(keys[axis, rows, None], queries[axis, c], total)
                if first:
                    total += scores[rows, c]
                scores[rows, c] = total + bias[rows, None] if first + RUN >= d else total


@step
def score_distances(queries: View, keys: View, bias: View, scores: View, gain: View) -> None:
    """The Gaussian scores of one strip, from differences, so that nothing cancels."""
    for c in spans(scores.shape[1], lanes(scores, 2)):
        for rows in spans(keys.shape[1], 4):
            total = zeros(scores, (rows, c))
            for axis in range(keys.shape[0]):
                gap = keys[axis, rows, None] - queries[axis, c]
                total = fma(gap * (-0.5 * LOG2_E * gain[axis]), gap, total)
            scores[rows, c] = total + bias[rows, None]


@step
def exclude(scores: View, count: int, sums: Sums, first: int, rule: int) -> None:
    width = lanes(sums.weights, 2)
    own, c = sums.query_ids[span(first, width)], span(0, width)
    for j in range(count):
        is_out = own < sums.key_ids[j] if rule == LATER_KEYS else own == sums.key_ids[j]
        scores[j, c] = where(is_out, -math.inf, scores[j, c])


@step
def absorb(scores: View, count: int, sums: Sums, first: int, dv: int) -> None:
    """Add `count` scored keys to the sums of the strip of queries that starts at `first`."""
    weights, width = sums.weights, lanes(sums.weights, 2)
    c, strip = span(0, width), span(first, width)

    scores[count, c] = -math.inf  # keys go in pairs
    even = odd = scores[0, c]
    for j in range(0, count, 2):
        even, odd = maximum(even, scores[j, c]), maximum(odd, scores[j + 1, c])
    top = maximum(rint(maximum(even, odd)), sums.top[strip])
    shrink = power_of_two(sums.top[strip] - top)
    sums.top[strip] = top

    base = astype(where(top > _LOWEST, top, 0.0), scores)
    total = zeros(weights, c)
    for j in range(0, count, 2):
        weights[j, c] = one = exp2(astype(scores[j, c] - base, weights))
        weights[j + 1, c] = other = exp2(astype(scores[j + 1, c] - base, weights))
        total += one + other
    sums.total[strip] = fma(shrink, sums.total[strip], total)

    for channels in spans(dv, CHANNELS):
        weighted = zeros(weights, (channels, c))
        for j in range(count):
            weighted = fma(sums.values[j, channels, None], weights[j, c], weighted)
        sums.weighted[channels, strip] = fma(shrink, sums.weighted[channels, strip], weighted)


@inline
def add_block(
    operands: Operands, keys: View, count: int, sums: Sums, queries: int, dv: int, rule: int
) -> None:
    """Add a staged block of `count` keys, given as (d, KEYS), to the sums of all the queries."""
    keys = keys[:, : -(-count // _ROWS) * _ROWS]
    for strip in spans(queries, lanes(sums.weights, 2)):
        first = strip.start
        if rule == LATER_KEYS and sums.query_ids[min(strip.stop, queries) - 1] < sums.key_ids[0]:
            continue
        score_products(operands.queries[:, first:], keys, operands.bias, operands.scores)
        if rule == OWN_KEY or (
            rule == LATER_KEYS and sums.query_ids[first] < sums.key_ids[count - 1]
        ):
            exclude(operands.scores, count, sums, first, rule)
        absorb(operands.scores, count, sums, first, dv)


@inline
def write_row(sums: Sums, i: int, output: View) -> None:
    """Query i's weighted mean, or zeros if it has met no key."""
    factor = 1 / sums.total[i] if sums.total[i] != 0 else 0.0
    for channel in range(output.shape[0]):
        output[channel] = factor * sums.weighted[channel, i]


@inline
def log_total(sums: Sums, i: int) -> float:
    """The natural logarithm of query i's sum of exponentials."""
    return sums.top[i] / LOG2_E + math.log(sums.total[i])
