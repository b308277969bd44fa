"""A regression's data, in the form that the sums take: wrapped, whitened and scaled."""

import math

import numpy as np

from .._core.problems import Array
from .._gaussian_sum import GaussianSum, Whitening
from ._bandwidth import deviations, is_correlated
from ._domain import Domain
from ._local_fit import LocalFit

# A periodic image this many bandwidths beyond a point's nearest one weighs 2e-22 of it at most.
_IMAGE_REACH = 10
_MOST_IMAGES = 2**26


class Smoother:
    """The local polynomial fit to `targets` (m, t). The `points` are wrapped into the domain."""

    def __init__(
        self,
        points: Array,
        targets: Array,
        weights: Array | None,
        factor: Array,
        domain: Domain,
        degree: int,
        eps: float,
    ) -> None:
        self.domain, self.factor = domain, domain.narrowed(factor)
        # Errors are then relative to the targets' range, whatever their offset.
        low, high = targets.min(axis=0) / 2, targets.max(axis=0) / 2
        self.centre, self.scale = low + high, np.where(high > low, high - low, 1)
        points, sources = self._with_images(points)
        values = ((targets - self.centre) / self.scale)[sources]
        weights = None if weights is None else weights[sources]
        self._sum = None if degree else GaussianSum(points, self.factor, weights, eps, values)
        self._whitening = self._sum.whitening if self._sum else Whitening(points, self.factor)
        self.fit = LocalFit(
            self._whitening.points,
            values,
            np.ones(len(points)) if weights is None else weights,
            self._whitening.widths,
            degree,
            eps,
            sources,
        )

    def predict(self, queries: Array, workers: int) -> Array:
        queries = self.domain.wrap(queries)
        if self._sum:
            fitted = self._sum.regression(queries, workers)
        else:
            fitted = self.fit.predict(self._whitening(queries), workers)
        return np.asarray(self.centre + self.scale * fitted)

    def own_kernel(self) -> float:
        """The sum of the kernels of a point and its images, at that point, for a peak of 1."""
        ratios = (self.domain.periods / self.factor)[self.domain.is_periodic]
        shifts = np.arange(1, 2 * _IMAGE_REACH)[:, None] * ratios
        with np.errstate(under="ignore", over="ignore"):
            return math.prod(1 + 2 * np.exp(-(shifts**2) / 2).sum(axis=0))

    def _with_images(self, points: Array) -> tuple[Array, Array]:
        """The points and then their images near the domain, and which point each is."""
        domain, sources = self.domain, np.arange(len(points))
        if not domain.has_images:
            return points, sources
        if (is_correlated(self.factor) & domain.is_periodic).any():
            raise ValueError(
                "bandwidth correlates a periodic feature with another; expected zeros off the "
                "diagonal in its row and column"
            )
        periods = np.where(domain.is_periodic, domain.periods, 0)
        reach = np.hypot(periods / 2, _IMAGE_REACH * deviations(self.factor))
        box = domain.origins - reach, domain.origins + periods + reach
        lows, highs = (np.broadcast_to(corner, points.shape) for corner in box)
        if (count := len(points) * domain.most_images(lows[:1], highs[:1])[0]) > _MOST_IMAGES:
            raise ValueError(
                f"the points have up to {count:.0e} periodic images within reach of the kernel; "
                f"expected at most {_MOST_IMAGES}. Use fewer periods, or a narrower bandwidth"
            )
        images, rows = domain.images(points, lows, highs)
        return np.r_[points, images], np.r_[sources, rows]
