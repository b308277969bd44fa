"""From a chunk's gradients in the frame to the caller's gradients: `staging`, backwards."""

from typing import NamedTuple

from ..primitives.packing import copy
from ..runtime.jit import inline, step
from ..simd import (
    BFLOAT16,
    FLOAT16,
    AnyView,
    View,
    clip,
    fma,
    holds,
    lane_sum,
    lanes,
    parts,
    prefetch,
    real,
    span,
    spans,
    typed,
    zeros,
)
from . import frame as frames
from .staging import Operands, is_given
from .tape import ChunkGradients
from .workspace import Controls, Tokens


class Targets(NamedTuple):
    """`DeltaGradients` with a token axis, or one head's chunk of them, viewed as real numbers."""

    q: AnyView
    k: AnyView
    v: AnyView
    log_decay: View
    beta: View
    angle: View
    erase: AnyView


@inline
def window(whole: Targets, b: int, tokens: slice, head: int) -> Targets:
    key_head = head * whole.k.shape[2] // whole.v.shape[2]
    return Targets(
        whole.q[b, tokens, key_head],
        whole.k[b, tokens, key_head],
        whole.v[b, tokens, head],
        whole.log_decay[b, tokens, head],
        whole.beta[b, tokens, head],
        whole.angle[b, tokens, head],
        whole.erase[b, tokens, head],
    )


@inline
def prefetch_token(chunk: Targets, t: int) -> None:
    prefetch(chunk.q[t])
    prefetch(chunk.k[t])
    prefetch(chunk.v[t])
    prefetch(chunk.log_decay[t])
    prefetch(chunk.angle[t])
    prefetch(chunk.erase[t])


@inline
def _dot(x: View, y: View) -> float:
    """Re x* y."""
    width = lanes(x, 1)
    total = parts(zeros(x, span(0, width)))
    for c in spans(x.shape[0], width):
        total = fma(parts(x[c]), parts(y[c]), total)
    return lane_sum(total)


@step
def _through_beta(tokens: Tokens, gradients: ChunkGradients, count: int, has_erase: bool) -> None:
    """Turn `tokens.output` from conj(w) into v's gradient. The default erase key is beta·k."""
    for t in range(count):
        beta, v, k, erase = tokens.beta[t, 0], tokens.output[t], gradients.k[t], gradients.erase[t]
        gradients.beta[t, 0] = _dot(tokens.v[t], v)
        for c in spans(v.shape[0], lanes(v, 1)):
            v[c] *= beta
        if not has_erase:
            gradients.beta[t, 0] += _dot(tokens.k[t], erase)
            for c in spans(k.shape[0], lanes(k, 1)):
                k[c] = fma(beta, erase[c], k[c])


@step
def _through_norm(units: View, inverse_norms: View, block: View) -> None:
    for t in range(block.shape[0]):
        along = _dot(units[t], block[t])
        for c in spans(block.shape[1], lanes(block, 1)):
            block[t, c] = inverse_norms[t] * fma(-along, units[t, c], block[t, c])


@step
def _fetch_from_slots(block: View, slots: View, spare: View) -> None:
    count, d = slots.shape
    for t in range(count):
        for c in spans(d, lanes(block, 1)):
            spare[c] = block[t, c]
        for i in range(d):
            block[t, i] = spare[slots[t, i]]


@step
def _store_real(block: View, target: View) -> None:
    for t in range(target.shape[0]):
        for c in spans(target.shape[1], lanes(target, 1)):
            target[t, clip(c, target.shape[1])] = real(block[t, c])


@step
def _store(block: View, size: int, target: View, like: View) -> None:
    """Write `size` columns, or just their real parts if the target is a real array.

    Unless the target is in half precision, its dtype is that of the view `like`.
    """
    if holds(target, BFLOAT16):
        _store_real(block, typed(target, BFLOAT16))
    elif holds(target, FLOAT16):
        _store_real(block, typed(target, FLOAT16))
    elif target.shape[1] == size:
        _store_real(block, typed(target, like))
    else:
        for t in range(target.shape[0]):
            row = typed(target[t], like)
            for pair in spans(size, lanes(block, 1)):
                row[clip(span(2 * pair.start, lanes(like, 1)), 2 * size)] = parts(block[t, pair])


@step
def store_keys(
    gradients: ChunkGradients, d: int, sums: View, targets: Targets, member: int, group: int
) -> None:
    """Add up the gradients of q and k over a group's members, and write them after the last."""
    for which in range(2):
        block, target = (gradients.q, gradients.k)[which], (targets.q, targets.k)[which]
        for t in range(target.shape[0] if member else 0):
            for c in spans(d, lanes(block, 1)):
                block[t, c] += sums[which, t, c]
        if member + 1 < group:
            copy(block, sums[which])
        else:
            _store(block, d, target, gradients.beta)


@step
def _store_gate(block: View, d: int, target: View) -> None:
    """Write one column for each channel, for each pair of them, or for them all."""
    count, size = target.shape
    if size == d:
        copy(block[:count], target)
    elif size == 1:
        for t in range(count):
            total = zeros(block, span(0, lanes(block, 1)))
            for c in spans(d, lanes(block, 1)):
                total += block[t, clip(c, d)]
            target[t, 0] = lane_sum(total)
    else:
        for t in range(count):
            for j in range(size):
                target[t, j] = block[t, 2 * j] + block[t, 2 * j + 1]


@inline
def unstage(
    gradients: ChunkGradients,
    tokens: Tokens,
    controls: Controls,
    operands: Operands,
    targets: Targets,
    normalize: bool,
) -> None:
    """Write a chunk's gradients, but leave those of q and k for `store_keys`."""
    count, d, dv = targets.beta.shape[0], operands.k.shape[-1], operands.v.shape[-1]
    q, k, erase = keys = gradients.q[:count], gradients.k[:count], gradients.erase[:count]
    key_count = 3 if is_given(operands.erase) else 2
    angle = gradients.rotation if is_given(operands.rotation) else gradients.phase

    _through_beta(tokens, gradients, count, is_given(operands.erase))
    if normalize:
        _through_norm(tokens.q, tokens.inverse_norms[0], q)
        _through_norm(tokens.k, tokens.inverse_norms[1], k)

    if is_given(targets.angle):
        sines = controls.sines
        for t in range(count):
            for c in spans(sines.shape[1], lanes(sines, 1)):
                sines[t, c] = -sines[t, c]
        for which in range(key_count):
            if is_given(operands.phase):
                frames.undo_phases(keys[which], controls.cosines, sines)
            else:
                frames.undo_rotations(keys[which], controls.cosines, sines)

    if is_given(operands.permutation):
        slots = controls.slots[:count, :d]
        for which in range(key_count):
            _fetch_from_slots(keys[which], slots, controls.spare_key)
        for gate in (gradients.log_decay, angle):
            _fetch_from_slots(gate, slots, controls.sines[0])

    _store(tokens.output, dv, targets.v, gradients.beta)
    if is_given(operands.erase):
        _store(erase, d, targets.erase, gradients.beta)
    _store_gate(gradients.log_decay, d, targets.log_decay)
    _store_gate(angle, d, targets.angle)
    _store_gate(gradients.beta, 1, targets.beta)
