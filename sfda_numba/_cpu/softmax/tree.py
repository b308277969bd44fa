"""The halfspace method: split the queries like a k-d tree until a cell is cheap to finish."""

import functools

import numpy as np

from ..._core.problems import Array
from ...softmax._planning.cells import DEEP
from . import cells, moments, peeling
from .boxes import CENTRE
from .cells import Cell
from .context import TreeContext

# A cell that takes this many seconds is worth sampling, to look for outliers.
_SECONDS_TO_SAMPLE = 0.25
# However many keys a cell has, this many threads may split it. Each holds its cell's ancestors.
_LEAST_THREADS = 4


def solve(context: TreeContext, queries: Array, keys: Array) -> None:
    """Write the results of these queries, which it reorders."""
    _descend(context, queries, keys, context.budget.tail, 0, True)


def _descend(
    context: TreeContext, queries: Array, keys: Array, tail: float, depth: int, may_peel: bool
) -> None:
    """`tail` is the fraction of each row's weight that is still free to drop.

    `may_peel` is False for the parts of a cell that was just peeled, until they are split.
    """
    n, planner = len(queries), context.planner
    if planner.is_leaf(n, keys.shape[1]):
        return context.by_pairs(queries, keys, tail)
    cell = Cell.around(queries, keys, context.scores, tail)
    keys, (m, near, tail, _), axis = cell.keys, cell.pruned, cell.widest_axis
    if planner.is_leaf(n, m):
        return context.by_pairs(queries, keys, tail)

    estimates = planner.estimate(n, m, near, moments.couplings(cell, context.scores), axis)
    by_grids = min(estimates.by_moments, estimates.by_halves)
    is_costly = min(by_grids, n * planner.pair_seconds * (near + 0.1 * m)) > _SECONDS_TO_SAMPLE
    if is_costly and (sampled := peeling.estimate(cell, context)):
        estimates, inliers = estimates._replace(by_pairs=sampled[0]), sampled[1]
        if may_peel and inliers and inliers.seconds < peeling.REQUIRED_RATIO * by_grids:
            if context.plan:
                context.plan.add_cell("peeled", n)
            descend = functools.partial(_descend, tail=tail, depth=depth + 1, may_peel=False)
            return peeling.solve(cell, inliers, context, descend)
    if chosen := estimates.best_grids:
        return context.by_moments(cell, chosen)

    if context.plan:
        context.plan.add_cell("split", n)
    pivot = cell.box[CENTRE, axis] if depth < DEEP else np.median(queries[:, axis])
    cut = cells.split(queries, axis, float(pivot))
    if depth >= DEEP and min(cut, n - cut) < n // 4:  # ties at the median
        queries[:] = queries[queries[:, axis].argsort(kind="stable")]
        cut = n // 2
    halves = queries[:cut], queries[cut:]
    descend = functools.partial(
        _descend, context, keys=keys, tail=tail, depth=depth + 1, may_peel=True
    )
    context.pool.map(descend, halves, max(context.threads_for(keys), _LEAST_THREADS))
    return None
