"""What the two passes of the chunk method leave for `gradients`."""

from typing import NamedTuple

from ..jit import device
from ..tiles import TILE, Stack, read, rounded, stack, write, zeros
from ..views import View
from .mode import Mode
from .tokens import Norms


class Record(NamedTuple):
    """Of one pass, as rounded tiles."""

    #: (slots, heads, tiles, bytes): the state on entering each segment.
    states: View
    #: (slots, heads, tiles, bytes), by chunk: U, or in reverse the cotangents of βV and of O.
    columns: View
    #: (B, T, heads, 3): `Norms`.
    norms: View


@device
def saved_in(mode: Mode, memory: View) -> Stack:
    """The tiles in one entry of a `Record`."""
    return stack(memory, rounded(zeros(mode, TILE, TILE)))


@device
def save_norms(rows: View, norms: Norms) -> None:
    write(rows, norms.q)
    write(rows[:, 1:], norms.k)
    write(rows[:, 2:], norms.is_moderate)


@device
def saved_norms(mode: Mode, rows: View) -> Norms:
    return Norms(
        read(mode, rows, TILE, 1),
        read(mode, rows[:, 1:], TILE, 1),
        read(mode, rows[:, 2:], TILE, 1),
    )
