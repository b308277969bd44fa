"""A sum of Gaussian kernels that is fixed once and evaluated many times, for the estimators."""

import math

import numpy as np

from ._core.blas import serial_blas_for
from ._core.problems import Array
from .softmax import KeyIndex, kernel_log_density
from .softmax._budget import DEFAULT_EPS
from .softmax._coordinates import centre_of, whitened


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
    """Kernels on `points` (m, d) of float64, with positive `weights` (m,) and `values` (m, dv)."""

    def __init__(
        self,
        points: Array,
        factor: Array,
        weights: Array | None,
        eps: float | None,
        values: Array | None = None,
    ) -> None:
        self.whitening = Whitening(points, factor)
        self.log_peak = self.whitening.log_peak
        self._log_weights = None if weights is None else np.log(weights)
        self._index = KeyIndex(self.whitening.points, values, bias=self._log_weights, eps=eps)
        self._eps = eps

    def log_density(self, queries: Array, workers: int) -> Array:
        queries, widths = self.whitening(queries), self.whitening.widths
        log_pdf = self._index.kernel_log_density(queries, widths, workers=workers)
        return log_pdf + self.whitening.log_jacobian

    def leave_one_out(self, workers: int) -> Array:
        """The log density at each point, without that point."""
        points, widths = self.whitening.points, self.whitening.widths
        log_pdf = kernel_log_density(
            points,
            points,
            widths,
            log_weights=self._log_weights,
            leave_one_out=True,
            eps=self._eps,
            workers=workers,
        )
        return log_pdf + self.whitening.log_jacobian

    def regression(self, queries: Array, workers: int) -> Array:
        queries, widths = self.whitening(queries), self.whitening.widths
        return self._index.kernel_regression(queries, widths, workers=workers)
