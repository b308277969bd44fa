"""The forward kernel: each thread claims jobs, and runs each from its first token to its last."""

from typing import NamedTuple

from ..._core.problems import LARGEST_LOG_DECAY
from ..primitives.packing import clear, copy, gather, gather_any, is_finite, is_half, scatter_any
from ..runtime.jit import ALL_DTYPES, inline, kernel, step
from ..runtime.machine import flush_denormals, restore_mode
from ..runtime.threads import WorkerContext, claim, flag_error, hand_over, report
from ..simd import AnyView, View, any_lane, clip, each, lanes, span, spans, zeros
from . import chunk
from . import factors as building
from . import frame as frames
from .recurrent import apply_directly, apply_to_copy
from .staging import (
    Operands,
    has_controls,
    is_given,
    prefetch_token,
    rotate_state,
    stage,
    stage_keys,
    window,
)
from .workspace import CHUNK, Method, Workspace

# Single precision can add this many chunks to a state before its rounding errors may show.
_UNCOMPENSATED_CHUNKS = 64


class States(NamedTuple):
    """The sequences, and their states at both ends."""

    bounds: View  # (N + 1,)
    initial: AnyView  # (N, HV, d, dv)
    final: View  # (N, HV, d, dv)
    #: (N, HV): where `initial` isn't finite. Empty unless `final` is `initial` and overwrites it.
    was_non_finite: View
    #: (·, HV, d, dv): the states between segments, for the backward pass; see `checkpoint`.
    checkpoints: View


class Options(NamedTuple):
    scale: float
    normalize: bool
    #: Whether `factors.by_head` applies.
    is_by_head: bool
    #: Whether a positive log decay must flag an error before any state is changed.
    checks_first: bool
    #: A job is one sequence, `heads` value heads, and `columns` columns of their states.
    heads: int
    columns: int
    #: Tokens between checkpoints, or 0 if none are wanted.
    segment: int


class Job(NamedTuple):
    sequence: int
    first_head: int
    heads: int
    columns: slice


@inline
def checkpoint(checkpoints: View, token: int, segment: int) -> View:
    """The states saved before `token`, which counts through the batch and starts a segment."""
    return checkpoints[token // segment - 1]


@kernel(key=lambda operands, states, *_: states.final.dtype, variants=ALL_DTYPES)
def forward(
    operands: Operands, states: States, options: Options, work: Workspace, context: WorkerContext
) -> None:
    """Do jobs until there are none left, and flag an error unless all their results are finite."""
    if hand_over(context.mailbox):
        return
    if options.checks_first and _has_positive(operands.log_decay, work.tokens.log_decay):
        flag_error(context)
        return
    sequences, heads, _, dv = states.final.shape
    groups, parts = -(-heads // options.heads), -(-dv // options.columns)
    all_finite = True
    mode = flush_denormals()
    number = claim(context)
    while number < sequences * groups * parts and report(context, 0):
        first, left = number // parts % groups * options.heads, number % parts * options.columns
        columns = slice(left, min(left + options.columns, dv))
        job = Job(number // (groups * parts), first, min(options.heads, heads - first), columns)
        _begin(job, operands, states, work)
        all_finite &= _walk(job, operands, states, options, work, context)
        all_finite &= _finish(job, operands, states, work)
        number = claim(context)
    restore_mode(mode)
    if not all_finite:
        flag_error(context)


@step
def _has_positive(log_decay: View, staged: View) -> bool:
    batch, length, heads, _ = log_decay.shape
    width = lanes(staged, 1)
    found = zeros(staged, span(0, width)) > LARGEST_LOG_DECAY
    for token in range(batch * length):
        for first in range(0, heads, CHUNK):
            gather_any(log_decay[token // length, token % length, first : first + CHUNK], staged)
            for h in range(min(CHUNK, heads - first)):
                for c in spans(staged.shape[1], width):
                    found |= staged[h, c] > LARGEST_LOG_DECAY
    return any_lane(found)


@inline
def _begin(job: Job, operands: Operands, states: States, work: Workspace) -> None:
    """Put each head's initial state where the method keeps it."""
    is_in_place = is_given(states.was_non_finite)
    for h in range(job.heads):
        frames.reset(each(work.frame, h), is_given(operands.permutation))
        n, head = job.sequence, job.first_head + h
        initial = states.initial[n, head, :, job.columns]
        final = states.final[n, head, :, job.columns]
        if is_in_place and work.method != Method.DIRECT and not is_finite(final):
            states.was_non_finite[n, head] = True
        if work.method == Method.CHUNK:
            work.is_compensated[h] = False
            chunk.to_panels(initial, work.panels[h])
        elif work.method == Method.RECURRENT:
            gather(initial, work.double_states[h])
        elif not is_in_place:
            gather(initial, final)


@inline
def _walk(
    job: Job,
    operands: Operands,
    states: States,
    options: Options,
    work: Workspace,
    context: WorkerContext,
) -> bool:
    """Take the job through its tokens, and return whether the outputs are finite."""
    batch, length = operands.v.shape[:2]
    n, tokens, scale = job.sequence, work.tokens, options.scale
    b = n if batch > 1 else 0
    start, stop = states.bounds[n] - b * length, states.bounds[n + 1] - b * length
    stride, size = tokens.k.shape[0], job.columns.stop - job.columns.start
    group = 1 if has_controls(operands) else operands.v.shape[2] // operands.k.shape[2]
    all_finite = True

    for t in range(start, stop, stride):
        end = min(t + stride, stop)
        count = end - t
        # The heads take turns, because their tokens share cache lines and pages.
        for h in range(job.heads):
            frame, head = each(work.frame, h), job.first_head + h
            current = window(operands, b, slice(t, end), head, job.columns)
            has_new_keys = h == 0 or group == 1 or head % group == 0
            if has_new_keys:
                stage_keys(current, tokens, options.normalize)
            stage(current, tokens, work.controls, frame)
            if work.method == Method.CHUNK:
                if options.is_by_head and has_new_keys:
                    building.multiply_keys(tokens, count, work.factors.products)
                later, other = (t, head + 1) if h + 1 < job.heads else (end, job.first_head)
                upcoming = window(operands, b, slice(later, later + CHUNK), other, job.columns)
                _apply_chunk(work, h, count, size, stop - end, upcoming, options)
            elif work.method == Method.RECURRENT:
                apply_to_copy(work.double_states[h], size, tokens, count, work.double_decay, scale)
            else:
                state = states.final[n, head, :, job.columns]
                was_finite = apply_directly(state, tokens, count, work.decay, scale)
                if t == start and not was_finite and is_given(states.was_non_finite):
                    states.was_non_finite[n, head] = True
            all_finite &= _write_output(tokens.output[:count], current.output)
            if options.segment and end < stop and (end - start) % options.segment == 0:
                saved = checkpoint(states.checkpoints, b * length + end, options.segment)
                _export(work, h, operands, saved[head, :, job.columns], False)
        if not report(context, count * job.heads * size):
            break
    return all_finite


@inline
def _write_output(staged: View, output: View) -> bool:
    """Return whether it is finite, after any rounding to half precision."""
    scatter_any(staged, output)
    if is_half(output):
        gather_any(output, staged)
    return is_finite(staged[:, : output.shape[1]])


@inline
def _apply_chunk(
    work: Workspace, h: int, count: int, size: int, left: int, upcoming: Operands, options: Options
) -> None:
    """Build the factors and apply them, with the next chunk's loads spread among the arithmetic.

    The job has `size` columns. Its sequence has `left` more tokens after these `count`.
    """
    tokens, factors, frame = work.tokens, work.factors, each(work.frame, h)
    panels, errors, writers = work.panels[h], work.errors[h], factors.writers[:count]
    d, width = upcoming.k.shape[1], panels.shape[2]
    if options.is_by_head:
        weakest = building.by_head(tokens, count, frame, factors, left == 0)
    else:
        weakest = building.by_channel(tokens, count, d, frame, factors, left == 0)

    has_long_memory = weakest > -1 / _UNCOMPENSATED_CHUNKS and left > _UNCOMPENSATED_CHUNKS * CHUNK
    if has_long_memory and not work.is_compensated[h]:
        work.is_compensated[h] = errors.shape[0] > 0
        for p in range(errors.shape[0]):
            clear(errors[p])

    panel_count, t = -(-size // width), 0
    readers = factors.readers[: 2 * CHUNK if is_given(upcoming.output) else CHUNK]
    for p in range(panel_count):
        while t < upcoming.k.shape[0] and t * panel_count < (p + 1) * CHUNK:
            prefetch_token(upcoming, t)
            t += 1
        v, output = tokens.v[:, p * width :], tokens.output[:, p * width :]
        chunk.read_state(panels[p, :d], readers, work.reads)
        chunk.solve_writes(v, tokens.beta, factors.overlaps, work.reads, options.scale, output)
        if work.is_compensated[h] and left > 0:
            chunk.update_compensated(panels[p], errors[p], writers, work.reads, factors.gamma)
        else:
            chunk.update_state(panels[p], panels[p], writers, work.reads, factors.gamma, left == 0)


@step
def _export(work: Workspace, h: int, operands: Operands, state: View, is_last: bool) -> None:
    """Write one head's state out of the frame. `Method.DIRECT` has it in `state` already."""
    frame = each(work.frame, h)
    if work.method == Method.CHUNK:
        chunk.from_panels(work.panels[h], state)
    elif work.method == Method.RECURRENT:
        copy(work.double_states[h], state)
    for i in range(0 if is_last else state.shape[0]):
        for c in spans(state.shape[1], lanes(state, 1)):
            state[i, clip(c, state.shape[1])] *= frame.deferred[i]
    rotate_state(state, operands, frame, work.controls.spare)
    if is_given(operands.permutation):
        frames.restore_order(state, frame.slots)


@inline
def _finish(job: Job, operands: Operands, states: States, work: Workspace) -> bool:
    """Complete the final states. Return False if one isn't finite, unless the outputs show it."""
    is_rotated = is_given(operands.phase) or is_given(operands.rotation)
    is_empty = states.bounds[job.sequence] == states.bounds[job.sequence + 1]
    all_finite = True
    for h in range(job.heads):
        state = states.final[job.sequence, job.first_head + h, :, job.columns]
        _export(work, h, operands, state, True)
        if is_rotated or is_empty or work.method != Method.DIRECT:
            all_finite &= is_finite(state)
    return all_finite
