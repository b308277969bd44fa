"""The halfspace method: split the queries like a k-d tree until a cell is cheap to finish."""

import functools
import math

import numpy as np

from ..._problems import Array
from . import cells, cores, moments
from .cells import CENTRE, Cell
from .sums import Sum

# A cell that takes less than this by pairs isn't worth planning in Python.
_SMALL_SECONDS = 1.5e-3
# A cell with more queries than this is split even if its keys are few, as its halves may drop more.
_MOST_QUERIES = 2**15
# A cell that takes this many seconds is worth a look at samples of its points.
_WORTH_A_SURVEY = 0.25
# Beyond this depth, cuts go through the median, so that even wild outliers end the recursion.
_DEEP = 60


def solve(total: Sum, queries: Array, keys: Array) -> None:
    """Write the results of these queries, which it reorders."""
    _descend(total, queries, keys, total.budget.tail, 0, True)


def _descend(
    total: Sum, queries: Array, keys: Array, tail: float, depth: int, may_peel: bool
) -> None:
    """`tail` is the fraction of each row's weight that is still free to drop.

    The parts of a cell that has given up its core must be split before they `may_peel` another.
    """
    n, pair = len(queries), total.pair_seconds
    channels, error = total.values.shape[1], total.spline_error
    point = moments.cheapest_point(len(total.scores.gain), channels, error)

    def suits_pairs(m: int) -> bool:
        moments_lose = n * m * pair < (n + m) * point
        return n * m * pair < _SMALL_SECONDS or (moments_lose and n <= _MOST_QUERIES) or n < 2

    if suits_pairs(keys.shape[1]):
        return total.by_pairs(queries, keys, tail)
    cell = Cell.around(queries, keys, total.scores, tail)
    keys, (m, near, tail, _), axis = cell.keys, cell.trimmed, cell.widest_axis
    if suits_pairs(m):
        return total.by_pairs(queries, keys, tail)

    coupling = moments.couplings(cell, total.scores)
    chosen = moments.cheapest(coupling, n + m, channels, error)
    by_pairs = n * pair * (near + 0.1 * (m - near) + 100)
    # Each half would have a smaller grid and somewhat fewer keys, but would spread them anew.
    points = n / 2 + near + 0.7 * (m - near)
    coupling[axis] *= 0.45
    half = moments.cheapest(coupling, points, channels, error) if chosen else None
    by_halves = 2 * half.seconds(points) + 5e-9 * (n + 2 * m) if half else math.inf
    whole = chosen.seconds(n + m) if chosen else math.inf
    is_costly = min(whole, by_halves, n * pair * (near + 0.1 * m)) > _WORTH_A_SURVEY
    if is_costly and (survey := cores.survey(cell, total)):
        by_pairs, core = survey
        if may_peel and core and core.seconds < cores.CLEARLY * min(whole, by_halves):
            descend = functools.partial(_descend, tail=tail, depth=depth + 1, may_peel=False)
            return cores.solve(cell, core, total, descend)
    if chosen and whole <= min(by_pairs, by_halves):
        return total.by_moments(cell, chosen)

    pivot = cell.box[CENTRE, axis] if depth < _DEEP else np.median(queries[:, axis])
    cut = cells.split(queries, axis, float(pivot))
    if depth >= _DEEP and min(cut, n - cut) < n // 4:  # ties at the median
        queries[:] = queries[queries[:, axis].argsort(kind="stable")]
        cut = n // 2
    halves = queries[:cut], queries[cut:]
    total.team.map(lambda half: _descend(total, half, keys, tail, depth + 1, True), halves)
    return None
