"""The streaming sum over pairs: a tile of keys at a time, with a query in each lane.

Single scores are local, in base 2, and so moderate that they need no running maximum. Double scores
come from raw coordinates, so that no row suffers from another. Weights and their sums over a tile
have the precision of the values. Sums over tiles are always double.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from ..control import rolled
from ..jit import WARP, device, kernel
from ..views import PACKET, View, shared
from .cells import Boxes, Scores, score_of
from .jobs import RESIDENT, Jobs, lane, own_job, search
from .primitives import LOG2_E, add_scaled, exp2, packet, scalar_type, set_packet

#: A job sums at most this many packets of columns, which bounds its shared memory.
MOST_PACKETS = 24
#: Shared memory starts with one packet for each key of a tile, and goes on with the sums.
TILE_BYTES = WARP * PACKET * 8

# So few leave a lane all the registers that it can address, and no variant spills.
_RESIDENT = 8
_LOWEST = float(np.finfo(np.float64).min)


class Variant(NamedTuple):
    """What is compiled in, beside the precision of the weights."""

    #: Scores are products in either precision, or else from differences.
    is_single: bool
    by_differences: bool
    is_probed: bool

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


class Parts(NamedTuple):
    """For each cell, its keys and their cut. Every warp of queries takes each part in turn."""

    #: Which list of keys it has.
    which: View
    #: It reads so many of them, in so many parts.
    keys: View
    count: View
    #: Its i-th query sees the keys up to i + diagonal.
    diagonals: View
    #: How many partial sums come before its own.
    firsts: View


class _Task(NamedTuple):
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


@device
def _share(source: View, tile: _Tile) -> View:
    """Put a packet of each key where all lanes can read it. The last key fills the tile up."""
    packets = shared(source, (WARP, PACKET), 0)
    own = packet(source[tile.first + min(lane(), tile.filled - 1)], 0)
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
        x, packets = packet(left[p, i], 0), _share(right[p], tile)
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
        packets = _share(right[p], tile)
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
def _absorb(sums: View, weights: Any, source: View, tile: _Tile) -> None:
    """Add a tile's weighted packets to the first packet of the sums."""
    packets, zero = _share(source, tile), scalar_type(source)(0)
    total = zero, zero, zero, zero
    for j in range(tile.size):
        total = add_scaled(total, weights[j], packet(packets[j], 0))
    for c in range(PACKET):
        sums[c] += total[c]


@device
def _assign(queries: Jobs, keys: Jobs, parts: Parts, skips_own: bool, size: int) -> _Task:
    cell = search(parts.firsts, cuda.blockIdx.x)
    count, m, which = parts.count[cell], parts.keys[cell], parts.which[cell]
    warp, part = divmod(cuda.blockIdx.x - parts.firsts[cell], count)
    i = min(warp * WARP + lane(), queries.offsets[cell + 1] - queries.offsets[cell] - 1)

    barred, resumed = i + parts.diagonals[cell] + 1, m
    if skips_own:  # the rows of a list ascend
        rows = keys.rows[keys.starts[which] : keys.starts[which] + m]
        own = queries.rows[queries.starts[cell] + i]
        barred = search(rows, own)
        resumed = barred + (rows[barred] == own)

    tiles, offset = (m + size - 1) // size, keys.offsets[which]
    first, last = tiles * part // count * size, min(tiles * (part + 1) // count * size, m)
    entry = queries.offsets[cell] + i
    return _Task(entry, offset + first, offset + last, offset + barred, offset + resumed)


@kernel(WARP, _RESIDENT)
def accumulate(
    variant: Any,
    queries: Jobs,
    keys: Jobs,
    parts: Parts,
    operands: Operands,
    scores: Scores,
    start: int,
    partials: View,
    tops: View,
) -> None:
    """Sum one part of the keys for one warp of queries, on the packets from `start` on.

    `partials` is (jobs, channels, WARP). Its packets are those of the values, of the coordinates,
    and of the coordinates times the product of the probe and the values.
    """
    size = variant.keys
    task = _assign(queries, keys, parts, scores.skips_own, size)
    valued, axes = operands.values.shape[0], operands.coordinates.shape[0] * variant.is_probed
    stop = min(start + MOST_PACKETS, valued + 2 * axes)
    sums = shared(np.float64, ((stop - start) * PACKET, WARP), TILE_BYTES).T[lane()]
    for channel in rolled(sums.shape[0]):
        sums[channel] = 0.0

    real = scalar_type(operands.values)
    logs = cuda.local.array(variant.keys, scalar_type(operands.keys))
    weights, tilts = cuda.local.array(variant.keys, real), cuda.local.array(variant.keys, real)
    top = 0.0 if variant.is_single else _LOWEST
    for first in rolled(task.first, task.last, size):
        tile = _Tile(first, min(size, task.last - first), size)
        if variant.by_differences:
            _distances(logs, operands.queries, task.query, operands.keys, tile, scores.gain)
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
            source = operands.coordinates[axis] if axes and axis >= 0 else operands.values[p]
            _absorb(sums[(p - start) * PACKET :], weights, source, tile)

    for channel in rolled(sums.shape[0]):
        partials[cuda.blockIdx.x, start * PACKET + channel, lane()] = sums[channel]
    tops[cuda.blockIdx.x, lane()] = top


@kernel(WARP, RESIDENT)
def merge_parts(
    jobs: Jobs,
    parts: Parts,
    partials: View,
    tops: View,
    channels: View,
    output: View,
    lse: View,
) -> None:
    """Write each query's means and `lse`. `channels` has each column's, and then the ones'."""
    job = own_job(jobs)
    if job.first + lane() >= job.last:
        return
    row, count = job.rows[job.first + lane()], parts.count[job.cell]
    first = parts.firsts[job.cell] + job.first // WARP * count
    factors, sums = tops.T[lane()], partials.T[lane()]
    top, total = _LOWEST, 0.0
    for part in rolled(first, first + count):
        top = max(top, factors[part])
    for part in rolled(first, first + count):
        factors[part] = math.exp(factors[part] - top)
        total += factors[part] * sums[channels[output.shape[1]], part]
    inverse = 1 / total if total else 0.0
    for column in rolled(output.shape[1]):
        weighted = 0.0
        for part in rolled(first, first + count):
            weighted += factors[part] * sums[channels[column], part]
        output[row, column] = inverse * weighted
    lse[row] = top + math.log(total)


@kernel(WARP, RESIDENT)
def add_references(
    jobs: Jobs, queries: View, boxes: Boxes, which: View, scores: Scores, lse: View
) -> None:
    """Restore what local scores leave out of `lse`."""
    job = own_job(jobs)
    reference = boxes.references[which[job.cell]]
    for i in rolled(job.first + lane(), job.last, WARP):
        row = job.rows[i]
        lse[row] += score_of(queries[row], reference, scores) + reference[scores.gain.shape[0]]
