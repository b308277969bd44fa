"""The regression estimator."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils._param_validation import Interval, Options
from sklearn.utils.validation import check_array, validate_data

from .._core.problems import Array
from ..softmax._budget import DEFAULT_EPS, LEAST_EPS
from ._bandwidth import as_given, kernel_factor, rule_factor, spreads
from ._base import KernelEstimator, weighted_rows
from ._domain import Domain, parse_period
from ._local_fit import LEAST_LINEAR_EPS
from ._selection import regression_bandwidth
from ._smoother import Smoother


class KernelRegression(MultiOutputMixin, RegressorMixin, KernelEstimator[Smoother]):
    """Local linear or local constant regression, with a Gaussian kernel.

    Parameters
    ----------
    bandwidth : float, array_like of shape (d,) or (d, d), or {'cv', 'scott', 'silverman'}
        As in `KernelDensity`, but 'cv' seeks the least leave-one-out squared error. With up to five
        features it tunes each one's bandwidth, and with more, one multiple of their spreads.
    degree : {0, 1}, optional
        0 is the Nadaraya–Watson mean. 1 is the local linear fit, which has no slope along a
        direction in which the weighted points spread by less than 1e-5 of a bandwidth, or of the
        data's spread if that is less.
    period : float or sequence of float or None, optional
        For each axis, or one for all: the length after which it wraps around.
    eps : float, optional
        The error of a prediction, as a fraction of half its target's range. The default is 1e-8.
        For degree 0 it is guaranteed, down to 1e-12. For degree 1, down to 1e-10, it is a
        first-order estimate on each row, and rows that exceed it are summed pair by pair. Their
        only error is float64's rounding, times the condition number of the local fit.
    n_jobs : int, optional
        The most threads to use. By default, all that the process may. Results don't depend on it.

    Attributes
    ----------
    bandwidth_ : float or ndarray
        As given, or of shape (d,) if it was given by name. Then a constant feature's is 1.
    points_, targets_, weights_ : ndarray
        The rows of positive weight, and their weights or None.
    period_ : ndarray of shape (d,)
        Infinite where there is none.

    See Also
    --------
    KernelDensity, sfda_numba.kernel_regression

    Examples
    --------
    >>> import numpy as np
    >>> from sfda_numba.sklearn import KernelRegression
    >>> rng = np.random.default_rng(0)
    >>> hours = rng.uniform(0, 24, (2000, 1))
    >>> load = 5 + np.cos(hours[:, 0] * np.pi / 12) + rng.normal(0, 0.1, 2000)
    >>> KernelRegression(period=24).fit(hours, load).predict([[0], [6], [36]]).round(1)
    array([6., 5., 4.])
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **KernelEstimator._parameter_constraints,
        "degree": [Options(Integral, {0, 1})],
        "eps": [None, Interval(Real, LEAST_EPS[8], None, closed="left")],
    }
    _live_parameters = "degree", "eps"

    def __init__(
        self,
        *,
        bandwidth: ArrayLike | str = "cv",
        degree: int = 1,
        period: Any = None,
        eps: float | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.bandwidth = bandwidth
        self.degree = degree
        self.period = period
        self.eps = eps
        self.n_jobs = n_jobs

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Keep copies of `X` (m, d) and the targets `y`, (m,) or (m, t); choose the bandwidth."""
        self._start_fit()
        points, y = validate_data(self, X, y, dtype=np.float64, multi_output=True)
        targets = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        rows, self.weights_ = weighted_rows(sample_weight, points)
        self.points_, self.targets_ = points[rows], targets[rows]
        self.period_ = parse_period(self.period, points.shape[1])
        self.bandwidth_ = self._choose_bandwidth(*self._data())
        self._prepare()
        return self

    def predict(self, X: ArrayLike) -> NDArray[np.float64]:
        """The fit at each row of `X` (n, d), of shape (n,) or (n, t) as the targets were."""
        queries = self._queries(X)
        fitted = self._evaluator().predict(queries, self._workers)
        return fitted.reshape(len(queries), *self.targets_.shape[1:])

    def _validate_params(self) -> None:
        super()._validate_params()
        if self.degree and self.eps is not None and self.eps < LEAST_LINEAR_EPS:
            raise ValueError(
                f"eps is {self.eps}; expected at least {LEAST_LINEAR_EPS} for degree 1"
            )

    def _data(self) -> tuple[Array, Array, Domain]:
        domain = Domain(self.points_, self.period_)
        return domain.wrap(self.points_), self.targets_.reshape(len(self.points_), -1), domain

    def _choose_bandwidth(self, points: Array, targets: Array, domain: Domain) -> float | Array:
        if not isinstance(self.bandwidth, str):
            return as_given(self.bandwidth, points)
        weights = self.weights_
        if self.bandwidth == "cv":
            return regression_bandwidth(
                points, targets, weights, domain, self.degree, self._workers
            )
        spread = spreads(points, weights, domain.periods)
        factor = rule_factor(self.bandwidth, weights, len(points), len(spread[spread > 0]))
        return np.where(spread > 0, factor * spread, 1)

    def _new_evaluator(self) -> Smoother:
        points, targets, domain = self._data()
        factor, eps = kernel_factor(self.bandwidth_, points), self.eps or DEFAULT_EPS[8]
        return Smoother(points, targets, self.weights_, factor, domain, self.degree, eps)
