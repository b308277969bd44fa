"""Choosing the method, and cutting a problem into blocks that fill the card."""

import math
from typing import Any, NamedTuple

import cupy

from ..._cuda.delta import chunk, recurrent
from ..._cuda.delta.mode import Mode
from ..._cuda.delta.sequences import WHOLE, Sequences
from ..._cuda.jit import Static, card
from ..._cuda.tiles import TILE

# Below this mean length, building a chunk's factors costs more than taking its tokens one by one.
_SHORTEST_CHUNKED = 5
# A sequence in pieces is taken twice, once with more columns, so they must be at least this many.
_FEWEST_PIECES = 3
# A piece has at least 2 to this power of tokens, to outweigh the loading of its state.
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
    fitting = max(1, _RECURRENT_BYTES // (mode.tile_bytes * (1 + mode.compensates)))
    return max(fitting, -(-tiles_in(d) // recurrent.WARPS))


def chunk_slabs(d: int) -> int:
    """An even number, so that fewer kernels are compiled."""
    return tiles_in(d) + tiles_in(d) % 2


def segment_shift(d: int) -> int:
    """The backward pass keeps a state for every 2^shift tokens, which is d/2 or more."""
    return max(6, (d - 1).bit_length() - 1)


def scan_bytes(exact: Mode, d: int) -> int:
    return 2 * tiles_in(d) * exact.tile_bytes


def piece_shift(exact: Mode, shape: tuple[int, ...], tokens: int, longest: int) -> int:
    """`WHOLE`, unless whole sequences would leave most of the card idle.

    `exact` is the mode in double precision, and `shape` that of the states.
    """
    sequences, heads, d, dv = shape
    room = card().multiprocessors // (heads * -(-tiles_in(dv) // chunk.WARPS))
    if room < _FEWEST_PIECES * sequences or scan_bytes(exact, d) > card().shared_bytes:
        return WHOLE
    size = max(-(-tokens // room), math.isqrt(longest * _SCAN_STEP_TOKENS))
    shift = max((size - 1).bit_length(), _LEAST_PIECE_SHIFT, segment_shift(d))
    return shift if longest > (_FEWEST_PIECES - 1) << shift else WHOLE


def column_tiles(states: int, dv: int) -> int:
    """For each block: as many as it has warps, or fewer if that brings idle multiprocessors in."""
    tiles = tiles_in(dv)
    parts = max(-(-tiles // chunk.WARPS), min(tiles, card().multiprocessors // states))
    return -(-tiles // parts)


class Rooms(NamedTuple):
    """Scratch space for the warps of a kernel that loops over its jobs."""

    #: How many warps of a block have a room.
    warps: int
    blocks: int
    shared_bytes: int
    #: For `workspace`.
    argument: Any

    @classmethod
    def of(cls, size: int, wanted: int, jobs: int, is_job_per_warp: bool) -> "Rooms":
        """Rooms of `size` bytes, for up to so many warps a block."""
        fitting = card().shared_bytes // size
        is_shared = fitting >= min(wanted, _FEWEST_SHARING)
        warps = min(wanted, fitting) if is_shared else wanted
        blocks = -(-jobs // warps) if is_job_per_warp else jobs
        if is_shared:
            return cls(warps, min(blocks, 2**31 - 1), warps * size, Static(None))
        blocks = min(blocks, card().multiprocessors)
        return cls(warps, blocks, 0, cupy.empty((blocks, warps * size), cupy.uint8))
