"""What the two passes of the chunk method leave for `gradients`, by segment.

A pass that records takes whole segments, so a sequence may end with chunks that do nothing.
"""

from typing import NamedTuple

from ..jit import device
from ..tiles import TILE, Stack, real_zeros, rounded, stack, zeros
from ..views import View
from .mode import SEGMENT, Mode
from .tokens import Weights

_WEIGHTS = len(Weights._fields)


class Record(NamedTuple):
    #: (slots, heads, tiles of value columns, bytes): `Saved`.
    tiles: View
    #: (slots, heads, bytes): each chunk's `Weights`. They come from the forward pass.
    weights: View


class Saved(NamedTuple):
    """Rounded tiles, for one tile of value columns."""

    #: By slab: the state on entering the segment.
    state: Stack
    #: By chunk: U, or in reverse the cotangent of βV; and only in reverse, that of O.
    results: Stack
    given: Stack


def record_bytes(mode: Mode) -> tuple[int, int]:
    """The last axes of a `Record`."""
    tiles = mode.slabs + SEGMENT * (1 + mode.is_reverse)
    return tiles * mode.rounded_bytes, SEGMENT * _WEIGHTS * mode.row_bytes * (not mode.is_reverse)


@device
def saved_in(mode: Mode, memory: View) -> Saved:
    blank, results = rounded(zeros(mode, TILE, TILE)), memory[mode.slabs * mode.rounded_bytes :]
    given = results[SEGMENT * mode.rounded_bytes :]
    return Saved(stack(memory, blank), stack(results, blank), stack(given, blank))


@device
def _columns(mode: Mode, memory: View, i: int) -> Stack:
    return stack(memory[i * _WEIGHTS * mode.row_bytes :], real_zeros(mode, TILE, 1))


@device
def save_weights(mode: Mode, memory: View, i: int, weights: Weights) -> None:
    columns = _columns(mode, memory, i)
    columns[0], columns[1], columns[2], columns[3] = weights


@device
def saved_weights(mode: Mode, memory: View, i: int) -> Weights:
    columns = _columns(mode, memory, i)
    return Weights(columns[0], columns[1], columns[2], columns[3])
