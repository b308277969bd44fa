"""A warp's part of the state: 16 value columns, as a tile of X = S* for each slab of channels."""

from typing import NamedTuple

from ..control import unrolled
from ..jit import device
from ..tiles import (
    TILE,
    Stack,
    Tile,
    conj,
    exp,
    expm1,
    like,
    read,
    real_zeros,
    where,
    write,
    zeros,
)
from ..views import View
from .mode import Mode

#: Above this log decay, a state keeps itself and loses a part. A rounded factor near 1 would err
#: the same way at every step.
WEAK = -0.25


class State(NamedTuple):
    values: Stack
    #: What rounding has taken from those, if the mode `compensates`.
    errors: Stack


class SplitDecay(NamedTuple):
    """A decay as the sum of 0 or 1, and the rest. In half precision the former is 0."""

    whole: Tile
    rest: Tile


@device
def _conjugated(mode: Mode, x: Tile) -> Tile:
    """A cotangent of S is already that of X, conjugated as the derivative wants it."""
    return x if mode.is_reverse else conj(x)


@device
def load_state(mode: Mode, state: State, source: View) -> None:
    for c in unrolled(mode.slabs):  # all the loads first, so that they overlap
        state.values[c] = like(mode, read(mode, source[TILE * c :], TILE, TILE))
    for c in unrolled(mode.slabs):
        state.values[c] = _conjugated(mode, state.values[c].T)
        if mode.compensates:
            state.errors[c] = zeros(mode, TILE, TILE)


@device
def store_state(mode: Mode, state: State, target: View) -> None:
    for c in unrolled(mode.slabs):
        write(target[TILE * c :], _conjugated(mode, state.values[c]).T)


@device
def split_decay(mode: Mode, log_decay: Tile) -> SplitDecay:
    nothing = real_zeros(mode, 1, TILE)
    if mode.is_half:
        return SplitDecay(nothing, exp(log_decay))
    is_weak = log_decay > WEAK
    return SplitDecay(where(is_weak, 1, nothing), where(is_weak, expm1(log_decay), exp(log_decay)))


@device
def no_decay(mode: Mode) -> SplitDecay:
    zero = real_zeros(mode, 1, TILE)
    return SplitDecay(zero, zero + 1) if mode.is_half else SplitDecay(zero + 1, zero)


@device
def start_update(mode: Mode, state: State, c: int, gamma: SplitDecay) -> Tile:
    """Begin to decay a slab. Add the writes to the result, and pass that to `finish_update`."""
    change = gamma.rest * state.values[c]
    if mode.compensates:
        change += (gamma.whole + gamma.rest) * state.errors[c]
    return change


@device
def finish_update(mode: Mode, state: State, c: int, gamma: SplitDecay, change: Tile) -> None:
    kept = gamma.whole * state.values[c]
    state.values[c] = new = change if mode.is_half else kept + change
    if mode.compensates:
        state.errors[c] = change - (new - kept)
