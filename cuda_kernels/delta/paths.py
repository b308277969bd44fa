"""The derivative of a chunk's factors, for one slab of channels.

Each gradient is a sum over paths from a source, which is the first state or a write, to a sink,
which is a read or the last state. A step's decay gets just the paths that cross it. Those all carry
that decay, so its gradient is right in relative terms, where a running sum would cancel.
"""

from typing import NamedTuple

from ..control import unrolled
from ..jit import device
from ..tiles import (
    TILE,
    Tile,
    column_numbers,
    column_sums,
    complex_of,
    dot,
    neighbours,
    partners,
    real_zeros,
    registers,
    rounded,
    row_numbers,
    row_sums,
    where,
)
from .decays import LEVELS, doubled, is_later, parting, single_tokens
from .mode import Mode
from .tokens import Slab


class Cotangents(NamedTuple):
    """Of E, Q and Y, and of the triangles e_t·y_ts and q_t·y_ts."""

    erasers: Tile
    queries: Tile
    writers: Tile
    erasures: Tile
    overlaps: Tile
    #: The first state's channels times those of the last one's cotangent.
    carried: Tile


@device
def _as_slope(mode: Mode, straight: Tile, across: Tile) -> Tile:
    """Paths' part in the slope of the log decay, plus i times that of the angle.

    `across` has those from the other channel of a pair, which a rotation would lead here.
    """
    if mode.has_rotation:
        return complex_of(straight.real, where(column_numbers() & 1 == 1, across, -across).real)
    return complex_of(straight.real, straight.imag)


@device
def _meeting(mode: Mode, source: Tile, sink: Tile) -> Tile:
    return _as_slope(mode, source * sink, neighbours(source) * sink)


@device
def follow_paths(mode: Mode, x: Slab, given: Cotangents) -> Slab:
    """The slopes of the slab. That of `log_decay` is as in `_as_slope`."""
    blank = real_zeros(mode, TILE, TILE)
    befores, afters = registers(blank, LEVELS), registers(blank, LEVELS)
    decays = single_tokens(mode, x.log_decay)
    for level in unrolled(LEVELS):
        befores[level], afters[level] = decays.before, decays.after
        decays = doubled(decays, 1 << level)

    # The paths through each factor of the decays, which are the slopes of its logarithm.
    q, erase = decays.before * given.queries, decays.before * given.erasers
    k = decays.after * given.writers
    before = _meeting(mode, q, x.q) + _meeting(mode, erase, x.erase)
    after, total = _meeting(mode, x.k, k), complex_of(blank, blank)
    for step in unrolled(LEVELS):
        level = LEVELS - 1 - step
        size, to_sinks, to_cut = 1 << level, befores[level], afters[level]
        total += partners(total + where(is_later(size), before, after), size)
        overlaps = rounded(where(parting(size), given.overlaps, 0))
        erasures = rounded(where(parting(size), given.erasures, 0))
        sources = rounded(x.k * to_cut).T
        new_q, new_erase = to_sinks * dot(overlaps, sources), to_sinks * dot(erasures, sources)
        new_k = dot(overlaps.T, rounded(x.q * to_sinks).T)
        new_k = to_cut * dot(erasures.T, rounded(x.erase * to_sinks).T, new_k)
        before += _meeting(mode, new_q, x.q) + _meeting(mode, new_erase, x.erase)
        after += _meeting(mode, x.k, new_k)
        q, k, erase = q + new_q, k + new_k, erase + new_erase

    apart = row_numbers() ^ column_numbers()
    own = row_sums(where(apart == 0, given.overlaps, 0))
    straight = column_sums(where(apart == 0, given.carried, 0))
    carried = _as_slope(mode, straight, column_sums(where(apart == 1, given.carried, 0)))
    return Slab(q + own * x.k, k + own * x.q, erase, before + total + decays.total * carried)
