"""The dense kernel for decoding, whose few queries would leave most of `prefill`'s lanes empty.

A key or a value is in the lanes instead. Memory sets the pace, so all arithmetic is in double
precision, which needs no bounds on the scores.
"""

import math
from typing import NamedTuple

import numpy as np

from ...primitives.elementary import exp
from ...primitives.packing import gather, scatter
from ...runtime import threads
from ...runtime.jit import inline, kernel, step
from ...runtime.machine import VECTOR_BYTES
from ...runtime.scratch import aligned, padded
from ...simd import (
    Span,
    Tile,
    View,
    clip,
    fma,
    has_step,
    holds,
    lane_max,
    lane_sum,
    lanes,
    maximum,
    positions,
    row_sums,
    span,
    spans,
    typed,
    where,
    zeros,
)
from ..online_softmax import KEYS, LATER_KEYS, LOWEST
from .bounds import bias_range
from .jobs import LARGEST_SAFE, Head, Options, job, job_count

#: The most queries for which this beats `prefill`.
MOST_QUERIES = 4
# Keys that are scored at once: enough sums to hide the latency of a multiply-add.
_ROWS = 8
# A mean below this may have lost digits to underflow.
_LEAST_SAFE = 1e-280


class Workspace(NamedTuple):
    queries: View  # (queries, d)
    keys: View  # (KEYS, d)
    values: View  # (KEYS, dv)
    #: (KEYS,): one query's scores, and then their weights.
    weights: View
    #: (queries,): the greatest bias that a query sees, which is kept apart from its scores.
    base: View
    #: (queries,): the greatest score so far, which has the weight 1.
    row_max: View
    row_sum: View  # (queries,)
    weighted: View  # (queries, dv)


def scratch(d: int, dv: int) -> Workspace:
    d, dv = padded(d, VECTOR_BYTES // 8), padded(dv, VECTOR_BYTES // 8)
    n = MOST_QUERIES
    shapes = (n, d), (KEYS, d), (KEYS, dv), (KEYS,), (n,), (n,), (n,), (n, dv)
    return Workspace(*(aligned(np.float64, *shape) for shape in shapes))


@kernel(key=lambda *_: None)
def solve(
    whole: Head, which: View, options: Options, work: Workspace, context: threads.WorkerContext
) -> None:
    """Do jobs until there are none left, or flag an error at a value that isn't safe."""
    if threads.hand_over(context.mailbox):
        return
    number = threads.claim(context)
    while number < job_count(whole, options):
        head, first_id = job(whole, which, options, number, options.rule == LATER_KEYS)
        if not (_sweep(head, first_id, options, work, context) and _finish(head, options, work)):
            threads.flag_error(context)
            break
        if not threads.report(context, head.q.shape[0]):
            break
        number = threads.claim(context)


@inline
def _sweep(
    head: Head, first_id: int, options: Options, work: Workspace, context: threads.WorkerContext
) -> bool:
    (n, d), (m, dv) = head.q.shape, head.v.shape
    gather(head.q, work.queries)
    size, (_, base) = 0.0, bias_range(head.bias)
    for i in range(n):
        if options.rule == LATER_KEYS:
            _, base = bias_range(head.bias[: max(0, first_id + i + 1)])
        work.base[i], work.row_max[i], work.row_sum[i] = base, LOWEST, 0.0
        for c in spans(dv, lanes(work.row_max, 1)):
            work.weighted[i, c] = 0.0
        for c in spans(d, lanes(work.row_max, 1)):
            work.queries[i, c] *= options.scale
            size += lane_sum(abs(work.queries[i, c]))

    for first in range(0, m, KEYS):
        block = slice(first, first + KEYS)
        k, v, bias = head.k[block], head.v[block], head.bias[block]
        # Whole blocks of single precision are read where they lie.
        is_in_place = bias.shape[0] == KEYS and _is_packed(k) and _is_packed(v)
        if not is_in_place:
            gather(k, work.keys)
            gather(v, work.values)
        for i in range(n):
            seen = first_id + i + 1 - first if options.rule == LATER_KEYS else KEYS
            count = max(0, min(seen, bias.shape[0]))
            if is_in_place:
                _score(work.queries[i], typed(k, np.float32), options.inverse_widths, work.weights)
            else:
                _score(
                    work.queries[i],
                    work.keys[: -(-count // _ROWS) * _ROWS],
                    options.inverse_widths,
                    work.weights,
                )
            size += _weigh(bias[:count], i, work)
            if is_in_place:
                _add_values(work.weights, typed(v, np.float32)[:count], work.weighted[i])
            else:
                _add_values(work.weights, work.values[:count], work.weighted[i])
        if not threads.report(context, 0):
            break
    return size < LARGEST_SAFE


@inline
def _is_packed(matrix: View) -> bool:
    return holds(matrix, np.float32) and has_step(typed(matrix, np.float32), 1)


@inline
def _add_term(query: View, keys: Tile, inverse_widths: View, c: Span, total: Tile) -> Tile:
    if not inverse_widths.shape[0]:
        return fma(query[c], keys, total)
    gaps = (keys - query[c]) * inverse_widths[c]
    return fma(gaps, gaps, total)


@step
def _score(query: View, keys: View, inverse_widths: View, scores: View) -> None:
    (count, d), width = keys.shape, lanes(query, 1)
    whole = d // width * width
    for rows in spans(count, _ROWS):
        total = zeros(query, (rows, span(0, width)))
        for c in spans(whole, width):
            total = _add_term(query, keys[rows, c], inverse_widths, c, total)
        if whole < d:
            c = span(whole, width)
            total = _add_term(query, keys[rows, clip(c, d)], inverse_widths, c, total)
        scores[rows] = row_sums(total) * (-0.5 if inverse_widths.shape[0] else 1.0)


@inline
def _weigh(bias: View, i: int, work: Workspace) -> float:
    """Turn query i's scores into weights, and return the sum of their sizes."""
    count, scores, width = bias.shape[0], work.weights, lanes(bias, 1)
    size = total = zeros(scores, span(0, width))
    peak = total + work.row_max[i]
    for c in spans(count, width):
        exists, terms = positions(c) < count, bias[clip(c, count)] - work.base[i]
        size += where(exists, abs(scores[c]), 0.0)
        scores[c] = biased = where(exists, scores[c] + terms, -math.inf)
        peak = maximum(biased, peak)
    top = lane_max(peak)
    if top > work.row_max[i] and work.row_sum[i] > 0:
        shrink = math.exp(work.row_max[i] - top)
        work.row_sum[i] *= shrink
        for c in spans(work.weighted.shape[1], width):
            work.weighted[i, c] *= shrink
    for c in spans(count, width):
        scores[c] = weights = exp(scores[c] - top)
        total += weights
    work.row_max[i] = top
    work.row_sum[i] += lane_sum(total)
    return lane_sum(size)


@inline
def _weighted_sum(weights: View, values: View, rows: range, c: Span) -> Tile:
    total = zeros(weights, c)
    for j in rows:
        total = fma(weights[j], values[j, c], total)
    return total


@step
def _add_values(weights: View, values: View, weighted: View) -> None:
    """A few rows at a time, which reads the values nearly in order."""
    (count, dv), wide, narrow = values.shape, lanes(weights, 4), lanes(weights, 1)
    whole = dv // wide * wide
    for first in range(0, count, _ROWS):
        rows = range(first, min(first + _ROWS, count))
        for c in spans(whole, wide):
            weighted[c] += _weighted_sum(weights, values, rows, c)
        for start in range(whole, dv, narrow):
            last = span(start, narrow)
            weighted[last] += _weighted_sum(weights, values, rows, clip(last, dv))


@inline
def _finish(head: Head, options: Options, work: Workspace) -> bool:
    n, dv = head.output.shape
    for i in range(n):
        total, means = work.row_sum[i], work.weighted[i]
        non_finite = zeros(means, span(0, lanes(means, 1))) + (total - total)
        for c in spans(dv, lanes(means, 1)):
            means[c] = mean = means[c] * (1 / total if total else 0.0)
            non_finite += where(abs(mean) < _LEAST_SAFE, abs(mean), mean - mean)
        # The base may be that of a key with no weight, and so have rounded away the others' biases.
        cancelled = min(work.base[i], -work.row_max[i])
        is_rounded_away = total > 0 and cancelled > options.spec.largest_terms
        if is_rounded_away or lane_sum(non_finite) != 0:
            return False
        if head.lse.shape[0]:
            head.lse[i] = work.base[i] + (work.row_max[i] + math.log(total))
    scatter(work.weighted[:n], head.output)
    return True
