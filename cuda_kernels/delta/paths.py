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
    rounded,
    row_numbers,
    row_sums,
    where,
)
from .decays import LEVELS, Decays, doubled, is_later, parting, single_tokens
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
def _with_decays(mode: Mode, x: Slab, q: Tile, k: Tile, erase: Tile, size: int) -> Slab:
    """Some slopes that came through the `Decays` of blocks of this size, and the decays' own.

    This goes back through each `doubled`, with the slopes of the logarithms.
    """
    before = _meeting(mode, q, x.q) + _meeting(mode, erase, x.erase)
    after, blank = _meeting(mode, x.k, k), real_zeros(mode, TILE, TILE)
    total = complex_of(blank, blank)
    for level in unrolled(LEVELS):
        half = TILE // 2 >> level
        if half < size:
            total += partners(total + where(is_later(half), before, after), half)
    return Slab(q, k, erase, before + total)


@device
def _through_pairs(mode: Mode, x: Slab, given: Cotangents, decays: Decays, size: int) -> Slab:
    """The slopes from the pairs of tokens that part into blocks of this size."""
    overlaps = rounded(where(parting(size), given.overlaps, 0))
    erasures = rounded(where(parting(size), given.erasures, 0))
    sources = rounded(x.k * decays.after).T
    q, erase = decays.before * dot(overlaps, sources), decays.before * dot(erasures, sources)
    k = dot(overlaps.T, rounded(x.q * decays.before).T)
    k = decays.after * dot(erasures.T, rounded(x.erase * decays.before).T, k)
    return _with_decays(mode, x, q, k, erase, size)


@device
def _through_states(mode: Mode, x: Slab, whole: Decays, given: Cotangents) -> Slab:
    """The slopes from the paths that start at the first state, or end at the last."""
    apart = row_numbers() ^ column_numbers()
    q, erase = whole.before * given.queries, whole.before * given.erasers
    found = _with_decays(mode, x, q, whole.after * given.writers, erase, TILE)
    straight = column_sums(where(apart == 0, given.carried, 0))
    carried = _as_slope(mode, straight, column_sums(where(apart == 1, given.carried, 0)))
    return Slab(q, found.k, erase, found.log_decay + whole.total * carried)


@device
def follow_paths(mode: Mode, x: Slab, whole: Decays, given: Cotangents) -> Slab:
    """The slopes of the slab. That of `log_decay` is as in `_as_slope`."""
    q, k, erase, log_decay = _through_states(mode, x, whole, given)
    own = row_sums(where(row_numbers() == column_numbers(), given.overlaps, 0))
    q, k, decays = q + own * x.k, k + own * x.q, single_tokens(mode, x.log_decay)
    for level in unrolled(LEVELS):
        more = _through_pairs(mode, x, given, decays, 1 << level)
        q, k, erase = q + more.q, k + more.k, erase + more.erase
        log_decay, decays = log_decay + more.log_decay, doubled(decays, 1 << level)
    return Slab(q, k, erase, log_decay)
