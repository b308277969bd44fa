"""The halfspace method: split the queries like a k-d tree until a cell is cheap to finish."""

import functools

import numpy as np

from ..._core.problems import Array
from ...softmax._planning.cells import DEEP
from . import cells, cores, moments
from .boxes import CENTRE
from .cells import Cell
from .sums import Sum

# A cell that takes this many seconds is worth a look at samples of its points.
_WORTH_A_SURVEY = 0.25
# However many keys a cell has, this many threads may split it. Each holds its cell's ancestors.
_LEAST_THREADS = 4


def solve(total: Sum, queries: Array, keys: Array) -> None:
    """Write the results of these queries, which it reorders."""
    _descend(total, queries, keys, total.budget.tail, 0, True)


def _descend(
    total: Sum, queries: Array, keys: Array, tail: float, depth: int, may_peel: bool
) -> None:
    """`tail` is the fraction of each row's weight that is still free to drop.

    The parts of a cell that has given up its core must be split before they `may_peel` another.
    """
    n, planner = len(queries), total.planner
    if planner.is_leaf(n, keys.shape[1]):
        return total.by_pairs(queries, keys, tail)
    cell = Cell.around(queries, keys, total.scores, tail)
    keys, (m, near, tail, _), axis = cell.keys, cell.trimmed, cell.widest_axis
    if planner.is_leaf(n, m):
        return total.by_pairs(queries, keys, tail)

    ways = planner.ways(n, m, near, moments.couplings(cell, total.scores), axis)
    by_grids = min(ways.by_moments, ways.by_halves)
    is_costly = min(by_grids, n * planner.pair_seconds * (near + 0.1 * m)) > _WORTH_A_SURVEY
    if is_costly and (survey := cores.survey(cell, total)):
        ways, core = ways._replace(by_pairs=survey[0]), survey[1]
        if may_peel and core and core.seconds < cores.CLEARLY * by_grids:
            if total.plan:
                total.plan.add_cell("peeled", n, m)
            descend = functools.partial(_descend, tail=tail, depth=depth + 1, may_peel=False)
            return cores.solve(cell, core, total, descend)
    if chosen := ways.best_grids:
        return total.by_moments(cell, chosen)

    if total.plan:
        total.plan.add_cell("split", n, m)
    pivot = cell.box[CENTRE, axis] if depth < DEEP else np.median(queries[:, axis])
    cut = cells.split(queries, axis, float(pivot))
    if depth >= DEEP and min(cut, n - cut) < n // 4:  # ties at the median
        queries[:] = queries[queries[:, axis].argsort(kind="stable")]
        cut = n // 2
    halves = queries[:cut], queries[cut:]
    descend = functools.partial(
        _descend, total, keys=keys, tail=tail, depth=depth + 1, may_peel=True
    )
    total.pool.map(descend, halves, max(total.threads_for(keys), _LEAST_THREADS))
    return None
