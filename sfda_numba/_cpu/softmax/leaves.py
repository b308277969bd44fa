"""The leaves of the tree: cells too small for moments, pruned further and summed pair by pair."""

from typing import NamedTuple

import numpy as np

from ..._core.problems import Array
from ...softmax._budget import Budget, SingleScores
from ...softmax._planning.cells import pairs_spared
from ...softmax._planning.costs import CHANNELS
from ..primitives.elementary import LOG2_E
from ..runtime.jit import REAL_DTYPES, inline, kernel, step
from ..runtime.machine import flush_denormals, restore_mode
from ..runtime.scratch import reused
from ..simd import View, clip, lane_max, lanes, maximum, span, spans, transposed, zeros
from . import boxes, online_softmax, pruning
from .boxes import CENTRE, HALF, REFERENCE, Scores
from .costs import COSTS
from .online_softmax import KEYS, LOG4_E, NO_PAIRS, OWN_KEY, QUERIES, Operands, SoftmaxState
from .results import Results

_PAIRS_PER_VISIT = COSTS.pairs_per_visit
_DEEPEST = 32

_pairs_spared = inline(pairs_spared)


class _Stack(NamedTuple):
    """The workspace of a depth-first traversal."""

    #: (levels, 4): the pending cells, each as a range of queries and a range of keys in the pool.
    pending: View
    tails: View  # (levels,)
    root: View  # (d + 2, m): the given keys, which have negative indices in the pool
    pool: View  # (d + 2, ·): each other cell's keys, followed by its descendants'
    work: View


def solve(
    queries: Array, keys: Array, values: Array, scores: Scores, budget: Budget, results: Results
) -> None:
    """Write the results of these queries. `values` has a row for each key id."""
    d, m = len(scores.gain), keys.shape[1]
    pool = np.empty((d + 2, 3 * m))
    pending, tails = np.empty((_DEEPEST, 4), np.intp), np.empty(_DEEPEST)
    pending[0], tails[0] = (0, len(queries), -m, 0), budget.tail
    stack = _Stack(pending, tails, keys, pool, np.empty((3, m + pruning.SLACK)))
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
        pruned = pruning.prune(keys, box, scores, stack.tails[level], stack.work, False)
        if pruned.kept < stop - start:
            start, stop = stop, stop + pruned.kept
            pruning.copy_kept(keys, stack.work, stack.pool[:, start:stop])
            keys = stack.pool[:, start:stop]
        boxes.enclose_keys(keys, d, box)

        spared = _pairs_spared(last - first, pruned.kept, pruned.near, _PAIRS_PER_VISIT)
        if spared > 0 and level + 1 < _DEEPEST:
            axis = boxes.widest_axis(box, scores)
            middle = first + boxes.partition(own, axis, box[CENTRE, axis])
            for side in range(2):
                entry = pending[level + side]
                entry[0], entry[1] = (middle, last) if side else (first, middle)
                entry[2], entry[3], stack.tails[level + side] = start, stop, pruned.tail
            level += 1
            continue
        bias = pruned.reference_bias
        is_single = _allows_single(keys, box, bias, scores, rates)
        for part in spans(last - first, QUERIES):
            some = own[part.start : part.stop]
            if is_single:
                _sum_single(some, keys, values, bias, scores, results, state)
            else:
                _sum_double(some, keys, values, scores, results, state)
        level -= 1
    restore_mode(mode)


@inline
def _rule(scores: Scores) -> int:
    return OWN_KEY if scores.skips_own else NO_PAIRS


@inline
def _allows_single(keys: View, box: View, bias: float, scores: Scores, rates: SingleScores) -> bool:
    m, width = keys.shape[1], lanes(keys, 2)
    least = product = zeros(keys, span(0, width))
    for c in spans(m, width):
        lead, variation = boxes.local_scores(keys, clip(c, m), box, bias, scores)
        least = maximum(boxes.existing(abs(lead), c, m), least)
        product = maximum(boxes.existing(variation, c, m), product)
    spread, largest = lane_max(least), lane_max(product)
    relevant = online_softmax.relevant_bias(spread, largest, m, not scores.skips_own)
    return online_softmax.allows_single(rates, largest, relevant)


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
        _stage_values(block, values, results.cotangents.shape[1], state)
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
        _stage_values(block, values, results.cotangents.shape[1], state)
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
        state.query_ids[i] = row = queries[i, queries.shape[1] - 1]
        for channel in range(state.cotangents.shape[0]):
            state.cotangents[channel, i] = results.cotangents[int(row), channel]


@inline
def _stage_values(keys: View, values: View, dv: int, state: SoftmaxState) -> None:
    ids = keys[keys.shape[0] - 1]
    for j in range(ids.shape[0]):
        state.key_ids[j] = ids[j]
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
