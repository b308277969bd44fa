"""Reading tokens into tiles. Past the last token or channel, tiles hold a step that does nothing.

The kernels keep X = S*, with a row for each value column, and conjugate the keys as they read them.
A step is then free of conjugates, and so is its derivative:

    X ← X λ;    u = β v − X e;    X ← X + u kᵀ;    o = X q
"""

import math
from typing import NamedTuple

from ..control import rolled, split, unrolled
from ..jit import device
from ..tiles import (
    TILE,
    Tile,
    column_numbers,
    conj,
    dot,
    everywhere,
    is_finite,
    like,
    ones_like,
    prefetch,
    read,
    real_zeros,
    row_numbers,
    row_sums,
    rsqrt,
    where,
    zeros,
)
from ..views import View, window
from .mode import Mode
from .sequences import Piece

#: The tiles of a row that are read at a time, so that their loads overlap.
LOADS = 4
# The range of a moderate row's squared norm.
_LEAST_SQUARE, _GREATEST_SQUARE = 2.0**-32, 2.0**32
# As in `sfda_numba._core.problems`, which the kernels can't import.
_LARGEST_LOG_DECAY = 2.0**-16


class Tokens(NamedTuple):
    """(B, T, heads, ·), with any control already applied. What is absent has no columns."""

    q: View
    k: View
    erase: View
    log_decay: View
    beta: View
    scale: float
    normalize: bool


class Head(NamedTuple):
    """Matrices with a row for each token."""

    q: View
    k: View
    erase: View
    log_decay: View
    beta: View
    scale: float
    normalize: bool
    is_invalid: bool


class Weights(NamedTuple):
    """Columns with an entry for each token."""

    #: What `normalize` multiplies the query and the key by.
    q: Tile
    k: Tile
    beta: Tile
    #: 1 if the sizes of both are then far from the limits of float32, and otherwise 0.
    is_moderate: Tile


class Slab(NamedTuple):
    """16 channels of some tokens, weighted, and with the keys conjugated."""

    q: Tile
    k: Tile
    erase: Tile
    log_decay: Tile


@device
def rows_of(array: View, piece: Piece, h: int) -> View:
    return window(array[piece.batch, :, h], piece.start, piece.stop - piece.start)


@device
def head_of(tokens: Tokens, piece: Piece, h: int) -> Head:
    shared = split(h, split(tokens.beta.shape[2], tokens.k.shape[2])[0])[0]
    return Head(
        rows_of(tokens.q, piece, shared),
        rows_of(tokens.k, piece, shared),
        rows_of(tokens.erase, piece, h),
        rows_of(tokens.log_decay, piece, h),
        rows_of(tokens.beta, piece, h),
        tokens.scale,
        tokens.normalize,
        piece.is_invalid,
    )


@device
def has_erase(mode: Mode, head: Head) -> bool:
    return mode.may_erase and head.erase.shape[1] > 0


@device
def prefetch_chunk(mode: Mode, head: Head, v: View, t: int) -> None:
    """Start to fetch the chunk at token t."""
    prefetch(v[t:])
    prefetch(head.q[t:])
    prefetch(head.k[t:])
    prefetch(head.log_decay[t:])
    if mode.may_erase:
        prefetch(head.erase[t:])


@device
def squared_norms(mode: Mode, q: View, k: View, factor: float) -> tuple[Tile, Tile]:
    """Those of the queries and of the keys, once they are multiplied by the factor."""
    of_q = of_k = real_zeros(mode, mode.tokens, TILE)
    for first in rolled(0, k.shape[1], TILE * LOADS):
        for c in unrolled(LOADS):  # two slices, so that the second is a constant offset
            x = read(mode, q[:, first:][:, TILE * c :], mode.tokens, TILE) * factor
            y = read(mode, k[:, first:][:, TILE * c :], mode.tokens, TILE) * factor
            of_q, of_k = of_q + (x * conj(x)).real, of_k + (y * conj(y)).real
    return row_sums(of_q), row_sums(of_k)


@device
def chunk_squared_norms(mode: Mode, q: View, k: View) -> tuple[Tile, Tile]:
    """The same for a chunk. The tensor cores take real half precision with no unpacking."""
    if not mode.is_real_half:
        return squared_norms(mode, q, k, 1.0)
    of_q = of_k = zeros(mode, TILE, TILE)
    for c in unrolled(mode.slabs):
        x = read(mode, q[:, TILE * c :], TILE, TILE)
        y = read(mode, k[:, TILE * c :], TILE, TILE)
        of_q, of_k = dot(x, x, of_q), dot(y, y, of_k)
    is_own = row_numbers() == column_numbers()
    return row_sums(where(is_own, of_q.real, 0)), row_sums(where(is_own, of_k.real, 0))


@device
def weights_at(mode: Mode, head: Head, t: int, squares: tuple[Tile, Tile]) -> Weights:
    """From the tokens' `squared_norms`."""
    (q_squares, k_squares), beta = squares, read(mode, head.beta[t:], mode.tokens, 1)
    q = k = ones_like(k_squares)
    if head.normalize:
        q, k = rsqrt(q_squares + 1e-6), rsqrt(k_squares + 1e-6)
        if not everywhere(is_finite(q_squares + k_squares)):
            small = mode.shrinkage
            small_q, small_k = squared_norms(mode, head.q[t:], head.k[t:], small)
            q = where(is_finite(q_squares), q, small * rsqrt(small_q))
            k = where(is_finite(k_squares), k, small * rsqrt(small_k))
    q_squares, k_squares = q_squares * q * q * head.scale * head.scale, k_squares * k * k
    is_large = (q_squares > _LEAST_SQUARE) & (k_squares > _LEAST_SQUARE)
    is_moderate = is_large & (q_squares + k_squares < _GREATEST_SQUARE)
    beta += math.nan if head.is_invalid else 0.0
    return Weights(q, k, beta, where(is_moderate, ones_like(k), 0))


@device
def valid(log_decay: Tile) -> Tile:
    """Positive entries as 0 if rounding explains them, and else as NaN, which gets reported."""
    return where(log_decay > _LARGEST_LOG_DECAY, math.nan, where(log_decay > 0, 0, log_decay))


@device
def mostly_valid(log_decay: Tile) -> Tile:
    """The same for a whole tile, where a vote takes a third of the instructions."""
    return log_decay.real if everywhere(log_decay <= 0) else valid(log_decay)


@device
def head_decay_at(mode: Mode, head: Head, t: int) -> Tile:
    """The log decays as a column, if the mode `has_head_decay`."""
    return valid(read(mode, head.log_decay[t:], mode.tokens, 1))


@device
def read_slab(mode: Mode, head: Head, t: int, c: int) -> Slab:
    """The channels from c on, as they lie in memory."""
    return Slab(
        read(mode, head.q[t:, c:], mode.tokens, TILE),
        read(mode, head.k[t:, c:], mode.tokens, TILE),
        read(mode, head.erase[t:, c:], mode.tokens, TILE),
        read(mode, head.log_decay[t:, c:], mode.tokens, TILE),
    )


@device
def weighted(mode: Mode, head: Head, x: Slab, weights: Weights) -> Slab:
    """Its log decays have yet to be made `valid`."""
    k = like(mode, x.k * weights.k)
    erase = like(mode, x.erase) if has_erase(mode, head) else k * weights.beta
    return Slab(like(mode, x.q * (weights.q * head.scale)), conj(k), erase, x.log_decay)
