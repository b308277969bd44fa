"""The decay between any two tokens of a chunk, as a product of two factors of at most 1.

Halve the chunk again and again. Tokens s < t part at one cut, where s is in the earlier block and t
in the later, and the decay from s to t is that from s to the cut times that from the cut to t. So
all pairs that part at one size of block are one matrix product, and nothing is ever divided.
"""

from typing import NamedTuple

from ..control import unrolled
from ..jit import device
from ..tiles import TILE, Tile, column_numbers, exp, expm1, partners, real_zeros, row_numbers, where
from .mode import Mode
from .state import WEAK

#: Blocks have 1, 2, 4 and 8 tokens.
LEVELS = 4


class Decays(NamedTuple):
    """For each token and channel, products of the decays in the token's block."""

    #: Up to the token, with its own.
    before: Tile
    after: Tile
    #: Both.
    total: Tile


@device
def single_tokens(mode: Mode, log_decay: Tile) -> Decays:
    """Near 1, the quick exponential errs by up to 2 units, which 16 factors would add up."""
    decay = exp(log_decay)
    if not mode.is_half:
        decay = where(log_decay > WEAK, 1 + expm1(log_decay), decay)
    return Decays(decay, real_zeros(mode, TILE, TILE) + 1, decay)


@device
def is_later(size: int) -> Tile:
    """Whether a token's block of this size is the later of two."""
    return (row_numbers() & size) > 0


@device
def doubled(decays: Decays, size: int) -> Decays:
    """From blocks of this size to those of twice the size."""
    other, later = partners(decays.total, size), is_later(size)
    return Decays(
        where(later, decays.before * other, decays.before),
        where(later, decays.after, decays.after * other),
        decays.total * other,
    )


@device
def whole_chunk(mode: Mode, log_decay: Tile) -> Decays:
    decays = single_tokens(mode, log_decay)
    for level in unrolled(LEVELS):
        decays = doubled(decays, 1 << level)
    return decays


@device
def parting(size: int) -> Tile:
    """The pairs (t, s) that part into two blocks of this size."""
    return is_later(size) & ((row_numbers() ^ column_numbers()) & -size == size)
