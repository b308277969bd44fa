"""The cotangents of a segment's factors, for one slab of channels.

With the writes U and their cotangent known, the channels no longer interact. So a warp takes one
tile of the state at a time: forwards through the segment's chunks, and its cotangent back again.
"""

from typing import NamedTuple

from numba import cuda

from ..control import rolled, unrolled
from ..jit import device
from ..tiles import (
    TILE,
    Stack,
    Tile,
    any_row,
    dot,
    in_registers,
    like,
    real_zeros,
    rounded,
    stack,
    zeros,
)
from ..views import View
from .decays import Decays
from .mode import SEGMENT, Mode
from .record import saved_in
from .tokens import Slab


class Segment(NamedTuple):
    """A head's part of the two `Record`s."""

    #: (tiles of value columns, bytes).
    forward: View
    reverse: View
    weights: View


class Sums(NamedTuple):
    """By chunk, products over the value columns. They are as in `Cotangents`, but for a sign."""

    erasers: Stack
    queries: Stack
    writers: Stack
    carried: Stack


class Tape(NamedTuple):
    """A warp's scratch space, by chunk. Here a tile of a state has a row for each channel."""

    sums: Sums
    #: −Eᵀ, Qᵀ and Yᵀ, and γ as a column.
    erasers: Stack
    queries: Stack
    writers: Stack
    gammas: Stack
    #: On entering. They take no room if the mode has `held_chunks`.
    states: Stack


def tape_bytes(mode: Mode) -> int:
    factors = 3 + (not mode.held_chunks)
    return SEGMENT * (4 * mode.tile_bytes + mode.row_bytes + factors * mode.rounded_bytes)


@device
def tape_in(mode: Mode, memory: View) -> Tape:
    blank, wide, narrow = (
        zeros(mode, TILE, TILE),
        SEGMENT * mode.tile_bytes,
        SEGMENT * mode.rounded_bytes,
    )
    sums = Sums(
        stack(memory, blank),
        stack(memory[wide:], blank),
        stack(memory[2 * wide :], blank),
        stack(memory[3 * wide :], blank),
    )
    factors = memory[4 * wide + SEGMENT * mode.row_bytes :]
    return Tape(
        sums,
        stack(factors, rounded(blank)),
        stack(factors[narrow:], rounded(blank)),
        stack(factors[2 * narrow :], rounded(blank)),
        stack(memory[4 * wide :], real_zeros(mode, TILE, 1)),
        stack(factors[3 * narrow :], rounded(blank)),
    )


@device
def store_factors(tape: Tape, i: int, x: Slab, whole: Decays) -> None:
    tape.erasers[i] = rounded(-x.erase * whole.before).T
    tape.queries[i] = rounded(x.q * whole.before).T
    tape.writers[i] = rounded(x.k * whole.after).T
    tape.gammas[i] = any_row(whole.total).T


@device
def _add_tile(mode: Mode, tape: Tape, sums: Sums, segment: Segment, j: int, c: int) -> None:
    """Add the products over the j-th tile of value columns."""
    states = in_registers(tape.states, mode.held_chunks)
    forward, reverse = saved_in(mode, segment.forward[j]), saved_in(mode, segment.reverse[j])
    state, cotangent = like(mode, forward.state[c].T), like(mode, reverse.state[c].T)
    for i in unrolled(SEGMENT, mode.held_chunks):
        states[i] = state
        if i < SEGMENT - 1:
            state = dot(tape.writers[i], forward.results[i], state * tape.gammas[i])
    for step in unrolled(SEGMENT, mode.held_chunks):
        i = SEGMENT - 1 - step
        d_residuals, d_outputs, leaving = reverse.results[i], reverse.given[i], rounded(cotangent)
        sums.erasers[i] = dot(d_residuals.T, states[i], sums.erasers[i])
        sums.queries[i] = dot(d_outputs.T, states[i], sums.queries[i])
        sums.writers[i] = dot(forward.results[i].T, leaving, sums.writers[i])
        sums.carried[i] = dot(states[i], leaving, sums.carried[i])
        if i:
            cotangent = dot(tape.queries[i], d_outputs, cotangent * tape.gammas[i])
            cotangent = dot(tape.erasers[i], d_residuals, cotangent)


@device
def sum_columns(mode: Mode, tape: Tape, segment: Segment, c: int) -> None:
    """Fill in the tape's sums for slab c, from its factors."""
    held, kept, blank = mode.held_chunks, tape.sums, zeros(mode, TILE, TILE)
    sums = Sums(
        in_registers(kept.erasers, held),
        in_registers(kept.queries, held),
        in_registers(kept.writers, held),
        in_registers(kept.carried, held),
    )
    for i in unrolled(SEGMENT):
        sums.erasers[i] = sums.queries[i] = sums.writers[i] = sums.carried[i] = blank
    cuda.syncwarp()
    for j in rolled(segment.forward.shape[0]):
        _add_tile(mode, tape, sums, segment, j, c)
    for i in unrolled(held):
        kept.erasers[i], kept.queries[i] = sums.erasers[i], sums.queries[i]
        kept.writers[i], kept.carried[i] = sums.writers[i], sums.carried[i]


@device
def triangle(mode: Mode, segment: Segment, i: int, which: int) -> Tile:
    """Chunk i's cotangent of βV (0) or of O (1), times U, over all the value columns."""
    total = zeros(mode, TILE, TILE)
    for j in rolled(segment.forward.shape[0]):
        u, reverse = (
            saved_in(mode, segment.forward[j]).results[i],
            saved_in(mode, segment.reverse[j]),
        )
        total = dot((reverse.given if which else reverse.results)[i].T, u.T, total)
    return total
