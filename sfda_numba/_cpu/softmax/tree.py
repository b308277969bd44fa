"""The halfspace method: split the queries like a k-d tree until a cell is cheap to finish.

Under a causal mask, a query's position is one more axis to split.
"""

import functools
from collections.abc import Callable

import numpy as np

from ..._core.problems import Array
from ...softmax._planning.cells import DEEP, Planner
from . import causal, cells, moments, peeling, rotation
from .boxes import CENTRE, HALF
from .cells import Cell
from .context import TASK_SECONDS, TreeContext

# The queries' ids, as an axis.
_POSITION = -1
# A cell that takes this many seconds is worth sampling, to look for outliers.
_SECONDS_TO_PEEL = 0.2
# One whose moments take this long is first split `_LOOKAHEAD` times over, in a sample.
_SECONDS_TO_LOOK_AHEAD, _LOOKAHEAD, _SAMPLE = 0.08, 3, 2048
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

    The parts of a peeled cell aren't peeled again, and only the halves of a rotated one turn again.
    """
    n = len(queries)
    if _is_leaf(context, n, keys.shape[1]):
        return context.by_pairs(queries, keys, tail)
    cell = Cell.around(queries, keys, context.scores, tail)
    m, near, near_seen, tail, _, greatest_lead = cell.pruned
    if _is_leaf(context, n, m):
        return context.by_pairs(queries, cell.keys, tail)
    descend = functools.partial(_descend, tail=tail, depth=depth + 1, may_peel=may_peel)
    split = functools.partial(_split, context, cell, depth, descend)
    # Only keys that all the queries see can rule others out.
    if not near_seen or near > max(near_seen / _LEAST_SEEN, _FEW_KEYS):
        return split(_POSITION)

    planner = context.planner._replace(masked_keys=context.masked_keys(cell))
    couplings, is_stalled = moments.couplings(cell, context.scores), m == keys.shape[1]
    estimates = planner.estimate(n, m, near, couplings, cell.widest_axis)
    by_grids = min(estimates.by_moments, estimates.by_halves)

    least = _SECONDS_TO_ROTATE[0] + _SECONDS_TO_ROTATE[1] * (n + m)
    is_crowded = n * near * planner.pair_seconds > least
    may_rotate &= (is_crowded or is_stalled) and min(by_grids, estimates.by_pairs) > least
    if may_rotate and (rotated := rotation.choose(cell, context, is_crowded)):
        context.record("rotated", n)
        descend = functools.partial(descend, tail=rotated.tail, may_rotate=False)
        return rotation.solve(cell, rotated.frame, context, descend)

    estimates = estimates._replace(by_pairs=planner.by_leaves(n, m, near))
    seconds = min(by_grids, estimates.by_pairs)
    may_peel &= (is_stalled or 2 * near > m) and seconds > _SECONDS_TO_PEEL
    if may_peel and (inliers := peeling.choose(cell, context._replace(planner=planner), seconds)):
        context.record("peeled", n)
        return peeling.solve(cell, inliers, context, functools.partial(descend, may_peel=False))

    chosen, may_gain = estimates.best_grids, 4 * near < m and seconds > _SECONDS_TO_LOOK_AHEAD
    if not chosen or (may_gain and _splits_gain(context, planner, cell)):
        return split(cell.widest_axis)
    if not planner.masked_keys:
        return context.by_moments(cell, chosen)
    if greatest_lead > _GREATEST_LEAD:
        return split(_POSITION)
    return causal.solve(cell, chosen, context, descend)


def _is_leaf(context: TreeContext, n: int, m: int) -> bool:
    """A long leaf would be cut into tasks at random, so it is split first."""
    is_short = n * m * context.planner.pair_seconds < TASK_SECONDS
    return n < _FEWEST_QUERIES or (is_short and context.planner.is_leaf(n, m))


def _splits_gain(context: TreeContext, planner: Planner, cell: Cell) -> bool:
    """Whether, in a sample, a few more splits drop enough keys to make moments faster."""
    scores, n, m = context.scores._replace(diagonal=np.inf), len(cell.queries), cell.pruned.kept
    queries, keys = (
        cell.queries[:: -(-n // _SAMPLE)].copy(),
        cell.keys[:, :: -(-m // _SAMPLE)].copy(),
    )
    each_query, each_key = n / len(queries), m / keys.shape[1]

    def seconds(some: Array, keys: Array, splits: int) -> tuple[float, float]:
        """For moments now, and after a split."""
        part = Cell.around(some, keys, scores, cell.pruned.tail)
        n, m = each_query * len(some), each_key * part.pruned.kept
        chosen = planner.grids(moments.couplings(part, scores), n, m)
        now = chosen.seconds(n + m) if chosen else np.inf
        if not splits or len(some) < 2:
            return now, np.inf
        halves = np.split(some, [cells.split(some, part.widest_axis, _pivot(context, part))])
        later = sum(min(seconds(half, part.keys, splits - 1)) for half in halves)
        return now, later + planner.costs.visit * (n + 4 * m)

    now, later = seconds(queries, keys, _LOOKAHEAD)
    return later < now


def _pivot(context: TreeContext, cell: Cell) -> float:
    """The middle of the widest axis, or zero if that is near: there attention's best key jumps.

    The origin needs every key, though, so a cut through it would leave them all to both halves.
    """
    d, axis = len(context.scores.gain), cell.widest_axis
    centres, halves = cell.box[CENTRE, :d].tolist(), cell.box[HALF, :d].tolist()
    if context.scores.is_gaussian or abs(centres[axis]) > halves[axis] / 2:
        return float(centres[axis])
    has_origin = all(abs(centre) <= half for centre, half in zip(centres, halves, strict=True))
    return float(centres[axis]) if has_origin else 0.0


def _split(
    context: TreeContext, cell: Cell, depth: int, descend: Callable[..., None], axis: int
) -> None:
    """Solve the two halves of a cell."""
    queries, keys, n = cell.queries, cell.keys, len(cell.queries)
    context.record("split", n)
    if depth >= DEEP:
        queries[:] = queries[queries[:, axis].argsort(kind="stable")]
        cut = n // 2
    elif axis == _POSITION:
        pivot = float(np.quantile(queries[:, axis], _EARLY_SHARE))
        cut = cells.split(queries, queries.shape[1] - 1, pivot)
    else:
        cut = cells.split(queries, axis, _pivot(context, cell))
    halves = queries[:cut], queries[cut:]
    context.pool.map(lambda x: descend(context, x, keys), halves, context.splitters_for(keys))
