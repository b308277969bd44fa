"""The dense method's backward kernel, in five matrix products.

It holds the probabilities p of a block of queries over all the keys. With g and l the cotangents of
the output and `lse`, t = g·v (FlashAttention's dP) and δ = Σ p t, the gradient of a score is
p (t − δ + l).
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ....softmax._budget import GradientSizes
from ...primitives.elementary import LOG2_E, exp2
from ...primitives.packing import STRIP, clear, copy, gather, gather_transposed
from ...runtime import threads
from ...runtime.jit import REAL_DTYPES, inline, kernel, step
from ...runtime.machine import CACHE_LINE, REGISTERS, VECTOR_BYTES, flush_denormals, restore_mode
from ...runtime.scratch import aligned, padded
from ...simd import (
    AnyView,
    Span,
    View,
    astype,
    clip,
    fma,
    lane_max,
    lane_sum,
    lanes,
    maximum,
    positions,
    span,
    spans,
    transposed,
    where,
    zeros,
)
from ..online_softmax import KEYS
from .bounds import GROUP, bias_range, clear_masked, greatest_entry, greatest_norm
from .jobs import LARGEST_SAFE

#: Queries in a block.
BLOCK = 64
# The rows in a product's tile, each of two registers. The other registers hold operands.
_ROWS = 3 * REGISTERS // 8
# The keys in one step of dQ's product: few enough to stay in the cache.
_DEPTH = 128

_QUERY, _KEY, _VALUE, _COTANGENT, _LSE_COTANGENT, _BIAS, _DEVIATION, _MEAN = range(
    len(GradientSizes._fields)
)


class Inputs(NamedTuple):
    q: AnyView
    k: AnyView
    v: AnyView
    bias: View
    which: View
    d_output: AnyView  # (batch, n, dv)
    d_lse: AnyView  # (batch, n, 1)


class Outputs(NamedTuple):
    """The queries of an entry are dealt out to parts, each with its own sums for the keys.

    The last axis of a gradient is empty if it isn't wanted.
    """

    q: View  # (batch, n, d)
    k: View  # (parts, batch, m, d)
    v: View  # (parts, batch, m, dv)
    bias: View  # (parts, batch, m), in float64
    #: Each thread's `GradientSizes`, from zero, in a row that shares no cache line.
    sizes: View


class Workspace(NamedTuple):
    keys: View  # (m, d)
    values: View  # (m, dv)
    bias: View  # (m,)
    d_keys: View  # (m, d)
    d_values: View  # (m, dv)
    #: A block's queries and its g, as rows and in the lanes.
    queries: View  # (BLOCK, d)
    cotangents: View  # (BLOCK, dv)
    query_lanes: View  # (d, BLOCK)
    cotangent_lanes: View  # (dv, BLOCK)
    d_lse: View  # (1, BLOCK)
    d_queries: View  # (BLOCK, d)
    #: (m, BLOCK): the scores and then p; t and then the scores' gradients.
    weights: View
    d_probs: View


def scratch(dtype: np.dtype[Any], n: int, m: int, d: int, dv: int) -> Workspace:
    vector, rows = VECTOR_BYTES // dtype.itemsize, m + max(_ROWS, GROUP)
    # An odd number of cache lines in a row keeps the rows from competing for the same sets.
    width = padded(min(n, BLOCK), STRIP) + CACHE_LINE // dtype.itemsize
    key, value = padded(d, vector), padded(dv, vector)
    of_keys = (rows, key), (rows, value), (m + STRIP,), (rows, key), (rows, value)
    of_queries = (width, key), (width, value), (d, width), (dv, width), (1, width), (width, key)
    return Workspace(*(aligned(dtype, *x) for x in (*of_keys, *of_queries, *[(rows, width)] * 2)))


@kernel(key=lambda inputs, outputs, *_: outputs.q.dtype, variants=REAL_DTYPES)
def solve(
    inputs: Inputs,
    outputs: Outputs,
    scale: float,
    diagonal: int,
    work: Workspace,
    context: threads.WorkerContext,
) -> None:
    """Do jobs until there are none left."""
    if threads.hand_over(context.mailbox):
        return
    greatest = outputs.sizes[context.thread]
    (parts, batch, m, _), n = outputs.k.shape, inputs.q.shape[1]
    mode = flush_denormals()
    number = threads.claim(context)
    while number < parts * batch and threads.report(context, 0):
        part, b = divmod(number, batch)
        which, d_bias = inputs.which[b], outputs.bias[part, b]
        _begin(inputs.k[which[1]], inputs.v[which[2]], inputs.bias[which[3]], work, greatest)
        for c in spans(d_bias.shape[0], lanes(d_bias, 1)):
            d_bias[clip(c, m)] = 0.0
        for first in range(part * BLOCK, n, parts * BLOCK):
            rows = slice(first, first + BLOCK)
            q, g, d_lse = inputs.q[which[0], rows], inputs.d_output[b, rows], inputs.d_lse[b, rows]
            _stage(q, g, d_lse, scale, work, greatest)
            seen = max(0, min(m, first + q.shape[0] + diagonal))
            _block(q.shape[0], seen, first + diagonal, work, outputs, d_bias, greatest)
            _write(work.d_queries, scale, outputs.q[b, rows])
            if not threads.report(context, q.shape[0]):
                break
        _write(work.d_keys, scale, outputs.k[part, b])
        copy(work.d_values[:m], outputs.v[part, b])
        number = threads.claim(context)
    restore_mode(mode)


@inline
def _update_max(greatest: View, what: int, size: float) -> None:
    greatest[what] = max(greatest[what], size) if size < math.inf else math.inf


@step
def _begin(k: View, v: View, bias: View, work: Workspace, greatest: View) -> None:
    m, (low, high) = bias.shape[0], bias_range(bias)
    for first in range(0, m, KEYS):
        block, count = slice(first, first + KEYS), min(KEYS, m - first)
        keys, values = work.keys[first:], work.values[first:]
        gather(k[block], keys)
        gather(v[block], values)
        clear_masked(keys, keys.shape[1], bias[block])
        clear_masked(values, values.shape[1], bias[block])
        _update_max(greatest, _KEY, greatest_norm(keys, count))
        _update_max(greatest, _VALUE, greatest_entry(values[:count]))
    for c in spans(m, lanes(bias, 1)):
        work.bias[c] = LOG2_E * (bias[clip(c, m)] - high)
    _update_max(greatest, _BIAS, high - low)
    for sums in work.d_keys, work.d_values:
        clear(sums[:m])


@step
def _stage(q: View, g: View, d_lse: View, scale: float, work: Workspace, greatest: View) -> None:
    count = q.shape[0]
    gather(q, work.queries)
    gather(g, work.cotangents)
    gather_transposed(q, work.query_lanes)
    gather_transposed(g, work.cotangent_lanes)
    gather_transposed(d_lse, work.d_lse)
    for axis in range(q.shape[1]):
        for c in spans(count, lanes(work.query_lanes, 2)):
            work.query_lanes[axis, c] *= LOG2_E * scale
    clear(work.d_queries[:count])
    _update_max(greatest, _QUERY, greatest_norm(work.queries, count))
    _update_max(greatest, _COTANGENT, greatest_entry(work.cotangents[:count]))
    _update_max(
        greatest, _LSE_COTANGENT, greatest_entry(work.d_lse[:, : -(-count // STRIP) * STRIP])
    )


@inline
def _block(
    count: int,
    seen: int,
    last_key: int,
    work: Workspace,
    outputs: Outputs,
    d_bias: View,
    greatest: View,
) -> None:
    """The block's first query sees the keys up to `last_key`, and its last one sees `seen`."""
    weights, d_probs = work.weights, work.d_probs
    width = -(-count // lanes(weights, 2)) * lanes(weights, 2)
    _multiply(work.keys, work.query_lanes[:, :width], weights, seen, False)
    _multiply(work.values, work.cotangent_lanes[:, :width], d_probs, seen, False)
    for strip in spans(count, lanes(weights, 2)):
        _differentiate(strip, count, seen, last_key, work, d_bias, greatest)
    for j in range(seen, -(-seen // _ROWS) * _ROWS):
        for c in spans(count, lanes(weights, 2)):
            weights[j, c] = d_probs[j, c] = 0.0
    if outputs.v.shape[3]:
        _multiply(weights, work.cotangents[:count], work.d_values, seen, True)
    if outputs.k.shape[3]:
        _multiply(d_probs, work.queries[:count], work.d_keys, seen, True)
    for first in range(0, seen if outputs.q.shape[2] else 0, _DEPTH):
        keys = slice(first, min(first + _DEPTH, seen))
        _multiply(transposed(d_probs[keys]), work.keys[keys], work.d_queries, count, True)


@inline
def _differentiate(
    c: Span, count: int, seen: int, last_key: int, work: Workspace, d_bias: View, greatest: View
) -> None:
    """Turn a strip's scores into p, and its t into the scores' gradients."""
    weights, d_probs = work.weights, work.d_probs
    # The greatest score starts finite, so that a query with no key has weights of zero.
    top = zeros(weights, c) - LARGEST_SAFE
    last = astype(positions(c), weights) + min(last_key, seen)
    for j in range(seen):
        scores = weights[j, c] + work.bias[j]
        if j > last_key + c.start:
            scores = where(last < j, -math.inf, scores)
        weights[j, c], top = scores, maximum(scores, top)

    total = mean = zeros(d_bias, c)
    for first in range(0, seen, KEYS):
        part = part_mean = zeros(weights, c)
        for j in range(first, min(first + KEYS, seen)):
            weights[j, c] = weight = exp2(weights[j, c] - top)
            part, part_mean = part + weight, fma(weight, d_probs[j, c], part_mean)
        total, mean = total + part, mean + part_mean
    inverse = where(positions(c) < count, where(total == 0.0, 0.0, 1.0 / total), 0.0)
    factor, delta = astype(inverse, weights), astype(mean * inverse, weights)

    deviation, d_lse = zeros(weights, c), work.d_lse[0, c]
    for j in range(seen):
        weights[j, c] = p = weights[j, c] * factor
        centred = p * (d_probs[j, c] - delta)
        d_probs[j, c] = gradient = fma(p, d_lse, centred)
        deviation += abs(centred)
        if d_bias.shape[0]:
            d_bias[j] += lane_sum(gradient)
    _update_max(greatest, _DEVIATION, lane_max(deviation) + 0 * lane_sum(deviation))
    _update_max(greatest, _MEAN, lane_max(abs(delta)))


@inline
def _multiply_tile(a: View, b: View, result: View, rows: Span, c: Span, adds: bool) -> None:
    total = zeros(b, (rows, c))
    for i in range(b.shape[0]):
        total = fma(a[rows, i, None], b[i, c], total)
    result[rows, c] = result[rows, c] + total if adds else total


@step
def _multiply(a: View, b: View, result: View, count: int, adds: bool) -> None:
    """Set `count` rows of the result to ``a @ b``, or add that. `count` is rounded up."""
    whole = b.shape[1] // lanes(b, 2) * lanes(b, 2)
    for rows in spans(count, _ROWS):
        for c in spans(whole, lanes(b, 2)):
            _multiply_tile(a, b, result, rows, c, adds)
        if whole < b.shape[1]:
            _multiply_tile(a, b, result, rows, span(whole, lanes(b, 1)), adds)


@step
def _write(sums: View, scale: float, target: View) -> None:
    for row in range(target.shape[0]):
        for c in spans(sums.shape[1], lanes(sums, 1)):
            sums[row, c] *= scale
    copy(sums[: target.shape[0]], target)
