"""Spreading keys on grids, and reading grids at queries.

A grid has a row for each node, in C order, and a column for each value channel. Many cells' grids
lie end to end. Each list of points is sorted by its stencils' first nodes, so that neighbours in a
warp mostly have the same stencil.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import cuda

from ..control import rolled
from ..jit import WARP, device, kernel
from ..views import PACKET, View, atomic_add, shared
from .cells import Boxes, Scores, lead_and_variation
from .jobs import RESIDENT, Jobs, lane, own_job
from .primitives import add_scaled, packet, set_packet

#: A stencil is taken to have this many axes. Those before the grid's own have one node.
SLOTS = 4

# The odd length keeps a point's weights in different banks of shared memory.
_ROW = WARP + 1
# Before the weights, `spread` keeps a packet of values and a first node for each point.
_CORNERS, _WEIGHTS = 8 * WARP * PACKET, 8 * WARP * (PACKET + 1)


class Lattices(NamedTuple):
    """A grid for each cell. An axis is `intervals` steps long, and has `order − 1` more nodes."""

    centres: View  # (cells, d)
    #: Steps in a unit of the coordinate.
    densities: View
    intervals: View
    #: (cells, SLOTS): rows between neighbouring nodes.
    strides: View
    #: (cells,): the first row.
    firsts: View
    #: (2, order, order): each node's weight, and its derivative, as a polynomial in the offset.
    pieces: View


def shared_bytes(order: int) -> int:
    return _WEIGHTS + 8 * SLOTS * order * _ROW


@device
def _place(x: float, lattices: Lattices, cell: int, axis: int) -> tuple[int, float]:
    """The rows to the step that holds a coordinate, and the offset from that step's middle."""
    last = lattices.intervals[cell, axis] - 1
    x = (x - lattices.centres[cell, axis]) * lattices.densities[cell, axis] + 0.5 * last
    interval = int(min(max(x, 0.0), last) + 0.5)
    slot = SLOTS - lattices.centres.shape[1] + axis
    return interval * lattices.strides[cell, slot], x - interval


@device
def _stencil(
    point: View, lattices: Lattices, cell: int, derivative_axis: int, weights: View
) -> int:
    """Fill in a point's weights, differentiated on `derivative_axis`. Return its first node."""
    d, order, corner = lattices.centres.shape[1], weights.shape[0], lattices.firsts[cell]
    for slot in rolled(SLOTS - d):
        weights[0, slot] = 1.0
    for axis in rolled(d):
        rows, x = _place(point[axis], lattices, cell, axis)
        corner, square, terms = corner + rows, x * x, lattices.pieces[int(axis == derivative_axis)]
        for node in rolled(order >> 1):  # a node and its mirror image share their terms
            even, odd = 0.0, 0.0
            for power in range(order - 2, -1, -2):
                even = square * even + terms[node, power]
                odd = square * odd + terms[node, power + 1]
            slot, mirrored = SLOTS - d + axis, even - x * odd
            weights[node, slot] = even + x * odd
            weights[order - 1 - node, slot] = -mirrored if axis == derivative_axis else mirrored
    return int(corner)


@device
def _weights(lattices: Lattices) -> View:
    """(points, order, SLOTS), in shared memory."""
    return shared(np.float64, (SLOTS, lattices.pieces.shape[1], _ROW), _WEIGHTS).T


@device
def _extents(lattices: Lattices) -> tuple[int, int, int]:
    """The stencil's length in each slot but the last."""
    d, order = lattices.centres.shape[1], lattices.pieces.shape[1]
    return order if d > 3 else 1, order if d > 2 else 1, order if d > 1 else 1


@kernel(WARP, RESIDENT)
def locate(jobs: Jobs, points: View, lattices: Lattices, corners: View, rows: View) -> None:
    """List each point's first node, and its row."""
    job = own_job(jobs)
    for i in rolled(job.first + lane(), job.last, WARP):
        row, corner = job.rows[i], lattices.firsts[job.cell]
        for axis in rolled(lattices.centres.shape[1]):
            corner += _place(points[row, axis], lattices, job.cell, axis)[0]
        corners[job.offset + i], rows[job.offset + i] = corner, row


@device
def _add_to_grid(grid: View, node: int, number: int, total: tuple[float, ...]) -> None:
    for c in range(PACKET):
        atomic_add(grid, (node, number * PACKET + c), total[c])


@kernel(WARP, RESIDENT // 2)
def spread(
    jobs: Jobs,
    keys: View,
    values: View,
    boxes: Boxes,
    scores: Scores,
    lattices: Lattices,
    grid: View,
) -> None:
    """Add to the grid a warp of keys' values, each weighted by the exponential of its lead.

    Each lane first computes one key's weights. It then takes two nodes of the stencil, and sums
    over each run of keys that share their stencil, which saves atomic additions.
    """
    job, weights, order = own_job(jobs), _weights(lattices), lattices.pieces.shape[1]
    weighted, corners = shared(np.float64, (WARP, PACKET), 0), shared(np.int64, (WARP,), _CORNERS)
    count, row = job.last - job.first, job.rows[min(job.first + lane(), job.last - 1)]
    corners[lane()] = _stencil(keys[row], lattices, job.cell, -1, weights[lane()])
    extent, reference = boxes.extents[job.cell], boxes.references[job.cell]
    factor = math.exp(lead_and_variation(keys[row], extent, reference, scores, 0.0)[0])

    extents, strides, zeros = _extents(lattices), lattices.strides[job.cell], (0.0, 0.0, 0.0, 0.0)
    for number in rolled(grid.shape[1] // PACKET):
        cuda.syncwarp()
        set_packet(weighted[lane()], 0, add_scaled(zeros, factor, packet(values[row], number)))
        cuda.syncwarp()
        for place in rolled(2 * lane(), extents[0] * extents[1] * extents[2] * order, 2 * WARP):
            rest, w = divmod(place, order)
            rest, z = divmod(rest, extents[2])
            x, y = divmod(rest, extents[1])
            node = x * strides[0] + y * strides[1] + z * strides[2] + w
            left = right = zeros
            for j in range(count):
                own, value = weights[j], packet(weighted[j], 0)
                outer = own[x, 0] * own[y, 1] * own[z, 2]
                left = add_scaled(left, outer * own[w, 3], value)
                right = add_scaled(right, outer * own[w + 1, 3], value)
                if j + 1 == count or corners[j + 1] != corners[j]:
                    _add_to_grid(grid, corners[j] + node, number, left)
                    _add_to_grid(grid, corners[j] + node + 1, number, right)
                    left = right = zeros


@kernel(WARP, RESIDENT // 2)
def interpolate(jobs: Jobs, queries: View, lattices: Lattices, grid: View, totals: View) -> None:
    """Read the grid at a warp of queries, into `totals[entry, 0]`.

    If there are d more rows there, they get the derivatives along each axis, per step.
    """
    job, own, order = own_job(jobs), _weights(lattices)[lane()], lattices.pieces.shape[1]
    i = job.first + lane()
    if i >= job.last:
        return
    extents, strides, zeros = _extents(lattices), lattices.strides[job.cell], (0.0, 0.0, 0.0, 0.0)
    for read in rolled(totals.shape[1]):
        corner = _stencil(queries[job.rows[i]], lattices, job.cell, read - 1, own)
        for number in rolled(grid.shape[1] // PACKET):
            total = zeros
            for x in rolled(extents[0]):
                for y in rolled(extents[1]):
                    outer, plane = own[x, 0] * own[y, 1], corner + x * strides[0] + y * strides[1]
                    for z in rolled(extents[2]):
                        node, line = plane + z * strides[2], zeros
                        for w in rolled(0, order, 2):
                            line = add_scaled(line, own[w, 3], packet(grid[node + w], number))
                            line = add_scaled(
                                line, own[w + 1, 3], packet(grid[node + w + 1], number)
                            )
                        total = add_scaled(total, outer * own[z, 2], line)
            set_packet(totals[job.offset + i, read], number, total)
