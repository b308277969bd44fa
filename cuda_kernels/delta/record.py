"""What the two passes of the chunk method leave for `gradients`."""

from typing import NamedTuple

from ..jit import device
from ..tiles import TILE, Stack, rounded, stack, zeros
from ..views import View
from .mode import Mode


class Record(NamedTuple):
    """Of one pass, as rounded tiles."""

    #: (slots, heads, tiles, bytes): the state on entering each segment of 2^shift tokens.
    states: View
    shift: int
    #: (slots, heads, tiles, bytes), by chunk: U, or in reverse the cotangents of βV and of O.
    columns: View
    #: (B, T, heads, 2): `norms_at`.
    norms: View


@device
def saved_in(mode: Mode, memory: View) -> Stack:
    """The tiles in one entry of a `Record`."""
    return stack(memory, rounded(zeros(mode, TILE, TILE)))
