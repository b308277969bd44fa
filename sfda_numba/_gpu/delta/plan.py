"""Choosing the method, and cutting a problem into blocks that fill the card."""

import math
from typing import Any

from ..._cuda.delta import recurrent
from ..._cuda.delta.mode import Mode
from ..._cuda.delta.sequences import WHOLE, Sequences
from ..._cuda.jit import Kernel, Static, card
from ..._cuda.tiles import TILE
from ..arrays import xp

# Below this mean length, building a chunk's factors costs more than taking its tokens one by one.
_SHORTEST_CHUNKED = 5
# A sequence in pieces is taken twice, once with more columns, so they must be at least this many.
_FEWEST_PIECES = 3
# A piece has at least 2 to this power of tokens, to outweigh the loading of its state. It is
# then made of whole segments.
_LEAST_PIECE_SHIFT = 8
# A step of the scan over the pieces takes about as long as this many tokens of one.
_SCAN_STEP_TOKENS = 16
# With room for fewer warps than this in shared memory, a block works in global memory instead.
_FEWEST_SHARING = 2
# The recurrent kernel has about this many bytes of a state in a warp's registers.
_RECURRENT_BYTES = 4096


def tiles_in(size: int) -> int:
    return -(-size // TILE)


def slots(sequences: Sequences, batch: int, shift: int) -> int:
    """How many there are for pieces of 2^shift tokens."""
    return (batch * sequences.length >> shift) + sequences.number


def is_recurrent(method: str, tokens: int, sequences: int) -> bool:
    return method == "recurrent" or (method == "auto" and tokens < _SHORTEST_CHUNKED * sequences)


def recurrent_slabs(mode: Mode, d: int) -> int:
    """For each warp."""
    fitting = max(1, _RECURRENT_BYTES // (mode.tile_bytes + mode.error_bytes))
    return max(fitting, -(-tiles_in(d) // recurrent.WARPS))


def chunk_slabs(d: int) -> int:
    """An even number, so that fewer kernels are compiled."""
    return tiles_in(d) + tiles_in(d) % 2


def scan_bytes(exact: Mode, d: int) -> int:
    return 2 * tiles_in(d) * exact.tile_bytes


def piece_shift(mode: Mode, shape: tuple[int, ...], tokens: int, longest: int) -> int:
    """`WHOLE`, unless whole sequences, with states of this shape, would leave the card idle."""
    (sequences, heads, d, dv), exact = shape, Mode("double", mode.is_complex)
    room = card().multiprocessors // (heads * -(-tiles_in(dv) // mode.consumers))
    if room < _FEWEST_PIECES * sequences or scan_bytes(exact, d) > card().shared_bytes:
        return WHOLE
    size = max(-(-tokens // room), math.isqrt(longest * _SCAN_STEP_TOKENS))
    shift = max((size - 1).bit_length(), _LEAST_PIECE_SHIFT)
    return shift if longest > (_FEWEST_PIECES - 1) << shift else WHOLE


def consumers(mode: Mode, states: int, dv: int) -> int:
    """For each block: as many as it can have, or fewer if that brings idle multiprocessors in."""
    tiles = tiles_in(dv)
    parts = max(-(-tiles // mode.consumers), min(tiles, card().multiprocessors // states))
    return -(-tiles // parts)


def sharing_warps(size: int, wanted: int, common: int = 0) -> int:
    """How many warps of a block get `size` bytes of scratch space each, beside `common` bytes."""
    fitting = (card().shared_bytes - common) // size
    return min(wanted, fitting) if fitting >= _FEWEST_SHARING else wanted


def launch_with_rooms(
    kernel: Kernel, blocks: int, threads: int, size: int, *arguments: Any
) -> None:
    """Give each block `size` bytes as its `workspace`, and pass that and the first block's number.

    If shared memory is too small, the blocks go in waves that reuse some global memory.
    """
    if size <= card().shared_bytes:
        return kernel[blocks, threads, size](*arguments, Static(None), 0)
    wave = min(blocks, card().multiprocessors)
    rooms = xp.empty((wave, size), xp.uint8)
    for first in range(0, blocks, max(wave, 1)):
        kernel[min(wave, blocks - first), threads](*arguments, rooms, first)
    return None
