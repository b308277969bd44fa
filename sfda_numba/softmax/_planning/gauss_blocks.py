"""Cutting the matrix of a Gauss transform into blocks, each for one grid or for its near pairs.

Every choice treats the queries and the points alike. So if they are the same, each block has its
mirror image, and the operator is symmetric.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from ..._core.problems import Array
from .gauss_costs import BLOCK_SECONDS, GaussBudget, grid_seconds, least_seconds, pair_seconds

# The near pairs are counted on this many queries and points, and a cut is chosen on this many.
_PAIR_SAMPLE, _CUT_SAMPLE = 256, 1024
# A block isn't cut if it takes less than this multiple of what its points alone would, or less than
# this time, which is about that of planning its parts.
_GOOD_ENOUGH, _PLANNING_SECONDS = 2, 4e-3
# Nor if it has fewer than this multiple of the near pairs that an even spread would have.
_EVEN_ENOUGH = 3
# An axis is cut only if it is this many reaches long, and a block only this many times.
_SHORTEST_CUT, _DEEPEST = 4, 64
# A cut that gains less log likelihood than this, for each point, is no better than bisection.
_LEAST_GAIN = 0.05


class Side(NamedTuple):
    """Some of the queries or of the points, and their bounding box."""

    coordinates: Array  # (d, size)
    rows: Array  # (size,): their places among all
    low: Array
    high: Array

    @classmethod
    def of(cls, coordinates: Array, rows: Array) -> "Side":
        low, high = coordinates.min(1, initial=np.inf), coordinates.max(1, initial=-np.inf)
        return cls(coordinates, rows, low, high)

    @property
    def size(self) -> int:
        return len(self.rows)

    def where(self, is_kept: Array) -> "Side":
        (kept,) = is_kept.nonzero()
        return Side.of(self.coordinates.take(kept, 1), self.rows.take(kept))

    def near(self, other: "Side", reach: Array) -> "Side":
        """Those within `reach` of the other's box, on every axis."""
        low, high = other.low - reach, other.high + reach
        (axes,) = ((self.low < low) | (self.high > high)).nonzero()
        tests = [(low[a] <= self.coordinates[a]) & (self.coordinates[a] <= high[a]) for a in axes]
        return self.where(functools.reduce(np.logical_and, tests)) if tests else self

    def halves(self, axis: int, cut: float) -> tuple["Side", "Side"]:
        is_below = self.coordinates[axis] <= cut
        return self.where(is_below), self.where(~is_below)

    def sample(self, size: int) -> Array:
        """At random, since even steps could follow the rows of a mesh."""
        return self.coordinates.take((_fractions()[:size] * self.size).astype(np.intp), 1)


class Block(NamedTuple):
    queries: Side
    points: Side
    is_grid: bool = False
    seconds: float = math.inf

    @property
    def box(self) -> tuple[Array, Array]:
        queries, points = self.queries, self.points
        return np.minimum(queries.low, points.low), np.maximum(queries.high, points.high)

    @property
    def size(self) -> int:
        return self.queries.size + self.points.size

    def lengths(self, widths: Array) -> list[float]:
        """The sides of its box, in bandwidths."""
        low, high = self.box
        return list(map(float, (high - low) / widths))


@functools.cache
def _fractions() -> Array:
    return np.random.default_rng(0).random(_CUT_SAMPLE)


def partition(
    queries: Side, points: Side, widths: Array, budget: GaussBudget, depth: int = 0
) -> list[Block]:
    """Disjoint blocks that hold every pair within the budget's reach."""
    reach = budget.reach * widths
    block = Block(queries.near(points, reach), points.near(queries, reach))
    queries, points, lengths = block.queries, block.points, block.lengths(widths)
    if not (queries.size and points.size):
        return []
    by_grid = min((grid_seconds(lengths, block.size, x) for x in budget.splines), default=math.inf)
    enough = _GOOD_ENOUGH * least_seconds(len(widths), block.size, budget)
    if by_grid <= enough < math.inf:
        return [block._replace(is_grid=True, seconds=by_grid)]

    share = _near_share(block, reach)
    by_pairs = pair_seconds(queries.size, points.size, share, len(widths))
    whole = block._replace(is_grid=by_grid < by_pairs, seconds=min(by_grid, by_pairs))
    is_even = by_grid < math.inf and share < _EVEN_ENOUGH * _even_share(lengths, budget.reach)
    is_short = max(lengths) < _SHORTEST_CUT * budget.reach
    if is_even or is_short or depth == _DEEPEST or whole.seconds < enough + _PLANNING_SECONDS:
        return [whole]

    cut = _best_cut(block, reach)
    below_and_above = queries.halves(*cut)
    others = below_and_above if points is queries else points.halves(*cut)
    parts = [
        part
        for sides in itertools.product(below_and_above, others)
        for part in partition(*sides, widths, budget, depth + 1)
    ]
    seconds = math.fsum(part.seconds + BLOCK_SECONDS for part in parts)
    return parts if seconds < whole.seconds else [whole]


def _near_share(block: Block, reach: Array) -> float:
    """An estimate of the fraction of the pairs that are within reach."""
    size = min(_PAIR_SAMPLE, math.isqrt(block.queries.size * block.points.size) + 1)
    samples = block.queries.sample(size), block.points.sample(size)
    squares = np.zeros((size, size))
    for x, p, unit in zip(*samples, reach, strict=True):
        squares += (np.subtract.outer(x, p) / unit) ** 2
    np.fill_diagonal(squares, np.inf)  # these may be a point and itself
    return int(np.count_nonzero(squares < 1)) / (size * (size - 1))


def _even_share(lengths: list[float], reach: float) -> float:
    """That fraction for an even spread over a box, roughly."""
    d = len(lengths)
    ball = math.pi ** (d / 2) / math.gamma(d / 2 + 1) / 2**d
    return float(ball * math.prod(2 * reach / max(length, 2 * reach) for length in lengths))


def _best_cut(block: Block, reach: Array) -> tuple[int, float]:
    """The axis and the place at which two even densities fit best, as in a density estimation tree.

    That parts clusters, and cuts sparse tails off a crowded middle.
    """
    low, high = block.box
    samples = (side.sample(_CUT_SAMPLE) for side in (block.queries, block.points))
    x = np.sort(np.column_stack([low, high, *samples])) / reach[:, None]
    below = np.arange(1, x.shape[1]) / x.shape[1]
    lengths = x[:, -1:] - x[:, :1]
    gains = np.log(lengths + 1) + sum(
        share * np.log(share / (length + 1))
        for share, length in ((below, x[:, :-1] - x[:, :1]), (1 - below, x[:, -1:] - x[:, 1:]))
    )
    gains[(lengths < _SHORTEST_CUT) | (np.diff(x) == 0)] = -np.inf
    axis, place = map(int, np.unravel_index(gains.argmax(), gains.shape))
    if gains[axis, place] < _LEAST_GAIN:
        axis = int(lengths.argmax())
        cut = low[axis] / 2 + high[axis] / 2
    else:
        # The gap may hold stray points that weren't sampled. They go to the lighter side.
        left, right = x[axis, place : place + 2]
        margin = min(2, (right - left) / 2)
        cut = (left + margin if below[place] > 0.5 else right - margin) * reach[axis]
    return axis, float(np.clip(cut, low[axis], np.nextafter(high[axis], -np.inf)))
