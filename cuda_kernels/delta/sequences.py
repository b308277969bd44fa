"""Sequences, and the pieces that they are cut into for blocks to work on.

Pieces have 2^shift tokens, counted from their sequence's start. Sequence n has the slots from
``(start >> shift) + n`` on. That leaves a few unused, but needs no sum over the sequences, and the
number of slots is known without reading the bounds.
"""

from typing import NamedTuple

from numba import cuda

from ..jit import device, kernel
from ..views import View

#: With this shift, each sequence is one piece.
WHOLE = 62
#: A chunk and a segment are pieces with these shifts.
CHUNK_SHIFT, SEGMENT_SHIFT = 4, 6


class Sequences(NamedTuple):
    #: Empty, or for packed sequences, their N + 1 bounds and then whether those are made up.
    bounds: View
    number: int
    #: T.
    length: int


class Piece(NamedTuple):
    sequence: int
    batch: int
    #: Tokens of that batch entry. An unused slot has ``start >= stop`` and an `offset`.
    start: int
    stop: int
    #: How many of the sequence's tokens come before it.
    offset: int
    is_last: bool
    #: Whether all results are to be NaN.
    is_invalid: bool


@device
def _bound(sequences: Sequences, n: int) -> int:
    return sequences.bounds[n] if sequences.bounds.shape[0] else n * sequences.length


@device
def _length_of(sequences: Sequences, n: int) -> int:
    return _bound(sequences, n + 1) - _bound(sequences, n)


@device
def pieces_in(sequences: Sequences, n: int, shift: int) -> int:
    return (_length_of(sequences, n) + (1 << shift) - 1) >> shift


@device
def slot_of(sequences: Sequences, n: int, offset: int, shift: int) -> int:
    """That of the piece which has the token at this offset in sequence n."""
    return (_bound(sequences, n) >> shift) + n + (offset >> shift)


@device
def piece_at(sequences: Sequences, slot: int, shift: int) -> Piece:
    n, after = (slot, slot) if shift == WHOLE else (0, sequences.number)
    while after - n > 1:
        middle = (n + after) >> 1
        n, after = (middle, after) if slot_of(sequences, middle, 0, shift) <= slot else (n, middle)
    offset = (slot - slot_of(sequences, n, 0, shift)) << shift
    left, is_packed = _length_of(sequences, n) - offset, sequences.bounds.shape[0] > 0
    start = offset + (sequences.bounds[n] if is_packed else 0)
    return Piece(
        n,
        0 if is_packed else n,
        start,
        start + min(left, 1 << shift),
        offset,
        left <= 1 << shift and (left > 0 or offset == 0),
        is_packed and sequences.bounds[sequences.number + 1] != 0,
    )


@device
def chunks_in(piece: Piece) -> int:
    return (piece.stop - piece.start + (1 << CHUNK_SHIFT) - 1) >> CHUNK_SHIFT


@device
def _clear_from(first: int, rows: View) -> None:
    for t in range(first + cuda.blockIdx.x, rows.shape[0], cuda.gridDim.x):
        for i in range(cuda.threadIdx.x, rows.shape[1], cuda.blockDim.x):
            rows[t, i] = 0


@kernel(threads=1024)
def clear_padding(sequences: Sequences, rows: View) -> None:
    """Zero the tokens' rows that come after the last sequence."""
    _clear_from(sequences.bounds[sequences.number], rows)


@kernel(threads=1024)
def secure_bounds(given: View, least_end: int, length: int, bounds: View, rows: View) -> None:
    """Make `Sequences.bounds`. Bad ones give all tokens to the first sequence.

    It also does the work of `clear_padding`, which saves a step of decoding a launch.
    """
    last = given.shape[0] - 1
    is_bad = given[0] != 0 or given[last] < least_end or given[last] > length
    if not is_bad:
        _clear_from(given[last], rows)
    if cuda.blockIdx.x:
        return
    for n in range(cuda.threadIdx.x, last, cuda.blockDim.x):
        is_bad |= given[n + 1] < given[n]
    is_bad = cuda.syncthreads_or(int(is_bad)) != 0
    for n in range(cuda.threadIdx.x, last + 1, cuda.blockDim.x):
        bounds[n] = min(n, 1) * length if is_bad else given[n]
    if cuda.threadIdx.x == 0:
        bounds[last + 1] = is_bad
