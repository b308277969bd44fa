"""The Gauss transform by one convolution on a grid, for the rows where that is provably enough."""

import cupy
import numpy as np

from ..._core.arrays import compact, to_host
from ..._cuda.jit import WARP
from ..._cuda.softmax import results
from ..._cuda.softmax.cells import Boxes, Scores
from ..._cuda.softmax.transform import Matrices
from ...softmax._planning.convolution import is_worth_planning, plan
from ..arrays import to_device
from . import grids
from .context import BatchContext
from .lists import Lists, upload


def solve(context: BatchContext, queries: Lists, keys: Lists) -> Lists:
    """Write the results that one grid gives within budget, and return the other queries."""
    n, m, d, points = queries.total, keys.total, context.planner.d, context.points
    if not is_worth_planning(n, m, context.planner):
        return queries
    extents = keys.extents(points.keys)
    queries.extents(points.queries, into=extents[..., :d])
    (extent,) = to_host(extents)
    limits, top = extent[:, :d] * [[-1], [1]], float(extent[1, d])
    chosen = plan(
        limits, context.gain, n, m, context.has_cotangents, context.budget, context.planner
    )
    if chosen is None:
        return queries

    box = chosen.centre[None], chosen.half[None], np.array([chosen.intervals])
    nodes, shapes = grids.lattices(chosen.order, *box)
    # With no gain, a key's lead is its bias less the reference's.
    flat = Scores(cupy.zeros(d), is_gaussian=False, skips_own=False)
    boxes = Boxes(cupy.zeros((1, 2, d)), to_device(np.append(np.zeros(d), top)[None]))
    grid = grids.spread(context, keys, boxes, flat, nodes, shapes)
    taps, reach = to_device(chosen.taps), len(chosen.taps) // 2
    for size in shapes.T:
        # Entry (old, new) of this matrix is the tap at reach + old − new.
        band = Matrices(taps, -1, reach, *upload(np.array([reach]), np.array([1]), size, size))
        grid = grids.contract(grid, band, size)
    queries, totals = grids.interpolate(context, queries, nodes, grid)

    least = chosen.least_density(float(compact(grid.entries[:, points.cotangents.shape[1]]).max()))
    failures = grids.no_failures(queries)
    queries.launch(results.from_convolution, WARP)(
        totals, nodes, top, context.scores, least, points, context.results, failures
    )
    left = grids.failed(queries, failures)
    context.advance(n - left.total)
    if context.plan:
        context.plan.add_cell("convolution", n - left.total)
    return left
