"""The WY factors of a chunk of 16 tokens, which one warp builds.

With γ_t the decay from the chunk's start and y_ts the key k_s decayed to time t, let E and Q have
the rows γ_t e_t and γ_t q_t, and Y the keys decayed to the chunk's end. Let A_ts = q_t·y_ts for
s ≤ t, and let M invert the unit triangle with the entries e_t·y_ts. With a column for each token in
V, U and O, the chunk is

    U = (βV − X Eᵀ) Mᵀ;    O = X Qᵀ + U Aᵀ;    X ← X γ + U Y
"""

from typing import NamedTuple

from ..control import unrolled
from ..jit import device
from ..tiles import (
    TILE,
    Stack,
    Tile,
    column,
    column_numbers,
    column_sums,
    dot,
    real_zeros,
    rounded,
    row,
    row_numbers,
    row_sums,
    stack,
    where,
    zeros,
)
from ..views import View
from .decays import LEVELS, doubled, parting, single_tokens
from .mode import Mode
from .state import Fade, fade_of
from .tokens import Head, Tokens, Weights, slab_at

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
    fades: Stack
    #: βV, or in reverse the outputs' cotangent, with a tile for each warp's columns.
    values: Stack
    #: d.
    channels: int


@device
def factors_in(mode: Mode, memory: View, d: int) -> Factors:
    blank, size = zeros(mode, TILE, TILE), mode.slabs * mode.rounded_bytes
    rest = memory[(3 + mode.is_half) * size :]
    return Factors(
        stack(memory, rounded(blank)),
        stack(memory[size:], rounded(blank)),
        stack(memory[2 * size :], rounded(blank)),
        stack(memory[3 * size :], rounded(blank)),
        stack(rest, rounded(blank)),
        stack(rest[2 * mode.rounded_bytes :], real_zeros(mode, 1, TILE)),
        stack(memory[mode.factor_bytes :], blank),
        d,
    )


@device
def fade_at(factors: Factors, c: int) -> Fade:
    return Fade(factors.fades[2 * c], factors.fades[2 * c + 1])


@device
def _oriented(x: Tile, is_transposed: bool) -> Tile:
    return rounded(x).T if is_transposed else rounded(x)


@device
def _inverse(lower: Tile) -> Tile:
    """(I + L)⁻¹ − I for a strict triangle L, by substitution, which keeps to causality."""
    t, result = row_numbers(), -lower
    for s in unrolled(_STEPS):
        result = where(t > s, result - column(lower, s) * row(result, s), result)
    return result


@device
def build_factors(
    mode: Mode, tokens: Tokens, head: Head, weights: Weights, t: int, factors: Factors
) -> None:
    """All but the values, for the chunk that starts at token t."""
    erasures = overlaps = own = zeros(mode, TILE, TILE)
    for c in range(mode.slabs):
        x = slab_at(mode, tokens, head, weights, t, TILE * c)
        decays = single_tokens(mode, x.log_decay)
        own += x.q * x.k
        for level in unrolled(LEVELS):
            sources, pairs = rounded(x.k * decays.after), parting(1 << level)
            erasures = where(pairs, dot(x.erase * decays.before, sources, erasures), erasures)
            overlaps = where(pairs, dot(x.q * decays.before, sources, overlaps), overlaps)
            decays = doubled(decays, 1 << level)
        erasers, writers = -(x.erase * decays.before), x.k * decays.after
        factors.erasers[c] = _oriented(erasers, mode.is_reverse)
        factors.queries[c] = _oriented(x.q * decays.before, mode.is_reverse)
        factors.writers[c] = _oriented(writers, not mode.is_reverse)
        if mode.is_half:
            exact = erasers if mode.is_reverse else writers
            factors.remainders[c] = rounded(exact - rounded(exact)).T
            factors.fades[2 * c + 1] = row(decays.total, 0)
        else:
            factors.fades[2 * c], factors.fades[2 * c + 1] = fade_of(mode, column_sums(x.log_decay))
    overlaps = where(row_numbers() == column_numbers(), row_sums(own), overlaps)
    factors.triangles[0] = _oriented(_inverse(erasures), mode.is_reverse)
    factors.triangles[1] = _oriented(overlaps, mode.is_reverse)
