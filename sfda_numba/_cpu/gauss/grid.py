"""A block of a Gauss transform by one grid: spread the weights, convolve, and interpolate.

The softmax kernels keep value channels in the lanes. A solver has one column of weights at a time,
so here the lanes hold a stencil's nodes along the last axis.
"""

import functools
import math
from typing import NamedTuple, cast

import numpy as np

from ..._core.problems import Array
from ...softmax._planning.costs import CHANNELS
from ...softmax._planning.gauss_blocks import Block, Side
from ...softmax._planning.gauss_costs import Spline, point_seconds
from ..runtime.arguments import Constant
from ..runtime.fork_join import ForkJoinPool, pieces
from ..runtime.scratch import aligned, reused
from ..softmax import grids
from ..softmax.convolution import convolve_axes
from ..softmax.splines import Lattice
from . import stencils
from .stencils import Workspace

# Points are sorted if the grid has more nodes than this, by dimension. On a smaller one, the misses
# of the cache cost little more than gathering the weights would, and sorting is most of a plan.
_UNSORTED_NODES = 2**20, 2**20, 2**14, 2**13
# If the queries are the points, it pays on a grid this many times smaller: one sort serves both
# sides, and such an operator is usually a solver's, with many products to come.
_SQUARE_GAIN = 16
# They are sorted into bins of this many steps a side, by dimension, whose nodes fit in L1.
_BIN_STEPS = 2048, 48, 8, 4
# A block's two sides are cut into this many tasks, if each then takes between these times.
_TASKS, _TASK_SECONDS = 8, (3e-4, grids.TASK_SECONDS)


class Piece(NamedTuple):
    """Consecutive points, which one task spreads on a subgrid of its own."""

    coordinates: Array
    rows: Array
    #: The nodes that their stencils cover.
    window: tuple[slice, ...]


class Pieces(NamedTuple):
    """A block's queries, or its points."""

    size: int
    pieces: list[Piece]


class GridBlock(NamedTuple):
    queries: Pieces
    points: Pieces
    lattice: Lattice
    spline: Spline

    @classmethod
    def of(cls, block: Block, widths: Array, spline: Spline, longest_sum: int) -> "GridBlock":
        low, high = block.box
        centre, steps = low / 2 + high / 2, spline.step * widths
        # The margin is for the rounding of the points' places.
        intervals = np.ceil(2 * np.maximum(high - centre, centre - low) / steps + 0.01)
        intervals[-1] += -(intervals[-1] + spline.order - 1) % CHANNELS  # for `convolve_axes`
        lattice = grids.lattice(spline.order, centre, intervals * steps / 2, intervals.tolist())
        is_square, nodes = block.points is block.queries, math.prod(grids.shape(lattice))
        is_sorted = nodes * (_SQUARE_GAIN if is_square else 1) > _UNSORTED_NODES[len(widths) - 1]
        least, most = (int(x / point_seconds(spline.order, len(widths))) for x in _TASK_SECONDS)
        size = min(max(-(-block.size // _TASKS), least), most)
        # An unsorted piece's subgrid is the whole grid, so it needs enough points to repay that.
        size = min(size if is_sorted else max(size, nodes), longest_sum)
        queries = _in_pieces(block.queries, lattice, is_sorted, size)
        points = queries if is_square else _in_pieces(block.points, lattice, is_sorted, size)
        return cls(queries, points, lattice, spline)

    def add(self, weights: Array, sums: Array, pool: ForkJoinPool) -> None:
        """Add the block's product with each row of `weights` to that row of `sums`."""
        for column, total in zip(weights, sums, strict=True):
            grid = self.spread(column, pool)
            convolve_axes(grid, self.lattice, self.spline.taps, pool)
            pool.map(functools.partial(self.interpolate, grid, total), self.queries.pieces)
            pool.advance(self.queries.size)

    def spread(self, weights: Array, pool: ForkJoinPool) -> Array:
        """The weights' grid. Subgrids are added in a fixed order, whatever the workers."""
        order, every = self.spline.order, self.points.pieces
        grid = aligned(np.float64, *grids.shape(self.lattice))

        def spread_piece(piece: Piece) -> Array | None:
            is_first = piece is every[0]  # it needs no subgrid
            target = grid if is_first else aligned(np.float64, *grid[piece.window].shape)
            lattice = self.lattice._replace(strides=grids.strides_of(np.array(target.shape)))
            starts = [0 if is_first else axis.start for axis in piece.window]
            origin = int(lattice.strides[-grid.ndim :] @ starts)
            points, work = (piece.coordinates, piece.rows), self._workspace()
            stencils.spread(
                Constant(order), *points, weights, lattice, origin, work, target.ravel()
            )
            return None if is_first else target

        for some in pieces(len(every), 2 * pool.workers):  # few subgrids are held at once
            subgrids = pool.map(spread_piece, every[some])
            for piece, subgrid in zip(every[some], subgrids, strict=True):
                if subgrid is not None:
                    grid[piece.window] += subgrid
        return grid

    def interpolate(self, grid: Array, sums: Array, piece: Piece) -> None:
        """Add the convolved grid's values at the piece's points to their rows of `sums`."""
        order, queries = self.spline.order, (piece.coordinates, piece.rows)
        work = self._workspace()
        stencils.interpolate(Constant(order), *queries, grid.ravel(), self.lattice, work, sums)

    def _workspace(self) -> Workspace:
        return cast(
            Workspace, reused((Workspace.allocate, self.spline.order, len(self.lattice.centre)))
        )


def _in_pieces(side: Side, lattice: Lattice, is_sorted: bool, size: int) -> Pieces:
    order, coordinates, rows = lattice.pieces.shape[1], side.coordinates, side.rows
    if is_sorted:
        ranking, _ = grids.sort_by_bins(coordinates.T, lattice, _BIN_STEPS[len(coordinates) - 1])
        coordinates, rows = coordinates.take(ranking, 1), rows.take(ranking)

    def window(x: Array) -> tuple[slice, ...]:
        ends = np.array([x.min(1), x.max(1)] if is_sorted else [side.low, side.high])
        first, last = ((ends - lattice.centre) * lattice.density + lattice.intervals / 2).astype(
            int
        )
        # A step to spare at each end, as the kernels round their own way.
        return tuple(map(slice, np.maximum(first - 1, 0), last + order + 1))

    parts = [(coordinates[:, some], rows[some]) for some in pieces(side.size, size)]
    return Pieces(side.size, [Piece(x, own, window(x)) for x, own in parts])
