"""The decay between any two tokens of a chunk, as a product of two factors of at most 1.

Halve the chunk again and again. Tokens s < t part at one cut, where s is in the earlier block and t
in the later, and the decay from s to t is that from s to the cut times that from the cut to t. So
all pairs that part at one size of block are one matrix product, and nothing is ever divided.

Two common cases need one product in all. A decay for each head is a factor on each pair. A mild one
is the decay from the chunk's start to t, over that to s, and the quotient stays in range.
"""

from typing import NamedTuple

from ..control import unrolled
from ..jit import device
from ..tiles import Tile, column_numbers, exp, expm1, ones_like, partners, row_numbers, where
from .mode import Mode
from .state import WEAK

#: Blocks have 1, 2, 4 and 8 tokens.
LEVELS = 4
#: A decay is mild down to this. Times a moderate row, it still has 24 bits in float32's range.
MILD = 2.0**-80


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
    return Decays(decay, ones_like(decay), decay)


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
def fully_doubled(decays: Decays) -> Decays:
    for level in unrolled(LEVELS):
        decays = doubled(decays, 1 << level)
    return decays


@device
def whole_chunk(mode: Mode, log_decay: Tile) -> Decays:
    return fully_doubled(single_tokens(mode, log_decay))


@device
def running_products(factors: Tile) -> Tile:
    """Down the rows."""
    return fully_doubled(Decays(factors, factors, factors)).before


@device
def between_tokens(mode: Mode, log_decay: Tile) -> Tile:
    """For a column of a head's log decays, the decay from s to t at (t, s), where s ≤ t."""
    return whole_chunk(mode, where(row_numbers() > column_numbers(), log_decay, 0)).before


@device
def parting(size: int) -> Tile:
    """The pairs (t, s) that part into two blocks of this size."""
    return is_later(size) & ((row_numbers() ^ column_numbers()) & -size == size)
