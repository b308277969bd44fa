"""The kernels of the moment method: spread keys on a grid, transform it, and interpolate.

A grid is a matrix with a row for each node, in C order, and a column for each value channel. The
moments are those of a B-spline of an even order, so that every term is positive.
"""

from typing import NamedTuple

import numpy as np

from ...softmax._planning import convolution, grids
from ...softmax._planning.costs import CHANNELS
from ...softmax._planning.grids import FEWEST_NODES
from ...softmax._planning.splines import AXES
from ..primitives.elementary import exp
from ..runtime.jit import inline, kernel, step
from ..runtime.machine import flush_denormals, restore_mode
from ..simd import (
    AnyView,
    Span,
    Tile,
    View,
    clip,
    column_sum,
    fma,
    lane_sum,
    lanes,
    maximum,
    minimum,
    rint,
    span,
    spans,
    typed,
    zeros,
)
from . import boxes
from .boxes import Scores

#: Points whose spline weights are found together.
BLOCK = 64
# Every order that a plan can have.
_ORDERS = set(convolution.ORDERS).union(*grids.ORDERS.values())


class Lattice(NamedTuple):
    """One side's grid. Each axis is `intervals` steps long, and has `order − 1` more nodes."""

    centre: View
    #: Steps in a unit of the coordinate.
    density: View
    intervals: View
    #: (AXES,): rows between neighbouring nodes, with the grid's own axes last.
    strides: View
    #: (2, order, terms): see `pieces_and_derivatives`.
    pieces: View


class Stencils(NamedTuple):
    """The scratch space for a block of points."""

    coordinates: View  # (AXES, BLOCK)
    #: (2, AXES, order, BLOCK): weights and their derivatives, with the grid's own axes last and the
    #: others at 1.
    weights: View
    corners: View  # (BLOCK,): the first node of each point's stencil
    factors: View  # (BLOCK,)
    values: View  # (BLOCK, CHANNELS)

    @classmethod
    def allocate(cls, order: int) -> "Stencils":
        # The odd length keeps a point's weights in different sets of the cache.
        weights = np.ones((2, AXES, order, BLOCK + 8))
        corners, factors = np.empty((2, BLOCK))
        return cls(np.zeros((AXES, BLOCK)), weights, corners, factors, np.empty((BLOCK, CHANNELS)))


@inline
def _place(x: Tile, axis: int, lattice: Lattice) -> tuple[Tile, Tile]:
    """The step that holds each coordinate, and the offset from that step's middle."""
    last = lattice.intervals[axis] - 1
    x = fma(x - lattice.centre[axis], lattice.density[axis], 0.5 * last)
    interval = minimum(maximum(rint(x), 0.0), last)
    return interval, x - interval


@step
def locate(coordinates: View, count: int, lattice: Lattice, stencils: Stencils, kinds: int) -> None:
    """Find the stencils of a block of points, and if there are two `kinds`, their derivatives."""
    d, (_, order, powers) = lattice.centre.shape[0], lattice.pieces.shape
    for c in spans(count, lanes(coordinates, 4)):
        corner = zeros(coordinates, c)
        for axis in range(d):
            slot = AXES - d + axis
            interval, x = _place(coordinates[axis, clip(c, count)], axis, lattice)
            corner, square = fma(interval, lattice.strides[slot], corner), x * x
            for kind in range(kinds):
                weights, terms = stencils.weights[kind, slot], lattice.pieces[kind]
                for node in range(order // 2):  # a node and its mirror image share their terms
                    even = odd = zeros(coordinates, c)
                    for power in range(powers - 2, -1, -2):
                        even = fma(square, even, terms[node, power])
                        odd = fma(square, odd, terms[node, power + 1])
                    weights[node, c], mirrored = fma(x, odd, even), fma(-x, odd, even)
                    weights[order - 1 - node, c] = -mirrored if kind else mirrored
        stencils.corners[c] = corner


@kernel(key=lambda *_: None)
def sort_by_node(
    points: AnyView, lattice: Lattice, starts: View, corners: View, order: View
) -> None:
    """A counting sort of `points` by node, into `order`. `starts` must begin as zeros."""
    points, d = typed(points, np.float64), lattice.centre.shape[0]
    for i in range(order.shape[0]):
        corner = 0
        for axis in range(d):
            interval, _ = _place(points[i, span(axis, 1)], axis, lattice)
            corner += int(lane_sum(interval)) * lattice.strides[AXES - d + axis]
        corners[i] = corner
        starts[corner] += 1
    total = 0
    for node in range(starts.shape[0]):
        starts[node], total = total, total + starts[node]
    for i in range(order.shape[0]):
        order[starts[corners[i]]] = i
        starts[corners[i]] += 1


@inline
def stencil_extents(lattice: Lattice) -> tuple[int, int, int]:
    """The stencil's length on each axis but the last."""
    d, order = lattice.centre.shape[0], lattice.pieces.shape[1]
    return order if d > 3 else 1, order if d > 2 else 1, order if d > 1 else 1


@kernel(key=lambda order, *_: order, variants=_ORDERS)
def spread(
    order: int,
    keys: View,
    values: View,
    box: View,
    bias: float,
    scores: Scores,
    lattice: Lattice,
    stencils: Stencils,
    grid: View,
) -> None:
    """Add to the grid each key's values, weighted by the exponential of its local score."""
    d = scores.gain.shape[0]
    weights = stencils.weights[0]
    strides = lattice.strides
    line = span(0, order)
    extents = stencil_extents(lattice)
    mode = flush_denormals()
    for first in range(0, keys.shape[1], BLOCK):
        block = keys[:, first : first + BLOCK]
        count = block.shape[1]
        locate(block, count, lattice, stencils, 1)
        for c in spans(count, lanes(keys, 4)):
            stencils.factors[c] = exp(
                boxes.local_scores(block, clip(c, count), box, bias, scores)[0]
            )
        for channels in spans(grid.shape[1], CHANNELS):
            for j in range(count):  # in a loop of their own, the cache misses overlap
                value = values[int(block[d + 1, j]), channels]
                stencils.values[j, span(0, CHANNELS)] = stencils.factors[j] * value
            for j in range(count):
                along = weights[3, line, j, None] * stencils.values[j, span(0, CHANNELS)]
                corner = int(stencils.corners[j])
                for x in range(extents[0]):
                    for y in range(extents[1]):
                        outer = weights[0, x, j] * weights[1, y, j]
                        node = corner + x * strides[0] + y * strides[1]
                        for z in range(extents[2]):
                            nodes = span(node + z * strides[2], line)
                            weight = outer * weights[2, z, j]
                            grid[nodes, channels] = fma(weight, along, grid[nodes, channels])
    restore_mode(mode)


@kernel(key=lambda *_: None)
def transform(matrix: View, source: View, target: View) -> None:
    """Contract a grid's first axis and put the new one last: (m, rest, ·) to (rest, n, ·)."""
    n, m = matrix.shape
    mode = flush_denormals()
    for rest in range(source.shape[1]):
        for channels in spans(source.shape[2], CHANNELS):
            for start in range(0, n, FEWEST_NODES):
                rows = span(min(start, n - FEWEST_NODES), FEWEST_NODES)
                total = zeros(target, (rows, channels))
                for j in range(m):
                    total = fma(matrix[rows, j, None], source[j, rest, channels], total)
                target[rest, rows, channels] = total
    restore_mode(mode)


@kernel(key=lambda order, *_: order, variants=_ORDERS)
def interpolate(
    order: int, queries: View, grid: View, lattice: Lattice, stencils: Stencils, totals: View
) -> None:
    """Read the grid at each query, into `totals[i, 0]`.

    If there are d more rows there, they get the derivatives along each axis, per step.
    """
    d, reads, weights = lattice.centre.shape[0], totals.shape[1], stencils.weights
    mode = flush_denormals()
    for first in range(0, queries.shape[0], BLOCK):
        count = min(BLOCK, queries.shape[0] - first)
        for axis in range(d):
            for i in range(count):
                stencils.coordinates[axis, i] = queries[first + i, axis]
        locate(stencils.coordinates, count, lattice, stencils, min(reads, 2))
        # The last axis is summed last, so its derivative needs no read of its own.
        for read in range(max(reads - 1, 1)):
            slot = AXES - d + read - 1 if read else -1
            chosen = (
                weights[int(slot == 0), 0],
                weights[int(slot == 1), 1],
                weights[int(slot == 2), 2],
            )
            for channels in spans(grid.shape[1], CHANNELS):
                for i in range(count):
                    corner, line, own = int(stencils.corners[i]), span(0, order), totals[first + i]
                    along = _read(grid, corner, line, channels, chosen, i, lattice)
                    own[read, channels] = column_sum(weights[0, 3, line, i, None] * along)
                    if read == 0 and reads > 1:
                        own[d, channels] = column_sum(weights[1, 3, line, i, None] * along)
    restore_mode(mode)


@inline
def _read(
    grid: View, corner: int, line: Span, channels: Span, weights: View, i: int, lattice: Lattice
) -> Tile:
    """A stencil's weighted sum over all axes but the last."""
    extents, strides = stencil_extents(lattice), lattice.strides
    along = zeros(grid, (line, channels))
    for x in range(extents[0]):
        for y in range(extents[1]):
            outer = weights[0][x, i] * weights[1][y, i]
            node = corner + x * strides[0] + y * strides[1]
            for z in range(extents[2]):
                nodes = span(node + z * strides[2], line)
                along = fma(outer * weights[2][z, i], grid[nodes, channels], along)
    return along
