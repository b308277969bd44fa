"""The formulas of the two-pass gradient that depend on the score, with a class for each score."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from ..._core.arrays import namespace, to_device
from ..._core.blas import serial_blas_for
from ..._core.problems import Array
from .._budget import eps_at_reach, largest_score, longest_reach
from .._problem import SoftmaxGradients, SoftmaxProblem
from .._validation import Sizes, extremes, greatest_size, size_of

# Single-precision sums round by about 2e-7, which a gradient may magnify up to 4 times the default
# eps. They also need sizes that are within this factor of 1.
_LONGEST_SINGLE_REACH = 200
_SINGLE_RANGE = 1e6


class Moments(NamedTuple):
    """Sums of the scores' gradients, alone and times the other side's coordinates."""

    lse: Array  # (batch, n)
    of_keys: Array  # (batch, n, d)
    bias: Array  # (batch, m)
    of_queries: Array  # (batch, m, d)
    #: These two are the gradients themselves.
    v: Array
    weights: Array
    #: That of `SoftmaxGradients`, if it is known already.
    spread: Array | None = None

    @classmethod
    def zeros(cls, problem: SoftmaxProblem) -> "Moments":
        q, lse, k, v, bias, weights, _, _ = SoftmaxGradients.zeros(problem, namespace(problem.q))
        return cls(lse, q, bias, k, v, weights)


class ScoreFormulas(ABC):
    #: The factor that takes coordinates into the units in which their sizes are measured.
    units: Array | float

    def __init__(self, problem: SoftmaxProblem) -> None:
        self.d, self.eps = problem.q.shape[2], problem.eps

    @abstractmethod
    def translated(self, problem: SoftmaxProblem, origin: Array | None) -> SoftmaxProblem:
        """The same probabilities, with the origin subtracted from the keys."""

    @abstractmethod
    def sizes(self, problem: SoftmaxProblem) -> Sizes:
        """Those of the queries, and of the unmasked keys and values, once `translated`."""

    @abstractmethod
    def reach(self, q_size: Array | float, k_size: float) -> Array:
        """How many times a gradient can magnify an error in the weights."""

    @abstractmethod
    def is_moderate(self, reach: Array) -> Array:
        """Whether two passes about one origin can meet `eps` at this reach."""

    @abstractmethod
    def tightened(
        self, problem: SoftmaxProblem, sizes: Sizes, reach: float
    ) -> tuple[SoftmaxProblem, float]:
        """The problem at the precision that this reach needs, and the reach left to the budget."""

    @abstractmethod
    def coarse_rows(
        self, problem: SoftmaxProblem, sizes: Sizes, lse: Array, mean: Array
    ) -> Array | None:
        """Any queries whose `lse` is too coarsely rounded to rebuild their probabilities from.

        `mean` is each query's mean of the keys.
        """

    @abstractmethod
    def gradients(
        self, problem: SoftmaxProblem, origin: Array | None, moments: Moments
    ) -> SoftmaxGradients:
        """Those of the problem before it was `translated`. This overwrites the moments."""


class DotProduct(ScoreFormulas):
    def __init__(self, problem: SoftmaxProblem) -> None:
        super().__init__(problem)
        self.scale, self.units = problem.score.scale, 1.0

    def translated(self, problem: SoftmaxProblem, origin: Array | None) -> SoftmaxProblem:
        k, is_kept = problem.k, problem.bias > -np.inf
        k = k if origin is None else np.subtract(k, origin, dtype=float)
        return problem._replace(k=k if is_kept.all() else np.where(is_kept[..., None], k, 0))

    def sizes(self, problem: SoftmaxProblem) -> Sizes:
        return Sizes(*map(size_of, extremes(problem.q, problem.k, problem.v)))

    def reach(self, q_size: Array | float, k_size: float) -> Array:
        return np.maximum(q_size, 1) * (abs(self.scale) * max(k_size, 1))

    def is_moderate(self, reach: Array) -> Array:
        is_moderate: Array = reach * self.d <= largest_score(self.eps)
        return is_moderate

    def tightened(
        self, problem: SoftmaxProblem, sizes: Sizes, reach: float
    ) -> tuple[SoftmaxProblem, float]:
        is_in_range = all(1 / _SINGLE_RANGE < size < _SINGLE_RANGE for size in sizes)
        if reach > _LONGEST_SINGLE_REACH or not is_in_range:
            problem = problem._replace(dtype=np.dtype(float))
        return problem, reach

    def coarse_rows(
        self, problem: SoftmaxProblem, sizes: Sizes, lse: Array, mean: Array
    ) -> Array | None:
        largest = largest_score(self.eps)
        return abs(lse) > largest if greatest_size(lse) > largest else None

    def gradients(
        self, problem: SoftmaxProblem, origin: Array | None, moments: Moments
    ) -> SoftmaxGradients:
        (lse, d_q, d_bias, d_k, d_v, d_weights, _), xp = moments, namespace(problem.q)
        if origin is not None:
            d_q += lse[..., None] * origin
        d_q *= self.scale
        d_k *= self.scale
        spread, trace = xp.zeros((len(lse), 0, 0)), xp.zeros(len(lse))
        return SoftmaxGradients(d_q, lse, d_k, d_v, d_bias, d_weights, spread, trace)


class Gaussian(ScoreFormulas):
    """Sizes are in bandwidths. A masked key keeps its place, for the gradient of its weight."""

    def __init__(self, problem: SoftmaxProblem) -> None:
        super().__init__(problem)
        self.units = to_device(np.sqrt(problem.score.gains(self.d)), namespace(problem.q))

    def translated(self, problem: SoftmaxProblem, origin: Array | None) -> SoftmaxProblem:
        if origin is None:
            return problem
        q, k = (np.subtract(x, origin, dtype=float) for x in (problem.q, problem.k))
        return problem._replace(q=q, k=k)

    def sizes(self, problem: SoftmaxProblem) -> Sizes:
        k, v = problem.k, problem.v
        if not (is_kept := problem.bias > -np.inf).all():
            k, v = (np.where(is_kept[..., None], x, 0) for x in (k, v))
        return Sizes(*map(size_of, extremes(problem.q * self.units, k * self.units, v)))

    def reach(self, q_size: Array | float, k_size: float) -> Array:
        return np.maximum(q_size, k_size)

    def is_moderate(self, reach: Array) -> Array:
        return reach <= longest_reach(self.eps)

    def tightened(
        self, problem: SoftmaxProblem, sizes: Sizes, reach: float
    ) -> tuple[SoftmaxProblem, float]:
        return problem._replace(eps=eps_at_reach(self.eps, reach, reach)), 1

    def coarse_rows(
        self, problem: SoftmaxProblem, sizes: Sizes, lse: Array, mean: Array
    ) -> Array | None:
        # A bandwidth's gradient magnifies the rounding by the query's distance from its mean, and
        # by the keys' from the origin. For a density, the gradient itself grows as that distance².
        d, largest = self.d, largest_score(self.eps)
        if not greatest_size(lse) * (1 + d * (sizes.q + sizes.k) * d * sizes.k) > largest:
            return None
        distances = np.einsum("...a,a->...", abs(mean - problem.q), self.units)
        offsets = np.minimum(np.einsum("...a,a->...", abs(mean), self.units) + 1, sizes.k)
        gradient_size = 1 if problem.v.shape[2] else 1 + distances**2
        is_coarse: Array = abs(lse * (1 + distances * offsets / gradient_size)) > largest
        return is_coarse if is_coarse.any() else None

    def gradients(
        self, problem: SoftmaxProblem, origin: Array | None, moments: Moments
    ) -> SoftmaxGradients:
        (lse, d_q, d_bias, d_k, d_v, d_weights, spread), (q,), (k,) = moments, problem.q, problem.k
        gain = to_device(problem.score.gain, namespace(q))
        for moment, total, coordinates in (d_q, lse, q), (d_k, d_bias, k):
            moment -= total[..., None] * coordinates
            moment *= gain
        # A linear map of the coordinates and the kernel together changes no score, so the kernel's
        # gradient follows from those of the coordinates.
        if spread is None:
            with serial_blas_for(max(q.size, k.size)):
                products = q.T @ d_q[0] + k.T @ d_k[0]
            spread = (products * -np.outer(self.units, 1 / self.units))[None]
        trace = spread[0].trace()[None]
        return SoftmaxGradients(d_q, lse, d_k, d_v, d_bias, d_weights, spread, trace)


def formulas_for(problem: SoftmaxProblem) -> ScoreFormulas:
    return Gaussian(problem) if problem.score.is_gaussian else DotProduct(problem)
