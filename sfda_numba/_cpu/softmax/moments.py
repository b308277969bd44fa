"""The moment method for one cell, on the grids that were planned for it."""

import numpy as np
from numpy.polynomial.polynomial import polyval

from ..._core.problems import Array
from ...softmax._planning.exponential_splines import Spline, spline_for
from ...softmax._planning.grids import LEAST_COUPLING, GridPlan, widened
from ...softmax._planning.splines import AXES
from ..runtime.fork_join import ForkJoinPool, pieces
from ..runtime.scratch import aligned
from . import grids, splines
from .boxes import CENTRE, HALF, KEY_CENTRE, KEY_HALF, Scores
from .cells import Cell
from .results import Results, write_rows
from .splines import Lattice


def couplings(cell: Cell, scores: Scores) -> list[float]:
    """For each axis, the greatest product of a query's and a key's offsets from their centres."""
    sizes = cell.box[HALF].tolist(), cell.box[KEY_HALF].tolist()
    products = (g * q * k for g, q, k in zip(scores.gain.tolist(), *sizes, strict=False))
    return [max(product, LEAST_COUPLING) for product in products]


def _matrix(spline: Spline, coupling: float, key_intervals: int, query_intervals: int) -> Array:
    """The exponentials between two grids' nodes, over the queries' deconvolution factor."""
    order = spline.pieces.shape[1]
    keys, queries = (
        (2 * np.arange(n + order - 1) - (n + order - 2)) / n
        for n in (key_intervals, query_intervals)
    )
    log_gain = polyval((2 * coupling * keys / query_intervals) ** 2, spline.log_gain)
    return np.asarray(np.exp(np.outer(coupling * queries, keys) - log_gain))


class CellGrids:
    """The grids of one cell. Any of its keys may be spread, and read at any of its queries."""

    def __init__(self, cell: Cell, chosen: GridPlan, scores: Scores, pool: ForkJoinPool) -> None:
        self.box, self.bias = cell.box, cell.pruned.reference_bias
        self.scores, self.pool = scores, pool
        spline, key_half = spline_for(chosen.order, chosen.step), cell.box[KEY_HALF]
        self.log_gain = spline.log_gain

        def lattice(centre: int, half: Array, intervals: list[int]) -> Lattice:
            nodes = grids.lattice(chosen.order, cell.box[centre], half, intervals)
            return nodes._replace(pieces=spline.pieces)

        # The queries' box is as wide as the plan allows, so that derivatives cancel least.
        coupling, key_half = chosen.greatest_couplings(), key_half[: len(scores.gain)]
        half = widened(coupling, scores.gain, key_half)
        self.key_nodes = lattice(KEY_CENTRE, key_half, chosen.key_intervals)
        self.query_nodes = lattice(CENTRE, half, chosen.query_intervals)
        self.key_steps = 2 * key_half / self.key_nodes.intervals
        self.units = key_half * self.query_nodes.intervals / (2 * coupling)
        axes = zip(coupling, chosen.key_intervals, chosen.query_intervals, strict=True)
        self.matrices = [_matrix(spline, *axis) for axis in axes]

    def spread(self, keys: Array, values: Array) -> Array:
        """The moments of these keys. `values` are as in `TreeContext`."""
        box, bias, scores = self.box, self.bias, self.scores
        return grids.spread(keys, values, box, bias, scores, self.key_nodes, self.pool)

    def read(self, grid: Array, queries: Array, results: Results) -> None:
        """Write the results of these queries, which it reorders, from the moments of their keys."""

        def write(own: Array, totals: Array) -> None:
            axes = np.zeros((3, AXES))
            axes[:2, : len(self.units)] = self.key_steps, self.units
            write_rows(own, totals, self.box, self.bias, self.scores, axes, self.log_gain, results)

        for matrix in self.matrices:
            grid = _transform(matrix, grid, self.pool)
        nodes, has_cotangents = self.query_nodes, len(results.cotangents) > 0
        grids.sort_queries(queries, nodes, grid.shape[1])
        grids.interpolate(queries, grid, nodes, has_cotangents, write, self.pool)


def _transform(matrix: Array, grid: Array, pool: ForkJoinPool) -> Array:
    (new, old), channels = matrix.shape, grid.shape[1]
    source = grid.reshape(old, -1, channels)
    target = aligned(np.float64, source.shape[1], new, channels)
    parts = pieces(len(target), int(grids.TASK_SECONDS / (5e-11 * matrix.size * channels)))
    pool.map(lambda part: splines.transform(matrix, source[:, part], target[part]), parts)
    return target.reshape(-1, channels)
