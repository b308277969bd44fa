"""A change of frame, after which the state is only ever scaled by real decay.

Phases, rotations and permutations are unitary, so they can act on the keys and queries in place
of the state. That costs O(d) a token, and the state is touched once, at the end. Weak decay is
deferred in the same way: applied step by step, its rounding errors would all have one sign.
"""

import math

import numpy as np

from ..._core.problems import LARGEST_ANGLE, LARGEST_LOG_DECAY
from ..primitives.elementary import PI_LOW, exp, sincos
from ..runtime.jit import complex_step, inline, step
from ..simd import (
    Span,
    Tile,
    View,
    astype,
    clip,
    fma,
    fused,
    holds,
    lanes,
    quarter_turn,
    repeat_lanes,
    rint,
    span,
    spans,
    times_i,
    typed,
    where,
)
from .workspace import Controls, Frame

# Log decay is applied once its sum falls below this. So dividing by the deferred decay is safe, and
# the state is multiplied by a rounded factor only when it has decayed by at least a fifth.
_APPLY_BELOW = -0.25


@step
def reset(frame: Frame, permutes: bool) -> None:
    """Start from the identity."""
    for c in spans(frame.deferred.shape[0], lanes(frame.deferred, 1)):
        frame.angle[0, c] = frame.angle[1, c] = frame.pending[c] = 0.0
        frame.deferred[c] = 1.0
    for i in range(frame.slots.shape[0] if permutes else 0):
        frame.slots[i] = i


@inline
def checked(log_decay: Tile) -> Tile:
    """Clamp to 0 what rounding has made positive. Larger entries become NaN, and so an error."""
    return where(log_decay > LARGEST_LOG_DECAY, math.nan, where(log_decay > 0.0, 0.0, log_decay))


@inline
def defer_decay(frame: Frame, c: Span, log_decay: Tile, gamma: View, is_last: bool) -> None:
    """Add to the pending decay, and put the part that is due in `gamma`.

    At the end of a sequence all of it is due. It is then given with its rounding error, so that
    a sequence that comes in many short calls accumulates no bias.
    """
    pending = frame.pending[c] + log_decay
    if is_last:
        exact = exp(pending)
        gamma[0, c] = exact
        gamma[1, c] = exact - gamma[0, c]
        frame.deferred[c] = 1.0
    else:
        exponent = astype(pending, gamma)
        decay, is_due = exp(exponent), exponent < _APPLY_BELOW
        gamma[0, c] = where(is_due, decay, 1.0)
        frame.deferred[c] = where(is_due, 1.0, decay)
        frame.pending[c] = where(is_due, 0.0, pending)


@step
def advance_angles(angle: View, controls: Controls, count: int, size: int) -> None:
    """Sum the first `size` columns of steps modulo 2π, and tabulate each sum's cosine and sine."""
    for c in spans(size, lanes(controls.sines, 1)):
        high, low = angle[0, c], angle[1, c]
        for t in range(count):
            turn = controls.steps[t, c]
            turn = where(abs(turn) > LARGEST_ANGLE, math.nan, turn)
            total = high + turn
            taken = total - high
            low += (high - (total - taken)) + (turn - taken)  # exactly what the sum has lost
            wraps = rint(total * (1 / math.tau))
            high, low = fused(wraps, -math.tau, total), fma(wraps, -2 * PI_LOW, low)
            controls.sines[t, c], controls.cosines[t, c] = sincos(high + low, controls.sines)
        angle[0, c] = high + low
        angle[1, c] = low - (angle[0, c] - high)


@complex_step
def undo_phases(block: View, cosines: View, sines: View) -> None:
    """x ← exp(−i·angle) x."""
    for t in range(block.shape[0]):
        for c in spans(block.shape[1], lanes(block, 1)):
            x = block[t, c]
            block[t, c] = cosines[t, c] * x - sines[t, c] * times_i(x)


@step
def undo_rotations(block: View, cosines: View, sines: View) -> None:
    """Rotate each pair of channels back by its angle, which the tables hold for both."""
    for t in range(block.shape[0]):
        for c in spans(block.shape[1], lanes(sines, 1)):
            x = block[t, c]
            block[t, c] = cosines[t, c] * x - sines[t, c] * quarter_turn(x)


@step
def share_in_pairs(block: View) -> None:
    """Give channels 2j and 2j + 1 the entry in column j."""
    channels, width = block.shape[1], lanes(block, 1)
    for t in range(block.shape[0]):
        for start in range((channels - 1) // (2 * width) * width, -1, -width):
            pairs = clip(span(2 * start, lanes(block, 2)), channels)
            block[t, pairs] = repeat_lanes(block[t, span(start, width)])


@step
def _permute_slots(permutation: View, current: View, slots: View) -> bool:
    """One token of `advance_slots`. A slot is set to −1 once taken, which exposes a repeat."""
    d = permutation.shape[0]
    taken = 0
    for i in range(d):
        source = permutation[i]
        if np.uint64(source) >= np.uint64(d):  # negative ones too
            return False
        slots[i] = slot = current[source]
        taken |= slot
        current[source] = -1
    return taken >= 0


@step
def advance_slots(permutation: View, current: View, slots: View, log_decay: View) -> None:
    """Tabulate the slot that holds each row after each token. Bad input sets the decay to NaN."""
    count, d = permutation.shape
    for t in range(count):
        if holds(permutation, np.int32):
            is_valid = _permute_slots(typed(permutation[t], np.int32), current, slots[t])
        else:
            is_valid = _permute_slots(typed(permutation[t], np.int64), current, slots[t])
        if not is_valid:
            for i in range(d):
                slots[t, i], log_decay[t, i] = i, math.nan
        for c in spans(d, lanes(log_decay, 1)):
            current[c] = slots[t, c]


@step
def move_to_slots(block: View, slots: View, spare: View) -> None:
    """Put each channel's entry in its slot. `spare` is a row like those of the block."""
    count, d = slots.shape
    for t in range(count):
        row, places = block[t], slots[t]
        for c in spans(d, lanes(block, 1)):
            spare[c] = row[c]
        for i in range(0, d - 3, 4):  # unrolled, as the loop would cost more than its body
            row[places[i]], row[places[i + 1]] = spare[i], spare[i + 1]
            row[places[i + 2]], row[places[i + 3]] = spare[i + 2], spare[i + 3]
        for i in range(d - d % 4, d):
            row[places[i]] = spare[i]


@step
def _tabulate(angle: View, table: View) -> None:
    for c in spans(table.shape[1], lanes(table, 1)):
        table[0, c], table[1, c] = sincos(angle[0, c], table)


@complex_step
def redo_phases(state: View, angle: View, spare: View) -> None:
    """Take the state out of the frame, in float64 so that many short calls accumulate no bias."""
    _tabulate(angle, spare)
    d, columns = state.shape
    for i in range(d):
        sine, cosine = spare[0, i], spare[1, i]
        for strip in spans(columns, lanes(state, 1)):
            j = clip(strip, columns)
            x = astype(state[i, j], np.float64)
            state[i, j] = fma(sine, times_i(x), cosine * x)


@step
def redo_rotations(state: View, angle: View, spare: View) -> None:
    """Like `redo_phases`, for pairs of rows."""
    _tabulate(angle, spare)
    d, columns = state.shape
    for i in range(0, d, 2):
        sine, cosine = spare[0, i // 2], spare[1, i // 2]
        for strip in spans(columns, lanes(state, 1)):
            j = clip(strip, columns)
            x, y = astype(state[i, j], np.float64), astype(state[i + 1, j], np.float64)
            state[i, j], state[i + 1, j] = fma(-sine, y, cosine * x), fma(sine, x, cosine * y)


@step
def restore_order(state: View, slots: View) -> None:
    """``state[:] = state[slots]``, by swapping rows."""
    d, columns = state.shape
    for i in range(d):
        source = slots[i]
        while source < i:  # that row has been swapped away
            source = slots[source]
        for strip in spans(columns, lanes(state, 1)):
            j = clip(strip, columns)
            state[i, j], state[source, j] = state[source, j], state[i, j]
