"""The moment method for one cell, on the grids that were planned for it."""

import numpy as np

from ..._core.problems import Array
from ...softmax._planning.grids import LEAST_COUPLING, GridPlan, widened
from ...softmax._planning.splines import AXES
from ..runtime.fork_join import ForkJoinPool, pieces
from ..runtime.scratch import aligned
from . import grids, splines
from .boxes import CENTRE, HALF, KEY_CENTRE, KEY_HALF, Scores
from .cells import Cell
from .results import Results, write_rows


def couplings(cell: Cell, scores: Scores) -> list[float]:
    """For each axis, the greatest product of a query's and a key's offsets from their centres."""
    sizes = cell.box[HALF].tolist(), cell.box[KEY_HALF].tolist()
    products = (g * q * k for g, q, k in zip(scores.gain.tolist(), *sizes, strict=False))
    return [max(product, LEAST_COUPLING) for product in products]


def _matrix(order: int, coupling: float, key_intervals: int, query_intervals: int) -> Array:
    """The exponentials between two grids' nodes, over the queries' deconvolution factor."""
    keys, queries = (
        (2 * np.arange(n + order - 1) - (n + order - 2)) / n
        for n in (key_intervals, query_intervals)
    )
    half_step = np.maximum(abs(coupling * keys / query_intervals), 1e-100)
    deconvolution = (np.sinh(half_step) / half_step) ** order
    return np.exp(np.outer(coupling * queries, keys)) / deconvolution


def solve(
    cell: Cell,
    chosen: GridPlan,
    values: Array,
    scores: Scores,
    results: Results,
    pool: ForkJoinPool,
) -> None:
    """Write the results of the cell's queries. `values` are as in `TreeContext`."""
    order, box, bias = chosen.order, cell.box, cell.pruned.reference_bias
    key_nodes = grids.lattice(order, box[KEY_CENTRE], box[KEY_HALF], chosen.key_intervals)
    coupling, key_half = np.array(couplings(cell, scores)), box[KEY_HALF, : len(scores.gain)]
    half = widened(coupling, scores.gain, key_half)
    query_nodes = grids.lattice(order, box[CENTRE], half, chosen.query_intervals)
    key_steps = 2 * key_half / key_nodes.intervals
    units = key_half * query_nodes.intervals / (2 * coupling)

    def write(queries: Array, totals: Array) -> None:
        axes = np.zeros((4, AXES))
        axes[:2, : len(units)] = key_steps, units
        write_rows(queries, totals, box, bias, scores, axes, order, results)

    grid = grids.spread(cell.keys, values, box, bias, scores, key_nodes, pool)
    for axis in zip(coupling, chosen.key_intervals, chosen.query_intervals, strict=True):
        grid = _transform(_matrix(order, *axis), grid, pool)
    grids.sort_queries(cell.queries, query_nodes, values.shape[1])
    grids.interpolate(cell.queries, grid, query_nodes, len(results.cotangents) > 0, write, pool)


def _transform(matrix: Array, grid: Array, pool: ForkJoinPool) -> Array:
    (new, old), channels = matrix.shape, grid.shape[1]
    source = grid.reshape(old, -1, channels)
    target = aligned(np.float64, source.shape[1], new, channels)
    parts = pieces(len(target), int(grids.TASK_SECONDS / (5e-11 * matrix.size * channels)))
    pool.map(lambda part: splines.transform(matrix, source[:, part], target[part]), parts)
    return target.reshape(-1, channels)
