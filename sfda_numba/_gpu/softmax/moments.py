"""The moment method for many cells, on the grids that were planned for them."""

import cupy
import numpy as np

from ..._core.problems import Array
from ..._cuda.jit import WARP
from ..._cuda.softmax import rows, transform
from ..._cuda.softmax.transform import Matrices
from ...softmax._budget import GREATEST_OWN_SHARE
from ...softmax._planning.grids import LEAST_COUPLING, Grids, widened
from ..arrays import to_device
from . import costs, grids, pairs
from .lists import Lists, upload
from .sums import Sum
from .survey import Cells, centres_and_halves


@np.errstate(over="ignore")
def couplings(total: Sum, cells: Cells) -> Array:
    """(cells, d), as `Planner.grids` takes them."""
    halves, key_halves = (centres_and_halves(x)[1] for x in (cells.extents, cells.key_extents))
    return np.maximum(total.gain * halves * key_halves, LEAST_COUPLING)


def solve(total: Sum, cells: Cells, chosen: list[Grids]) -> None:
    """Write the results of these cells' queries. Those of one order share their launches."""
    orders = np.array([x.order for x in chosen])
    intervals = np.array([(x.key_intervals, x.query_intervals) for x in chosen])
    shapes = intervals + orders[:, None, None] - 1
    entries = 2 * shapes.max(axis=1).prod(axis=1) * total.planner.channels
    entries += shapes.prod(axis=1).max(axis=1)
    for order in np.unique(orders).tolist():
        alike = np.flatnonzero(orders == order)
        batches = np.cumsum(8 * entries[alike]) // costs.BATCH_BYTES
        for some in np.split(alike, np.flatnonzero(np.diff(batches)) + 1):
            _solve_alike(total, cells.select(some), order, intervals[some, 0], intervals[some, 1])


def _solve_alike(
    total: Sum, cells: Cells, order: int, key_intervals: Array, query_intervals: Array
) -> None:
    coupling, boxes = couplings(total, cells), cells.boxes()
    key_centres, key_halves = centres_and_halves(cells.key_extents)
    centres, halves = (
        centres_and_halves(cells.extents)[0],
        widened(coupling, total.gain, key_halves),
    )
    key_nodes, key_shapes = grids.lattices(order, key_centres, key_halves, key_intervals)
    query_nodes, query_shapes = grids.lattices(order, centres, halves, query_intervals)

    moments = grids.spread(total, cells.keys, boxes, total.scores, key_nodes, key_shapes)
    for axis_coupling, olds, news in zip(coupling.T, key_shapes.T, query_shapes.T, strict=True):
        moments = grids.contract(moments, _exponentials(order, axis_coupling, olds, news), news)
    queries, totals = grids.interpolate(total, cells.queries, query_nodes, moments)

    steps = np.stack(
        [2 * key_halves / key_intervals, key_halves * query_intervals / (2 * coupling)]
    )
    failures = grids.no_failures(queries)
    queries.launch(rows.from_moments, WARP)(
        totals, boxes, key_nodes, to_device(steps), total.scores, GREATEST_OWN_SHARE,
        total.points, total.results, failures,
    )  # fmt: skip
    finished = queries.total
    if total.scores.skips_own:
        left = grids.failed(queries, failures)
        pairs.solve(total, cells._replace(queries=left).select(left.counts > 0))
        finished -= left.total
    total.advance(finished)


def _exponentials(order: int, coupling: Array, olds: Array, news: Array) -> Matrices:
    items = Lists.end_to_end(None, olds * news)
    across, reach, layout = 1, items.total, upload(items.starts, news, olds, news)
    matrices = Matrices(cupy.empty(items.total), across, reach, *layout)
    items.launch(transform.exponentials)(order, to_device(coupling), matrices)
    return matrices
