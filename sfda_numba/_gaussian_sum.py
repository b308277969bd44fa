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
from .softmax._planning.gauss_blocks import Side

# What an index takes to build, for each point; and for a query, by its axes or else for each pair.
_INDEX_SECONDS, _WALK_SECONDS, _PAIR_SECONDS = 1e-6, (1e-6, 1e-5, 1e-4), 1e-9
# Below this, an index has finished before a grid is planned.
_PLANNING_SECONDS = 0.02
# A grid settles the rows down to the first fraction of the greatest density, if its own least error
# allows that. It isn't built unless it reaches the second.
_CONTRAST, _LEAST_CONTRAST = 1e-3, 0.1
_LEAST_GRID_EPS, _GREATEST_GRID_EPS = 1e-11, 1e-2
# A grid may have this many nodes for each point, within these limits: 64 to 256 MB.
_NODES_PER_POINT, _FEW_NODES, _MOST_NODES = 32, 2**23, 2**25
# Its box leaves out this share of a sample at each end, and then grows by some bandwidths.
_STRAYS, _SAMPLE, _MARGIN = 5e-4, 2**14, 2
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
        self._grid: StoredGrid | None = None

    def log_density(self, queries: Array, workers: int) -> Array:
        queries = self.whitening(queries)
        if not self._suits_grid(queries):
            return self._by_index(queries, workers)
        threads = worker_count(workers)
        grid = self._grid or self._build_grid(threads)
        sums = grid.sums(queries, threads)
        # The logarithm of a sum is within eps if its error is within 1 − exp(−eps) of it.
        least = (grid.error - self._slack) / -math.expm1(-self._eps) + grid.error
        log_pdf = np.log(np.maximum(sums, _FLOOR * grid.error)) + self.log_peak
        is_settled = sums >= (least if grid.error > self._slack else -math.inf)
        if not is_settled.all():
            log_pdf[~is_settled] = self._by_index(queries[~is_settled], workers)
        return np.asarray(log_pdf)

    def leave_one_out(self, workers: int) -> Array:
        """The log density at each point, without that point."""
        points, widths = self.whitening.points, self.whitening.widths
        log_pdf = kernel_log_density(
            points,
            points,
            widths,
            weights=self._weights,
            leave_one_out=True,
            eps=self._eps,
            workers=workers,
        )
        return log_pdf + self.whitening.log_jacobian

    def regression(self, queries: Array, workers: int) -> Array:
        queries, widths = self.whitening(queries), self.whitening.widths
        return self._index.kernel_regression(queries, widths, workers=workers)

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
        return self._plan.block.seconds < seconds

    @functools.cached_property
    def _plan(self) -> GridPlan | None:
        """A grid around all the points if it is for `atol`, or else around all but the strays."""
        points, widths = self.whitening.points, self.whitening.widths
        side = Side.of(points.T, np.arange(m := len(points)))
        margins = np.outer([-_MARGIN, _MARGIN], widths)
        boxes = [np.quantile(points[:: 1 + m // _SAMPLE], [_STRAYS, 1 - _STRAYS], axis=0) + margins]
        if self._slack:
            boxes.insert(0, np.array([side.low, side.high]) + 2 * margins)
        # No sum exceeds the peak, so half of the slack settles every row.
        eps = max(_CONTRAST * self._eps, self._slack / 2, _LEAST_GRID_EPS)
        if eps > max(_LEAST_CONTRAST * self._eps, self._slack):
            return None
        nodes = min(max(_NODES_PER_POINT * m, _FEW_NODES), _MOST_NODES)
        plans = (
            GridPlan.of(side, box, widths, min(eps, _GREATEST_GRID_EPS), nodes) for box in boxes
        )
        return next(filter(None, plans), None)

    def _build_grid(self, workers: int) -> StoredGrid:
        assert self._plan
        weights = shares(self._weights, len(self.whitening.points))
        self._grid = StoredGrid(self._plan, weights, self.whitening.widths, workers)
        return self._grid
