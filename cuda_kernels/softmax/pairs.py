"""The online softmax: a tile of keys at a time, with a query in each lane.

Single scores are in base 2, and so moderate that they need no running maximum. Double scores come
from raw coordinates, so that no row suffers from another. Weights and their sums over a tile have
the precision of the values. Sums over tiles are always double.

A job sums one part of the keys for a warp of queries, and leaves each query a *partial*. That has
the packets of the values, of the coordinates, and of the coordinates times the product of the probe
and the values; and last, the score whose weight is their unit.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from ..control import rolled
from ..jit import WARP, device
from ..views import PACKET, View, shared
from .jobs import lane
from .primitives import LOG2_E, add_scaled, exp2, packet, scalar_type, set_packet

#: A pass over the keys sums at most this many packets of columns, which bounds its shared memory.
MOST_PACKETS = 24
#: Blocks on a multiprocessor. So few leave a lane all the registers that it can address.
FEW_RESIDENT = 8
LOWEST = float(np.finfo(np.float64).min)

# Shared memory starts with one packet for each key of a tile, and goes on with the sums.
_TILE_BYTES = WARP * PACKET * 8


class Variant(NamedTuple):
    """What is compiled in, beside the precision of the weights."""

    #: Scores are products in either precision, or else from differences.
    is_single: bool
    by_differences: bool
    is_probed: bool
    #: Whether the values are yet to be brought near 1, by a `Scaling`.
    needs_scaling: bool = False

    @property
    def keys(self) -> int:
        """In a tile. A lane has a score or a weight in registers for each, and for probes, two."""
        return 32 if self.is_single and not self.is_probed else 16


class Operands(NamedTuple):
    """Each is (packets, entries, PACKET). Without probes, the last two have no packets."""

    queries: View
    keys: View
    #: The values, and then a column of ones.
    values: View
    probes: View
    #: The keys' own coordinates.
    coordinates: View


class Scaling(NamedTuple):
    #: (packets, PACKET): a power of two for each column of values.
    columns: View
    #: A factor on every weight.
    weights: float


class Task(NamedTuple):
    """What one lane sums, as entries of the operands."""

    query: int
    first: int
    last: int
    #: It ignores the keys from the one up to the other.
    barred: int
    resumed: int


class _Tile(NamedTuple):
    first: int
    #: Of its places, so many hold a key.
    filled: int
    size: int


def shared_bytes(packets: int) -> int:
    """For a partial of this many packets."""
    return _TILE_BYTES + 8 * min(packets, MOST_PACKETS) * PACKET * WARP


@device
def _fetch(source: View, tile: _Tile) -> Any:
    """The packet of this lane's key. The last key fills the tile up."""
    return packet(source[tile.first + min(lane(), tile.filled - 1)], 0)


@device
def _share(own: Any, source: View) -> View:
    """Put each lane's packet where all lanes can read it, in the dtype of its source."""
    packets = shared(source, (WARP, PACKET), 0)
    cuda.syncwarp()
    set_packet(packets[lane()], 0, own)
    cuda.syncwarp()
    return packets


@device
def _products(sums: Any, left: View, i: int, right: View, tile: _Tile) -> None:
    """The dot products of one entry on the left with a tile of those on the right."""
    for j in range(tile.size):
        sums[j] = 0
    for p in rolled(left.shape[0]):
        x, packets = packet(left[p, i], 0), _share(_fetch(right[p], tile), right)
        for j in range(tile.size):
            y = packet(packets[j], 0)
            sums[j] = sums[j] + x[0] * y[0] + x[1] * y[1] + x[2] * y[2] + x[3] * y[3]


@device
def _distances(sums: Any, left: View, i: int, right: View, tile: _Tile, gain: View) -> None:
    """Gaussian scores from differences, so that nothing cancels."""
    d = gain.shape[0]
    for j in range(tile.size):
        sums[j] = 0
    for p in rolled(left.shape[0]):
        packets = _share(_fetch(right[p], tile), right)
        for c in rolled(min(PACKET, d - p * PACKET)):
            x, factor = left[p, i, c], -0.5 * gain[p * PACKET + c]
            for j in range(tile.size):
                gap = packets[j, c] - x
                sums[j] += factor * gap * gap
        if p == d // PACKET:
            for j in range(tile.size):
                sums[j] += packets[j, d % PACKET]


@device
def _exclude(scores: Any, start: int, stop: int, tile: _Tile) -> None:
    """Take the weight from the places from `start` up to `stop`, and from those with no key."""
    low, high = min(max(start, 0), tile.size), min(max(stop, 0), tile.size)
    places = np.uint32(max((1 << high) - (1 << low), 0) | (1 << tile.size) - (1 << tile.filled))
    if places:
        for j in range(tile.size):
            if places >> j & 1:
                scores[j] = -math.inf


@device
def _raise_top(scores: Any, top: float, sums: View, size: int) -> float:
    """The greatest score so far. The sums are in units of its weight."""
    peak = top
    for j in range(size):
        peak = max(peak, scores[j])
    if peak > top:
        shrink = math.exp(top - peak)
        for channel in rolled(sums.shape[0]):
            sums[channel] *= shrink
    return peak


@device
def _absorb(sums: View, factor: float, weights: Any, packets: View, size: int) -> None:
    """Add a tile's weighted packets to the first packet of the sums."""
    zero = scalar_type(packets)(0)
    total = zero, zero, zero, zero
    for j in range(size):
        total = add_scaled(total, weights[j], packet(packets[j], 0))
    for c in range(PACKET):
        sums[c] += factor * total[c]


@device
def start_pass(partial: View, start: int) -> View:
    """Zeros in shared memory, for as many of a partial's packets from `start` on as fit."""
    channels = min(MOST_PACKETS * PACKET, partial.shape[0] - 1 - start * PACKET)
    sums = shared(np.float64, (channels, WARP), _TILE_BYTES).T[lane()]
    for channel in rolled(channels):
        sums[channel] = 0.0
    return sums


@device
def finish_pass(partial: View, start: int, sums: View, top: float) -> None:
    for channel in rolled(sums.shape[0]):
        partial[start * PACKET + channel] = sums[channel]
    partial[partial.shape[0] - 1] = top


@device
def add_keys(
    variant: Any,
    operands: Operands,
    gain: View,
    scaling: Scaling,
    task: Task,
    start: int,
    sums: View,
    top: float,
) -> float:
    """Add a task's keys to the sums of a pass, and return their `top`. Single scores keep it."""
    size, stop = variant.keys, start + sums.shape[0] // PACKET
    valued, axes = operands.values.shape[0], operands.coordinates.shape[0] * variant.is_probed
    real = scalar_type(operands.values)
    logs = cuda.local.array(variant.keys, scalar_type(operands.keys))
    weights, tilts = cuda.local.array(variant.keys, real), cuda.local.array(variant.keys, real)
    for first in rolled(task.first, task.last, size):
        tile = _Tile(first, min(size, task.last - first), size)
        if variant.by_differences:
            _distances(logs, operands.queries, task.query, operands.keys, tile, gain)
        else:
            _products(logs, operands.queries, task.query, operands.keys, tile)
        _exclude(logs, task.barred - first, task.resumed - first, tile)

        if not variant.is_single:
            top = _raise_top(logs, top, sums, size)
        for j in range(size):
            log = real(logs[j]) if variant.is_single else real(LOG2_E * (logs[j] - top))
            weights[j] = exp2(log)

        for p in rolled(start, stop):
            if variant.is_probed and p == max(start, valued + axes):
                _products(tilts, operands.probes, task.query, operands.values, tile)
                for j in range(size):
                    weights[j] *= tilts[j]
            axis = p - valued - (axes if p >= valued + axes else 0)
            is_value = not axes or axis < 0
            own = _fetch(operands.values[p] if is_value else operands.coordinates[axis], tile)
            if variant.needs_scaling and is_value:
                x = packet(scaling.columns[p], 0)
                own = x[0] * own[0], x[1] * own[1], x[2] * own[2], x[3] * own[3]
            packets = _share(own, operands.values)
            _absorb(sums[(p - start) * PACKET :], scaling.weights, weights, packets, size)
    return top


@device
def _merged(partials: View, channel: int) -> float:
    total = 0.0
    for part in rolled(partials.shape[0]):
        total += partials[part, partials.shape[1] - 1] * partials[part, channel]
    return total


@device
def normalize(partials: View, dv: int) -> tuple[float, float]:
    """Turn the last channel of one query's partials into factors, for `mean`.

    Return the inverse of their total weight, and `lse`.
    """
    factors, top = partials.T[partials.shape[1] - 1], LOWEST
    for part in rolled(factors.shape[0]):
        top = max(top, factors[part])
    for part in rolled(factors.shape[0]):
        factors[part] = math.exp(factors[part] - top)
    total = _merged(partials, dv)
    return 1 / total if total else 0.0, top + math.log(total)


@device
def mean(partials: View, inverse: float, column: int, dv: int, d: int) -> float:
    """One column of a query's output. Each group of columns starts a packet of the partials."""
    channel = column
    if column >= dv:
        channel += PACKET - dv % PACKET
    if column >= dv + d:
        channel += -d % PACKET
    return inverse * _merged(partials, channel)
