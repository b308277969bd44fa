"""Reading tokens into tiles. Past the last token or channel, tiles hold a step that does nothing.

The kernels keep X = S*, with a row for each value column, and conjugate the keys as they read them.
A step is then free of conjugates, and so is its derivative:

    X ← X λ;    u = β v − X e;    X ← X + u kᵀ;    o = X q
"""

import math
from typing import NamedTuple

from ..control import split, unrolled
from ..jit import device
from ..tiles import (
    TILE,
    Tile,
    conj,
    everywhere,
    is_finite,
    like,
    prefetch,
    read,
    real_zeros,
    row_sums,
    sqrt,
    where,
)
from ..views import View
from .mode import Mode
from .sequences import Piece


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
    is_spoilt: bool


class Weights(NamedTuple):
    """A factor for each token."""

    q: Tile
    k: Tile
    beta: Tile


class Slab(NamedTuple):
    """16 channels of some tokens, weighted, and with the keys conjugated."""

    q: Tile
    k: Tile
    erase: Tile
    log_decay: Tile


@device
def rows_of(array: View, piece: Piece, h: int) -> View:
    return array[piece.batch, piece.start : piece.stop, h]


@device
def head_of(tokens: Tokens, piece: Piece, h: int) -> Head:
    shared = split(h, split(tokens.beta.shape[2], tokens.k.shape[2])[0])[0]
    return Head(
        rows_of(tokens.q, piece, shared),
        rows_of(tokens.k, piece, shared),
        rows_of(tokens.erase, piece, h),
        rows_of(tokens.log_decay, piece, h),
        rows_of(tokens.beta, piece, h),
        piece.is_spoilt,
    )


@device
def expect(head: Head, v: View, t: int) -> None:
    """Start to fetch the chunk at token t."""
    prefetch(v[t:])
    prefetch(head.q[t:])
    prefetch(head.k[t:])
    prefetch(head.erase[t:])
    prefetch(head.log_decay[t:])


@device
def _squares(mode: Mode, rows: View, factor: float) -> Tile:
    total = real_zeros(mode, mode.tokens, TILE)
    for first in range(0, rows.shape[1], TILE * mode.slabs):
        for c in unrolled(mode.slabs):  # so that the loads overlap
            x = read(mode, rows[:, first + TILE * c :], mode.tokens, TILE) * factor
            total += (x * conj(x)).real
    return row_sums(total)


@device
def inverse_norms(mode: Mode, rows: View) -> Tile:
    squares = _squares(mode, rows, 1.0)
    result = 1 / sqrt(squares + 1e-6)
    if everywhere(is_finite(squares)):
        return result
    small = mode.shrinkage
    return where(is_finite(squares), result, small / sqrt(_squares(mode, rows, small)))


@device
def norms_at(mode: Mode, tokens: Tokens, head: Head, t: int) -> tuple[Tile, Tile]:
    """What `normalize` multiplies the queries and the keys by."""
    if tokens.normalize:
        return inverse_norms(mode, head.q[t:]), inverse_norms(mode, head.k[t:])
    ones = real_zeros(mode, mode.tokens, 1) + 1
    return ones, ones


@device
def weights_at(mode: Mode, head: Head, t: int, norms: tuple[Tile, Tile]) -> Weights:
    beta = read(mode, head.beta[t:], mode.tokens, 1)
    return Weights(norms[0], norms[1], beta + (math.nan if head.is_spoilt else 0.0))


@device
def slab_at(mode: Mode, tokens: Tokens, head: Head, weights: Weights, t: int, c: int) -> Slab:
    """A positive log decay becomes NaN, which reaches the results and so gets it reported."""
    q = read(mode, head.q[t:, c:], mode.tokens, TILE)
    k = read(mode, head.k[t:, c:], mode.tokens, TILE)
    log_decay = read(mode, head.log_decay[t:, c:], mode.tokens, TILE)
    k = like(mode, k * weights.k)
    if head.erase.shape[1]:
        erase = like(mode, read(mode, head.erase[t:, c:], mode.tokens, TILE))
    else:
        erase = k * weights.beta
    q = like(mode, q * weights.q * tokens.scale)
    return Slab(q, conj(k), erase, where(log_decay > 0, math.nan, log_decay))
