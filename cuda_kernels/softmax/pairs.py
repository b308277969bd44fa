"""The streaming sum over pairs: a tile of keys at a time, with a query in each lane.

Single scores are local, in base 2, and so moderate that they need no running maximum. Double scores
come from raw coordinates, so that no row suffers from another. Weights and their sums over a tile
have the precision of the values. Sums over tiles are always double.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from ..jit import WARP, device, kernel
from ..views import PACKET, View, shared
from .cells import Boxes, Scores, score_of
from .jobs import RESIDENT, Jobs, lane, own_job, search
from .primitives import LOG2_E, add_scaled, exp2, packet, scalar_type, set_packet

#: A job sums at most this many packets of columns, which bounds its shared memory.
MOST_PACKETS = 24
#: Shared memory starts with one packet for each key of a tile, and goes on with the sums.
TILE_BYTES = WARP * PACKET * 8

_LOWEST = float(np.finfo(np.float64).min)


class Precision(NamedTuple):
    """Of the scores. A lane has one in a register for each key of a tile."""

    is_single: bool
    keys: int


SINGLE, DOUBLE = Precision(True, 32), Precision(False, 16)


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


@device
def _share(source: View, first: int, count: int) -> View:
    """Put a packet of each key where all lanes can read it. The last key fills the tile up."""
    tile = shared(source, (WARP, PACKET), 0)
    own = packet(source[first + min(lane(), count - 1)], 0)
    cuda.syncwarp()
    set_packet(tile[lane()], 0, own)
    cuda.syncwarp()
    return tile


@device
def _products(
    sums: Any, left: View, i: int, right: View, first: int, count: int, size: int
) -> None:
    """The dot products of one entry on the left with a tile of those on the right."""
    for j in range(size):
        sums[j] = 0
    for p in range(left.shape[0]):
        x, tile = packet(left[p, i], 0), _share(right[p], first, count)
        for j in range(size):
            y = packet(tile[j], 0)
            sums[j] = sums[j] + x[0] * y[0] + x[1] * y[1] + x[2] * y[2] + x[3] * y[3]


@device
def _distances(
    sums: Any, operands: Operands, i: int, first: int, count: int, gain: View, size: int
) -> None:
    """Gaussian scores from differences, so that nothing cancels."""
    d = gain.shape[0]
    for j in range(size):
        sums[j] = 0
    for p in range(operands.keys.shape[0]):
        tile = _share(operands.keys[p], first, count)
        for c in range(min(PACKET, d - p * PACKET)):
            x, factor = operands.queries[p, i, c], -0.5 * gain[p * PACKET + c]
            for j in range(size):
                gap = tile[j, c] - x
                sums[j] += factor * gap * gap
        if p == d // PACKET:
            for j in range(size):
                sums[j] += tile[j, d % PACKET]


@device
def _exclude(scores: Any, start: int, stop: int, size: int) -> None:
    """Those from `start` up to `stop` get no weight."""
    if start < size and stop > 0:
        low, high = np.int32(max(start, 0)), np.int32(min(stop, size))
        for j in range(size):
            if low <= np.int32(j) < high:
                scores[j] = -math.inf


@device
def _raise_top(scores: Any, top: float, sums: View, size: int) -> float:
    """The greatest score so far. The sums are in units of its weight."""
    peak = top
    for j in range(size):
        peak = max(peak, scores[j])
    if peak > top:
        shrink = math.exp(top - peak)
        for channel in range(sums.shape[0]):
            sums[channel] *= shrink
    return peak


@device
def _absorb(sums: View, weights: Any, source: View, first: int, count: int, size: int) -> None:
    """Add a tile's weighted packets to the first packet of the sums."""
    tile, zero = _share(source, first, count), scalar_type(source)(0)
    total = zero, zero, zero, zero
    for j in range(size):
        total = add_scaled(total, weights[j], packet(tile[j], 0))
    for c in range(PACKET):
        sums[c] += total[c]


@kernel(WARP, 12)
def accumulate(
    precision: Any,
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
    size, job = precision.keys, cuda.blockIdx.x
    cell = search(parts.firsts, job)
    warp, part = divmod(job - parts.firsts[cell], parts.count[cell])
    n, m = queries.offsets[cell + 1] - queries.offsets[cell], parts.keys[cell]
    i, which = min(warp * WARP + lane(), n - 1), parts.which[cell]
    entry, offset = queries.offsets[cell] + i, keys.offsets[which]

    # The keys that this query ignores are a range of the list, whose rows ascend.
    barred, resumed = i + parts.diagonals[cell] + 1, m
    if scores.skips_own:
        rows = keys.rows[keys.starts[which] : keys.starts[which] + m]
        own = queries.rows[queries.starts[cell] + i]
        barred = search(rows, own)
        resumed = barred + (rows[barred] == own)

    valued, axes = operands.values.shape[0], operands.coordinates.shape[0]
    stop = min(start + MOST_PACKETS, valued + 2 * axes)
    sums = shared(np.float64, ((stop - start) * PACKET, WARP), TILE_BYTES).T[lane()]
    for channel in range(sums.shape[0]):
        sums[channel] = 0.0

    real = scalar_type(operands.values)
    logs = cuda.local.array(precision.keys, scalar_type(operands.keys))
    weights = cuda.local.array(precision.keys, real)
    tilts = cuda.local.array(precision.keys, real)
    top = 0.0 if precision.is_single else _LOWEST
    tiles = (m + size - 1) // size
    for tile in range(tiles * part // parts.count[cell], tiles * (part + 1) // parts.count[cell]):
        first, count = offset + tile * size, min(size, m - tile * size)
        if scores.is_gaussian and not precision.is_single:
            _distances(logs, operands, entry, first, count, scores.gain, size)
        else:
            _products(logs, operands.queries, entry, operands.keys, first, count, size)
        _exclude(logs, barred - tile * size, resumed - tile * size, size)
        _exclude(logs, count, size, size)

        if not precision.is_single:
            top = _raise_top(logs, top, sums, size)
        for j in range(size):
            log = real(logs[j]) if precision.is_single else real(LOG2_E * (logs[j] - top))
            weights[j] = exp2(log)

        for p in range(start, stop):
            if p == max(start, valued + axes):
                _products(tilts, operands.probes, entry, operands.values, first, count, size)
                for j in range(size):
                    weights[j] *= tilts[j]
            axis = p - valued - (axes if p >= valued + axes else 0)
            source = operands.values[p] if p < valued else operands.coordinates[axis]
            _absorb(sums[(p - start) * PACKET :], weights, source, first, count, size)

    for channel in range(sums.shape[0]):
        partials[job, start * PACKET + channel, lane()] = sums[channel]
    tops[job, lane()] = top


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
    """Write each query's means and `lse`. `channels` has each column's, and last that of the ones."""
    job = own_job(jobs)
    if job.first + lane() >= job.last:
        return
    row, count = job.rows[job.first + lane()], parts.count[job.cell]
    first = parts.firsts[job.cell] + job.first // WARP * count
    factors, sums = tops.T[lane()], partials.T[lane()]
    top, total = _LOWEST, 0.0
    for part in range(first, first + count):
        top = max(top, factors[part])
    for part in range(first, first + count):
        factors[part] = math.exp(factors[part] - top)
        total += factors[part] * sums[channels[output.shape[1]], part]
    inverse = 1 / total if total else 0.0
    for column in range(output.shape[1]):
        weighted = 0.0
        for part in range(first, first + count):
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
    for i in range(job.first + lane(), job.last, WARP):
        row = job.rows[i]
        lse[row] += score_of(queries[row], reference, scores) + reference[scores.gain.shape[0]]
