"""What is compiled into the delta kernels, and the sizes that follow from it."""

import enum
from typing import NamedTuple

from ..tiles import TILE

# What the building of factors leaves of a warp's registers, if they are real and in half precision.
_ROOM_BYTES = 8 * 1024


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

    @property
    def is_half(self) -> bool:
        return self.precision == "half"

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
    def parks(self) -> bool:
        """Whether the state must leave the registers while a chunk's factors are built."""
        room = _ROOM_BYTES >> self.is_complex + (not self.is_half)
        return self.slabs * self.tile_bytes > room

    @property
    def parked_bytes(self) -> int:
        """For a warp of the chunk method, which never has the errors in its registers."""
        return self.slabs * (self.parks * self.tile_bytes + self.error_bytes)

    @property
    def factor_bytes(self) -> int:
        """Of a chunk's `Factors`, apart from the values."""
        tiles = (3 + self.is_half) * self.slabs + 2
        return tiles * self.rounded_bytes + 2 * self.slabs * self.row_bytes

    @property
    def shrinkage(self) -> float:
        """Any float times this has a finite square."""
        return 2.0**-600 if self.precision == "double" else 2.0**-80
