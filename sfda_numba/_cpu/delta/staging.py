"""From the caller's arrays to a chunk of tokens in the frame."""

import math
from typing import NamedTuple

from ..primitives.packing import gather_any
from ..runtime.jit import inline, step
from ..simd import AnyView, View, fma, lane_sum, lanes, parts, prefetch, span, spans, zeros
from . import frame as frames
from .workspace import Controls, Frame, Tokens

NORM_FLOOR = 1e-6


class Operands(NamedTuple):
    """The arrays with a token axis: all (B, T, heads, ·), or one head's chunk as (tokens, ·).

    The last axis of an absent one is empty. In the backward pass, `output` is its cotangent.
    """

    q: AnyView
    k: AnyView
    v: AnyView
    log_decay: AnyView
    beta: AnyView
    phase: AnyView
    rotation: AnyView
    permutation: AnyView
    erase: AnyView
    output: AnyView


@inline
def is_given(operand: View) -> bool:
    return operand.shape[-1] > 0


@inline
def window(whole: Operands, b: int, tokens: slice, head: int, columns: slice) -> Operands:
    """Some tokens of one value head, and some of their value columns."""
    key_head = head * whole.k.shape[2] // whole.v.shape[2]
    return Operands(
        whole.q[b, tokens, key_head],
        whole.k[b, tokens, key_head],
        whole.v[b, tokens, head, columns],
        whole.log_decay[b, tokens, head],
        whole.beta[b, tokens, head],
        whole.phase[b, tokens, head],
        whole.rotation[b, tokens, head],
        whole.permutation[b, tokens, head],
        whole.erase[b, tokens, head],
        whole.output[b, tokens, head, columns],
    )


@inline
def prefetch_token(chunk: Operands, t: int) -> None:
    """A head's tokens lie too far apart for the hardware prefetcher."""
    prefetch(chunk.q[t])
    prefetch(chunk.k[t])
    prefetch(chunk.v[t])
    prefetch(chunk.log_decay[t])
    prefetch(chunk.phase[t])
    prefetch(chunk.rotation[t])
    prefetch(chunk.permutation[t])
    prefetch(chunk.erase[t])
    prefetch(chunk.output[t])


@inline
def _squared_norm(row: View, factor: float) -> float:
    width = lanes(row, 1)
    total = parts(zeros(row, span(0, width)))
    for c in spans(row.shape[0], width):
        x = parts(row[c]) * factor
        total = fma(x, x, total)
    return lane_sum(total)


@step
def normalize_rows(block: View, inverse_norms: View) -> None:
    for t in range(block.shape[0]):
        row = block[t]
        factor, squared = 1.0, _squared_norm(row, 1.0)
        while squared == math.inf and factor > 0:  # the squares overflow before the norm does
            factor *= 2.0**-64
            squared = _squared_norm(row, factor)
        inverse = 1 / math.sqrt(squared + NORM_FLOOR * factor * factor)
        inverse_norms[t] = factor * inverse
        for c in spans(row.shape[0], lanes(row, 1)):
            row[c] = row[c] * factor * inverse


@inline
def has_controls(operands: Operands) -> bool:
    return is_given(operands.phase) or is_given(operands.rotation) or is_given(operands.permutation)


@inline
def stage_keys(chunk: Operands, tokens: Tokens, normalize: bool) -> None:
    """Fill in the queries and keys. With no control, they serve a whole group of value heads."""
    count = chunk.k.shape[0]
    gather_any(chunk.q, tokens.q)
    gather_any(chunk.k, tokens.k)
    if normalize:
        normalize_rows(tokens.q[:count], tokens.inverse_norms[0])
        normalize_rows(tokens.k[:count], tokens.inverse_norms[1])


@inline
def stage(chunk: Operands, tokens: Tokens, controls: Controls, frame: Frame) -> None:
    """After `stage_keys`, fill in the rest of `tokens`, and advance the frame past the chunk."""
    count, d = chunk.k.shape
    q, k, erase = tokens.q[:count], tokens.k[:count], tokens.erase[:count]
    keys = (q, k, erase)
    key_count = 3 if is_given(chunk.erase) else 2
    log_decay, steps = tokens.log_decay[:count], controls.steps[:count]

    gather_any(chunk.v, tokens.v)
    gather_any(chunk.log_decay, log_decay)
    gather_any(chunk.beta, tokens.beta)
    if is_given(chunk.erase):
        gather_any(chunk.erase, erase)
    if is_given(chunk.phase):
        gather_any(chunk.phase, steps)

    if is_given(chunk.permutation):
        frames.advance_slots(chunk.permutation, frame.slots, controls.slots, log_decay)
        slots = controls.slots[:count, :d]
        for which in range(key_count):
            frames.move_to_slots(keys[which], slots, controls.spare_key)
        frames.move_to_slots(log_decay, slots, controls.sines[0])  # `sines` is still free
        if is_given(chunk.phase):
            frames.move_to_slots(steps, slots, controls.spare[0])

    if is_given(chunk.phase):
        frames.advance_angles(frame.angle, controls, count, d)
        for which in range(key_count):
            frames.undo_phases(keys[which], controls.cosines, controls.sines)

    if is_given(chunk.rotation):
        gather_any(chunk.rotation, steps)
        frames.advance_angles(frame.angle, controls, count, d // 2)
        for block in (log_decay, controls.cosines[:count], controls.sines[:count]):
            frames.share_in_pairs(block)
        for which in range(key_count):
            frames.undo_rotations(keys[which], controls.cosines, controls.sines)

    if not is_given(chunk.erase):
        for t in range(count):
            beta = tokens.beta[t, 0]
            for c in spans(k.shape[1], lanes(k, 1)):
                erase[t, c] = beta * k[t, c]


@inline
def rotate_state(state: View, operands: Operands, frame: Frame, spare: View) -> None:
    """Rotate the rows of a state by the frame's angles, if it has any."""
    if is_given(operands.phase):
        frames.redo_phases(state, frame.angle, spare)
    if is_given(operands.rotation):
        frames.redo_rotations(state, frame.angle, spare)
