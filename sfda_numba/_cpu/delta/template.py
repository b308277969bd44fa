"""The delta rule with a dense matrix for each symbol, a token at a time.

The state is held transposed, so that vectors are full even when it has a single column, as an
automaton's has. It is held in double precision, because a product of dense matrices has no frame
that would keep rounding errors from piling up.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._core.backend import Execution
from ..._core.problems import Array, DeltaProblem
from ..primitives.packing import gather, readable
from ..runtime import threads
from ..runtime.jit import ALL_DTYPES, inline, kernel, step
from ..runtime.machine import VECTOR_BYTES, flush_denormals, restore_mode
from ..runtime.scratch import aligned, padded
from ..simd import AnyView, View, conj, fma, lane_sum, lanes, span, spans, zeros
from .staging import normalize_rows

# The rows and registers of a tile of the product: enough to hide the latency of a multiply-add.
_ROWS, _REGISTERS = 4, 2
# A job's columns of the state. Each pass over a matrix serves this many.
_COLUMNS = 16
# Tokens are staged this many at a time.
_CHUNK = 16
# A rough rate of vector multiply-adds per second, and what else a token costs in that unit.
_RATE, _OVERHEAD = 4e9, 200


class Tokens(NamedTuple):
    """The arrays that run along the tokens, with (B, T, HV) or only T in front."""

    q: AnyView
    k: AnyView
    v: AnyView
    beta: AnyView
    symbols: View
    output: View
    #: Its last axis is empty if it isn't wanted.
    history: View


class Workspace(NamedTuple):
    """Scratch space. Rows of length d are padded to whole tiles."""

    q: View
    k: View
    v: View
    beta: View
    inverse_norms: View
    #: (columns, d): the state, and its product with a matrix.
    state: View
    moved: View


def solve(
    problem: DeltaProblem,
    matrices: Array,
    symbols: Array,
    output: Array,
    state: Array,
    history: Array,
    how: Execution,
) -> None:
    """Advance a state that isn't empty, in double precision, and fill in the other results."""
    sequences, heads, d, dv = state.shape
    unit = _REGISTERS * VECTOR_BYTES // state.itemsize
    width, rows = padded(d, unit), padded(min(dv, _COLUMNS), _ROWS)
    transposes = aligned(state.dtype, len(matrices), d, width)
    transposes[..., :d] = matrices.mT
    q, k, v = (readable(x, state.dtype) for x in (problem.q, problem.k, problem.v))
    beta = readable(problem.beta[..., None], np.float64)
    tokens = Tokens(q, k, v, beta, symbols[..., None], output, history)

    blocks = -(-dv // _COLUMNS)
    products = rows * d * width * state.itemsize**2 / (8 * VECTOR_BYTES)
    seconds = symbols.size * blocks * (products + _OVERHEAD) / _RATE
    arguments = tokens, transposes, problem.bounds, state, problem.scale, problem.normalize
    load = threads.Load(sequences * heads * blocks, seconds, output.size)
    threads.run(
        _template,
        arguments,
        (_workspace, state.dtype, d, width, rows),
        load,
        how.workers,
        how.progress,
    )


def _workspace(dtype: np.dtype[Any], _d: int, width: int, rows: int) -> Workspace:
    """A workspace is reused only for the same d, as the padding must stay zero."""
    return Workspace(
        q=aligned(dtype, _CHUNK, width),
        k=aligned(dtype, _CHUNK, width),
        v=aligned(dtype, _CHUNK, rows),
        beta=aligned(np.float64, _CHUNK, 1),
        inverse_norms=aligned(np.float64, _CHUNK),
        state=aligned(dtype, rows, width),
        moved=aligned(dtype, rows, width),
    )


@kernel(key=lambda tokens, *_: tokens.output.dtype, variants=ALL_DTYPES)
def _template(
    whole: Tokens,
    transposes: View,
    bounds: View,
    states: View,
    scale: float,
    normalize: bool,
    work: Workspace,
    context: threads.WorkerContext,
) -> None:
    """A job is one sequence, one value head and a block of columns."""
    if threads.hand_over(context.mailbox):
        return
    sequences, heads, d, dv = states.shape
    batch, length, key_heads, _ = whole.k.shape
    blocks = -(-dv // _COLUMNS)
    mode = flush_denormals()
    job, goes_on = threads.claim(context), True
    while goes_on and job < sequences * heads * blocks:
        n, h, left = job // (heads * blocks), job // blocks % heads, job % blocks * _COLUMNS
        b, key_head = n if batch > 1 else 0, h // (heads // key_heads)
        columns, stop = slice(left, left + _COLUMNS), bounds[n + 1] - b * length
        state = states[n, h, :, columns]
        _copy_transposed(state, work.state[: state.shape[1], :d])
        for first in range(bounds[n] - b * length, stop, _CHUNK):
            times = slice(first, min(first + _CHUNK, stop))
            chunk = Tokens(
                whole.q[b, times, key_head],
                whole.k[b, times, key_head],
                whole.v[b, times, h, columns],
                whole.beta[b, times, h],
                whole.symbols[b, times, h],
                whole.output[b, times, h, columns],
                whole.history[b, times, h, :, columns],
            )
            _advance(chunk, transposes, scale, normalize, work)
            goes_on = threads.report(context, chunk.v.shape[0] * chunk.v.shape[1])
            if not goes_on:
                break
        _copy_transposed(work.state, state)
        job = threads.claim(context)
    restore_mode(mode)


@inline
def _advance(
    chunk: Tokens, transposes: View, scale: float, normalize: bool, work: Workspace
) -> None:
    count, columns = chunk.v.shape
    gather(chunk.q, work.q)
    gather(chunk.k, work.k)
    gather(chunk.v, work.v)
    gather(chunk.beta, work.beta)
    if normalize:
        normalize_rows(work.q[:count], work.inverse_norms)
        normalize_rows(work.k[:count], work.inverse_norms)
    for t in range(count):
        _multiply(work.state, transposes[chunk.symbols[t, 0]], columns, work.moved)
        k, beta = work.k[t], work.beta[t, 0]
        for j in range(columns):
            moved, column = work.moved[j], work.state[j]
            write = beta * (work.v[t, j].conjugate() - _inner(k, moved))
            for c in spans(k.shape[0], lanes(k, _REGISTERS)):
                column[c] = fma(write, k[c], moved[c])
            chunk.output[t, j] = scale * _inner(column, work.q[t])
        _copy_transposed(work.state, chunk.history[t])


@inline
def _multiply(a: View, b: View, count: int, product: View) -> None:
    """The first `count` rows of ``a @ b``. A strip of `b` stays in cache for all of them."""
    for c in spans(b.shape[1], lanes(b, _REGISTERS)):
        for rows in spans(count, _ROWS):
            total = zeros(b, (rows, c))
            for i in range(b.shape[0]):
                total = fma(a[rows, i, None], b[i, c], total)
            product[rows, c] = total


@inline
def _inner(x: View, y: View) -> Any:
    """x* y."""
    total = zeros(x, span(0, lanes(x, _REGISTERS)))
    for c in spans(x.shape[0], lanes(x, _REGISTERS)):
        total = fma(conj(x[c]), y[c], total)
    return lane_sum(total)


@step
def _copy_transposed(source: View, target: View) -> None:
    """Fill `target` from the corner of ``source.T``."""
    for j in range(target.shape[1]):
        for i in range(target.shape[0]):
            target[i, j] = source[j, i]
