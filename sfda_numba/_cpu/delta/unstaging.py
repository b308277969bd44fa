"""From a chunk's slopes in the frame to the caller's gradients: `staging`, backwards."""

from typing import NamedTuple

from ..primitives.packing import copy
from ..runtime.jit import inline, step
from ..simd import View, clip, fma, lane_sum, lanes, parts, prefetch, real, span, spans, zeros
from . import frame as frames
from .staging import Operands, is_given
from .tape import Slopes
from .workspace import Controls, Tokens


class Targets(NamedTuple):
    """`DeltaGradients` with a token axis, or one head's chunk of them, viewed as real numbers."""

    q: View
    k: View
    v: View
    log_decay: View
    beta: View
    angle: View
    erase: View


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
def _through_beta(tokens: Tokens, slopes: Slopes, count: int, has_erase: bool) -> None:
    """`tokens.output` goes from conj(w) to the values' slope. The default erase key is beta·k."""
    for t in range(count):
        beta, v, k, erase = tokens.beta[t, 0], tokens.output[t], slopes.k[t], slopes.erase[t]
        slopes.beta[t, 0] = _dot(tokens.v[t], v)
        for c in spans(v.shape[0], lanes(v, 1)):
            v[c] *= beta
        if not has_erase:
            slopes.beta[t, 0] += _dot(tokens.k[t], erase)
            for c in spans(k.shape[0], lanes(k, 1)):
                k[c] = fma(beta, erase[c], k[c])


@step
def _through_norm(units: View, shrinks: View, block: View) -> None:
    for t in range(block.shape[0]):
        along = _dot(units[t], block[t])
        for c in spans(block.shape[1], lanes(block, 1)):
            block[t, c] = shrinks[t] * fma(-along, units[t, c], block[t, c])


@step
def _fetch_from_slots(block: View, slots: View, spare: View) -> None:
    count, d = slots.shape
    for t in range(count):
        for c in spans(d, lanes(block, 1)):
            spare[c] = block[t, c]
        for i in range(d):
            block[t, i] = spare[slots[t, i]]


@step
def _store(block: View, size: int, target: View, adds: bool) -> None:
    """Write or add `size` columns, or just their real parts if the target has room for no more."""
    width, room = lanes(target, 1), target.shape[1]
    for t in range(target.shape[0]):
        row = target[t]
        if room == size:
            for c in spans(size, width):
                x, j = real(block[t, c]), clip(c, size)
                row[j] = row[j] + x if adds else x
        else:
            for pair in spans(size, lanes(block, 1)):
                x, j = parts(block[t, pair]), clip(span(2 * pair.start, width), room)
                row[j] = row[j] + x if adds else x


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
    slopes: Slopes,
    tokens: Tokens,
    controls: Controls,
    given: Operands,
    targets: Targets,
    normalize: bool,
    shares_keys: bool,
) -> None:
    """Write a chunk's gradients. If it `shares_keys` with an earlier head, add to that one's."""
    count, d, dv = targets.beta.shape[0], given.k.shape[-1], given.v.shape[-1]
    q, k, erase = keys = slopes.q[:count], slopes.k[:count], slopes.erase[:count]
    key_count = 3 if is_given(given.erase) else 2
    angle = slopes.rotation if is_given(given.rotation) else slopes.phase

    _through_beta(tokens, slopes, count, is_given(given.erase))
    if normalize:
        _through_norm(tokens.q, tokens.shrinks[0], q)
        _through_norm(tokens.k, tokens.shrinks[1], k)

    if is_given(targets.angle):
        sines = controls.sines
        for t in range(count):
            for c in spans(sines.shape[1], lanes(sines, 1)):
                sines[t, c] = -sines[t, c]
        for which in range(key_count):
            if is_given(given.phase):
                frames.undo_phases(keys[which], controls.cosines, sines)
            else:
                frames.undo_rotations(keys[which], controls.cosines, sines)

    if is_given(given.permutation):
        slots = controls.slots[:count, :d]
        for which in range(key_count):
            _fetch_from_slots(keys[which], slots, controls.spare_key)
        for gate in (slopes.log_decay, angle):
            _fetch_from_slots(gate, slots, controls.sines[0])

    _store(q, d, targets.q, shares_keys)
    _store(k, d, targets.k, shares_keys)
    _store(tokens.output, dv, targets.v, False)
    if is_given(given.erase):
        _store(erase, d, targets.erase, False)
    _store_gate(slopes.log_decay, d, targets.log_decay)
    _store_gate(angle, d, targets.angle)
    _store_gate(slopes.beta, 1, targets.beta)
