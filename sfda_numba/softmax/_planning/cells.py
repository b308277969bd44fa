"""What becomes of a cell, which is a box of queries with the keys that can matter to it.

A cell has n queries and m keys, of which `near` would matter to a query at its centre. No amount of
splitting does much better than that. Rules that take `Counts` serve one cell or an array of them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from .._budget import Budget
from .._problem import SoftmaxProblem
from . import grids
from .costs import Costs, channels_for
from .grids import GridPlan, Steps

Counts: TypeAlias = Any

#: Each cell may drop this fraction of the weight that its ancestors have left to drop.
TAIL_SHARE = 0.125
#: The pruning threshold is one of ``2**BISECTIONS`` values, at even steps of log weight.
BISECTIONS = 4
#: A bound on the rounding of a local score, relative to its terms, for each axis.
ROUNDING = 2.0**-50
#: A factor on sums of lower bounds. It covers float32's rounding of both kinds of bound.
MARGIN = 0.999
#: Beyond this depth, cuts go by the queries' ranks, so that even wild outliers end the recursion.
DEEP = 60
#: The typical number of queries in a leaf.
LEAF = 100

# A cell with more queries than this is split even if its keys are few, as its halves may drop more.
_MOST_QUERIES = 2**15
# A leaf's split has to be expected to spare this fraction of the pairs, beyond its own cost.
_GAIN = 0.3
# The leaves of a large cell differ, and the costliest count most. So on average they keep no fewer
# keys than this far from `near` to m, on a logarithmic scale.
_LEAST_EXPONENT = 0.45
# With pruning and staging, a pair in a leaf costs this many of the dense method's.
_LEAF_FACTOR = 1.7
# `by_parts` looks this many splits ahead.
_MOST_SPLITS = 10


class Estimates(NamedTuple):
    """Rough times to finish a cell."""

    grids: GridPlan | None
    by_moments: float
    #: Both of these start with a split.
    by_pairs: float
    by_halves: float

    @property
    def best_grids(self) -> GridPlan | None:
        """The grids, if no split would beat them."""
        return self.grids if self.by_moments <= min(self.by_pairs, self.by_halves) else None


class Planner(NamedTuple):
    """What the plans for all the cells of one sum share."""

    d: int
    channels: int
    steps: Steps
    pair_seconds: float
    costs: Costs
    #: In a causal cell, the keys that only some of its queries see.
    masked_keys: int = 0

    @classmethod
    def of(cls, problem: SoftmaxProblem, budget: Budget, costs: Costs) -> "Planner":
        _, _, _, d, dv = problem.shape
        has_cotangents = bool(problem.gradient_moments)
        error = budget.spline_error(problem.skips_own, has_cotangents)
        steps = grids.steps_for(d, error, costs.has_exponential_splines, has_cotangents)
        return cls(
            d, channels_for(dv), steps, costs.pair_seconds(d, problem.columns, budget), costs
        )

    def grids(self, coupling: Sequence[float], n: float, m: float) -> GridPlan | None:
        """The best grids for a cell, if any will do."""
        options = grids.plans(coupling, self.channels, self.steps, self.costs)
        if self.masked_keys:
            options = [x.in_chunks(n * self.leaf_seconds(self.masked_keys / 2)) for x in options]
        return min(options, key=lambda option: option.seconds(n + m), default=None)

    def grids_before_pairs(self, n: int, m: int, coupling: Sequence[float]) -> GridPlan | None:
        """For a cell that can't be split, the grids if they beat its pairs."""
        chosen = self.grids(coupling, n, m)
        return chosen if chosen and chosen.seconds(n + m) < n * m * self.pair_seconds else None

    def is_leaf(self, n: Counts, m: Counts) -> Any:
        """Whether moments are out of the question, for the cell and for its parts."""
        seconds = self.pair_seconds * n * m
        point = grids.cheapest_point(self.d, self.channels, self.steps, self.costs)
        moments_lose = (seconds < (n + m) * point) & (n <= _MOST_QUERIES)
        return (seconds < self.costs.small_cell) | moments_lose | (n < 2)

    def estimate(
        self, n: int, m: int, near: int, coupling: Sequence[float], axis: int
    ) -> Estimates:
        """The time of each way to finish a cell that would be split along `axis`."""
        chosen = self.grids(coupling, n, m)
        by_pairs = n * self.pair_seconds * (near + 0.1 * (m - near) + 100)
        if not chosen:
            return Estimates(None, math.inf, by_pairs, math.inf)
        # Each half would have a smaller grid and somewhat fewer keys, but would spread them anew.
        points = n / 2 + near + 0.7 * (m - near)
        halved = [c * 0.45 if a == axis else c for a, c in enumerate(coupling)]
        half = self.grids(halved, n / 2, points - n / 2)
        by_halves = 2 * half.seconds(points) + self.costs.visit * (n + 2 * m) if half else math.inf
        return Estimates(chosen, chosen.seconds(n + m), by_pairs, by_halves)

    def by_leaves(self, n: float, m: float, near: float) -> float:
        """The time to split a cell down to its leaves, and sum their pairs.

        A leaf keeps a number of keys between `near` and m, which shrinks with its box.
        """
        exponent = max(min(LEAF / n, 1) ** (1 / self.d), _LEAST_EXPONENT)
        return float(n * self.leaf_seconds(near * (m / near) ** exponent))

    def leaf_seconds(self, keys: Counts) -> Any:
        """For one query, whose leaf keeps this many keys."""
        return self.pair_seconds * _LEAF_FACTOR * (keys + 100)

    def by_parts(self, n: float, m: float, coupling: Sequence[float]) -> float:
        """The time of moments, after any splits that their grids gain by. No key is dropped."""
        best, coupling = math.inf, list(coupling)
        for splits in range(_MOST_SPLITS):
            if chosen := self.grids(coupling, n, m):
                if (seconds := 2**splits * chosen.seconds(n + m)) > best:
                    break
                best = seconds
            coupling[coupling.index(max(coupling))] /= 2
            n /= 2
        return best


def pairs_spared(n: Counts, m: Counts, near: Counts, pairs_per_visit: float) -> Any:
    """What splitting a leaf is likely to gain, after its cost."""
    return _GAIN * n * (m - near - 8) - pairs_per_visit * (m + 64)
