"""The frame in which the state only decays.

Phases, rotations and permutations are unitary, so they can act on the keys and queries in place of
the state. Row i of the true state is then row ``slots[i]`` of that in the frame, turned by
``turns[i]``. Frames compose exactly, so a block walks through one piece of a sequence: first from
the identity, and after a scan over the pieces, from the true start.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import cuda

from ..jit import WARP, device, kernel
from ..views import View, atomic_add, shared
from .mode import Mode
from .sequences import Sequences, piece_at, pieces_in, slot_of
from .tokens import rows_of
from .turns import sincos, turn_of, turned

THREADS = 256
#: The shared memory that a `Walk` needs for each channel.
WALK_BYTES = 28


class Controls(NamedTuple):
    """(B, T, HV, ·). What is absent has no columns."""

    angle: View
    permutation: View
    #: A greater step is bad.
    largest_angle: float


class Frames(NamedTuple):
    """(·, HV, d)."""

    slots: View
    turns: View


class Vectors(NamedTuple):
    """(B, T, heads, ·): tokens or their gradients. What is absent has no columns."""

    q: View
    k: View
    erase: View
    log_decay: View
    #: Only gradients have this.
    angle: View


class Walk(NamedTuple):
    """A block's frame. Step t reads the copy ``t & 1``, and writes the other."""

    turns: View
    slots: View
    #: How often each row has been taken as a source.
    taken: View


@device
def _channels(walk: Walk) -> range:
    return range(cuda.threadIdx.x, walk.taken.shape[0], cuda.blockDim.x)


@device
def _start(frames: Frames, slot: int, h: int, is_identity: bool) -> Walk:
    d = frames.slots.shape[2]
    turns, slots = shared(np.int64, (2, d), 0), shared(np.int32, (2, d), 16 * d)
    walk = Walk(turns, slots, shared(np.int32, (d,), 24 * d))
    for i in _channels(walk):
        slots[0, i] = i if is_identity else frames.slots[slot, h, i]
        turns[0, i] = 0 if is_identity else frames.turns[slot, h, i]
        walk.taken[i] = 0
    cuda.syncthreads()
    return walk


@device
def _compose(walk: Walk, t: int, i: int, source: int, turn: int) -> tuple[int, int]:
    """Make row i from the row `source`, and return its slot and its turn."""
    slot, total = walk.slots[t & 1, source], walk.turns[t & 1, source] + turn
    walk.slots[~t & 1, i], walk.turns[~t & 1, i] = slot, total
    return slot, total


@device
def _save(walk: Walk, steps: int, frames: Frames, slot: int, h: int) -> None:
    for i in _channels(walk):
        frames.slots[slot, h, i] = walk.slots[steps & 1, i]
        frames.turns[slot, h, i] = walk.turns[steps & 1, i]


@device
def _begin_token(walk: Walk, sources: View, t: int) -> bool:
    """Wait for the step before, and tell if any sources are a permutation.

    After some that aren't, good ones may be refused too.
    """
    d, is_bad = sources.shape[0], False
    if d == 0:
        return True
    for i in _channels(walk):
        source = sources[i]
        is_bad |= not 0 <= source < d or atomic_add(walk.taken, source, 1) != t
    return cuda.syncthreads_or(int(is_bad)) == 0


@device
def _step(
    mode: Mode, walk: Walk, angles: View, sources: View, t: int, i: int, is_valid: bool
) -> tuple[int, int, float]:
    """Take row i through token t. Return its slot, its turn and the token's angle."""
    angle = np.float64(angles[i >> mode.has_rotation]) if angles.shape[0] else 0.0
    source = sources[i] if is_valid and sources.shape[0] else i
    slot, turn = _compose(walk, t, i, source, turn_of(angle))
    return slot, turn, angle


@kernel(threads=THREADS)
def sum_frames(
    mode: Mode, sequences: Sequences, shift: int, controls: Controls, frames: Frames
) -> None:
    """The frame that each piece makes of the identity."""
    slot, h = divmod(cuda.blockIdx.x, frames.slots.shape[1])
    piece, walk = piece_at(sequences, slot, shift), _start(frames, slot, h, True)
    angles, sources = rows_of(controls.angle, piece, h), rows_of(controls.permutation, piece, h)
    for t in range(angles.shape[0]):
        is_valid = _begin_token(walk, sources[t], t)
        for i in _channels(walk):
            _step(mode, walk, angles[t], sources[t], t, i, is_valid)
    _save(walk, angles.shape[0], frames, slot, h)


@kernel(threads=THREADS)
def scan_frames(sequences: Sequences, shift: int, frames: Frames) -> None:
    """Turn those into the frames after each piece."""
    n, h = divmod(cuda.blockIdx.x, frames.slots.shape[1])
    first, walk = slot_of(sequences, n, 0, shift), _start(frames, 0, h, True)
    for t in range(pieces_in(sequences, n, shift)):
        slots, turns = frames.slots[first + t, h], frames.turns[first + t, h]
        for i in _channels(walk):
            slots[i], turns[i] = _compose(walk, t, i, slots[i], turns[i])
        cuda.syncthreads()


@device
def _move(
    mode: Mode, source: View, target: View, i: int, slot: int, angle: tuple[float, float]
) -> None:
    if target.shape[0]:
        target[i if mode.is_reverse else slot] = turned(
            mode, source, slot if mode.is_reverse else i, angle
        )


@device
def _gather_gradient(mode: Mode, source: View, target: View, i: int, slot: int) -> None:
    """The rows of a pair share their decay and their rotation."""
    if target.shape[0] and not mode.has_rotation:
        target[i] = source[slot]
    elif target.shape[0] and i & 1:
        target[i >> 1] = source[i - 1] + source[i]


@kernel(threads=THREADS)
def change_frame(
    mode: Mode,
    sequences: Sequences,
    shift: int,
    controls: Controls,
    frames: Frames,
    ends: Frames,
    source: Vectors,
    target: Vectors,
) -> None:
    """Bring tokens into the frame, or in reverse their gradients out of it. `ends` are by sequence.

    A bad control makes its token's decay NaN.
    """
    place, h = divmod(cuda.blockIdx.x, ends.slots.shape[1])
    piece, key_head = (
        piece_at(sequences, place, shift),
        h // (target.k.shape[2] // source.k.shape[2]),
    )
    if piece.start >= piece.stop and not piece.is_last:
        return
    walk, b = _start(frames, place - 1, h, piece.offset == 0), piece.batch
    for t in range(piece.start, piece.stop):
        angles, sources = controls.angle[b, t, h], controls.permutation[b, t, h]
        decays, new_decays = source.log_decay[b, t, h], target.log_decay[b, t, h]
        is_valid = _begin_token(walk, sources, t - piece.start)
        for i in _channels(walk):
            slot, turn, step = _step(mode, walk, angles, sources, t - piece.start, i, is_valid)
            angle = sincos(mode, turn if mode.is_reverse else -turn)
            _move(mode, source.q[b, t, key_head], target.q[b, t, h], i, slot, angle)
            _move(mode, source.k[b, t, key_head], target.k[b, t, h], i, slot, angle)
            _move(mode, source.erase[b, t, h], target.erase[b, t, h], i, slot, angle)
            if mode.is_reverse:
                _gather_gradient(mode, decays, new_decays, i, slot)
                _gather_gradient(mode, source.angle[b, t, h], target.angle[b, t, h], i, slot)
            elif not (is_valid and abs(step) <= controls.largest_angle):
                new_decays[slot] = math.nan
            elif decays.shape[0]:
                new_decays[slot] = decays[i >> mode.has_rotation]
            else:
                new_decays[slot] = 0
    if piece.is_last:
        _save(walk, piece.stop - piece.start, ends, piece.sequence, h)


@kernel(threads=THREADS)
def turn_states(mode: Mode, frames: Frames, source: View, target: View) -> None:
    """Bring states out of their frames, or in reverse into them. A warp has one row.

    In a mode of double precision, a sequence that comes in many short calls gathers no bias.
    """
    count, heads, d, dv = target.shape
    job, i = divmod(cuda.blockIdx.x * (THREADS // WARP) + (cuda.threadIdx.x >> 5), d)
    n, h = divmod(job, heads)
    if n < count:
        slot, turn = int(frames.slots[n, h, i]), frames.turns[n, h, i]
        angle = sincos(mode, -turn if mode.is_reverse else turn)
        old, new = (i, slot) if mode.is_reverse else (slot, i)
        for j in range(cuda.threadIdx.x & (WARP - 1), dv, WARP):
            target[n, h, new, j] = turned(mode, source[n, h, :, j], old, angle)
