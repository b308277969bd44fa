"""How a planned Gauss transform spends `eps`, and what its two methods take on one core.

The error budget in the manual derives the shares. The times affect the plan, and never the error.
"""

import functools
import math
from typing import NamedTuple

from ..._core.problems import Array
from .gaussian_taps import ROUNDING, stencil, step_for
from .splines import AXES

#: The orders of spline, whose stencils fill whole vectors. Beside each is the least error on one
#: axis for which it is tried: below that, its grid is too fine to win.
ORDERS = {4: 1e-5, 8: 1e-10, 12: 0.0}

# The shares of eps: for the pairs beyond reach, for the splines, and for rounding the points'
# places on a grid. The rest is for sums and the result's rounding.
_TAIL, _SPLINES, _PLACES = 0.05, 0.6, 0.1
# Above this, a looser eps would save nothing.
_GREATEST_EPS = 0.05
_UNIT = 2.0**-53
# The rounding of places errs by this multiple of `_UNIT`, for each bandwidth of a grid's sides.
_PLACE_ROUNDINGS = 4.4
_MOST_NODES = 2**26

#: The calls that one block takes, whatever its size.
BLOCK_SECONDS = 1e-4
# A query or point on a grid: once, for each spline weight, and for each node of its stencil.
_POINT, _WEIGHT, _STENCIL = 2e-9, 3e-10, 1e-10
# A node of a grid, on each axis: once, and for each tap.
_NODE, _TAP = 1.5e-9, 5e-11
# A query or point in a tree, for each axis. A pair within reach: once, and for each axis. That
# includes the pairs beyond reach that are tried beside it.
_TREE_POINT, _PAIR, _PAIR_AXIS = 2e-8, 1.2e-9, 4e-10


class Spline(NamedTuple):
    """A convolution that is within budget."""

    order: int
    #: In bandwidths.
    step: float
    taps: Array
    #: The most bandwidths that a grid's sides may add up to.
    longest: float


class GaussBudget(NamedTuple):
    #: Pairs more than this many bandwidths apart may be dropped.
    reach: float
    splines: tuple[Spline, ...]
    #: How many terms may be added one after another, even if they all round the same way.
    longest_sum: int

    @classmethod
    @functools.lru_cache(maxsize=16)
    def split(cls, eps: float, d: int, size: int) -> "GaussBudget":
        """For at most `size` queries, and as many points."""
        eps = min(eps, _GREATEST_EPS)
        splines = (_spline(order, eps, d) for order in ORDERS if d <= AXES)
        return cls(_reach(_TAIL * eps, d, size), (*filter(None, splines),), int(eps / 4 / _UNIT))


def _reach(tail: float, d: int, size: int) -> float:
    """The distance beyond which all terms add up to `tail` of the greatest sum, by either bound."""
    square = by_count = 2 * math.log(max(size, 1) / tail)
    if square > d:
        # Chernoff's bound is this map's fixed point. From above, every iterate is a bound too.
        for _ in range(8):
            square = d - 2 * math.log(tail) + d * math.log(square / d)
    return math.sqrt(min(square, by_count))


@functools.lru_cache(maxsize=64)
def _spline(order: int, eps: float, d: int) -> Spline | None:
    """The coarsest grid of this order, if it is worth trying."""
    allowed = math.expm1(math.log1p(_SPLINES * eps - ROUNDING) / d)
    step = step_for(order, max(allowed, 10 * ROUNDING)) if allowed > ORDERS[order] else None
    if step is None:
        return None
    for finer in (step * 2 ** (-n / 16) for n in range(16)):
        taps, bound = stencil(order, finer)
        if bound - ROUNDING <= allowed:
            return Spline(order, finer, taps, _PLACES * eps / (_PLACE_ROUNDINGS * _UNIT))
    return None


def point_seconds(order: int, d: int) -> float:
    """Spreading one point, or interpolating at one query."""
    return float(_POINT + _WEIGHT * order * d + _STENCIL * order**d)


def least_seconds(d: int, size: int, budget: GaussBudget) -> float:
    """What any grid would take for this many queries and points, were its nodes free."""
    each = min((point_seconds(x.order, d) for x in budget.splines), default=math.inf)
    return BLOCK_SECONDS + size * each


def grid_seconds(lengths: list[float], size: int, spline: Spline) -> float:
    """For a box with sides of these lengths in bandwidths. It is infinite if that is too large."""
    d, nodes = len(lengths), math.prod(x / spline.step + spline.order for x in lengths)
    if nodes > _MOST_NODES or sum(lengths) > spline.longest:
        return math.inf
    convolving = nodes * d * (_NODE + _TAP * len(spline.taps))
    return BLOCK_SECONDS + size * point_seconds(spline.order, d) + convolving


def pair_seconds(n: int, m: int, share: float, d: int) -> float:
    """If this share of the pairs is within reach."""
    return (n + m) * d * _TREE_POINT + n * m * share * (_PAIR + _PAIR_AXIS * d)
