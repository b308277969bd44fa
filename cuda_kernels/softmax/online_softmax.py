"""The online softmax: a tile of keys at a time, with a query in each lane.

Single scores are in base 2, and so moderate that they need no running maximum. Double scores come
from raw coordinates, so that no row suffers from another. Weights and their sums over a tile have
the precision of the values. Sums over tiles are always double.

A job sums one part of the keys for a warp of queries, and leaves each query a *partial*. That has
the weighted sums of the values, of the keys, and of the keys times dP = cotangent·values, in
packets; and last, the row maximum that the weights are relative to.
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
#: Blocks on a multiprocessor. With only this many, a thread may use all 255 registers.
FEW_RESIDENT = 8
LOWEST = float(np.finfo(np.float64).min)

# Shared memory starts with one packet for each key of a tile, and goes on with the sums.
_TILE_BYTES = WARP * PACKET * 8


class Variant(NamedTuple):
    """The kernel's compile-time options, other than the precision of the weights."""

    #: Scores are dot products in float32 or float64, or float64 squared distances.
    is_single: bool
    by_differences: bool
    has_cotangents: bool
    #: Whether the values are yet to be brought near 1, by a `Scaling`.
    needs_scaling: bool = False

    @property
    def keys(self) -> int:
        """The keys in a tile. Each takes a register for its weight, and one for any dP."""
        return 32 if self.is_single and not self.has_cotangents else 16


class Operands(NamedTuple):
    """Each is (packets, entries, PACKET). Without cotangents, the last two are empty."""

    queries: View
    keys: View
    #: The values, and then a column of ones.
    values: View
    cotangents: View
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
    #: The range of keys that is masked, by causality or as the query's own.
    skip_start: int
    skip_stop: int


class _Tile(NamedTuple):
    first: int
    #: Where the task's keys end, which may be within the tile.
    last: int
    size: int


def shared_bytes(packets: int) -> int:
    """The shared memory for a partial of `packets` packets."""
    return _TILE_BYTES + 8 * min(packets, MOST_PACKETS) * PACKET * WARP


@device
def _fetch(source: View, tile: _Tile) -> Any:
    """The packet of this lane's key. The last key is repeated to fill the tile.

    Each is fetched a step before it is used, as few warps are resident to hide the latency.
    """
    return packet(source[min(tile.first + lane(), tile.last - 1)], 0)


@device
def _fetch_columns(operands: Operands, number: int, axes: int, tile: _Tile) -> Any:
    """The values or the coordinates that a packet of the partial sums."""
    axis = number - operands.values.shape[0]
    if not axes or axis < 0:
        return _fetch(operands.values[number], tile)
    return _fetch(operands.coordinates[axis - axes if axis >= axes else axis], tile)


@device
def _to_shared(own: Any, source: View) -> View:
    """Put each lane's packet where all lanes can read it, in the dtype of its source."""
    packets = shared(source, (WARP, PACKET), 0)
    cuda.syncwarp()
    set_packet(packets[lane()], 0, own)
    cuda.syncwarp()
    return packets


@device
def _products(sums: Any, left: View, i: int, right: View, own: Any, tile: _Tile) -> None:
    """The dot products of one entry on the left with a tile of those on the right.

    `own` is this lane's first packet of those.
    """
    for j in range(tile.size):
        sums[j] = 0
    for p in rolled(left.shape[0]):
        x, packets = packet(left[p, i], 0), _to_shared(own, right)
        if p + 1 < left.shape[0]:
            own = _fetch(right[p + 1], tile)
        for j in range(tile.size):
            y = packet(packets[j], 0)
            sums[j] = sums[j] + x[0] * y[0] + x[1] * y[1] + x[2] * y[2] + x[3] * y[3]


@device
def _distances(
    sums: Any, left: View, i: int, right: View, own: Any, tile: _Tile, gain: View
) -> None:
    """Gaussian scores from differences, so that nothing cancels."""
    d = gain.shape[0]
    for j in range(tile.size):
        sums[j] = 0
    for p in rolled(left.shape[0]):
        packets = _to_shared(own, right)
        if p + 1 < left.shape[0]:
            own = _fetch(right[p + 1], tile)
        for c in rolled(min(PACKET, d - p * PACKET)):
            x, factor = left[p, i, c], -0.5 * gain[p * PACKET + c]
            for j in range(tile.size):
                gap = packets[j, c] - x
                sums[j] += factor * gap * gap
        if p == d // PACKET:
            for j in range(tile.size):
                sums[j] += packets[j, d % PACKET]


@device
def _mask(scores: Any, start: int, stop: int, tile: _Tile) -> None:
    """Set to -inf the scores from `start` up to `stop`, and those past the last key."""
    low, high = min(max(start, 0), tile.size), min(max(stop, 0), tile.size)
    filled = min(tile.last - tile.first, tile.size)
    places = np.uint32(max((1 << high) - (1 << low), 0) | (1 << tile.size) - (1 << filled))
    if places:
        for j in range(tile.size):
            if places >> j & 1:
                scores[j] = -math.inf


@device
def _update_row_max(scores: Any, row_max: float, sums: View, size: int) -> float:
    """Return the new running maximum, and rescale the sums to it."""
    peak = row_max
    for j in range(size):
        peak = max(peak, scores[j])
    if peak > row_max:
        shrink = math.exp(row_max - peak)
        for channel in rolled(sums.shape[0]):
            sums[channel] *= shrink
    return peak


@device
def _accumulate(sums: View, factor: float, weights: Any, packets: View, size: int) -> None:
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
def finish_pass(partial: View, start: int, sums: View, row_max: float) -> None:
    for channel in rolled(sums.shape[0]):
        partial[start * PACKET + channel] = sums[channel]
    partial[partial.shape[0] - 1] = row_max


@device
def add_keys(
    variant: Any,
    operands: Operands,
    gain: View,
    scaling: Scaling,
    task: Task,
    start: int,
    sums: View,
    row_max: float,
) -> float:
    """Add a task's keys to a pass's sums, and return `row_max`. Only double scores change it."""
    size, stop = variant.keys, start + sums.shape[0] // PACKET
    value_packets = operands.values.shape[0]
    axes = operands.coordinates.shape[0] * variant.has_cotangents
    real = scalar_type(operands.values)
    logs = cuda.local.array(variant.keys, scalar_type(operands.keys))
    weights, d_probs = cuda.local.array(variant.keys, real), cuda.local.array(variant.keys, real)
    key = _fetch(operands.keys[0], _Tile(task.first, task.last, size))
    for first in rolled(task.first, task.last, size):
        tile = _Tile(first, task.last, size)
        own = _fetch_columns(operands, start, axes, tile)
        if variant.by_differences:
            _distances(logs, operands.queries, task.query, operands.keys, key, tile, gain)
        else:
            _products(logs, operands.queries, task.query, operands.keys, key, tile)
        key = _fetch(operands.keys[0], _Tile(first + size, task.last, size))
        if first + size > min(task.skip_start, task.last):
            _mask(logs, task.skip_start - first, task.skip_stop - first, tile)

        if not variant.is_single:
            row_max = _update_row_max(logs, row_max, sums, size)
        for j in range(size):
            log = real(logs[j]) if variant.is_single else real(LOG2_E * (logs[j] - row_max))
            weights[j] = exp2(log)

        for p in rolled(start, stop):
            if variant.has_cotangents and p == max(start, value_packets + axes):
                value = _fetch(operands.values[0], tile)
                _products(d_probs, operands.cotangents, task.query, operands.values, value, tile)
                for j in range(size):
                    weights[j] *= d_probs[j]
            if variant.needs_scaling and p < value_packets:
                x = packet(scaling.columns[p], 0)
                own = x[0] * own[0], x[1] * own[1], x[2] * own[2], x[3] * own[3]
            packets = _to_shared(own, operands.values)
            if p + 1 < stop:
                own = _fetch_columns(operands, p + 1, axes, tile)
            _accumulate(sums[(p - start) * PACKET :], scaling.weights, weights, packets, size)
    return row_max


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
    factors, row_max = partials.T[partials.shape[1] - 1], LOWEST
    for part in rolled(factors.shape[0]):
        row_max = max(row_max, factors[part])
    for part in rolled(factors.shape[0]):
        factors[part] = math.exp(factors[part] - row_max)
    total = _merged(partials, dv)
    return 1 / total if total else 0.0, row_max + math.log(total)


@device
def mean(partials: View, inverse: float, column: int, dv: int, d: int) -> float:
    """One column of a query's output. Each group of columns starts a packet of the partials."""
    channel = column
    if column >= dv:
        channel += PACKET - dv % PACKET
    if column >= dv + d:
        channel += -d % PACKET
    return inverse * _merged(partials, channel)
