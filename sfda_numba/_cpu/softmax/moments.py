"""The moment method for one cell: the size and cost of its grids, and the calls that use them."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._budget import spline_step
from ..._problems import Array
from ..scratch import aligned
from ..team import Team, pieces
from . import grids, splines
from .cells import CENTRE, HALF, KEY_CENTRE, KEY_HALF, Cell, Scores
from .direct import CHANNELS
from .leaves import Results
from .splines import AXES, FEWEST_NODES

# Scores may vary by this much over a cell before a product of exponentials could leave float64.
_GREATEST_COUPLING = 200
_GREATEST_STEP = 3.0
# A box of queries is widened to this, as a derivative across a narrower one would cancel.
_LEAST_COUPLING = 0.01
# The size of a grid, by its number of axes. With four, a small one would mean far too many cells.
_MOST_BYTES = {1: 48 * 2**20, 2: 48 * 2**20, 3: 112 * 2**20, 4: 256 * 2**20}


class Grids(NamedTuple):
    order: int
    #: Steps along each axis.
    key_intervals: list[int]
    query_intervals: list[int]
    #: Rough times for one key or query, and for the work that is independent of their number.
    point_seconds: float
    fixed_seconds: float

    def seconds(self, points: float) -> float:
        return self.fixed_seconds + points * self.point_seconds


@functools.lru_cache(maxsize=64)
def _steps(d: int, error: float) -> list[tuple[int, float]]:
    """The orders worth trying, each with the greatest change of score across a step."""
    share = math.expm1(math.log1p(error) / (2 * d))
    orders = (4, 6, 8) if error > 1e-7 else (8, 12) if error > 1e-10 else (12, 16)
    return [(order, min(spline_step(order, share), _GREATEST_STEP)) for order in orders]


def cheapest_point(d: int, channels: int, error: float) -> float:
    """The least time that moments can take for a key or a query."""
    return grids.point_seconds(_steps(d, error)[0][0], d, channels) if 0 < d <= AXES else math.inf


def couplings(cell: Cell, scores: Scores) -> list[float]:
    """For each axis, the greatest product of a query's and a key's offsets from their centres."""
    sizes = cell.box[HALF].tolist(), cell.box[KEY_HALF].tolist()
    products = (g * q * k for g, q, k in zip(scores.gain.tolist(), *sizes, strict=False))
    return [max(product, _LEAST_COUPLING) for product in products]


def cheapest(coupling: Sequence[float], points: float, channels: int, error: float) -> Grids | None:
    """The best grids for this relative error in each weight, if any will do."""
    d = len(coupling)
    if not 0 < d <= AXES or not sum(coupling) <= _GREATEST_COUPLING:
        return None
    options = []
    for order, step in _steps(d, error):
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
        if 8 * most * channels <= _MOST_BYTES[d]:
            fixed = 1e-4 + 4e-10 * products * channels / CHANNELS
            options.append(
                Grids(order, keys, queries, grids.point_seconds(order, d, channels), fixed)
            )
    return min(options, key=lambda option: option.seconds(points), default=None)


def _matrix(order: int, coupling: float, key_intervals: int, query_intervals: int) -> Array:
    """The exponentials between two grids' nodes, less the swelling of the queries' spline."""
    keys, queries = (
        (2 * np.arange(n + order - 1) - (n + order - 2)) / n
        for n in (key_intervals, query_intervals)
    )
    half_step = np.maximum(abs(coupling * keys / query_intervals), 1e-100)
    swelling = (np.sinh(half_step) / half_step) ** order
    return np.exp(np.outer(coupling * queries, keys)) / swelling


def solve(
    cell: Cell, chosen: Grids, values: Array, scores: Scores, results: Results, team: Team
) -> None:
    """Write the results of the cell's queries. `values` are as in `Sum`."""
    order, box, bias = chosen.order, cell.box, cell.trimmed.reference_bias
    key_nodes = grids.lattice(order, box[KEY_CENTRE], box[KEY_HALF], chosen.key_intervals)
    coupling, key_half = np.array(couplings(cell, scores)), box[KEY_HALF, : len(scores.gain)]
    with np.errstate(divide="ignore", over="ignore"):
        half = coupling / (scores.gain * key_half)
    query_nodes = grids.lattice(order, box[CENTRE], half, chosen.query_intervals)
    key_steps = 2 * key_half / key_nodes.intervals
    units = key_half * query_nodes.intervals / (2 * coupling)

    def write(queries: Array, totals: Array) -> None:
        axes = np.zeros((4, AXES))
        axes[:2, : len(units)] = key_steps, units
        splines.write_rows(queries, totals, box, bias, scores, axes, order, results)

    grid = grids.spread(cell.keys, values, box, bias, scores, key_nodes, team)
    for axis in zip(coupling, chosen.key_intervals, chosen.query_intervals, strict=True):
        grid = _transform(_matrix(order, *axis), grid, team)
    grids.sort_queries(cell.queries, query_nodes, values.shape[1])
    grids.interpolate(cell.queries, grid, query_nodes, len(results.probes) > 0, write, team)


def _transform(matrix: Array, grid: Array, team: Team) -> Array:
    (new, old), channels = matrix.shape, grid.shape[1]
    source = grid.reshape(old, -1, channels)
    target = aligned(np.float64, source.shape[1], new, channels)
    parts = pieces(len(target), int(grids.TASK_SECONDS / (5e-11 * matrix.size * channels)))
    team.map(lambda part: splines.transform(matrix, source[:, part], target[part]), parts)
    return target.reshape(-1, channels)
