"""The WY factors of a chunk of 16 tokens, which one warp builds.

With γ_t the decay from the chunk's start and y_ts the key k_s decayed to time t, let E and Q have
the rows γ_t e_t and γ_t q_t, and Y the keys decayed to the chunk's end. Let A_ts = q_t·y_ts for
s ≤ t, and let M invert the unit triangle with the entries e_t·y_ts. With a column for each token in
V, U and O, the chunk is

    U = (βV − X Eᵀ) Mᵀ;    O = X Qᵀ + U Aᵀ;    X ← X γ + U Y
"""

from typing import NamedTuple

from ..control import opaque, rolled, unrolled
from ..jit import device
from ..tiles import (
    TILE,
    Stack,
    Tile,
    any_row,
    column,
    column_numbers,
    column_sums,
    dot,
    everywhere,
    ones_like,
    real_zeros,
    reciprocal,
    rounded,
    row,
    row_numbers,
    row_sums,
    stack,
    where,
    zeros,
)
from ..views import View
from .decays import (
    LEVELS,
    MILD,
    Decays,
    between_tokens,
    doubled,
    parting,
    running_products,
    single_tokens,
    whole_chunk,
)
from .mode import Mode
from .state import SplitDecay, split_decay
from .tokens import Head, Slab, Weights, head_decay_at, mostly_valid, read_slab, valid, weighted

_STEPS = TILE - 1


class Factors(NamedTuple):
    """A tile for each slab of channels. Going in reverse, the matrices are transposed."""

    #: −E, Q and Yᵀ.
    erasers: Stack
    queries: Stack
    writers: Stack
    #: In half precision, what rounding took from Yᵀ, or in reverse from −Eᵀ. Without a second term
    #: for each factor of that product, its errors would be half of all where nothing decays.
    remainders: Stack
    #: M − I, so that the larger part of a product with M escapes rounding; and then A.
    triangles: Stack
    #: The two parts of γ, side by side.
    gammas: Stack
    #: β, as one row.
    beta: Stack
    #: d.
    channels: int


class Overlaps(NamedTuple):
    """−e_t·y_ts and q_t·y_ts at (t, s). Entries above the diagonal mean nothing."""

    erase: Tile
    q: Tile


@device
def factors_in(mode: Mode, memory: View, d: int) -> Factors:
    blank, size = zeros(mode, TILE, TILE), mode.slabs * mode.rounded_bytes
    rest = memory[(3 + mode.is_half) * size :]
    rows = rest[2 * mode.rounded_bytes :]
    return Factors(
        stack(memory, rounded(blank)),
        stack(memory[size:], rounded(blank)),
        stack(memory[2 * size :], rounded(blank)),
        stack(memory[3 * size :], rounded(blank)),
        stack(rest, rounded(blank)),
        stack(rows[mode.row_bytes :], real_zeros(mode, 1, TILE)),
        stack(rows, real_zeros(mode, 1, TILE)),
        d,
    )


@device
def gamma_at(factors: Factors, c: int) -> SplitDecay:
    return SplitDecay(factors.gammas[2 * c], factors.gammas[2 * c + 1])


@device
def _oriented(x: Tile, is_transposed: bool) -> Tile:
    return rounded(x).T if is_transposed else rounded(x)


@device
def _inverse(lower: Tile) -> Tile:
    """(I − L)⁻¹ − I for a strict triangle L, by substitution, which keeps to causality."""
    t, result = row_numbers(), lower
    for s in unrolled(_STEPS):
        result = where(t > s, result + column(lower, s) * row(result, s), result)
    return result


@device
def _store_remainder(mode: Mode, factors: Factors, c: int, exact: Tile) -> None:
    if mode.is_half:
        factors.remainders[c] = rounded(exact - rounded(exact)).T


@device
def _store_readers(mode: Mode, factors: Factors, c: int, x: Slab, before: Tile) -> None:
    erasers = -x.erase * before
    factors.erasers[c] = _oriented(erasers, mode.is_reverse)
    factors.queries[c] = _oriented(x.q * before, mode.is_reverse)
    if mode.is_reverse:
        _store_remainder(mode, factors, c, erasers)


@device
def _store_writers(mode: Mode, factors: Factors, c: int, writers: Tile) -> None:
    factors.writers[c] = _oriented(writers, not mode.is_reverse)
    if not mode.is_reverse:
        _store_remainder(mode, factors, c, writers)


@device
def _store_gamma(mode: Mode, factors: Factors, c: int, total: Tile, log_decay: Tile) -> None:
    if mode.is_half:
        factors.gammas[2 * c + 1] = any_row(total)
    else:
        factors.gammas[2 * c], factors.gammas[2 * c + 1] = split_decay(mode, column_sums(log_decay))


@device
def _added(sums: Overlaps, erase: Tile, q: Tile, k: Tile) -> Overlaps:
    return Overlaps(dot(erase, rounded(k), sums.erase), dot(q, rounded(k), sums.q))


@device
def _by_halving(sums: Overlaps, x: Slab, decays: Decays, rows: Tile) -> tuple[Overlaps, Tile]:
    """Add a slab's overlaps to these rows, for any decay. Also return its part of Y."""
    is_own = row_numbers() == column_numbers()
    sums = Overlaps(sums.erase, where(rows & is_own, sums.q + row_sums(x.q * x.k), sums.q))
    for level in rolled(LEVELS):  # unrolled, the levels would interleave and spill
        pairs, (before, after, _) = rows & parting(1 << level), decays
        more = _added(sums, -x.erase * before, x.q * before, x.k * after)
        sums = Overlaps(where(pairs, more.erase, sums.erase), where(pairs, more.q, sums.q))
        decays = doubled(decays, 1 << level)
    return sums, x.k * decays.after


@device
def _by_channel(mode: Mode, head: Head, weights: Weights, t: int, factors: Factors) -> Overlaps:
    """Only a row's own token and earlier ones decide if it is steep, so it is causal to the bit."""
    sums = Overlaps(zeros(mode, TILE, TILE), zeros(mode, TILE, TILE))
    are_moderate, upcoming = everywhere(weights.is_moderate > 0), read_slab(mode, head, t, 0)
    for c in rolled(mode.slabs):
        given = read_slab(mode, head, t, TILE * c) if mode.is_complex else upcoming  # no prefetch
        x, log_decay = weighted(mode, head, given, weights), mostly_valid(given.log_decay)
        upcoming = read_slab(mode, head, t, TILE * (c + 1))
        before, _, total = whole_chunk(mode, log_decay)
        _store_readers(mode, factors, c, x, before)
        _store_gamma(mode, factors, c, total, log_decay)

        erasers, queries = rounded(-x.erase * before), rounded(x.q * before)
        sources = x.k * reciprocal(before)
        if everywhere(any_row(total) > MILD) & are_moderate:
            sums, writers = _added(sums, erasers, queries, sources), sources * total
        else:
            is_mild = (before > MILD) & (running_products(weights.is_moderate) > 0)
            is_steep = row_sums(where(is_mild, 0, ones_like(before))) > 0
            mild_erasers, mild_queries = where(is_steep, 0, erasers), where(is_steep, 0, queries)
            sums = _added(sums, mild_erasers, mild_queries, where(is_steep, 0, sources))
            # To hold this slab or the next in registers meanwhile would make the assembler spill.
            x = weighted(mode, head, read_slab(mode, head, opaque(t), TILE * c), weights)
            sums, writers = _by_halving(sums, x, single_tokens(mode, valid(x.log_decay)), is_steep)
            upcoming = read_slab(mode, head, opaque(t), TILE * (c + 1))
        _store_writers(mode, factors, c, writers)
    return sums


@device
def _by_head(mode: Mode, head: Head, weights: Weights, t: int, factors: Factors) -> Overlaps:
    log_decay = head_decay_at(mode, head, t)
    decays = whole_chunk(mode, log_decay)
    sums = Overlaps(zeros(mode, TILE, TILE), zeros(mode, TILE, TILE))
    upcoming = read_slab(mode, head, t, 0)
    for c in rolled(mode.slabs):
        x = weighted(mode, head, upcoming, weights)
        upcoming = read_slab(mode, head, t, TILE * (c + 1))
        _store_readers(mode, factors, c, x, decays.before)
        _store_writers(mode, factors, c, x.k * decays.after)
        _store_gamma(mode, factors, c, decays.total, log_decay)
        sums = _added(sums, x.erase, x.q, x.k)
    between = between_tokens(mode, log_decay)
    return Overlaps(-between * sums.erase, between * sums.q)


@device
def build_factors(mode: Mode, head: Head, weights: Weights, t: int, factors: Factors) -> None:
    """For the chunk that starts at token t."""
    factors.beta[0] = weights.beta.T
    if mode.has_head_decay:
        overlaps = _by_head(mode, head, weights, t, factors)
    else:
        overlaps = _by_channel(mode, head, weights, t, factors)
    lower = where(row_numbers() > column_numbers(), overlaps.erase, 0)
    factors.triangles[0] = _oriented(_inverse(lower), mode.is_reverse)
    lower = where(row_numbers() >= column_numbers(), overlaps.q, 0)
    factors.triangles[1] = _oriented(lower, mode.is_reverse)
