"""The moment method for many cells, on the grids that were planned for them."""

import cupy
import numpy as np

from ..._core.problems import Array
from ..._cuda.jit import WARP
from ..._cuda.softmax import results, transform
from ..._cuda.softmax.transform import Matrices
from ...softmax._budget import GREATEST_OWN_SHARE
from ...softmax._planning.grids import LEAST_COUPLING, GridPlan, widened
from ..arrays import to_device
from . import costs, grids, pairs
from .cells import Cells, centres_and_halves
from .context import BatchContext
from .lists import Lists, upload


@np.errstate(over="ignore")
def couplings(context: BatchContext, cells: Cells) -> Array:
    """(cells, d), as `Planner.grids` takes them."""
    halves, key_halves = (centres_and_halves(x)[1] for x in (cells.extents, cells.key_extents))
    return np.maximum(context.gain * halves * key_halves, LEAST_COUPLING)


def solve(context: BatchContext, cells: Cells, chosen: list[GridPlan]) -> None:
    """Write the results of these cells' queries. Those of one order share their launches."""
    orders = np.array([x.order for x in chosen])
    intervals = np.array([(x.key_intervals, x.query_intervals) for x in chosen])
    shapes = intervals + orders[:, None, None] - 1
    entries = 2 * shapes.max(axis=1).prod(axis=1) * context.planner.channels
    entries += shapes.prod(axis=1).max(axis=1)
    for order in np.unique(orders).tolist():
        alike = np.flatnonzero(orders == order)
        batches = np.cumsum(8 * entries[alike]) // costs.BATCH_BYTES
        for some in np.split(alike, np.flatnonzero(np.diff(batches)) + 1):
            _solve_alike(context, cells.select(some), order, intervals[some, 0], intervals[some, 1])


def _solve_alike(
    context: BatchContext, cells: Cells, order: int, key_intervals: Array, query_intervals: Array
) -> None:
    coupling, boxes = couplings(context, cells), cells.boxes()
    key_centres, key_halves = centres_and_halves(cells.key_extents)
    centres = centres_and_halves(cells.extents)[0]
    halves = widened(coupling, context.gain, key_halves)
    key_nodes, key_shapes = grids.lattices(order, key_centres, key_halves, key_intervals)
    query_nodes, query_shapes = grids.lattices(order, centres, halves, query_intervals)

    moments = grids.spread(context, cells.keys, boxes, context.scores, key_nodes, key_shapes)
    for axis_coupling, old, new in zip(coupling.T, key_shapes.T, query_shapes.T, strict=True):
        moments = grids.contract(moments, _exponentials(order, axis_coupling, old, new), new)
    queries, totals = grids.interpolate(context, cells.queries, query_nodes, moments)

    steps = np.stack(
        [2 * key_halves / key_intervals, key_halves * query_intervals / (2 * coupling)]
    )
    failures = grids.no_failures(queries)
    queries.launch(results.from_moments, WARP)(
        totals, boxes, key_nodes, to_device(steps), context.scores, GREATEST_OWN_SHARE,
        context.points, context.results, failures,
    )  # fmt: skip
    finished = queries.total
    if context.scores.skips_own:
        left = grids.failed(queries, failures)
        pairs.solve(context, cells._replace(queries=left).select(left.counts > 0))
        finished -= left.total
    context.advance(finished)


def _exponentials(order: int, coupling: Array, old_sizes: Array, new_sizes: Array) -> Matrices:
    items = Lists.end_to_end(None, old_sizes * new_sizes)
    layout = upload(items.starts, new_sizes, old_sizes, new_sizes)
    matrices = Matrices(cupy.empty(items.total), 1, items.total, *layout)  # row-major, and full
    items.launch(transform.exponentials)(order, to_device(coupling), matrices)
    return matrices
