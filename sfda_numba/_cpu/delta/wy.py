"""The WY factors of a whole chunk, by the paper's recursion, in double precision.

In the frame, with λ the decays, u the write keys and r the read keys, token t does this:

    γ ← λ γ      Y ← [λ Y, u]      W ← [W, γ r]      M ← [[M, 0], [−r* λ Y M, 1]]

Y has the tokens in its lanes, so it leaves the frame as a state does. W never enters it.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._core.backend import Execution
from ..._core.problems import DeltaProblem, FactorArrays
from ..primitives.elementary import exp
from ..primitives.packing import clear, copy
from ..runtime import threads
from ..runtime.jit import inline, kernel, step
from ..runtime.machine import VECTOR_BYTES, flush_denormals, restore_mode
from ..runtime.scratch import aligned, padded
from ..simd import View, fma, lanes, spans, transposed, zeros
from . import frame as frames
from . import workspace
from .launch import operands_of
from .staging import Operands, is_given, rotate_state, stage, stage_keys, window
from .workspace import CHUNK, Controls, Frame, Tokens

# This many registers of independent sums hide the latency of a multiply-add.
_STRIP = 4
# A rough time for one entry of Y or M to take part in one token's step.
_ENTRY_SECONDS = 1e-10
# The factors are always built in double precision.
_DTYPES = np.dtype(np.float64), np.dtype(np.complex128)


class _Workspace(NamedTuple):
    tokens: Tokens
    controls: Controls
    frame: Frame
    gamma: View  # (channels,)
    #: Each of these has T columns, padded to whole strips.
    Y: View
    M: View
    overlaps: View


def factorize(problem: DeltaProblem, result: FactorArrays, how: Execution) -> None:
    """Fill in the factors."""
    batch, heads, _, d, length = result.Y.shape
    dtype = result.Y.dtype
    operands = operands_of(problem._replace(dtype=dtype), np.empty((batch, length, heads, 0)))
    total = batch * heads * length
    seconds = total * (length + CHUNK) * (3 * d + length) * dtype.itemsize / 8 * _ENTRY_SECONDS
    arguments = operands, problem.normalize, result
    load = threads.Load(batch * heads, seconds, total)
    threads.run(
        _factorize, arguments, (_workspace, dtype, d, length), load, how.workers, how.progress
    )


def _workspace(dtype: np.dtype[Any], d: int, length: int) -> _Workspace:
    channels = workspace.channel_count(dtype, d)
    columns = padded(length, _STRIP * VECTOR_BYTES // dtype.itemsize)
    return _Workspace(
        workspace.new_tokens(dtype, channels, 0, CHUNK),
        workspace.new_controls(dtype, channels, CHUNK),
        workspace.new_frame(dtype, channels),
        gamma=aligned(np.float64, channels),
        Y=aligned(dtype, d, columns),
        M=aligned(dtype, length, columns),
        overlaps=aligned(dtype, columns),
    )


@kernel(key=lambda operands, normalize, result, *_: result.Y.dtype, variants=_DTYPES)
def _factorize(
    operands: Operands,
    normalize: bool,
    result: FactorArrays,
    work: _Workspace,
    context: threads.WorkerContext,
) -> None:
    if threads.hand_over(context.mailbox):
        return
    batch, heads, prefixes, d, length = result.Y.shape
    tokens, stride = work.tokens, CHUNK if prefixes == 1 else 1
    # The paper's write key is beta·k, which staging leaves where the erase key would be.
    writers, readers = tokens.erase, tokens.k
    if is_given(operands.erase):
        writers, readers = readers, writers
    mode = flush_denormals()
    job = threads.claim(context)
    while job < batch * heads and threads.report(context, 0):
        b, head = job // heads, job % heads
        _begin(work, is_given(operands.permutation))
        for start in range(0, length, stride):
            stop = min(start + stride, length)
            chunk = window(operands, b, slice(start, stop), head, slice(0, 0))
            stage_keys(chunk, tokens, normalize)
            stage(chunk, tokens, work.controls, work.frame)
            for t in range(start, stop):
                own = t - start
                _extend(work, t, tokens.log_decay[own], writers[own], readers[own])
            copy(transposed(readers[: stop - start, :d]), result.W[b, head, :, start:stop])
            if prefixes > 1 or stop == length:
                _export(work, operands, result, b, head, min(start, prefixes - 1))
            if not threads.report(context, stop - start):
                break
        copy(work.M, result.M[b, head])
        job = threads.claim(context)
    restore_mode(mode)


@inline
def _begin(work: _Workspace, permutes: bool) -> None:
    frames.reset(work.frame, permutes)
    clear(work.Y)
    clear(work.M)
    for c in spans(work.gamma.shape[0], lanes(work.gamma, 1)):
        work.gamma[c] = 1.0


@step
def _extend(work: _Workspace, t: int, decay: View, writer: View, reader: View) -> None:
    """Add token t. `decay` holds logarithms on entry, and `reader` becomes the new column of W."""
    Y, M, overlaps, gamma = work.Y, work.M, work.overlaps, work.gamma
    for c in spans(gamma.shape[0], lanes(gamma, 1)):
        decay[c] = exp(frames.checked(decay[c]))
        gamma[c] *= decay[c]
    for earlier in spans(t, lanes(Y, _STRIP)):
        total = zeros(Y, earlier)
        for i in range(Y.shape[0]):
            Y[i, earlier] = y = decay[i] * Y[i, earlier]
            total = fma(reader[i].conjugate(), y, total)
        overlaps[earlier] = -total
    for earlier in spans(t, lanes(M, _STRIP)):
        total = zeros(M, earlier)
        for s in range(earlier.start, t):
            total = fma(overlaps[s], M[s, earlier], total)
        M[t, earlier] = total
    M[t, t] = 1.0
    for i in range(Y.shape[0]):
        Y[i, t] = writer[i]
    for c in spans(gamma.shape[0], lanes(gamma, 1)):
        reader[c] *= gamma[c]


@step
def _export(
    work: _Workspace, operands: Operands, result: FactorArrays, b: int, head: int, p: int
) -> None:
    """Take Γ and Y out of the frame, as prefix p."""
    frame, Y = work.frame, result.Y[b, head, p]
    copy(work.Y, Y)
    rotate_state(Y, operands, frame, work.controls.spare)
    if is_given(operands.permutation):
        frames.restore_order(Y, frame.slots)
    for i in range(Y.shape[0]):
        slot = frame.slots[i] if is_given(operands.permutation) else i
        result.sources[b, head, p, i] = slot
        result.decays[b, head, p, i] = work.gamma[slot]
        result.angles[b, head, p, i] = frame.angle[0, slot]
