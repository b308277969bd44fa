"""A block of a convolution's channels, with the channels in the lanes."""

from typing import Any, NamedTuple

import numpy as np

from ..primitives.packing import gather_any
from ..runtime.jit import inline, step
from ..runtime.scratch import aligned
from ..simd import Span, Tile, View, fma, spans, transposed_tile

# The side of the tiles in which taps are transposed. It is the usual width of a convolution.
_SIDE = 4


class Filters(NamedTuple):
    taps: View  # (width, channels)
    bias: View  # (1, channels)
    #: (channels, width): the taps in the caller's order, on their way to being transposed.
    by_channel: View
    #: The memory of `by_channel` as one row, as rows that short are slow to copy.
    flat: View


def new_filters(dtype: np.dtype[Any], width: int, channels: int) -> Filters:
    by_channel = aligned(dtype, channels, width)
    taps, bias = aligned(dtype, width, channels), aligned(dtype, 1, channels)
    return Filters(taps, bias, by_channel, by_channel.reshape(1, -1))


@step
def transpose_taps(by_channel: View, target: View) -> None:
    """``target = by_channel.T``, for a matrix with few columns."""
    channels, width = by_channel.shape
    whole = width // _SIDE * _SIDE
    for j in spans(whole, _SIDE):
        for c in spans(channels, _SIDE):
            target[j, c] = transposed_tile(by_channel[c, j])
    for tap in range(whole, width):
        for channel in range(channels):
            target[tap, channel] = by_channel[channel, tap]


@step
def load_filters(weight: View, bias: View, channels: slice, filters: Filters) -> None:
    """Pack these channels of a weight and a bias, each of which is flattened to one row."""
    width = filters.taps.shape[0]
    gather_any(weight[:, channels.start * width : channels.stop * width], filters.flat)
    transpose_taps(filters.by_channel, filters.taps)
    gather_any(bias[:, channels], filters.bias)


@inline
def filtered(filters: Filters, window: View, t: int, c: Span) -> Tile:
    """The bias, plus the taps' products with the rows of `window` from `t` on."""
    total = filters.bias[0, c]
    for j in range(filters.taps.shape[0]):
        total = fma(filters.taps[j, c], window[t + j, c], total)
    return total
