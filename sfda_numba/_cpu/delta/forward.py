"""The forward kernel: each thread takes jobs, and walks them through time."""

from typing import NamedTuple

from ..jit import inline, kernel, step
from ..machine import flush_denormals, restore_mode
from ..simd import View
from ..threads import Shift, claim, report
from ..transfer import copy, gather, is_finite
from . import chunk, recurrent
from . import frame as frames
from .staging import Operands, is_given, prefetch_token, stage, window
from .workspace import CHUNK, ROWS, Frame, Workspace


class States(NamedTuple):
    """The sequences, and their states at both ends."""

    bounds: View  # (N + 1,)
    initial: View  # (N, HV, d, dv), erased
    final: View  # (N, HV, d, dv)
    #: (N, HV). Empty unless `final` is `initial`, whose faults would otherwise be forgotten.
    started_finite: View


class Options(NamedTuple):
    scale: float
    normalize: bool
    #: A job is one sequence, so many value heads, and so many columns of their states.
    heads: int
    columns: int
    is_chunked: bool


@inline
def _load_state(states: States, n: int, head: int, columns: slice, panels: View) -> None:
    """Put the initial state in the panels if there are any, and else where the final one goes."""
    initial, final = states.initial[n, head, :, columns], states.final[n, head, :, columns]
    is_in_place = is_given(states.started_finite)
    if is_in_place and not is_finite(final):
        states.started_finite[n, head] = False
    width = panels.shape[2]
    for p in range(panels.shape[0]):
        gather(initial[:, p * width :], panels[p])
    if panels.shape[0] == 0 and not is_in_place:
        gather(initial, final)


@inline
def _store_state(state: View, panels: View, operands: Operands, frame: Frame, spare: View) -> bool:
    """Complete the final state. Return False if it may have faults that no output has shown."""
    d, width = state.shape[0], panels.shape[2]
    for p in range(panels.shape[0]):
        copy(panels[p, :d], state[:, p * width : (p + 1) * width])
    if is_given(operands.phase):
        frames.redo_phases(state, frame.angle, spare)
    elif is_given(operands.rotation):
        frames.redo_rotations(state, frame.angle, spare)
    if is_given(operands.permutation):
        frames.restore_order(state, frame.slots)
    is_unseen = panels.shape[0] > 0 or is_given(operands.phase) or is_given(operands.rotation)
    return not is_unseen or is_finite(state)


@inline
def _apply_chunk(
    panels: View, work: Workspace, count: int, upcoming: Operands, scale: float, is_last: bool
) -> None:
    """Apply the factors to each panel, and spread the next chunk's loads among the arithmetic."""
    tokens, factors = work.tokens, work.factors
    panel_count, _, width = panels.shape
    t = 0
    for p in range(panel_count):
        while t < upcoming.k.shape[0] and t * panel_count < (p + 1) * CHUNK:
            prefetch_token(upcoming, t)
            t += 1
        v, output = tokens.v[:, p * width :], tokens.output[:, p * width :]
        chunk.read_state(panels[p, : upcoming.k.shape[1]], factors.readers, factors.reads)
        chunk.solve_writes(v, tokens.beta, factors.overlaps, factors.reads, scale, output)
        chunk.update_state(panels[p], factors.writers[:count], factors.reads, factors.gamma, is_last)


@kernel(key=lambda operands, *_: operands.output.dtype)
def forward(
    operands: Operands, states: States, options: Options, work: Workspace, shift: Shift
) -> bool:
    """Do jobs until there are none left. Return True only if all their results are finite."""
    batch, length, all_heads, dv = operands.v.shape
    d, width = operands.k.shape[3], work.panels.shape[3]
    groups, parts = -(-all_heads // options.heads), -(-dv // options.columns)
    all_finite = going = True
    mode = flush_denormals()

    while going:
        job = claim(shift)
        if job >= states.final.shape[0] * groups * parts:
            break
        n, first = job // (groups * parts), job // parts % groups * options.heads
        heads, left = min(options.heads, all_heads - first), job % parts * options.columns
        size = min(options.columns, dv - left)
        columns = slice(left, left + size)
        panels = work.panels[:, : -(-size // width), : -(-d // ROWS) * ROWS]
        b = n if batch > 1 else 0
        start, stop = states.bounds[n] - b * length, states.bounds[n + 1] - b * length

        for h in range(heads):
            frames.reset(frames.of_head(work.frame, h))
            _load_state(states, n, first + h, columns, panels[h])

        # The heads take turns, because their tokens share cache lines and pages.
        for t in range(start, stop, CHUNK):
            end = min(t + CHUNK, stop)
            count, is_last = end - t, end == stop
            for h in range(heads):
                frame = frames.of_head(work.frame, h)
                current = window(operands, b, slice(t, end), first + h, columns)
                stage(current, work, frame, options.normalize)
                if options.is_chunked:
                    chunk.build_readers(work.tokens, count, frame, work.factors, is_last)
                    chunk.build_writers(work.tokens, count, frame.lag, work.factors)
                    later, other = (t, h + 1) if h + 1 < heads else (end, 0)
                    tokens = slice(later, later + CHUNK)
                    upcoming = window(operands, b, tokens, first + other, columns)
                    _apply_chunk(panels[h], work, count, upcoming, options.scale, is_last)
                else:
                    state, gamma = states.final[n, first + h, :, columns], work.factors.gamma
                    recurrent.apply_tokens(
                        state, work.tokens, count, frame, gamma, options.scale, is_last
                    )
                outputs = work.tokens.output[:count]
                all_finite &= is_finite(outputs)
                copy(outputs, current.output)
            going = report(shift, count * heads * size)
            if not going:
                break

        for h in range(heads):
            state, frame = states.final[n, first + h, :, columns], frames.of_head(work.frame, h)
            all_finite &= _store_state(state, panels[h], operands, frame, work.controls.spare)

    restore_mode(mode)
    return all_finite
