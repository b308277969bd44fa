"""A sum of Gaussian kernels that is fixed once and evaluated many times, for the estimators."""

import functools
import math

import numpy as np

from ._core.blas import serial_blas_for
from ._core.problems import Array
from ._core.workers import worker_count
from ._cpu.gauss.stored import GridPlan, StoredGrid
from .softmax import KeyIndex, kernel_log_density
from .softmax._budget import DEFAULT_EPS
from .softmax._coordinates import centre_of, whitened
from .softmax._gaussian import log_total_weight
from .softmax._planning.gauss_blocks import Side

# What an index takes to build, for each point; and for a query, by its axes or else for each pair.
_INDEX_SECONDS, _WALK_SECONDS, _PAIR_SECONDS = 1e-6, (1e-6, 1e-5, 1e-4), 1e-9
# Below this, an index has finished before a grid is planned.
_PLANNING_SECONDS = 0.02
# A grid settles the rows down to one of these fractions of the greatest density: the least to fit.
_CONTRASTS = np.array([1e-3, 3e-3, 1e-2, 3e-2, 0.1])
_LEAST_GRID_EPS, _GREATEST_GRID_EPS = 5e-12, 1e-2
# A grid may have this many nodes for each point, within these limits: 64 to 256 MB.
_NODES_PER_POINT, _FEW_NODES, _MOST_NODES = 32, 2**23, 2**25
# Its box leaves out this share of a sample at each end, and then grows by a bandwidth.
_STRAYS, _SAMPLE = 5e-4, 2**14
# A sum that is lost in the grid's error is raised to this fraction of it, to have a logarithm.
_FLOOR = 1e-3


def shares(weights: Array | None, n: int) -> Array:
    """Weights that sum to 1."""
    scaled = np.ones(n) if weights is None else weights / weights.max()
    return np.asarray(scaled / scaled.sum())


class Whitening:
    """Coordinates in which the kernel's axes are independent, and the points in them.

    `factor` is the Cholesky factor of the kernel's covariance, or just its diagonal if it has no
    more. Then the coordinates stay as they are, so that their differences are exact.
    """

    def __init__(self, points: Array, factor: Array) -> None:
        self.points, self.widths = points, factor
        self._centre: Array | None = None
        #: Added to a log density in the new coordinates, it gives that in the old.
        self.log_jacobian = 0.0
        if factor.ndim == 2:
            every = np.ones(len(points), bool)
            self._centre, self._matrix = centre_of(points, every), np.linalg.inv(factor).T
            with serial_blas_for(points.size):
                # This refuses neighbours that are too far from the centre to be told apart.
                _, self.points, _ = whitened(
                    points, points, factor, self._centre, every, DEFAULT_EPS[8], False
                )
            self.widths = np.ones(len(factor))
            self.log_jacobian = -float(np.log(factor.diagonal()).sum())
        #: The logarithm of the kernel's greatest density.
        self.log_peak = self.log_jacobian - float(np.log(self.widths * math.tau**0.5).sum())

    def __call__(self, queries: Array) -> Array:
        if self._centre is None:
            return queries
        with np.errstate(invalid="ignore", over="ignore"), serial_blas_for(queries.size):
            return np.asarray((queries - self._centre) @ self._matrix)


class GaussianSum:
    """Kernels on `points` (m, d) of float64, with positive `weights` (m,) and `values` (m, dv).

    A density comes from a stored grid where that grid's error is within ``atol + eps * density``,
    and otherwise from an index. Both are built when first needed. Whether a batch uses the grid
    depends on its size, and never on earlier calls.
    """

    def __init__(
        self,
        points: Array,
        factor: Array,
        weights: Array | None,
        eps: float,
        values: Array | None = None,
        atol: float = 0,
    ) -> None:
        self.whitening = Whitening(points, factor)
        self.log_peak = self.whitening.log_peak
        self._weights, self._values, self._eps = weights, values, eps
        #: `atol`, as a fraction of the kernel's peak.
        self._slack = math.exp(min(math.log(atol) - self.log_peak, 0)) if atol else 0.0
        self._slack *= self._slack > _LEAST_GRID_EPS  # no grid could make use of less
        self._grid: StoredGrid | None = None

    def log_density(self, queries: Array, workers: int) -> Array:
        queries = self.whitening(queries)
        if not self._suits_grid(queries):
            return self._by_index(queries, workers)
        log_pdf, is_left = self._by_grid(queries, 0, workers)
        if self._slack and is_left.any():
            # Far from the points' box, a bound on the density is itself within `atol`.
            rows, side = np.flatnonzero(is_left), self._side
            gaps = queries[rows] - queries[rows].clip(side.low, side.high)
            with np.errstate(over="ignore"):
                log_bounds = -np.square(gaps / self.whitening.widths).sum(axis=1) / 2
            log_pdf[rows] = self.log_peak + log_bounds
            is_left[rows] = ~(log_bounds <= math.log(self._slack))
        if is_left.any():
            log_pdf[is_left] = self._by_index(queries[is_left], workers)
        return log_pdf

    def leave_one_out(self, workers: int) -> Array:
        """The log density at each point, without that point."""
        points, widths = self.whitening.points, self.whitening.widths
        own = shares(self._weights, len(points))
        bias, is_left = np.log(own), np.ones(len(points), bool)
        log_sums = np.full(len(points), -np.inf)
        if self._suits_grid(points):
            log_sums, is_left = self._by_grid(points, own, workers)
            log_sums[is_left] = -np.inf
        # The rows that are left take their sums in two parts: over each other, and over the rest.
        for is_summed, skips_own in (is_left, True), (~is_left, False):
            if is_left.any() and is_summed.any():
                log_pdf = kernel_log_density(
                    points[is_left],
                    points[is_summed],
                    widths,
                    log_weights=bias[is_summed],
                    leave_one_out=skips_own,
                    eps=self._eps,
                    workers=workers,
                )
                log_pdf += log_total_weight(bias[is_summed], skips_own)
                log_pdf += self.whitening.log_jacobian
                log_sums[is_left] = np.logaddexp(log_sums[is_left], log_pdf)
        return np.asarray(log_sums - log_total_weight(bias, True))

    def regression(self, queries: Array, workers: int) -> Array:
        queries, widths = self.whitening(queries), self.whitening.widths
        return self._index.kernel_regression(queries, widths, workers=workers)

    def _by_grid(self, queries: Array, own: Array | float, workers: int) -> tuple[Array, Array]:
        """The log density less these shares of the peak, and the rows that it doesn't settle."""
        assert self._plan
        threads = worker_count(workers)
        if self._grid is None:
            weights = shares(self._weights, len(self.whitening.points))
            self._grid = StoredGrid(self._plan, weights, self.whitening.widths, threads)
        sums, error = self._grid.sums(queries, threads) - own, self._grid.error
        # The logarithm of a sum is within eps if its error is within 1 − exp(−eps) of it.
        least = error + (error - self._slack) / -math.expm1(-self._eps)
        is_settled = sums >= (least if error > self._slack else -math.inf)
        return np.log(np.fmax(sums, _FLOOR * error)) + self.log_peak, ~is_settled

    def _by_index(self, queries: Array, workers: int) -> Array:
        log_pdf = self._index.kernel_log_density(queries, self.whitening.widths, workers=workers)
        return log_pdf + self.whitening.log_jacobian

    @functools.cached_property
    def _index(self) -> KeyIndex:
        bias = None if self._weights is None else np.log(self._weights)
        return KeyIndex(self.whitening.points, self._values, bias=bias, eps=self._eps)

    def _suits_grid(self, queries: Array) -> bool:
        """Whether the grid takes no longer to build than the index would take for this batch."""
        (n, d), m = queries.shape, len(self.whitening.points)
        if d > len(_WALK_SECONDS) or queries.dtype.char not in "fd":
            return False
        seconds = m * _INDEX_SECONDS + n * min(_WALK_SECONDS[d - 1], m * _PAIR_SECONDS)
        if seconds < _PLANNING_SECONDS or self._plan is None:
            return False
        return bool(self._plan.block.seconds < seconds)

    @functools.cached_property
    def _side(self) -> Side:
        points = self.whitening.points
        return Side.of(points.T.copy(), np.arange(len(points)))

    @functools.cached_property
    def _plan(self) -> GridPlan | None:
        """A grid around all the points if it is for `atol`, or else around all but the strays."""
        points, widths = self.whitening.points, self.whitening.widths
        side, m, margins = self._side, len(points), np.outer([-1, 1], widths)
        boxes = [np.quantile(points[:: 1 + m // _SAMPLE], [_STRAYS, 1 - _STRAYS], axis=0) + margins]
        if self._slack:
            reach = math.sqrt(-2 * math.log(self._slack))
            boxes.insert(0, np.array([side.low, side.high]) + reach * margins)
        nodes = min(max(_NODES_PER_POINT * m, _FEW_NODES), _MOST_NODES)
        # No sum exceeds the peak, so half of the slack settles every row.
        tolerances = np.maximum(_CONTRASTS * self._eps, self._slack / 2)
        tolerances = tolerances[tolerances >= _LEAST_GRID_EPS].clip(max=_GREATEST_GRID_EPS)
        plans = (
            GridPlan.of(side, box, widths, eps, nodes)
            for eps in np.unique(tolerances).tolist()
            for box in boxes
        )
        return next(filter(None, plans), None)
