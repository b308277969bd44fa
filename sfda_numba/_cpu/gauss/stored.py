"""A convolved grid that is kept, so that a query of fixed weights takes one interpolation."""

import math
from typing import NamedTuple

import numpy as np

from ..._core.problems import Array
from ...softmax._planning.gauss_blocks import Block, Side
from ...softmax._planning.gauss_costs import GaussBudget, Spline, grid_seconds, point_seconds
from ..runtime.fork_join import ForkJoinPool, pieces
from ..softmax import grids
from ..softmax.convolution import convolve_axes
from .grid import GridBlock, Piece

# Points this many bandwidths from the queries' box are left out. They add at most `_TAIL`.
_REACH = 8.5
_TAIL = math.exp(-(_REACH**2) / 2)


class GridPlan(NamedTuple):
    """A grid for the queries in one box, whose error is `eps` of its greatest sum."""

    block: Block
    spline: Spline
    eps: float
    longest_sum: int

    @classmethod
    def of(
        cls, points: Side, box: Array, widths: Array, eps: float, most_nodes: int
    ) -> "GridPlan | None":
        """The quickest to build, for the corners `box` (2, d), unless each has too many nodes."""
        corners = Side.of(box.T.copy(), np.arange(2))
        block = Block(corners, points.near(corners, _REACH * widths), is_grid=True)
        budget, lengths = GaussBudget.split(eps, len(widths), points.size), block.lengths(widths)
        plans = [
            cls(block._replace(seconds=seconds), spline, eps, budget.longest_sum)
            for spline in budget.splines
            if math.prod(length / spline.step + spline.order for length in lengths) <= most_nodes
            and (seconds := grid_seconds(lengths, block.size, spline)) < math.inf
        ]
        return min(plans, key=lambda plan: plan.block.seconds, default=None)


class StoredGrid:
    """``Σ weights · exp(−|x − p|² / 2)``, in bandwidths, for positive weights that sum to 1."""

    def __init__(self, plan: GridPlan, weights: Array, widths: Array, workers: int) -> None:
        block = GridBlock.of(plan.block, widths, plan.spline, plan.longest_sum)
        pool = ForkJoinPool(workers)
        self._grid = block.spread(weights, pool)
        convolve_axes(self._grid, block.lattice, block.spline.taps, pool)
        self._block = block._replace(points=block.queries)  # the points aren't needed again
        self._low, self._high = plan.block.queries.low, plan.block.queries.high
        self._task = int(grids.TASK_SECONDS / point_seconds(plan.spline.order, len(widths)))
        #: A bound for every query in the box. An interpolated sum is at most the greatest node.
        self.error = plan.eps / (1 - plan.eps) * float(self._grid.max()) + _TAIL

    def sums(self, queries: Array, workers: int) -> Array:
        """They are NaN outside the box."""
        is_inside = ((self._low <= queries) & (queries <= self._high)).all(axis=1)
        sums, rows = np.where(is_inside, 0.0, np.nan), np.flatnonzero(is_inside)

        def interpolate(part: slice) -> None:
            coordinates = np.array(queries.take(rows[part], 0).T, float, order="C")
            self._block.interpolate(self._grid, sums, Piece(coordinates, rows[part], ()))

        if len(rows) > self._task:
            ForkJoinPool(workers).map(interpolate, pieces(len(rows), self._task))
        elif len(rows):
            interpolate(slice(None))
        return sums
