"""The leaves of the tree: cells too small for moments, pruned further and summed pair by pair."""

import math
from typing import NamedTuple

import numpy as np

from ..._core.problems import Array
from ...softmax._budget import Budget, SingleScores
from ...softmax._planning.costs import CHANNELS
from ..primitives.elementary import LOG2_E
from ..runtime.jit import REAL_DTYPES, inline, kernel, step
from ..runtime.machine import flush_denormals, restore_mode
from ..runtime.scratch import reused
from ..simd import View, clip, lane_max, lanes, maximum, span, spans, transposed, zeros
from . import boxes, online_softmax, pruning
from .boxes import CENTRE, HALF, REFERENCE, Scores
from .costs import COSTS
from .online_softmax import (
    KEYS,
    LATER_KEYS,
    LOG4_E,
    NO_PAIRS,
    OWN_KEY,
    QUERIES,
    Operands,
    SoftmaxState,
)
from .results import Results

_PAIRS_PER_VISIT = COSTS.pairs_per_visit
_DEEPEST = 32
# A cell with no more queries than this isn't split, so it may drop all that is left of its tail.
# Others may drop `_TAIL_SHARE` of that.
_FEWEST_QUERIES, _TAIL_SHARE = 64, 0.25
# A split takes the keys about this far from their number to `near`, on a logarithmic scale.
_PROGRESS = 0.25


class _Stack(NamedTuple):
    """The workspace of a depth-first traversal."""

    #: (levels, 4): the pending cells, each as a range of queries and a range of keys in the pool.
    pending: View
    tails: View  # (levels,)
    root: View  # (d + 2, m): the given keys, which have negative indices in the pool
    pool: View  # (d + 2, ·): each other cell's keys, followed by its descendants'
    work: View
    spare: View  # for `partition`


def solve(
    queries: Array, keys: Array, values: Array, scores: Scores, budget: Budget, results: Results
) -> None:
    """Write the results of these queries, which under a causal mask are in order of id.

    `values` has a row for each key id.
    """
    d, m = len(scores.gain), keys.shape[1]
    pool = np.empty((d + 2, 3 * m))
    pending, tails = np.empty((_DEEPEST, 4), np.intp), np.empty(_DEEPEST)
    pending[0], tails[0] = (0, len(queries), -m, 0), budget.tail
    work, spare = np.empty((3, m + pruning.SLACK)), np.empty(queries.shape)
    stack = _Stack(pending, tails, keys, pool, work, spare)
    cotangent_rows, dv = results.cotangents.shape
    state = reused((online_softmax.scratch, budget.dtype, d, dv, cotangent_rows > 0, False))
    _descend(queries, values, scores, budget.single_scores(d), results, stack, state)


@kernel(key=lambda *arguments: arguments[-1].weights.dtype, variants=REAL_DTYPES)
def _descend(
    queries: View,
    values: View,
    scores: Scores,
    rates: SingleScores,
    results: Results,
    stack: _Stack,
    state: SoftmaxState,
) -> None:
    d, box, pending = scores.gain.shape[0], state.axes, stack.pending
    mode = flush_denormals()
    level = 0
    while level >= 0:
        first, last = pending[level, 0], pending[level, 1]
        start, stop = pending[level, 2], pending[level, 3]
        own, keys = queries[first:last], stack.root if start < 0 else stack.pool[:, start:stop]
        boxes.enclose_queries(own, d, box)
        keys, seen = _seen_by_any(own, keys, scores), boxes.count_seen(keys, _id(own, 0), scores)
        is_last = last - first <= _FEWEST_QUERIES or level + 1 == _DEEPEST
        share, tail = 1.0 if is_last else _TAIL_SHARE, stack.tails[level]
        pruned = pruning.prune(keys, seen, box, scores, tail, share, stack.work, False)
        if pruned.kept < keys.shape[1]:
            start, stop = stop, stop + pruned.kept
            pruning.copy_kept(keys, stack.work, stack.pool[:, start:stop])
            keys = stack.pool[:, start:stop]

        if not is_last and _is_worth_splitting(last - first, pruned.kept, pruned.near):
            boxes.enclose_keys(keys, d, box)
            axis = boxes.widest_axis(box, scores)
            middle = first + boxes.partition(own, axis, box[CENTRE, axis], stack.spare)
            for side in range(2):
                entry = pending[level + side]
                entry[0], entry[1] = (middle, last) if side else (first, middle)
                entry[2], entry[3], stack.tails[level + side] = start, stop, pruned.tail
            level += 1
            continue
        bias = pruned.reference_bias
        is_single = _allows_single(keys, box, pruned, scores, rates)
        for part in spans(last - first, QUERIES):
            some = own[part.start : part.stop]
            their_keys = _seen_by_any(some, keys, scores)
            if is_single:
                _sum_single(some, their_keys, values, bias, scores, results, state)
            else:
                _sum_double(some, their_keys, values, scores, results, state)
        level -= 1
    restore_mode(mode)


@inline
def _is_worth_splitting(n: int, m: int, near: int) -> bool:
    spared = m * (1 - ((near + 8) / m) ** _PROGRESS)
    return bool(n * spared > _PAIRS_PER_VISIT * (m + 64))


@inline
def _id(queries: View, i: int) -> float:
    return float(queries[i, queries.shape[1] - 1])


@inline
def _seen_by_any(queries: View, keys: View, scores: Scores) -> View:
    """The keys that the last query sees. If there is none, one that is masked stands in."""
    return keys[:, : max(boxes.count_seen(keys, _id(queries, queries.shape[0] - 1), scores), 1)]


@inline
def _rule(scores: Scores) -> int:
    return OWN_KEY if scores.skips_own else LATER_KEYS if scores.diagonal < math.inf else NO_PAIRS


@inline
def _allows_single(
    keys: View, box: View, pruned: pruning.Pruned, scores: Scores, rates: SingleScores
) -> bool:
    m, width, bias = keys.shape[1], lanes(keys, 2), pruned.reference_bias
    least = product = zeros(keys, span(0, width))
    for c in spans(m, width):
        lead, variation = boxes.local_scores(keys, clip(c, m), box, bias, scores)
        least = maximum(boxes.existing(abs(lead), c, m), least)
        product = maximum(boxes.existing(variation, c, m), product)
    spread, largest = lane_max(least), lane_max(product)
    sees_reference = pruned.near_seen > 0 and not scores.skips_own
    relevant = online_softmax.relevant_bias(spread, largest, m, sees_reference)
    return online_softmax.allows_single(rates, largest, max(relevant, pruned.greatest_lead))


@step
def _sum_single(
    queries: View,
    keys: View,
    values: View,
    bias: float,
    scores: Scores,
    results: Results,
    state: SoftmaxState,
) -> None:
    """With single-precision scores, about the cell's centre and its reference key."""
    n, d, m = queries.shape[0], scores.gain.shape[0], keys.shape[1]
    columns = results.output.shape[1]
    box, single = state.axes, state.single
    # Queries are scaled into [-1, 1], so that neither factor can leave the range of float32.
    for axis in range(d):
        inverse = 1 / box[HALF, axis] if box[HALF, axis] > 1e-300 else 0.0
        for i in range(n):
            single.queries[axis, i] = (queries[i, axis] - box[CENTRE, axis]) * inverse
    _begin(queries, results, state, True)
    for first in range(0, m, KEYS):
        block = keys[:, first : first + KEYS]
        count = block.shape[1]
        for c in spans(count, lanes(keys, 2)):
            some = clip(c, count)
            single.bias[c] = LOG2_E * boxes.local_scores(block, some, box, bias, scores)[0]
            for axis in range(d):
                scaled_gap = (block[axis, some] - box[REFERENCE, axis]) * scores.gain[axis]
                single.keys[axis, c] = scaled_gap * (LOG2_E * box[HALF, axis])
        _stage_values(block, values, results.cotangents.shape[1], scores, state)
        online_softmax.add_block(
            single, transposed(single.keys), count, state, n, columns, _rule(scores), False
        )
    _finish(queries, bias, True, scores, results, state)


@step
def _sum_double(
    queries: View, keys: View, values: View, scores: Scores, results: Results, state: SoftmaxState
) -> None:
    """With double-precision scores from raw coordinates, so that each row's error is its own."""
    n, d, m = queries.shape[0], scores.gain.shape[0], keys.shape[1]
    columns = results.output.shape[1]
    double = state.double
    for axis in range(d):
        factor = 1.0 if scores.is_gaussian else LOG4_E * scores.gain[axis]
        for i in range(n):
            double.queries[axis, i] = factor * queries[i, axis]
    _begin(queries, results, state, False)
    for first in range(0, m, KEYS):
        block = keys[:, first : first + KEYS]
        count = block.shape[1]
        for c in spans(count, lanes(keys, 2)):
            double.bias[c] = LOG4_E * block[d, clip(c, count)]
            for axis in range(d):
                double.keys[axis, c] = block[axis, clip(c, count)]
        _stage_values(block, values, results.cotangents.shape[1], scores, state)
        if scores.is_gaussian:
            _add_distances(double, count, state, n, columns, scores)
        else:
            online_softmax.add_block(
                double, transposed(double.keys), count, state, n, columns, _rule(scores), False
            )
    _finish(queries, 0.0, False, scores, results, state)


@inline
def _add_distances(
    double: Operands, count: int, state: SoftmaxState, n: int, columns: int, scores: Scores
) -> None:
    keys = double.keys[:, : -(-count // 4) * 4]
    for strip in spans(n, lanes(state.weights, 2)):
        queries = double.queries[:, strip.start :]
        online_softmax.score_distances(queries, keys, double.bias, double.scores, scores.gain)
        if scores.skips_own:
            online_softmax.mask(double.scores, count, state, strip.start, OWN_KEY)
        online_softmax.accumulate(double.scores, count, state, strip.start, columns)


@inline
def _begin(queries: View, results: Results, state: SoftmaxState, is_single: bool) -> None:
    online_softmax.begin(state, queries.shape[0], results.output.shape[1], is_single)
    for i in range(queries.shape[0]):
        state.query_ids[i] = row = _id(queries, i)
        for channel in range(state.cotangents.shape[0]):
            state.cotangents[channel, i] = results.cotangents[int(row), channel]


@inline
def _stage_values(keys: View, values: View, dv: int, scores: Scores, state: SoftmaxState) -> None:
    ids, diagonal = keys[keys.shape[0] - 1], scores.diagonal if scores.diagonal < math.inf else 0.0
    for j in range(ids.shape[0]):
        state.key_ids[j] = ids[j] - diagonal
        for c in spans(dv, CHANNELS):
            state.values[j, c] = values[int(ids[j]), c]
    for axis in range(state.moment_axes):
        for j in range(ids.shape[0]):
            state.values[j, dv + axis] = keys[axis, j]


@step
def _finish(
    queries: View,
    bias: float,
    is_local: bool,
    scores: Scores,
    results: Results,
    state: SoftmaxState,
) -> None:
    columns = results.output.shape[1]
    online_softmax.normalize(state, queries.shape[0], columns)
    for i in range(queries.shape[0]):
        row = int(state.query_ids[i])
        for channel in range(columns):
            results.output[row, channel] = state.weighted[channel, i]
        if results.lse.shape[0]:
            base = boxes.score_of(queries[i], state.axes[REFERENCE], scores) if is_local else 0.0
            results.lse[row] = base + bias + online_softmax.log_total(state, i)
