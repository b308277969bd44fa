"""Spreading one column of weights on a flat grid, and its transpose, which interpolates."""

from typing import NamedTuple

import numpy as np

from ...softmax._planning.gauss_costs import ORDERS
from ..runtime.jit import inline, kernel
from ..runtime.scratch import aligned
from ..simd import Span, Tile, View, column_sum, fma, span, spans, transposed_tile, unrolled, zeros
from ..softmax.splines import BLOCK, Lattice, Stencils, locate, stencil_extents

# The side of the tiles that are transposed. It divides every order.
_TILE = 4


class Workspace(NamedTuple):
    stencils: Stencils
    #: (BLOCK, order): each point's line of nodes along the last axis.
    lines: View

    @classmethod
    def allocate(cls, order: int, d: int) -> "Workspace":
        """It serves only this `d`, since the weights of the other axes must stay at 1."""
        return cls(Stencils.allocate(order), aligned(np.float64, BLOCK, order))


@kernel(key=lambda order, *_: order, variants=ORDERS)
def spread(
    order: int,
    points: View,
    rows: View,
    weights: View,
    lattice: Lattice,
    origin: int,
    work: Workspace,
    grid: View,
) -> None:
    """Add `weights[rows]` times the points' stencils to a grid that starts at the node `origin`."""
    stencils, lines, line = work.stencils, work.lines, span(0, order)
    splines, strides, extents = stencils.weights[0], lattice.strides, stencil_extents(lattice)
    for first in range(0, rows.shape[0], BLOCK):
        count = min(BLOCK, rows.shape[0] - first)
        for j in range(count):  # in a loop of their own, the cache misses overlap
            stencils.factors[j] = weights[rows[first + j]]
        locate(points[:, first : first + BLOCK], count, lattice, stencils, 1)
        for some in spans(count, _TILE):
            for nodes in spans(order, _TILE):
                weighted = splines[3, nodes, some] * stencils.factors[some]
                lines[some, nodes] = transposed_tile(weighted)

        for j in range(count):
            corner, along = int(stencils.corners[j]) - origin, lines[j, line]
            if points.shape[0] == 1:
                grid[span(corner, line)] += along
                continue
            for x in range(extents[0]):
                for y in range(extents[1]):
                    scaled = splines[0, x, j] * splines[1, y, j] * along
                    node = span(corner + x * strides[0] + y * strides[1], line)
                    unrolled(_add_line, line, scaled, (grid, node, strides[2], splines[2], j))


@inline
def _add_line(
    z: int, along: Tile, grid: View, first: Span, stride: int, spline: View, j: int
) -> Tile:
    nodes = span(first.start + z * stride, first)
    grid[nodes] = fma(spline[z, j], along, grid[nodes])
    return along


@kernel(key=lambda order, *_: order, variants=ORDERS)
def interpolate(
    order: int, queries: View, rows: View, grid: View, lattice: Lattice, work: Workspace, sums: View
) -> None:
    """Add the grid's values at the queries to `sums[rows]`."""
    stencils, lines, line = work.stencils, work.lines, span(0, order)
    splines, strides, extents = stencils.weights[0], lattice.strides, stencil_extents(lattice)
    for first in range(0, rows.shape[0], BLOCK):
        count = min(BLOCK, rows.shape[0] - first)
        locate(queries[:, first : first + BLOCK], count, lattice, stencils, 1)
        for i in range(count):
            corner = int(stencils.corners[i])
            if queries.shape[0] == 1:
                lines[i, line] = grid[span(corner, line)]
                continue
            along = zeros(grid, line)
            for x in range(extents[0]):
                for y in range(extents[1]):
                    node = span(corner + x * strides[0] + y * strides[1], line)
                    plane = (grid, node, strides[2], splines[2], i)
                    total = unrolled(_read_line, line, zeros(grid, line), plane)
                    along = fma(splines[0, x, i] * splines[1, y, i], total, along)
            lines[i, line] = along

        for some in spans(count, _TILE):
            terms = zeros(grid, (some, some))
            for nodes in spans(order, _TILE):
                terms = fma(transposed_tile(lines[some, nodes]), splines[3, nodes, some], terms)
            stencils.factors[some] = column_sum(terms)
        for i in range(count):
            sums[rows[first + i]] += stencils.factors[i]


@inline
def _read_line(
    z: int, total: Tile, grid: View, first: Span, stride: int, spline: View, i: int
) -> Tile:
    return fma(spline[z, i], grid[span(first.start + z * stride, first)], total)
