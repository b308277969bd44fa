"""The halfspace method: split the queries like a k-d tree until a cell is cheap to finish.

Under a causal mask, a query's position is one more axis to split.
"""

import functools

import numpy as np

from ..._core.problems import Array
from ...softmax._planning.cells import DEEP
from . import causal, cells, moments, peeling, rotation
from .boxes import CENTRE
from .cells import Cell
from .context import TASK_SECONDS, TreeContext

# A cell that takes this many seconds is worth sampling, to look for outliers.
_SECONDS_TO_SAMPLE = 0.2
# Rotating a cell must have this much to gain: once, and for each query and key.
_SECONDS_TO_ROTATE = 4e-3, 2.5e-7
# With fewer queries than this, pruning a cell's halves would cost more than its pairs.
_FEWEST_QUERIES = 64
# If over `_FEW_KEYS` keys matter to a causal cell, and its first query sees under `_LEAST_SEEN` of
# them, then `_EARLY_SHARE` of its queries are split off by position.
_LEAST_SEEN, _FEW_KEYS, _EARLY_SHARE = 1 / 6, 256, 1 / 4
# On a grid, a key that some queries don't see may lead the reference by this, and not overflow.
_GREATEST_LEAD = 100


def solve(context: TreeContext, queries: Array, keys: Array) -> None:
    """Write the results of these queries, which it overwrites."""
    _descend(context, queries, keys, context.budget.tail, 0)


def _descend(
    context: TreeContext,
    queries: Array,
    keys: Array,
    tail: float,
    depth: int,
    may_peel: bool = True,
    may_rotate: bool = True,
) -> None:
    """`tail` is the fraction of each row's weight that is still free to drop.

    What a cell has just been through, its parts may not go through until they are split.
    """
    n = len(queries)
    if _is_leaf(context, n, keys.shape[1]):
        return context.by_pairs(queries, keys, tail)
    cell = Cell.around(queries, keys, context.scores, tail)
    is_stalled, pruned = cell.pruned.kept == keys.shape[1], cell.pruned
    keys, m, near, tail = cell.keys, pruned.kept, pruned.near, pruned.tail
    if _is_leaf(context, n, m):
        return context.by_pairs(queries, keys, tail)
    # Only keys that all the queries see can rule others out.
    if not pruned.near_seen or near > max(pruned.near_seen / _LEAST_SEEN, _FEW_KEYS):
        return _split(context, cell, -1, depth)

    planner, axis = (
        context.planner._replace(masked_keys=context.masked_keys(cell)),
        cell.widest_axis,
    )
    estimates = planner.estimate(n, m, near, moments.couplings(cell, context.scores), axis)
    estimates = estimates._replace(by_pairs=planner.by_leaves(n, m, near))
    by_grids = min(estimates.by_moments, estimates.by_halves)
    by_near_pairs = n * near * planner.pair_seconds
    descend = functools.partial(_descend, tail=tail, depth=depth + 1)

    least = _SECONDS_TO_ROTATE[0] + _SECONDS_TO_ROTATE[1] * (n + m)
    is_crowded = by_near_pairs > least
    is_slow = min(by_grids, estimates.by_pairs) > least and (is_crowded or is_stalled)
    if may_rotate and is_slow and (rotated := rotation.choose(cell, context, is_crowded)):
        context.record("rotated", n)
        descend = functools.partial(descend, tail=rotated.tail, may_peel=may_peel, may_rotate=False)
        return rotation.solve(cell, rotated.frame, context, descend)

    seconds = min(by_grids, estimates.by_pairs)
    may_peel &= seconds > _SECONDS_TO_SAMPLE
    if may_peel and (inliers := peeling.choose(cell, context._replace(planner=planner), seconds)):
        context.record("peeled", n)
        return peeling.solve(cell, inliers, context, descend)

    if not (chosen := estimates.best_grids):
        return _split(context, cell, axis, depth)
    if not planner.masked_keys:
        return context.by_moments(cell, chosen)
    if pruned.greatest_lead > _GREATEST_LEAD:
        return _split(context, cell, -1, depth)
    return causal.solve(cell, chosen, context, descend)


def _is_leaf(context: TreeContext, n: int, m: int) -> bool:
    """A long leaf would be cut into tasks at random, so it is split first."""
    is_short = n * m * context.planner.pair_seconds < TASK_SECONDS
    return n < _FEWEST_QUERIES or (is_short and context.planner.is_leaf(n, m))


def _split(context: TreeContext, cell: Cell, axis: int, depth: int) -> None:
    """Solve the two halves of a cell. The last axis is the queries' position."""
    queries, keys, n = cell.queries, cell.keys, len(cell.queries)
    context.record("split", n)
    if axis < 0:
        pivot = np.quantile(queries[:, axis], _EARLY_SHARE)
    else:
        pivot = cell.box[CENTRE, axis] if depth < DEEP else np.median(queries[:, axis])
    cut = cells.split(queries, axis % queries.shape[1], float(pivot))
    if depth >= DEEP and min(cut, n - cut) < n // 4:  # ties at the median
        queries[:] = queries[queries[:, axis].argsort(kind="stable")]
        cut = n // 2
    descend = functools.partial(
        _descend, context, keys=keys, tail=cell.pruned.tail, depth=depth + 1
    )
    context.pool.map(descend, (queries[:cut], queries[cut:]), context.splitters_for(keys))
