"""The Gauss transform by one convolution on one grid: whether to try it, and which rows pass.

Its error is a small part of the greatest density. That is within budget wherever the density isn't
far below the greatest; the other queries are left for the tree.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from ..._core.problems import Array
from .._budget import Budget
from .basis import sample
from .cells import Planner
from .gaussian_taps import stencil, step_for
from .splines import AXES

#: The orders of spline that are tried.
ORDERS = 4, 6, 8, 10, 12
# The step is set so that rows pass down to one of these fractions of the greatest density. Beside
# each is a factor on its time, for the rows that it is likely to leave to the tree.
_CONTRASTS = (1 / 7, 2.0), (1 / 16, 1.25), (1 / 1000, 1.0)
# Where a sample says how many rows that is, these fractions are tried.
_SAMPLED_CONTRASTS = 1 / 7, 1 / 16, 1 / 60, 1 / 250, 1 / 1000
# The tree would sum the pairs within this many bandwidths.
_REACH = 8
# The greatest node of a grid, which the certificate uses, exceeds the greatest density a little.
_OVERSHOOT = 1.3
# The queries and points in that sample, and how long a plan must take to be worth one.
_QUERIES, _POINTS, _SECONDS_TO_SAMPLE = 256, 1024, 0.08
# The sample resolves a kernel that holds this many of its points.
_NEIGHBOURS = 5


class Convolution(NamedTuple):
    order: int
    #: The grid's box, and its steps along each axis.
    centre: Array
    half: Array
    intervals: list[int]
    taps: Array
    #: The sums' error, as a fraction of the greatest density.
    error: float
    #: The fraction of a row's own density that it may be.
    allowed: float

    def least_density(self, greatest_node: float) -> float:
        """The certificate: a row whose computed density is at least this is within budget."""
        return self.error * (greatest_node / (1 - self.error)) / self.allowed


class _Grid(NamedTuple):
    seconds: float
    order: int
    #: In bandwidths.
    step: float
    intervals: list[int]


def is_worth_planning(n: int, m: int, planner: Planner) -> bool:
    return planner.d <= AXES and n * m * planner.pair_seconds >= planner.costs.small_gaussian


def plan(
    limits: Array,
    gain: Array,
    n: int,
    m: int,
    has_cotangents: bool,
    budget: Budget,
    planner: Planner,
    points: tuple[Array, Array] | None = None,
) -> Convolution | None:
    """The best grid between these least and greatest coordinates, if it would beat the tree.

    Given the queries and the keys as `points`, it doesn't assume that they fill that box evenly.
    """
    (low, high), d, costs = limits, planner.d, planner.costs
    widths = ((high - low) * np.sqrt(gain)).tolist()
    # The error may take the shares of both the weights and the tail. It counts twice in an output.
    allowed = budget.weights / 2 + budget.tail
    grids = functools.partial(_grids, widths, n + m, has_cotangents, planner)
    options = [(x.seconds * penalty, x) for c, penalty in _CONTRASTS for x in grids(allowed * c)]
    if not options:
        return None
    _, best = min(options)
    pairs = n * m * math.prod(min(1, 2 * _REACH / max(width, 1)) for width in widths)
    seconds, by_pairs = best.seconds, pairs * planner.pair_seconds
    if points and seconds > _SECONDS_TO_SAMPLE:
        densities, near = _sample(*points, gain)
        each = planner.leaf_seconds(near) * n / len(near)
        seconds, by_pairs = math.inf, each.sum()

        def with_failed_rows(grid: _Grid, contrast: float) -> float:
            return float(grid.seconds + each[densities < contrast].sum())

        options = [
            (with_failed_rows(x, c), x) for c in _SAMPLED_CONTRASTS for x in grids(allowed * c)
        ]
        # A long step can have far more than its expected error, which is too slow to find for all.
        for expected, grid in sorted(options):
            if expected < seconds:
                contrast = _OVERSHOOT * d * stencil(grid.order, grid.step)[1] / allowed
                seconds, best = min((seconds, best), (with_failed_rows(grid, contrast), grid))
    if seconds > by_pairs + (n + m) * d * costs.gaussian_tree:
        return None
    _, order, step, intervals = best
    half, (taps, bound) = np.array(intervals) * step / 2 / np.sqrt(gain), stencil(order, step)
    error = (1 + bound) ** d - 1
    return Convolution(order, low / 2 + high / 2, half, intervals, taps, error, allowed)


def _sample(queries: Array, points: Array, gain: Array) -> tuple[Array, Array]:
    """For some queries, the density as a share of the greatest, and the points within reach.

    The kernel is widened until the sample can resolve it.
    """
    x, y = (
        (z - points[0]) * np.sqrt(gain)
        for z in (sample(queries, _QUERIES), sample(points, _POINTS))
    )
    squares = np.sum([np.subtract.outer(a, b) ** 2 for a, b in zip(x.T, y.T, strict=True)], axis=0)
    last = min(_NEIGHBOURS, len(y)) - 1
    variance = max(np.quantile(np.partition(squares, last, axis=1)[:, last], 0.25), 1)
    densities = np.exp(-squares / (2 * variance)).sum(axis=1)
    near = (squares < _REACH**2).mean(axis=1) * len(points)
    return densities / max(densities.max(), 1e-300), near


def _grids(
    widths: list[float], points: int, has_cotangents: bool, planner: Planner, error: float
) -> list[_Grid]:
    """The grid of each order that has about this error."""
    d, channels, costs = planner.d, planner.channels, planner.costs
    once, each_axis, each_step = costs.node
    if not max(widths) < costs.convolution_bytes:
        return []
    options = []
    for order in ORDERS[has_cotangents:]:  # the lowest needs steps too fine for a derivative
        if step := step_for(order, error / d):
            # The margin is for the rounding of the box.
            intervals = [math.ceil(width / step + 0.01) for width in widths]
            entries = math.prod(n + order - 1 for n in intervals) * channels
            seconds = points * costs.point_seconds(order, d, channels)
            seconds += entries * (once + d * (each_axis + each_step / step))
            if 8 * entries <= costs.convolution_bytes:
                options.append(_Grid(seconds, order, step, intervals))
    return options
