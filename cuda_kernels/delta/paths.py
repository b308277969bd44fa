"""The derivative of a chunk's factors, for one slab of channels.

Each gradient is a sum over paths from a source, which is the first state or a write, to a sink,
which is a read or the last state. A step's decay gets just the paths that cross it. Those all carry
that decay, so its gradient is right in relative terms, where a running sum would cancel.

In half precision, all the pairs in a chunk are one product if the decay is one for each head, or is
mild. The latter takes a running sum after all. Both ends of a path use the same rounded factors, so
they cancel to float32's error, and no step may decay enough for that to show.
"""

from typing import NamedTuple

from ..control import rolled, unrolled
from ..jit import device
from ..tiles import (
    TILE,
    Tile,
    column_numbers,
    column_sums,
    complex_of,
    conj,
    dot,
    everywhere,
    like,
    neighbours,
    ones_like,
    partners,
    reciprocal,
    rounded,
    row_numbers,
    row_sums,
    where,
    zeros_like,
)
from .decays import (
    LEVELS,
    MILD,
    Decays,
    doubled,
    is_later,
    parting,
    single_tokens,
    whole_chunk,
)
from .mode import Mode
from .tokens import Slab

# This centres mild decays and their reciprocals, which leaves room for cotangents of any size
# between the two bounds on their squared norm.
_CENTRE = MILD**-0.5
_LEAST_SQUARE, _GREATEST_SQUARE = 2.0**-90, 2.0**90
# At this log decay, a running sum's error is still below that of bfloat16.
_STEEPEST_STEP = -8.0


class Cotangents(NamedTuple):
    """Of E, Q and Y, and of the triangles e_t·y_ts and q_t·y_ts."""

    erasers: Tile
    queries: Tile
    writers: Tile
    erasures: Tile
    overlaps: Tile
    #: The first state's channels times those of the last one's cotangent.
    carried: Tile


class _Paths(NamedTuple):
    """Some paths' part in the gradients."""

    q: Tile
    k: Tile
    erase: Tile
    #: Of the logarithms of `Decays.before` and `Decays.after`, as in `_as_gradient`.
    before: Tile
    after: Tile


@device
def _as_gradient(mode: Mode, straight: Tile, across: Tile) -> Tile:
    """Paths' part in the gradient of the log decay, plus i times that of the angle.

    `across` has those from the other channel of a pair, which a rotation would lead here.
    """
    if mode.has_rotation:
        return complex_of(straight.real, where(column_numbers() & 1 == 1, across, -across).real)
    return complex_of(straight.real, straight.imag)


@device
def _meeting(mode: Mode, source: Tile, sink: Tile) -> Tile:
    return _as_gradient(mode, source * sink, neighbours(source) * sink)


@device
def _crossing(before: Tile, after: Tile, size: int) -> Tile:
    """Each step's gradient, from those of `Decays` in blocks of this size: `doubled` in reverse."""
    total = zeros_like(before)
    for level in unrolled(LEVELS):
        half = TILE // 2 >> level
        if half < size:
            total += partners(total + where(is_later(half), before, after), half)
    return before + total


@device
def _with_decays(mode: Mode, x: Slab, q: Tile, k: Tile, erase: Tile) -> _Paths:
    before = _meeting(mode, q, x.q) + _meeting(mode, erase, x.erase)
    return _Paths(q, k, erase, before, _meeting(mode, x.k, k))


@device
def _through_states(mode: Mode, x: Slab, whole: Decays, given: Cotangents) -> _Paths:
    """Those that start at the first state, or end at the last, and those within one token."""
    q, erase = whole.before * given.queries, whole.before * given.erasers
    paths = _with_decays(mode, x, q, whole.after * given.writers, erase)
    own = row_sums(where(row_numbers() == column_numbers(), given.overlaps, 0))
    return _Paths(q + own * x.k, paths.k + own * x.q, erase, paths.before, paths.after)


@device
def _carried(mode: Mode, whole: Decays, given: Cotangents) -> Tile:
    """Every step's gradient from the paths that go right through the chunk."""
    apart = row_numbers() ^ column_numbers()
    straight = column_sums(where(apart == 0, given.carried, 0))
    across = column_sums(where(apart == 1, given.carried, 0))
    return whole.total * _as_gradient(mode, straight, across)


@device
def _through_pairs(
    mode: Mode, x: Slab, erasures: Tile, overlaps: Tile, sinks: Tile, sources: Tile
) -> _Paths:
    """Those from s to t, with these cotangents and the decay ``sources[s] * sinks[t]``."""
    q, k, erase = rounded(x.q * sinks), rounded(x.k * sources), rounded(x.erase * sinks)
    keys, of_erase, of_q = k.T, rounded(erasures), rounded(overlaps)
    d_q, d_erase = dot(of_q, keys), dot(of_erase, keys)
    d_k = dot(of_erase.T, erase.T, dot(of_q.T, q.T))
    factors = Slab(like(mode, q), like(mode, k), like(mode, erase), x.log_decay)
    paths = _with_decays(mode, factors, d_q, d_k, d_erase)
    return _Paths(sinks * d_q, sources * d_k, sinks * d_erase, paths.before, paths.after)


@device
def _strictly_lower(given: Cotangents) -> tuple[Tile, Tile]:
    is_pair = row_numbers() > column_numbers()
    return where(is_pair, given.erasures, 0), where(is_pair, given.overlaps, 0)


@device
def _is_mild(log_decay: Tile, whole: Decays, is_moderate: Tile, given: Cotangents) -> bool:
    entries = given.overlaps * conj(given.overlaps) + given.erasures * conj(given.erasures)
    squares = column_sums(row_sums(entries.real))
    has_room = (squares > _LEAST_SQUARE) & (squares < _GREATEST_SQUARE)
    is_gentle = (whole.total > MILD) & (log_decay > _STEEPEST_STEP)
    return everywhere(has_room & (is_moderate > 0) & is_gentle)


@device
def gradients_by_channel(
    mode: Mode, x: Slab, log_decay: Tile, is_moderate: Tile, given: Cotangents
) -> Slab:
    """The gradients of the slab. That of `log_decay` is as in `_as_gradient`."""
    whole = whole_chunk(mode, log_decay)
    q, k, erase, before, after = _through_states(mode, x, whole, given)
    carried = _carried(mode, whole, given)
    is_mild = mode.is_half and _is_mild(log_decay, whole, is_moderate, given)
    if is_mild:
        (erasures, overlaps), sinks = _strictly_lower(given), _CENTRE * whole.before
        more = _through_pairs(mode, x, erasures, overlaps, sinks, reciprocal(sinks))
        q, k, erase = q + more.q, k + more.k, erase + more.erase
        before += more.before - more.after
    grad = _crossing(before, after, TILE) + carried
    if not is_mild:
        decays = single_tokens(mode, log_decay)
        for level in rolled(LEVELS):
            pairs = parting(1 << level)
            erasures, overlaps = where(pairs, given.erasures, 0), where(pairs, given.overlaps, 0)
            more = _through_pairs(mode, x, erasures, overlaps, decays.before, decays.after)
            q, k, erase = q + more.q, k + more.k, erase + more.erase
            grad += _crossing(more.before, more.after, 1 << level)
            decays = doubled(decays, 1 << level)
    return Slab(q, k, erase, grad)


@device
def gradients_by_head(mode: Mode, x: Slab, log_decay: Tile, given: Cotangents) -> Slab:
    """The same in half precision, for a column of log decays. Their gradient is a column too.

    The triangles' cotangents come multiplied by the decays `between_tokens`.
    """
    whole, ones = whole_chunk(mode, log_decay), ones_like(log_decay)
    paths, (erasures, overlaps) = _through_states(mode, x, whole, given), _strictly_lower(given)
    more = _through_pairs(mode, x, erasures, overlaps, ones, ones)
    pairs = (erasures * dot(x.erase, x.k) + overlaps * dot(x.q, x.k)).real
    from_then_on = _crossing(pairs, zeros_like(pairs), TILE)
    crossing = row_sums(where(row_numbers() > column_numbers(), from_then_on, 0))
    diagonal = where(row_numbers() == column_numbers(), given.carried.real, 0)
    grad = _crossing(row_sums(paths.before), row_sums(paths.after), TILE) + crossing
    grad += whole.total * column_sums(row_sums(diagonal))
    return Slab(paths.q + more.q, paths.k + more.k, paths.erase + more.erase, grad)
