"""The dense kernel for many queries, as in prefill. It stages blocks of keys for `online_softmax`.

A Gaussian score is a dot product too: about the job's centre and in units of the bandwidth, it is
q·k less half of each one's squared norm.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ....softmax._budget import RUN
from ...primitives.elementary import LOG2_E
from ...primitives.packing import copy, gather, gather_transposed, scatter_transposed
from ...runtime import threads
from ...runtime.jit import REAL_DTYPES, inline, kernel, step
from ...runtime.machine import flush_denormals, restore_mode
from ...runtime.scratch import aligned
from ...simd import (
    View,
    any_lane,
    clip,
    column_max,
    fma,
    lane_max,
    lane_sum,
    lanes,
    maximum,
    positions,
    span,
    spans,
    where,
    zeros,
)
from .. import online_softmax
from ..online_softmax import KEYS, LATER_KEYS, LOG4_E, NO_PAIRS, QUERIES, Operands, SoftmaxState
from .bounds import GROUP, bias_range, clear_masked, greatest_norm, squared_norms
from .jobs import LARGEST_SAFE, Head, Options, job, job_count

# A value column is scaled if its size is outside this range. Inside, its products with the weights
# of single scores neither overflow nor lose anything that matters to underflow.
_LEAST_VALUE, _GREATEST_VALUE = 2.0**-4, 2.0**24


class Workspace(NamedTuple):
    state: SoftmaxState
    #: (channels,): each value column's greatest size so far, and the power of two that scales it.
    sizes: View
    scales: View
    #: For Gaussian scores: the squared norms of the job's queries, and their mean.
    query_squares: View
    centre: View


class Bounds(NamedTuple):
    """What is known of a job before its keys are read."""

    #: The greatest norm of a scaled query, and of one run of one.
    query: float
    run: float
    #: The least and the greatest bias of an unmasked key.
    low: float
    high: float


def scratch(dtype: np.dtype[Any], d: int, dv: int, has_cotangents: bool) -> Workspace:
    state = online_softmax.scratch(dtype, d, dv, has_cotangents, True)
    columns = (aligned(dtype, state.values.shape[1]) for _ in range(2))
    lengths = QUERIES, state.double.keys.shape[1]
    return Workspace(state, *columns, *(aligned(np.float64, length) for length in lengths))


@kernel(key=lambda head, which, options, work, context: work.sizes.dtype, variants=REAL_DTYPES)
def solve(
    whole: Head, which: View, options: Options, work: Workspace, context: threads.WorkerContext
) -> None:
    """Do jobs until there are none left, and flag an error unless all their values were safe."""
    if threads.hand_over(context.mailbox):
        return
    is_safe, number = True, threads.claim(context)
    while number < job_count(whole, options) and (is_safe or not options.aborts_if_unsafe):
        head, first_id = job(whole, which, options, number, options.rule == LATER_KEYS)
        is_safe &= _attend(head, first_id, options, work, context)
        if not threads.report(context, head.q.shape[0]):
            break
        number = threads.claim(context)
    if not is_safe:
        threads.flag_error(context)


@inline
def _attend(
    head: Head, first_id: int, options: Options, work: Workspace, context: threads.WorkerContext
) -> bool:
    state, count = work.state, head.q.shape[0]
    for c in spans(count, lanes(state.weights, 2)):
        state.query_ids[c] = positions(c) + first_id
    query_size, run_size = _stage_queries(head.q, options, work)
    bounds = Bounds(query_size, run_size, *bias_range(head.bias))

    base, key_size, mode = bounds.high, math.nan, flush_denormals()
    if _partial_limit(bounds, 0.0, head.k.shape[0], options) > 0:
        key_size = _sweep(head, state.single, base, bounds, options, work, context)
    if math.isnan(key_size):
        # Double scores keep their bias whole: the greatest may be of a key that a row never sees.
        base, key_size = 0.0, _sweep(head, state.double, 0.0, bounds, options, work, context)
    restore_mode(mode)

    size = query_size + key_size
    largest = (
        math.sqrt(options.spec.largest_terms) if options.inverse_widths.shape[0] else LARGEST_SAFE
    )
    return _finish(head, base, options, work) and size < largest


@inline
def _partial_limit(bounds: Bounds, key_size: float, m: int, options: Options) -> float:
    """`online_softmax.partial_limit`, for keys with norms up to `key_size`."""
    product, spread = bounds.query * key_size, bounds.high - bounds.low
    if options.inverse_widths.shape[0]:
        bias = spread + key_size**2 / 2
    else:
        bias = online_softmax.relevant_bias(spread, product, m, options.rule == NO_PAIRS)
    limit = online_softmax.partial_limit(options.spec.rates, product, bounds.run * key_size, bias)
    return limit if bounds.query + key_size < LARGEST_SAFE else 0.0


@step
def _stage_queries(q: View, options: Options, work: Workspace) -> tuple[float, float]:
    """Put the scaled queries in the lanes, in both precisions, and return their `Bounds`."""
    (count, d), state, inverse_widths = q.shape, work.state, options.inverse_widths
    queries, width = state.double.queries, lanes(state.weights, 2)
    gather_transposed(q, queries)
    for axis in range(d if inverse_widths.shape[0] else 0):
        total = zeros(queries, span(0, width))
        for c in spans(count, width):
            total += queries[axis, c]
        work.centre[axis] = centre = lane_sum(total) / count
        for c in spans(count, width):
            gaps = where(positions(c) < count, queries[axis, c] - centre, 0.0)
            queries[axis, c] = gaps * inverse_widths[axis]

    largest = largest_run = non_finite = zeros(queries, span(0, lanes(queries, 2)))
    for c in spans(-(-count // width) * width, lanes(queries, 2)):
        squares = zeros(queries, c)
        for first in range(0, d, RUN):
            run = zeros(queries, c)
            for axis in range(first, min(first + RUN, d)):
                x = queries[axis, c] * options.scale
                state.single.queries[axis, c], queries[axis, c] = LOG2_E * x, LOG4_E * x
                run = fma(x, x, run)
            squares, largest_run = squares + run, maximum(run, largest_run)
        work.query_squares[c] = squares
        largest, non_finite = maximum(squares, largest), non_finite + (squares - squares)
    return math.sqrt(lane_max(largest) + lane_sum(non_finite)), math.sqrt(lane_max(largest_run))


@step
def _sweep(
    head: Head,
    operands: Operands,
    base: float,
    bounds: Bounds,
    options: Options,
    work: Workspace,
    context: threads.WorkerContext,
) -> float:
    """Sum over the keys in the operands' precision, and return their greatest norm.

    That is NaN if single scores turn out too inaccurate, or if a key isn't finite.
    """
    (queries, d), (m, dv), state = head.q.shape, head.v.shape, work.state
    keys, columns, rule = operands.keys, head.output.shape[1], options.rule
    is_single = lanes(keys, 1) > lanes(state.row_max, 1)
    online_softmax.begin(state, queries, columns, is_single)
    for c in spans(dv, lanes(work.sizes, 1)):
        work.sizes[c], work.scales[c] = 0.0, 1.0
    _stage_cotangents(head.cotangents, work)

    key_size, limit, peak = 0.0, math.inf, 0.0
    for first in range(0, m, KEYS):
        block = slice(first, first + KEYS)
        bias = head.bias[block]
        count = bias.shape[0]
        size = _stage_keys(head.k[block], bias, base, operands, options.inverse_widths, work)
        if not (size <= key_size or math.isnan(key_size)):
            key_size = size
            if is_single:
                limit = LOG2_E * _partial_limit(bounds, key_size, m, options)
        if not peak < limit:
            return math.nan
        if _stage_values(head.v[block], bias, queries, work):
            _stage_cotangents(head.cotangents, work)
        if state.moment_axes:
            copy(keys[:count, :d], state.values[:, dv:])
        for c in spans(count if rule != NO_PAIRS else 0, lanes(bias, 1)):
            state.key_ids[c] = positions(c) + first
        # With a bias, a later key can tighten the limit for this block too.
        tracks_peak = limit < math.inf or (is_single and bounds.low < bounds.high)
        found = online_softmax.add_block(
            operands, keys[:, :d], count, state, queries, columns, rule, tracks_peak
        )
        peak = max(peak, found)
        if not (peak < limit and threads.report(context, 0)):
            break
    return key_size if peak < limit else math.nan


@inline
def _stage_keys(
    k: View, bias: View, base: float, operands: Operands, inverse_widths: View, work: Workspace
) -> float:
    """Stage a block's keys and bias, and return the greatest norm of an unmasked key."""
    (count, d), keys, double = k.shape, operands.keys, work.state.double.keys
    is_single, width = lanes(keys, 1) > lanes(double, 1), lanes(double, 1)
    unit = LOG2_E if is_single else LOG4_E
    for c in spans(count, width):
        operands.bias[c] = unit * where(positions(c) < count, bias[clip(c, count)] - base, 0.0)
    if not inverse_widths.shape[0]:
        gather(k, keys)
        clear_masked(keys, d, bias)
        return greatest_norm(keys, count)

    gather(k, double)
    for j in range(count):
        for c in spans(d, width):
            double[j, c] = (double[j, c] - work.centre[c]) * inverse_widths[c]
    clear_masked(double, d, bias)
    for rows in spans(count, GROUP):
        operands.bias[rows] -= unit / 2 * squared_norms(double, rows)
    if is_single:
        copy(double[: -(-count // GROUP) * GROUP], keys)
    return greatest_norm(double, count)


@step
def _stage_values(v: View, bias: View, queries: int, work: Workspace) -> bool:
    """Stage a block's values, each column times its scale. Return whether a scale has changed."""
    (count, dv), values, has_changed = v.shape, work.state.values, False
    gather(v, values)
    clear_masked(values, dv, bias)
    for c in spans(dv, lanes(values, 1)):
        sizes = work.sizes[c]
        for rows in spans(count, GROUP):
            sizes = maximum(column_max(abs(values[rows, c])), sizes)
        work.sizes[c], scaled = sizes, where(sizes > 0.0, sizes * work.scales[c], 1.0)
        if any_lane((scaled < _LEAST_VALUE) | (scaled > _GREATEST_VALUE)):
            _rescale(range(c.start, min(c.stop, dv)), queries, work)
            has_changed = True
        for j in range(count if any_lane(work.scales[c] != 1.0) else 0):
            values[j, c] *= work.scales[c]
    return has_changed


@step
def _rescale(channels: range, queries: int, work: Workspace) -> None:
    """Bring these value columns near 1, along with their sums so far."""
    weighted = work.state.weighted
    limit = 126 if lanes(work.sizes, 1) > lanes(weighted, 1) else 1022
    for channel in channels:
        exponent = math.frexp(work.sizes[channel])[1]
        scale = math.ldexp(1.0, max(-limit, min(-exponent, limit)))
        for c in spans(queries, lanes(weighted, 1)):
            weighted[channel, c] *= scale / work.scales[channel]
        work.scales[channel] = scale


@step
def _stage_cotangents(cotangents: View, work: Workspace) -> None:
    """Put any cotangents in the lanes, scaled so as to undo the scaling of the values."""
    state = work.state
    if state.moment_axes:
        gather_transposed(cotangents, state.cotangents)
        for channel in range(cotangents.shape[1]):
            for c in spans(cotangents.shape[0], lanes(state.weights, 2)):
                state.cotangents[channel, c] *= 1.0 / work.scales[channel]


@step
def _finish(head: Head, base: float, options: Options, work: Workspace) -> bool:
    """Write the results, and return whether they and the values are safe."""
    (count, columns), dv, state = head.output.shape, head.v.shape[1], work.state
    online_softmax.normalize(state, count, columns)
    size = zeros(state.row_sum, span(0, lanes(state.row_sum, 2)))
    for c in spans(count, lanes(state.row_sum, 2)):
        size += 0.0 * state.row_sum[c]
        for channel in range(columns):
            if channel < dv and work.scales[channel] != 1.0:
                state.weighted[channel, c] *= 1.0 / work.scales[channel]
            size += abs(state.weighted[channel, c])
    scatter_transposed(state.weighted, head.output)
    for i in range(head.lse.shape[0]):
        own = work.query_squares[i] / 2 if options.inverse_widths.shape[0] else 0.0
        head.lse[i] = base + (online_softmax.log_total(state, i) - own)
    return lane_sum(size) < LARGEST_SAFE
