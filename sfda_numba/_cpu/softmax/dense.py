"""The dense method: every pair, read from the caller's arrays."""

import math
from typing import NamedTuple

import numpy as np

from ..._budget import RUN, Budget, SingleScores
from ..._problems import Array, AttentionProblem
from .. import threads
from ..jit import inline, kernel, step
from ..machine import REGISTERS, flush_denormals, restore_mode
from ..scratch import padded
from ..simd import (
    Erased,
    View,
    fma,
    lane_max,
    lane_sum,
    lanes,
    maximum,
    positions,
    span,
    spans,
    transposed,
    zeros,
)
from ..transfer import clear, copy, gather, readable
from . import direct
from .costs import COSTS
from .direct import KEYS, LATER_KEYS, LOG2_E, LOG4_E, NO_PAIRS, QUERIES, Operands, Sums

# Factors beyond this could overflow or underflow in single precision, whatever their product.
_LARGEST_SINGLE = 1e30


class Head(NamedTuple):
    """The arrays of all batch entries, or of one. The first four are erased."""

    q: View
    k: View
    v: View
    probes: View
    bias: View
    output: View
    #: Its last axis is empty if it isn't wanted.
    lse: View


class Options(NamedTuple):
    scale: float
    diagonal: int
    rates: SingleScores
    #: Queries in a job.
    queries: int


def solve(
    problem: AttentionProblem, budget: Budget, wants_lse: bool, workers: int, progress: bool
) -> tuple[Array, Array]:
    batch, (_, n, d), (_, m, dv) = len(problem.which), problem.q.shape, problem.v.shape
    is_probed = problem.probes is not None
    output = np.empty((batch, n, dv + 2 * d * is_probed))
    lse = np.empty((batch, n if wants_lse else 0))
    q, k, v = (readable(x, problem.dtype) for x in problem[:3])
    probes = problem.probes.vectors if problem.probes else output
    head = Head(q, k, v, probes.view(Erased), problem.bias, output, lse)
    # The cut into jobs sets the precision of the scores, so it can't depend on the workers.
    size = min(QUERIES, padded(-(-n // 2), 32)) if batch < 4 else QUERIES
    options = Options(problem.scale, problem.diagonal, budget.single_scores(d), size)

    def work(shift: threads.Shift) -> None:
        sums = direct.scratch(budget.dtype, d, dv, is_probed, True)
        _dense(head, problem.which, options, sums, shift)

    seconds = batch * (n + 16) * m * COSTS.pair_seconds(d, output.shape[2], budget)
    count = min(threads.useful_threads(workers, seconds), batch * -(-n // size))
    threads.run(work, count, seconds, batch * n, progress)
    return output, lse


@kernel(key=lambda head, which, options, sums, shift: sums.weights.dtype)
def _dense(whole: Head, which: View, options: Options, sums: Sums, shift: threads.Shift) -> None:
    n, m = whole.q.shape[1], whole.k.shape[1]
    blocks = -(-n // options.queries)
    mode = flush_denormals()
    job = threads.claim(shift)
    while job < which.shape[0] * blocks:
        # The last queries come first, because under a causal mask they take longest.
        b, first = job // blocks, (blocks - 1 - job % blocks) * options.queries
        rows = slice(first, min(first + options.queries, n))
        seen = max(0, min(m, rows.stop + options.diagonal))
        head = Head(
            whole.q[which[b, 0], rows],
            whole.k[which[b, 1], :seen],
            whole.v[which[b, 2], :seen],
            whole.probes[b, rows],
            whole.bias[which[b, 3], :seen],
            whole.output[b, rows],
            whole.lse[b, rows],
        )
        _attend(head, first + options.diagonal, options, sums, shift)
        if not threads.report(shift, rows.stop - first):
            break
        job = threads.claim(shift)
    restore_mode(mode)


@inline
def _attend(head: Head, last_key: int, options: Options, sums: Sums, shift: threads.Shift) -> None:
    """One job. Its first query sees the keys up to `last_key`."""
    (count, columns), (m, dv) = head.output.shape, head.v.shape
    rule = LATER_KEYS if last_key < m - 1 else NO_PAIRS
    key_size, low, high = _survey(head, sums)
    if sums.probed_axes:
        _stage_probes(head.probes, sums)
    query_size, run_size = _stage_queries(head.q, options.scale, last_key, sums)

    product = query_size * key_size
    bias = direct.relevant_bias(high - low, product, m, rule == NO_PAIRS)
    limit = direct.partial_limit(options.rates, product, run_size * key_size, bias)
    base = high
    is_single = limit > 0 and query_size + key_size < _LARGEST_SINGLE
    if not (is_single and _sweep(head, sums.single, base, limit, rule, sums, shift)):
        # Double scores keep their bias whole: the greatest may be of a key that a row never sees.
        base = 0.0
        _sweep(head, sums.double, base, math.inf, rule, sums, shift)

    direct.divide(sums, count, columns)
    for channel in range(columns):
        unit = 1.0 / sums.columns[1, channel] if channel < dv else 1.0
        for i in range(count):
            head.output[i, channel] = unit * sums.weighted[channel, i]
    for i in range(head.lse.shape[0]):
        head.lse[i] = base + direct.log_total(sums, i)


@step
def _stage_queries(q: View, scale: float, first_id: int, sums: Sums) -> tuple[float, float]:
    """Put the scaled queries in the lanes, in both precisions.

    Return the greatest norm of a query, and of one run of a query.
    """
    (count, d), queries = q.shape, sums.double.queries
    width = lanes(sums.weights, 2)
    gather(transposed(q), queries[:, : -(-count // width) * width])
    largest = largest_run = zeros(queries, span(0, width))
    for c in spans(count, width):
        sums.query_ids[c], squares = positions(c) + first_id, zeros(queries, c)
        for first in range(0, d, RUN):
            run = zeros(queries, c)
            for axis in range(first, min(first + RUN, d)):
                x = queries[axis, c] * scale
                sums.single.queries[axis, c], queries[axis, c] = LOG2_E * x, LOG4_E * x
                run = fma(x, x, run)
            squares, largest_run = squares + run, maximum(run, largest_run)
        largest = maximum(squares, largest)
    return math.sqrt(lane_max(largest)), math.sqrt(lane_max(largest_run))


@step
def _stage_probes(probes: View, sums: Sums) -> None:
    """Put the probes in the lanes, scaled so as to undo the scaling of the values."""
    count, width = probes.shape[0], lanes(sums.weights, 2)
    gather(transposed(probes), sums.probes[:, : -(-count // width) * width])
    for channel in range(probes.shape[1]):
        for c in spans(count, width):
            sums.probes[channel, c] *= 1.0 / sums.columns[1, channel]


@step
def _survey(head: Head, sums: Sums) -> tuple[float, float, float]:
    """The greatest norm and the range of bias of the unmasked keys.

    Also put in `sums.columns[1]` the powers of two that bring each value column near 1.
    """
    keys, values, sizes = sums.double.keys, sums.values, sums.columns[0]
    (m, dv), width = head.v.shape, lanes(keys, 1)
    largest, low, high = 0.0, math.inf, -math.inf
    for c in spans(dv, lanes(values, 1)):
        sizes[c] = 0.0
    for first in range(0, m, KEYS):
        gather(head.k[first : first + KEYS], keys)
        gather(head.v[first : first + KEYS], values)
        for j in range(min(KEYS, m - first)):
            bias = head.bias[first + j]
            if bias == -math.inf:
                continue
            squares = zeros(keys, span(0, width))
            for axes in spans(head.k.shape[1], width):
                squares = fma(keys[j, axes], keys[j, axes], squares)
            largest, low, high = max(largest, lane_sum(squares)), min(low, bias), max(high, bias)
            for c in spans(dv, lanes(values, 1)):
                sizes[c] = maximum(abs(values[j, c]), sizes[c])
    limit = 126 if lanes(values, 1) > width else 1022
    for channel in range(dv):
        exponent = math.frexp(sizes[channel])[1]
        sums.columns[1, channel] = math.ldexp(1.0, max(-limit, min(-exponent, limit)))
    return (math.sqrt(largest), low, high) if low <= high else (0.0, 0.0, 0.0)


@step
def _sweep(
    head: Head,
    operands: Operands,
    base: float,
    limit: float,
    rule: int,
    sums: Sums,
    shift: threads.Shift,
) -> bool:
    """Sum over the keys in the operands' precision. Return False if that passes the limit."""
    (queries, d), (m, dv) = head.q.shape, head.v.shape
    keys, values, columns = operands.keys, sums.values, head.output.shape[1]
    is_single = lanes(keys, 1) > lanes(sums.top, 1)
    unit = LOG2_E if is_single else LOG4_E
    direct.begin(sums, queries, columns, is_single)
    for first in range(0, m, KEYS):
        count = min(KEYS, m - first)
        gather(head.k[first : first + count], keys)
        gather(head.v[first : first + count], values)
        for j in range(count):
            bias = head.bias[first + j]
            operands.bias[j], sums.key_ids[j] = (bias - base) * unit, first + j
            if bias == -math.inf:  # whatever a masked key holds must not overflow
                for axes in spans(d, lanes(keys, 1)):
                    keys[j, axes] = 0.0
            for c in spans(dv, lanes(values, 1)):
                values[j, c] *= sums.columns[1, c] * (1.0 if bias > -math.inf else 0.0)
        clear(keys[count : count + REGISTERS])  # leftovers mustn't pass the limit
        if sums.probed_axes:
            copy(keys[:count, :d], values[:, dv:])
        if not direct.add_block(
            operands, transposed(keys)[:d], count, sums, queries, columns, rule, limit
        ):
            return False
        if not threads.report(shift, 0):
            break
    return True
