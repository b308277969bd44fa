"""What is compiled into the delta kernels, and the sizes that follow from it."""

import enum
from typing import NamedTuple

from ..tiles import TILE

#: The backward pass records a state for each segment of this many chunks.
SEGMENT = 4
# A state of this size takes 64 of a warp's registers.
_SMALL_STATE_BYTES = 8 * 1024
# Building a chunk's factors takes about four times as long as applying them.
_FEWEST_PRODUCERS = 4


class Turn(enum.IntEnum):
    """The kind of angle that a problem has."""

    NONE = 0
    PHASE = 1
    ROTATION = 2


class Mode(NamedTuple):
    #: That of the tiles.
    precision: str
    is_complex: bool
    #: How many tiles of channels a warp's part of the state has.
    slabs: int = 1
    #: How many tokens are read at a time: a chunk, or one.
    tokens: int = TILE
    #: Whether the state carries its rounding errors along, as Kahan's sum does.
    compensates: bool = False
    #: Whether the state is a cotangent, which goes from the last token to the first.
    is_reverse: bool = False
    #: Whether a pass leaves a record for the gradients.
    records: bool = False
    turn: Turn = Turn.NONE
    #: Whether all channels have the same decay, and whether there may be an erase key. Only half
    #: precision gains enough from these to be compiled for each case.
    has_head_decay: bool = False
    may_erase: bool = True

    @property
    def is_half(self) -> bool:
        return self.precision == "half"

    @property
    def is_real_half(self) -> bool:
        return self.is_half and not self.is_complex

    @property
    def has_phase(self) -> bool:
        return self.turn == Turn.PHASE

    @property
    def has_rotation(self) -> bool:
        return self.turn == Turn.ROTATION

    @property
    def row_bytes(self) -> int:
        """Of a real row or column."""
        return TILE * (8 if self.precision == "double" else 4)

    @property
    def tile_bytes(self) -> int:
        return TILE * self.row_bytes * (1 + self.is_complex)

    @property
    def rounded_bytes(self) -> int:
        return self.tile_bytes // (1 + self.is_half)

    @property
    def error_bytes(self) -> int:
        """Of a tile's rounding errors."""
        return self.compensates * self.tile_bytes // (1 if self.precision == "double" else 2)

    @property
    def has_large_state(self) -> bool:
        """Whether it leaves few registers. Any but real half precision has more to hold."""
        limit = _SMALL_STATE_BYTES >> (not self.is_real_half)
        return self.slabs * self.tile_bytes > limit

    @property
    def warps(self) -> int:
        """The most in a block of the chunk method. They get 255 or 168 registers."""
        return 12 if self.is_real_half and not self.has_large_state else 8

    @property
    def consumers(self) -> int:
        """The most of those that hold a part of the state."""
        return self.warps - _FEWEST_PRODUCERS

    @property
    def held_chunks(self) -> int:
        """How many chunks' sums the gradient kernel has in registers: a segment's, or none."""
        return SEGMENT if self.is_real_half else 0

    @property
    def factor_bytes(self) -> int:
        """Of a chunk's `Factors`."""
        tiles = (3 + self.is_half) * self.slabs + 2
        return tiles * self.rounded_bytes + (2 * self.slabs + 1) * self.row_bytes

    @property
    def shrinkage(self) -> float:
        """Any float times this has a finite square."""
        return 2.0**-600 if self.precision == "double" else 2.0**-80
