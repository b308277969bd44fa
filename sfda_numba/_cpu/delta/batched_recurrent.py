"""The recurrent method for many short sequences of tiny real heads, which would leave lanes empty.

Each SIMD lane takes a sequence instead, in double precision, so staging is a transpose.
"""

from typing import NamedTuple

import numpy as np

from ..._core.problems import Array, DeltaProblem
from ..primitives.elementary import exp
from ..primitives.packing import STRIP, gather_transposed, is_finite, readable, scatter_transposed
from ..runtime import threads
from ..runtime.jit import inline, kernel, step
from ..runtime.machine import VECTOR_BYTES, flush_denormals, restore_mode
from ..runtime.scratch import aligned
from ..simd import AnyView, View, each, fma, holds, maximum, span, sqrt, typed, where, zeros
from .frame import checked
from .staging import NORM_FLOOR
from .workspace import SEGMENT_UNIT

_FEWEST_SEQUENCES = 16
# The largest sizes at which this kernel wins: dv, one head's state, and one sequence's states.
_WIDEST, _LARGEST_HEAD, _LARGEST_STATE = 32, 144, 2048
# Tokens are staged until their keys and values have this many entries.
_STAGED = 32
# Entries beyond this are scaled down before they are squared.
_HUGE, _SHRINK = 2.0**400, 2.0**-600
# A rough time for one vector of the state to take part in one token's step.
_VECTOR_SECONDS = 1e-9


class Sizes(NamedTuple):
    key_heads: int
    heads: int
    d: int
    dv: int
    #: Decays per head: d, or 1 if its channels share one.
    decays: int
    #: How many are staged at once.
    tokens: int


class Rows(NamedTuple):
    """The operands and the initial state, each `_merged`."""

    q: AnyView
    k: AnyView
    v: AnyView
    log_decay: AnyView
    beta: AnyView
    #: It has no rows if it is absent.
    erase: AnyView
    state: AnyView


class Results(NamedTuple):
    output: AnyView  # (B, T · HV · dv)
    state: AnyView  # (B, HV · d · dv)


class Options(NamedTuple):
    sizes: Sizes
    length: int
    scale: float
    normalize: bool
    has_erase: bool


class Workspace(NamedTuple):
    """Each array has a lane for each sequence of a job."""

    q: View
    k: View
    v: View  # and then the outputs
    decay: View
    beta: View
    erase: View
    state: View
    #: (d,): one head's decayed erase key.
    reader: View


def applies_to(problem: DeltaProblem, output: Array) -> bool:
    """Whether this kernel can take the problem, and is the faster one.

    Packed sequences are a batch of one, and a summary's output has no columns. Longer sequences
    need checkpoints, and are better spread over the threads by heads.
    """
    _, heads, d, dv = problem.state_shape
    return (
        problem.v.shape[0] >= _FEWEST_SEQUENCES
        and problem.longest <= SEGMENT_UNIT
        and problem.v.shape[3] == output.shape[3] == dv <= _WIDEST
        and problem.dtype.kind == "f"
        and problem.rotation is None
        and problem.permutation is None
        and d * dv <= _LARGEST_HEAD
        and heads * d * dv <= _LARGEST_STATE
    )


def solve(
    problem: DeltaProblem,
    initial: Array,
    output: Array,
    final: Array,
    workers: int,
    progress: bool,
) -> bool:
    """Fill in the contiguous output and final state, and return whether they are finite."""
    (batch, length, key_heads, d), (_, heads, _, dv) = problem.k.shape, problem.state_shape
    log_decay = problem.log_decay if problem.log_decay.strides[3] else problem.log_decay[..., :1]
    beta = problem.beta[..., None]
    erase = beta[:0] if problem.erase is None else problem.erase
    arrays = problem.q, problem.k, problem.v, log_decay, beta, erase, initial
    rows = Rows(*(_merged(readable(x, problem.dtype)) for x in arrays))

    tokens = 1 << (_STAGED // (heads * (d + dv))).bit_length()
    sizes = Sizes(key_heads, heads, d, dv, log_decay.shape[3], tokens)
    options = Options(sizes, length, problem.scale, problem.normalize, problem.erase is not None)
    vectors = batch * (length + 1) * heads * (d + 2) * (dv + 4) * 8 / VECTOR_BYTES
    load = threads.Load(-(-batch // STRIP), vectors * _VECTOR_SECONDS, batch)
    wide = output if output.dtype == problem.dtype else np.empty(output.shape, problem.dtype)
    arguments = rows, Results(wide.reshape(batch, -1), final.reshape(batch, -1)), options
    all_finite = threads.run(_solve, arguments, (_workspace, sizes), load, workers, progress)
    if wide is output:
        return all_finite
    with np.errstate(all="ignore"):
        output[...] = wide
        return all_finite and bool(np.isfinite(output).all())


def _merged(x: Array) -> Array:
    """A view that has axis 2, and then axis 1, merged into the last if their strides allow it."""
    for axis in 2, 1:
        shape = [*x.shape]
        if 1 not in (shape[axis], shape[3]) and x.strides[axis] != shape[3] * x.strides[3]:
            break
        shape[axis], shape[3] = 1, shape[axis] * shape[3]
        x = x.reshape(shape)
    return x


def _workspace(sizes: Sizes) -> Workspace:
    key_heads, heads, d, dv, decays, tokens = sizes
    staged = key_heads * d, key_heads * d, heads * dv, heads * decays, heads, heads * d
    counts = *(tokens * count for count in staged), heads * d * dv, d
    return Workspace(*(aligned(np.float64, count, STRIP) for count in counts))


@kernel()
def _solve(
    rows: Rows, results: Results, options: Options, work: Workspace, context: threads.WorkerContext
) -> None:
    """A job is a strip of sequences. Flag an error unless all the results are finite."""
    if threads.hand_over(context.mailbox):
        return
    sizes, length = options.sizes, options.length
    mode, all_finite = flush_denormals(), True
    first = STRIP * threads.claim(context)
    while first < rows.q.shape[0] and threads.report(context, 0):
        strip = slice(first, first + STRIP)
        own = each(rows, strip)
        _gather(own.state, 0, sizes.heads, sizes.d * sizes.dv, work.state)
        for start in range(0, length, sizes.tokens):
            stop = min(start + sizes.tokens, length)
            _stage(own, start, stop, options, work)
            for t in range(stop - start):
                for head in range(sizes.heads):
                    _apply(t, head, options, work)
            size = sizes.heads * sizes.dv
            all_finite &= _write(work.v, results.output[strip, start * size : stop * size])
        all_finite &= _write(work.state, results.state[strip])
        threads.report(context, own.q.shape[0])
        first = STRIP * threads.claim(context)
    restore_mode(mode)
    if not all_finite:
        threads.flag_error(context)


@step
def _gather(merged: View, start: int, stop: int, size: int, target: View) -> None:
    """Stage from `start` to `stop` of what was axis 1, where each index has `size` entries."""
    _, _, pieces, length = merged.shape
    if length > size:
        gather_transposed(merged[:, 0, 0, start * size : stop * size], target)
    else:
        for t in range(start, stop):
            for piece in range(pieces):
                gather_transposed(
                    merged[:, t, piece], target[(t - start) * size + piece * length :]
                )


@inline
def _stage(own: Rows, start: int, stop: int, options: Options, work: Workspace) -> None:
    key_heads, heads, d, dv, decays, _ = options.sizes
    _gather(own.q, start, stop, key_heads * d, work.q)
    _gather(own.k, start, stop, key_heads * d, work.k)
    _gather(own.v, start, stop, heads * dv, work.v)
    _gather(own.log_decay, start, stop, heads * decays, work.decay)
    _gather(own.beta, start, stop, heads, work.beta)
    if options.has_erase:
        _gather(own.erase, start, stop, heads * d, work.erase)
    c = span(0, STRIP)
    for i in range((stop - start) * heads * decays):
        work.decay[i, c] = exp(checked(work.decay[i, c]))
    for first in range(0, (stop - start) * key_heads * d * options.normalize, d):
        _normalize(work.q[first : first + d])
        _normalize(work.k[first : first + d])


@step
def _normalize(key: View) -> None:
    c = span(0, STRIP)
    largest = squared = zeros(key, c)
    for i in range(key.shape[0]):
        largest = maximum(abs(key[i, c]), largest)
    factor = where(largest > _HUGE, _SHRINK, zeros(key, c) + 1.0)
    for i in range(key.shape[0]):
        key[i, c] = x = key[i, c] * factor
        squared = fma(x, x, squared)
    inverse = 1.0 / sqrt(squared + NORM_FLOOR * factor * factor)
    for i in range(key.shape[0]):
        key[i, c] *= inverse


@inline
def _apply(t: int, head: int, options: Options, work: Workspace) -> None:
    """Advance one head by a staged token, and put its output in place of its value."""
    (key_heads, heads, d, dv, decays, _), c = options.sizes, span(0, STRIP)
    own, shared = t * heads + head, t * key_heads + head * key_heads // heads
    q, k, v = work.q[shared * d :], work.k[shared * d :], work.v[own * dv :]
    decay, state, beta = work.decay[own * decays :], work.state[head * d * dv :], work.beta[own, c]
    is_per_channel = decays > 1
    for i in range(d):
        erase = work.erase[own * d + i, c] if options.has_erase else beta * k[i, c]
        work.reader[i, c] = -decay[i * is_per_channel, c] * erase
    for j in range(dv):
        write, read = beta * v[j, c], zeros(v, c)
        for i in range(d):
            write = fma(work.reader[i, c], state[i * dv + j, c], write)
        for i in range(d):
            new = fma(k[i, c], write, decay[i * is_per_channel, c] * state[i * dv + j, c])
            state[i * dv + j, c], read = new, fma(q[i, c], new, read)
        v[j, c] = options.scale * read


@inline
def _write(staged: View, target: View) -> bool:
    """Transpose into the caller's array, and return whether the values there are finite."""
    scatter_transposed(staged, target)
    if holds(target, np.float32):
        return is_finite(typed(target, np.float32))
    return is_finite(typed(target, np.float64))
