"""How softmax attention spends `eps`. The error budget in the manual derives every figure here."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ._problem import SoftmaxProblem

#: The default and the least `eps`, by the size of the result's elements.
DEFAULT_EPS = {4: 1e-5, 8: 1e-8}
LEAST_EPS = {4: 3e-7, 8: 1e-12}
#: Scores must stay below this, so that their sums and differences can't overflow.
GREATEST_SCORE = 1e290
# Above this, terms of second order would need shares of their own.
_GREATEST_EPS = 0.05

# Dropped keys may hold this share of eps of a row's weight. They move its output by twice as much.
_TAIL = 1 / 16
# In a gradient, which has a hundred times eps to spend, they may cost this multiple of eps.
_GRADIENT_TAIL = 5
#: Up to this reach, a gradient may drop as much as any sum.
USUAL_TAIL_REACH = _GRADIENT_TAIL / _TAIL
# Every weight may be off by this share of eps, relatively.
_WEIGHTS = 0.6
#: Of that, dropped axes may take this fraction.
DROPPED_AXES = 0.6
# The last quarter of eps is for exponentials, sums and the result's rounding. In single precision
# those come to this.
_SINGLE_ROUNDING = 2e-6

#: A dot product in single precision is summed in runs of this length.
RUN = 8
# Five standard deviations of one rounding, which are at most 0.58 units each.
_DEVIATIONS = 2.9
_UNIT = 2.0**-24
# For the backward kernel, by itemsize: the unit roundoff, and the least and greatest safe factor.
_GRADIENT_LIMITS = {4: (_UNIT, 1e-12, 1e8), 8: (2.0**-53, 1e-60, 1e60)}
# In that kernel, each weight may be off by this multiple of eps.
_GRADIENT_WEIGHTS = 10
# Even if all its roundings point one way, a sum this long takes little of a gradient's bound.
_SHORT_SUM = 64
# The rounding of a score takes no more than this, however loose eps is.
_GREATEST_GRADIENT_EPS = 1e-3
# Within `_FREE_REACH` bandwidths, a Gaussian backward pass needs no smaller eps. Beyond
# `_LONGEST_REACH`, cells with origins of their own are cheaper than one.
_FREE_REACH, _LONGEST_REACH = 10, 3000
#: Single scores are exponentiated as they are, with no running maximum, so they must be moderate.
LARGEST_SINGLE_SCORE = 60

#: Where a query's own key holds more of the weight than this, subtracting it would cancel.
GREATEST_OWN_SHARE = 1 / 3


class SingleScores(NamedTuple):
    """What rounding costs in a single-precision score, as fractions of what its weight may lose.

    Each multiplies a bound. Scores may be single if ``bias + min(product, hypot(runs, partial))``
    is then at most 1.
    """

    bias: float
    #: On the sum of the sizes of a dot product's terms.
    product: float
    #: On the root of the sum of the squares of that sum for each run.
    runs: float
    #: On the greatest sum of whole runs that occurs.
    partial: float


class Budget(NamedTuple):
    #: The fraction of a row's weight that may be dropped.
    tail: float
    #: The relative error that each weight may have.
    weights: float
    #: The precision of exponentials and short sums.
    dtype: np.dtype[Any]

    @classmethod
    @functools.lru_cache(maxsize=16)
    def split(cls, eps: float, dtype: np.dtype[Any], reach: float = 1) -> "Budget":
        """For gradients, `reach` is that of `GradientMoments`."""
        eps = min(eps, _GREATEST_EPS)
        is_single = dtype == np.float32 and eps / 4 >= _SINGLE_ROUNDING
        return cls(
            min(_TAIL, _GRADIENT_TAIL / max(reach, 1)) * eps,
            _WEIGHTS * eps,
            np.dtype(np.float32 if is_single else np.float64),
        )

    @classmethod
    def of(cls, problem: SoftmaxProblem) -> "Budget":
        """The budget of a problem whose keys may be pruned."""
        if problem.score.is_gaussian:
            # Its values are scaled before they are summed, so only eps calls for double precision.
            return cls.split(problem.eps, np.dtype(np.float32))
        moments = problem.gradient_moments
        return cls.split(problem.eps, problem.dtype, moments.reach if moments else 1)

    @classmethod
    @functools.lru_cache(maxsize=16)
    def for_pairs(cls, eps: float, dtype: np.dtype[Any]) -> "Budget":
        """For a sum over every pair."""
        return cls.split(eps, dtype).without_tail()

    def largest_terms(self, d: int) -> float:
        """How large the terms of a double score may be, in all, if they can cancel."""
        return self.weights * 2.0**52 / (d + 8)

    def single_scores(self, d: int, run: int = RUN) -> SingleScores:
        unit = _UNIT / self.weights if self.dtype == np.float32 else math.inf
        in_run, runs = min(d, run) + 1, max(1, math.ceil(d / run))
        spread, count = _DEVIATIONS * unit, in_run + runs
        product = min(unit * count, spread * count**0.5)
        return SingleScores(2 * unit, product, spread * in_run**0.5, spread * runs**0.5)

    def spline_error(self, skips_own: bool, has_cotangents: bool) -> float:
        """The splines' share. Subtracting a query's own key, or differentiating, magnifies it."""
        return self.weights / (2 if skips_own else 1) / (3 if has_cotangents else 1)

    def without_tail(self) -> "Budget":
        """For a sum that drops no key, whose weights may take that share too."""
        return self._replace(tail=0, weights=self.weights + 2 * self.tail)


class GradientSizes(NamedTuple):
    """The maxima that the dense backward kernel has met. NaN counts as inf."""

    query_norm: float
    key_norm: float
    value: float
    #: Of the output, and of `lse`.
    cotangent: float
    lse_cotangent: float
    bias_spread: float
    #: With t the product of a row's cotangent and a value, t's mean deviation and its mean.
    deviation: float
    mean: float

    def allow(self, problem: SoftmaxProblem, dtype: np.dtype[Any]) -> bool:
        """Whether rounding in this dtype has left the gradients within their bound."""
        if math.inf in self:
            return False
        (_, m, d), scale, eps = problem.k.shape, abs(problem.score.scale), problem.eps
        unit, least, greatest = _GRADIENT_LIMITS[dtype.itemsize]
        product = scale * self.query_norm * self.key_norm
        bias = relevant_bias(self.bias_spread, product, m, problem.diagonal >= m - 1)
        weight_error = unit * (_DEVIATIONS * (d + RUN) ** 0.5 * product + 2 * bias)
        d_prob_error = unit * max(1, problem.v.shape[2] / _SHORT_SUM)
        reach = scale * max(self.query_norm, 1) * max(self.key_norm, 1)
        factors = (
            scale,
            self.query_norm,
            self.key_norm,
            self.value,
            self.cotangent,
            self.lse_cotangent,
        )
        return bool(
            weight_error <= _GRADIENT_WEIGHTS * eps
            and d_prob_error * reach <= eps
            and d_prob_error * self.mean <= eps * self.deviation
            and all(least < size < greatest for size in factors if size)
        )


def total_error(eps: float) -> float:
    """What the sizes of a row's errors in its weights may add up to, over its computed weight.

    Such errors move an output by twice as much, as pruned keys do.
    """
    return (_TAIL + _WEIGHTS / 2) * min(eps, _GREATEST_EPS)


def largest_score(eps: float) -> float:
    """Up to this size, float64 rounds a score or `lse` by at most 8 eps, as a gradient allows."""
    return min(eps, _GREATEST_GRADIENT_EPS) * 2.0**56


def longest_reach(eps: float) -> float:
    """How many bandwidths from their origin the points of one Gaussian backward pass may lie.

    The bandwidth's gradient is a sum of coordinates times their gradients, so it cancels as their
    squares do.
    """
    return min(_LONGEST_REACH, math.sqrt(largest_score(eps)))


def eps_at_reach(eps: float, reach: float, magnification: float) -> float:
    """What the sums of that pass need, if their weights' errors are magnified by this much."""
    needed = eps * _FREE_REACH / max(magnification, _FREE_REACH)
    if _UNIT * reach**2 > _GRADIENT_WEIGHTS * eps:
        needed = min(needed, 3 * _SINGLE_ROUNDING)  # too little for sums in single precision
    return max(needed, LEAST_EPS[8] / _FREE_REACH)


def allows_single(rates: SingleScores, product: Any, bias: Any) -> Any:
    """Whether scores may be single, given the sizes of their terms. Those may be arrays."""
    error = rates.product * product + rates.bias * bias
    return (error <= 1) & (product + bias <= LARGEST_SINGLE_SCORE)


def relevant_bias(spread: Any, product: Any, keys: Any, sees_all: bool) -> Any:
    """How far below its greatest the bias of a typical weight can be."""
    return np.minimum(spread, 2 * product + np.log(keys + 1.0)) if sees_all else spread


def spline_step(order: int, error: float) -> float:
    """How much a score may change across a grid step, for this error on one side of an axis.

    The error is at most 2 ζ(order) (step / 2π)^order, and ζ(order) < 1 + 3 / 2^order.
    """
    return float(math.tau * (error / (2 + 6 / 2**order)) ** (1 / order))
