"""The Gauss transform by one convolution on one grid: whether to try it, and which rows pass.

Its error is a small part of the greatest density. That is within budget wherever the density isn't
far below the greatest; the other queries are left for the tree.
"""

import math
from typing import NamedTuple

import numpy as np

from ..._core.problems import Array
from .._budget import Budget
from .cells import Planner
from .gaussian_taps import stencil, step_for
from .splines import AXES

#: The orders of spline that are tried.
ORDERS = 4, 6, 8, 10, 12
# The step is set so that rows pass down to one of these fractions of the greatest density. Beside
# each is a factor on its time, for the rows that it is likely to leave to the tree.
_CONTRASTS = (1 / 7, 2.0), (1 / 16, 1.25), (1 / 1000, 1.0)
# The tree would sum the pairs within this many bandwidths.
_REACH = 8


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
) -> Convolution | None:
    """The best grid between these least and greatest coordinates, if it would beat the tree."""
    (low, high), d, costs = limits, planner.d, planner.costs
    widths = ((high - low) * np.sqrt(gain)).tolist()
    # The error may take the shares of both the weights and the tail. It counts twice in an output.
    allowed = budget.weights / 2 + budget.tail
    options = _options(widths, n + m, allowed, has_cotangents, planner)
    if not options:
        return None
    _, seconds, order, step, intervals = min(options)
    pairs = n * m * math.prod(min(1, 2 * _REACH / max(width, 1)) for width in widths)
    if seconds > pairs * planner.pair_seconds + (n + m) * d * costs.gaussian_tree:
        return None
    half, (taps, bound) = np.array(intervals) * step / 2 / np.sqrt(gain), stencil(order, step)
    error = (1 + bound) ** d - 1
    return Convolution(order, low / 2 + high / 2, half, intervals, taps, error, allowed)


def _options(
    widths: list[float], points: int, allowed: float, has_cotangents: bool, planner: Planner
) -> list[tuple[float, float, int, float, list[int]]]:
    """The time with its penalty and without, the order, the step and the intervals of each grid."""
    d, channels, costs = planner.d, planner.channels, planner.costs
    once, each_axis, each_step = costs.node
    if not max(widths) < costs.convolution_bytes:
        return []
    options = []
    for order in ORDERS[has_cotangents:]:  # the lowest needs steps too fine for a derivative
        for contrast, penalty in _CONTRASTS:
            if step := step_for(order, allowed * contrast / d):
                # The margin is for the rounding of the box.
                intervals = [math.ceil(width / step + 0.01) for width in widths]
                entries = math.prod(n + order - 1 for n in intervals) * channels
                seconds = points * costs.point_seconds(order, d, channels)
                seconds += entries * (once + d * (each_axis + each_step / step))
                if 8 * entries <= costs.convolution_bytes:
                    options.append((seconds * penalty, seconds, order, step, intervals))
    return options
