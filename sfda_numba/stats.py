"""SciPy's kernel density estimate, with fast evaluation."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.stats
from numpy.typing import ArrayLike, NDArray

from ._core.problems import Array
from ._gaussian_sum import GaussianSum
from .softmax import kernel_log_density
from .softmax._arguments import tolerance
from .softmax._budget import DEFAULT_EPS, LEAST_EPS

__all__ = ["gaussian_kde"]

# On this few points the least `eps` costs little, and keeps SciPy's results to their last digits.
_FEW_POINTS = 1000


class gaussian_kde(scipy.stats.gaussian_kde):
    """``scipy.stats.gaussian_kde``, evaluated in far less than quadratic time.

    The bandwidth rules, the attributes, ``resample`` and the other integrals are inherited. The
    data are copied, and are read-only once an evaluation has indexed them. To change them, assign
    to ``dataset``.

    Parameters
    ----------
    dataset : array_like, shape (d, n) or (n,)
        A point in each column.
    bw_method : {'scott', 'silverman'}, float or callable, optional
        The kernel's covariance is that of the data, times the square of this factor.
    weights : array_like, shape (n,), optional
    eps : float, optional
        Each log density is within `eps` of the exact one, far in the tails too. The least is
        1e-12. That is the default on up to 1,000 points, and beyond them it is 1e-8.

    See Also
    --------
    sfda_numba.sklearn.KernelDensity, sfda_numba.kernel_log_density

    Examples
    --------
    >>> from sfda_numba.stats import gaussian_kde
    >>> kde = gaussian_kde([-7, -5, 1, 4, 5])
    >>> kde([0, 5]).round(6)
    array([0.053954, 0.053378])
    >>> kde.logpdf(1000).round(2)
    array([-32723.76])
    """

    dataset: Array
    cho_cov: Array
    # Some subclasses of SciPy's class never call its constructor.
    eps: float | None = None
    #: The attributes from which the sum was made, and the sum.
    _cache: tuple[tuple[Any, ...], GaussianSum] | None = None

    def __init__(
        self,
        dataset: ArrayLike,
        bw_method: str | float | Callable[[Any], float] | None = None,
        weights: ArrayLike | None = None,
        *,
        eps: float | None = None,
    ) -> None:
        self.eps = None if eps is None else tolerance(eps, np.dtype(float))
        super().__init__(np.array(dataset), bw_method, weights)

    def logpdf(self, x: ArrayLike) -> NDArray[Any]:
        """The log density (m,) at `x`, of shape (d, m) or (d,). NaN where `x` isn't finite."""
        queries = np.atleast_2d(np.asarray(x))
        if len(queries) != self.d:
            if queries.shape != (1, self.d):
                raise ValueError(
                    f"points have dimension {len(queries)}, dataset has dimension {self.d}"
                )
            queries = queries.T
        dtype = np.common_type(self.covariance, queries)
        return self._sum().log_density(queries.T, workers=-1).astype(dtype, copy=False)

    def evaluate(self, points: ArrayLike) -> NDArray[Any]:
        """The density (m,) at `points`, of shape (d, m) or (d,)."""
        with np.errstate(under="ignore"):
            return np.asarray(np.exp(gaussian_kde.logpdf(self, points)))

    __call__ = evaluate

    def integrate_kde(self, other: Any) -> float:
        """The integral of the product of this density and `other`, within a fraction `eps`."""
        if other.d != self.d:
            raise ValueError("KDEs are not the same dimensionality")
        log_pdf = kernel_log_density(
            other.dataset.T.astype(float),
            self.dataset.T,
            covariance=self.covariance + other.covariance,
            weights=self.weights,
            eps=self._tolerance(),
        )
        with np.errstate(under="ignore"):
            integral: float = (np.exp(log_pdf) * other.weights).sum()
        return integral

    def marginal(self, dimensions: ArrayLike) -> gaussian_kde:
        """The estimate on these axes alone, as an instance of this class."""
        kde = super().marginal(np.array(dimensions))  # SciPy writes into its argument
        return gaussian_kde(kde.dataset, kde.factor, kde.weights, eps=self.eps)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_cache"}
        # SciPy keeps a given factor in a lambda, which can't be pickled.
        if getattr(state.get("covariance_factor"), "__name__", None) == "<lambda>":
            state["covariance_factor"] = functools.partial(float, self.factor)
            state.pop("_bw_method", None)
        return state

    def _tolerance(self) -> float:
        return self.eps or (LEAST_EPS if self.n <= _FEW_POINTS else DEFAULT_EPS)[8]

    def _sum(self) -> GaussianSum:
        """It is made again if any attribute that SciPy would read has been replaced."""
        if self._cache is None or not all(map(operator.is_, self._sources(), self._cache[0])):
            # The sum would miss a write into one of them.
            arrays = map(_read_only, (self.dataset, self.weights, self.cho_cov))
            self.dataset, self._weights, self.cho_cov = arrays
            points, weights = _weighted_points(self.dataset, self.weights)
            factor = self.cho_cov if self.d > 1 else self.cho_cov[0]
            self._cache = self._sources(), GaussianSum(points, factor, weights, self._tolerance())
        return self._cache[1]

    def _sources(self) -> tuple[Any, ...]:
        return self.dataset, self.weights, self.cho_cov, self.eps


def _read_only(array: Array) -> Array:
    """A copy, unless it already owns its memory and is read-only."""
    if array.flags.writeable or not array.flags.owndata:
        array = np.array(array)
        array.flags.writeable = False
    return array


def _weighted_points(dataset: Array, weights: Array) -> tuple[Array, Array | None]:
    """A copy of the points that have weight, as rows, and their weights unless those are equal."""
    points, is_kept = np.array(dataset.T, float, order="C"), weights > 0
    return (points, None) if np.ptp(weights) == 0 else (points[is_kept], weights[is_kept])
