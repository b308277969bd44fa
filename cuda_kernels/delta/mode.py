"""What is compiled into the delta kernels, and the sizes that follow from it."""

import enum
from typing import NamedTuple

from ..tiles import TILE

# What a warp has of registers for tiles, and how many tiles it takes to build a chunk's factors.
_REGISTER_BYTES = 22 * 1024
_BUILDING_TILES = 13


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
    def state_bytes(self) -> int:
        """Of a warp's part, with any errors."""
        errors = self.tile_bytes // (1 if self.precision == "double" else 2)
        return self.slabs * (self.tile_bytes + self.compensates * errors)

    @property
    def parks(self) -> bool:
        """Whether that part must make way while a chunk's factors are built."""
        return self.state_bytes + _BUILDING_TILES * self.tile_bytes > _REGISTER_BYTES

    @property
    def factor_bytes(self) -> int:
        """Of a chunk's `Factors`, apart from the values."""
        return (3 * self.slabs + 2) * self.rounded_bytes + 2 * self.slabs * self.row_bytes

    @property
    def shrinkage(self) -> float:
        """Any float times this has a finite square."""
        return 2.0**-600 if self.precision == "double" else 2.0**-80
