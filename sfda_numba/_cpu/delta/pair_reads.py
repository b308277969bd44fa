"""Reading the state by pair products, for outputs in bfloat16. They take half the instructions.

Each rounding to bfloat16 costs a relative RMS error of 0.0017, and the budget of 0.003 allows three
independent ones. The output's own is the first, and the state's, as a query reads it, the second.
The third is the query's, unless it is a multiple of the caller's bfloat16 row, which needs none. In
that case it goes to the erase key's read, whose error stays in the state: there it amounts to
β|k|² / (2 − β|k|²) roundings. The writes would take up to two more, so they stay in float32.
"""

import enum

from ..runtime.jit import inline, single_step
from ..simd import View, clip, lanes, pair_fma, paired, significand, span, spans, zeros
from .workspace import CHUNK, PANEL, ROWS, Factors, Pairs, Tokens

# β|k|² = 1, with room for rounding.
_LARGEST_ERASURE = 1.001


class Readers(enum.IntEnum):
    """Those that may use pair products."""

    NONE = enum.auto()
    QUERIES = enum.auto()
    #: The queries and erase keys are multiples of the caller's bfloat16 rows.
    ALL = enum.auto()


@inline
def first_paired(allowed: int, largest_erasure: float) -> int:
    """The first row of the readers to use pair products, given β|k|² in the earlier chunks.

    This chunk's own isn't asked, as a later token would then change an earlier output.
    """
    if allowed == Readers.ALL and 0 <= largest_erasure <= _LARGEST_ERASURE:
        return 0
    return 2 * CHUNK if allowed == Readers.NONE else CHUNK


@inline
def largest_erasure(factors: Factors, count: int, earlier: float) -> float:
    """The greatest β|k|² so far, after `factors.by_head`."""
    for t in range(count):
        earlier = max(earlier, abs(factors.overlaps[t, t]))
    return earlier


@single_step
def find_multiples(
    multiples: View, tokens: Tokens, factors: Factors, allowed: int, normalize: bool
) -> None:
    """What to divide each reader by, to leave the caller's row times a power of two."""
    every, of_queries = span(0, CHUNK), span(CHUNK, CHUNK)
    multiples[every] = multiples[of_queries] = 1.0
    if allowed != Readers.ALL:
        return
    for t in range(CHUNK):
        multiples[t] = tokens.beta[t, 0]
    if normalize:
        multiples[every] *= tokens.inverse_norms[1, every]
        multiples[of_queries] = tokens.inverse_norms[0, every]
    multiples[every] = significand(factors.reader_decays[every] * multiples[every])
    multiples[of_queries] = significand(factors.reader_decays[every] * multiples[of_queries])


@single_step
def round_readers(readers: View, pairs: Pairs, first: int) -> None:
    """Pair channel i with channel i + d / 2, in the rows from `first` on."""
    half = readers.shape[1] // 2
    for t in range(first, readers.shape[0]):
        low, high, inverse = readers[t, :half], readers[t, half:], 1 / pairs.multiples[t]
        for c in spans(half, lanes(readers, 1)):
            pairs.readers[t, c] = paired(
                inverse * low[clip(c, half)], inverse * high[clip(c, half)]
            )


@single_step
def read_state(panel: View, pairs: Pairs, first: int, reads: View) -> None:
    """`chunk.read_state`, for the readers from `first` on."""
    columns, half = span(0, lanes(panel, PANEL)), panel.shape[0] // 2
    for start in range(first, 2 * CHUNK, ROWS):
        rows = span(start, ROWS)
        total = zeros(panel, (rows, columns))
        for i in range(half):
            state = paired(panel[i, columns], panel[half + i, columns])
            total = pair_fma(pairs.readers[rows, i, None], state, total)
        reads[rows, columns] = pairs.multiples[rows, None] * total
