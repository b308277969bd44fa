"""The moment method for one cell: the order, the size and the cost of its grids."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ..._core.problems import Array
from .._budget import spline_step
from . import exponential_splines
from .costs import CHANNELS, Costs
from .splines import AXES

#: The orders of spline that are worth trying, for errors above each of these.
ORDERS = {1e-7: (4, 6, 8), 1e-10: (8, 12), -math.inf: (12, 16)}
#: The fewest nodes on an axis of the queries' grid, so that a transform can work in tiles.
FEWEST_NODES = 8
#: A box of queries is widened to this, as a derivative across a narrower one would cancel.
LEAST_COUPLING = 0.01
# Scores may vary by this much over a cell before a product of exponentials could leave float64.
_GREATEST_COUPLING = 200
_GREATEST_STEP = 3.0
# A spline's derivative, which gives a mean of the keys, may have this multiple of its error.
_SLOPE_ERROR = 6
# What Python takes for one chunk of a causal cell.
_CHUNK_SECONDS = 5e-4

#: The orders worth trying, each with the greatest change of score across a step.
Steps: TypeAlias = list[tuple[int, float]]


class GridPlan(NamedTuple):
    order: int
    #: The most that a score changes from one node to the next.
    step: float
    #: Steps along each axis.
    key_intervals: list[int]
    query_intervals: list[int]
    #: Rough times for one key or query, and for the work that is independent of their number.
    point_seconds: float
    fixed_seconds: float
    #: Under a causal mask, how many times the keys' grid is transformed as it fills.
    chunks: int = 1

    def seconds(self, points: float) -> float:
        return self.fixed_seconds + points * self.point_seconds

    def in_chunks(self, triangle_seconds: float) -> "GridPlan":
        """Under a causal mask whose pairs take this long. Each chunk leaves a small triangle."""
        once = self.fixed_seconds + _CHUNK_SECONDS
        chunks = max(1, round(math.sqrt(triangle_seconds / once)))
        return self._replace(fixed_seconds=chunks * once + triangle_seconds / chunks, chunks=chunks)

    def greatest_couplings(self) -> Array:
        """The most that these grids allow on each axis."""
        keys, queries = np.array(self.key_intervals), np.array(self.query_intervals)
        return np.asarray(self.step / 2 * np.minimum(keys, queries / (1 + (self.order - 2) / keys)))


@functools.lru_cache(maxsize=64)
def steps_for(d: int, error: float, is_exponential: bool, has_derivatives: bool) -> Steps:
    """The splines for this relative error in each weight."""
    if not 0 < d <= AXES:
        return []
    share = math.expm1(math.log1p(error) / (2 * d))
    slope = _SLOPE_ERROR * error if has_derivatives else math.inf
    orders = next(orders for least, orders in ORDERS.items() if error > least)
    steps = (
        exponential_splines.longest_step(order, share, slope)
        if is_exponential
        else spline_step(order, share)
        for order in orders
    )
    return [(order, min(step, _GREATEST_STEP)) for order, step in zip(orders, steps, strict=True)]


def cheapest_point(d: int, channels: int, steps: Steps, costs: Costs) -> float:
    """The least time that moments can take for a key or a query."""
    return costs.point_seconds(steps[0][0], d, channels) if steps else math.inf


def plans(coupling: Sequence[float], channels: int, steps: Steps, costs: Costs) -> list[GridPlan]:
    """The grids of each order that will do.

    An axis's coupling is the greatest product of a query's and a key's offsets from their centres.
    """
    d = len(coupling)
    if not sum(coupling) <= _GREATEST_COUPLING:
        return []
    options = []
    for order, step in steps:
        keys = [max(1, math.ceil(2 * c / step)) for c in coupling]
        # The queries' grid must also serve the key nodes that lie beyond the keys.
        queries = [
            max(1, FEWEST_NODES + 1 - order, math.ceil(2 * c * (1 + (order - 2) / n) / step))
            for c, n in zip(coupling, keys, strict=True)
        ]
        nodes, products = math.prod(n + order - 1 for n in keys), 0.0
        entries = most = nodes
        for old, new in zip(keys, queries, strict=True):
            products += nodes * (new + order + 9)
            nodes = nodes // (old + order - 1) * (new + order - 1)
            entries, most = (old + order) * (new + order), max(most, nodes)
            products += 40 * entries / channels * CHANNELS
        if 8 * most * channels <= costs.grid_bytes[d - 1]:
            fixed = costs.grids + costs.product * products * channels / CHANNELS
            point = costs.point_seconds(order, d, channels)
            options.append(GridPlan(order, step, keys, queries, point, fixed))
    return options


def density(half: Array, intervals: Array) -> Array:
    """Steps in a unit of each coordinate, for `intervals` across boxes of these half-widths."""
    return np.asarray(np.divide(intervals / 2, half, out=np.zeros(half.shape), where=half > 1e-300))


def widened(coupling: Array, gain: Array, key_half: Array) -> Array:
    """The half-widths at which boxes of queries have these couplings."""
    with np.errstate(divide="ignore", over="ignore"):
        return np.asarray(coupling / (gain * key_half))
