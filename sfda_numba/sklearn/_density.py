"""The density estimator."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
import sklearn.neighbors
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.validation import check_is_fitted, validate_data

from .._core.problems import Array
from .._gaussian_sum import shares
from ..softmax._budget import DEFAULT_EPS
from ._bandwidth import as_given, kernel_factor, rule_factor, spreads
from ._base import KernelEstimator, weighted_rows
from ._domain import Domain, parse_bounds, parse_period
from ._mixtures import Density
from ._selection import density_bandwidth


class KernelDensity(KernelEstimator[Density], sklearn.neighbors.KernelDensity):
    """A Gaussian kernel density estimate, whose tolerance holds on every row.

    Parameters
    ----------
    bandwidth : float, array_like of shape (d,) or (d, d), or {'scott', 'silverman', 'cv'}
        The kernel's standard deviation for all axes or for each, or its covariance, in the data's
        units. A name gives a multiple of each axis's standard deviation: by a rule of thumb, or
        for 'cv' the one with the greatest leave-one-out likelihood, apart from outliers and atoms.
    rtol, atol : float, optional
        Each density `f` is within ``atol + rtol * f``. An `rtol` below 1e-12 is taken as that.
    bounds : sequence of (low, high) or None, optional
        For each axis, or one pair for all. None is an open end, or an axis with no bounds. Kernels
        are reflected at a bound, and the density is zero beyond it.
    period : float or sequence of float or None, optional
        For each axis, or one for all: the length after which it wraps around.
    adaptive : bool, optional
        Give each point a bandwidth of its own, by Abramson's law: inversely as the square root of
        the fixed-bandwidth estimate there, and with `bandwidth` as their geometric mean.
    n_jobs : int, optional
        The most threads to use. By default, all that the process may. Results don't depend on it.
    kernel, metric, metric_params : optional
        Only the Gaussian kernel and the Euclidean metric are accepted.
    algorithm, breadth_first, leaf_size : optional
        scikit-learn's options for its trees, which have no effect.

    Attributes
    ----------
    bandwidth_ : float or ndarray
        As given, or of shape (d,) if it was given by name.
    scales_ : ndarray of shape (m,) or None
        If `adaptive`, what each point's bandwidth is multiplied by.
    points_, weights_ : ndarray
        The rows of positive weight, and their weights or None.
    bounds_, period_ : ndarray of shapes (d, 2) and (d,)
        Infinite where there is none.

    See Also
    --------
    KernelRegression, sfda_numba.stats.gaussian_kde, sfda_numba.kernel_log_density

    References
    ----------
    .. [1] I. S. Abramson, "On Bandwidth Variation in Kernel Estimates: A Square Root Law", The
       Annals of Statistics 10(4), 1982.

    Examples
    --------
    >>> import numpy as np
    >>> from sfda_numba.sklearn import KernelDensity
    >>> waits = np.random.default_rng(0).exponential(size=(10_000, 1))
    >>> kde = KernelDensity(bounds=(0, None)).fit(waits)
    >>> np.exp(kde.score_samples([[-1], [0], [1]])).round(1)
    array([0. , 0.9, 0.4])
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **sklearn.neighbors.KernelDensity._parameter_constraints,
        **KernelEstimator._parameter_constraints,
        "bounds": [None, "array-like"],
        "adaptive": ["boolean"],
        "kernel": [StrOptions({"gaussian"})],
        "metric": [StrOptions({"euclidean", "l2"})],
    }
    _live_parameters = "rtol", "atol"

    def __init__(
        self,
        *,
        bandwidth: ArrayLike | str = "scott",
        rtol: float = 1e-8,
        atol: float = 0,
        bounds: Any = None,
        period: Any = None,
        adaptive: bool = False,
        n_jobs: int | None = None,
        kernel: str = "gaussian",
        metric: str = "euclidean",
        metric_params: dict[str, Any] | None = None,
        algorithm: str = "auto",
        breadth_first: bool = True,
        leaf_size: int = 40,
    ) -> None:
        self.bandwidth = bandwidth
        self.rtol = rtol
        self.atol = atol
        self.bounds = bounds
        self.period = period
        self.adaptive = adaptive
        self.n_jobs = n_jobs
        self.kernel = kernel
        self.metric = metric
        self.metric_params = metric_params
        self.algorithm = algorithm
        self.breadth_first = breadth_first
        self.leaf_size = leaf_size

    def fit(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Keep a copy of the points `X` (m, d), and choose the bandwidth. `y` is ignored."""
        self._start_fit()
        if self.metric_params:
            raise ValueError(f"metric_params is {self.metric_params}; expected none")
        points = validate_data(self, X, dtype=np.float64)
        rows, self.weights_ = weighted_rows(sample_weight, points)
        self.points_, d = points[rows], points.shape[1]
        self.bounds_, self.period_ = parse_bounds(self.bounds, d), parse_period(self.period, d)
        domain = Domain(self.points_, self.period_, self.bounds_)
        points = domain.wrap(self.points_)
        bandwidth = self._choose_bandwidth(points, domain)
        self.scales_ = self._abramson_scales(points, bandwidth, domain) if self.adaptive else None
        self.bandwidth_ = bandwidth
        self._prepare()
        return self

    def score_samples(self, X: ArrayLike) -> NDArray[np.float64]:
        """The log density (n,) at each row of `X` (n, d). It is ``-inf`` out of bounds."""
        queries = self._queries(X)
        return self._evaluator().log_density(queries, self._workers)

    def score(self, X: ArrayLike, y: Any = None) -> float:
        """The sum of the log densities at the rows of `X` (n, d). `y` is ignored."""
        total: float = self.score_samples(X).sum()
        return total

    def sample(self, n_samples: int = 1, random_state: Any = None) -> NDArray[np.float64]:
        """Draw points (n_samples, d), with a seed, a ``RandomState`` or a ``Generator``.

        On a periodic axis they lie between 0 and the period, or within half a period of 0 if the
        data had negative values there.
        """
        check_is_fitted(self)
        is_generator = isinstance(random_state, np.random.Generator)
        rng = random_state if is_generator else check_random_state(random_state)
        density, (m, d) = self._evaluator(), self.points_.shape
        # These draws are scikit-learn's, so that a seed gives the same points.
        cumulative = shares(self.weights_, m).cumsum()
        rows = cumulative.searchsorted(rng.uniform(size=n_samples) * cumulative[-1])
        noise = rng.standard_normal((n_samples, d))
        noise = noise * density.factor if density.factor.ndim == 1 else noise @ density.factor.T
        if self.scales_ is not None:
            noise *= self.scales_[rows, None]
        return density.domain.fold(density.points[rows] + noise)

    def _choose_bandwidth(self, points: Array, domain: Domain) -> float | Array:
        if not isinstance(self.bandwidth, str):
            return as_given(self.bandwidth, points)
        spread = spreads(points, self.weights_, domain.periods)
        if not spread.all():
            names = getattr(self, "feature_names_in_", range(len(spread)))
            cause = f"feature {names[spread.argmin()]!r} is constant"
            raise ValueError(
                f"{'X has 1 sample' if len(points) == 1 else cause}, so bandwidth="
                f"{self.bandwidth!r} has no spread to follow; give the bandwidth as a number"
            )
        if self.bandwidth == "cv":
            return density_bandwidth(points, self.weights_, spread, domain, self._workers)
        return spread * rule_factor(self.bandwidth, self.weights_, *points.shape)

    def _abramson_scales(self, points: Array, bandwidth: float | Array, domain: Domain) -> Array:
        # The scales define the estimate, so they mustn't follow a loose `rtol`.
        rtol = min(self.rtol, DEFAULT_EPS[8])
        pilot = Density(points, kernel_factor(bandwidth, points), self.weights_, domain, rtol)
        log_pdf = pilot.log_density(points, self._workers)
        mean = (shares(self.weights_, len(points)) * log_pdf).sum()
        return np.asarray(np.exp((mean - log_pdf) / 2))

    def _new_evaluator(self) -> Density:
        domain = Domain(self.points_, self.period_, self.bounds_)
        points, factor = domain.wrap(self.points_), kernel_factor(self.bandwidth_, self.points_)
        return Density(points, factor, self.weights_, domain, self.rtol, self.atol, self.scales_)
