"""Densities beyond one Gaussian sum: with a bandwidth for each point, and folded into a domain."""

import math

import numpy as np

from .._core.problems import Array
from .._gaussian_sum import GaussianSum, Whitening, shares
from ..softmax import attention
from ..softmax._budget import LEAST_EPS
from ._bandwidth import deviations, is_correlated
from ._domain import Domain

# The rounding of a lifted score, relative to the square of its distance from the origin.
_LIFTED_ROUNDING = 2.0**-49
# Attention refuses a query this far away, but would give NaN if its square overflowed.
_FARTHEST = 1e150
# Of `eps`, the sums take this share. An image is dropped if it adds less than the second share,
# which leaves room for those beyond it, as they fall off like a Gaussian.
_SUM_SHARE, _IMAGE_SHARE = 0.75, 1e-3
# A stored grid reaches no more than this many bandwidths beyond the points.
_GRID_REACH = 10
# These bound the memory for the images of one query, and of a batch of queries.
_MOST_IMAGES, _BATCH_IMAGES = 2**20, 2**22


class AdaptiveSum:
    """Gaussian kernels whose bandwidths are those of `factor`, each times its own of `scales`.

    The score ``−|x − p|² / 2s²`` is the product of ``[x, |x|²]`` and ``[p, −½] / s²``, plus a term
    for each point. So the sum is attention, with one more axis.
    """

    def __init__(
        self, points: Array, factor: Array, weights: Array | None, eps: float, scales: Array
    ) -> None:
        self.whitening = Whitening(points, factor)
        (m, d), points = points.shape, self.whitening.points
        log_peaks = self.whitening.log_peak - d * np.log(scales)
        self.log_peak = float(log_peaks.max())
        with np.errstate(divide="ignore"):
            self._bias = np.log(shares(weights, m)) + log_peaks
        self._precisions, self._eps = scales**-2.0, max(eps / 2, LEAST_EPS[8])
        self._box, self._centre = (points.min(axis=0), points.max(axis=0)), np.median(points, 0)
        # The terms of a score cancel, so the queries in each tile of this size share an origin.
        radius = scales.min() * math.sqrt(eps / 2 / _LIFTED_ROUNDING / d)
        self._tile = 2 * radius * self.whitening.widths

    def log_density(self, queries: Array, workers: int) -> Array:
        queries, log_pdf = self.whitening(queries), np.empty(len(queries))
        tiles = np.rint((queries.clip(*self._box) - self._centre) / self._tile)
        order = np.lexsort(tiles.T)
        for rows in np.split(order, np.diff(tiles[order], axis=0).any(axis=1).nonzero()[0] + 1):
            origin = self._centre + tiles[rows[0]] * self._tile
            x, (keys, bias) = (queries[rows] - origin) / self.whitening.widths, self._keys(origin)
            _, log_pdf[rows] = attention(
                np.c_[x, np.square(x.clip(-_FARTHEST, _FARTHEST)).sum(axis=1)],
                keys,
                None,
                scale=1,
                bias=bias,
                eps=self._eps,
                return_lse=True,
                workers=workers,
            )
        return log_pdf

    def _keys(self, origin: Array) -> tuple[Array, Array]:
        p = (self.whitening.points - origin) / self.whitening.widths
        keys = np.c_[p, np.full(len(p), -0.5)] * self._precisions[:, None]
        return keys, self._bias - self._precisions * np.square(p).sum(axis=1) / 2


class Density:
    """A kernel density estimate on a domain, within ``atol + rtol * density``."""

    def __init__(
        self,
        points: Array,
        factor: Array,
        weights: Array | None,
        domain: Domain,
        rtol: float,
        atol: float = 0,
        scales: Array | None = None,
    ) -> None:
        self.points, self.weights, self.domain = points, weights, domain
        self.eps = eps = max(math.log1p(rtol), LEAST_EPS[8])
        least, greatest = (1, 1) if scales is None else (scales.min(), scales.max())
        if domain.has_images:
            factor, eps = domain.narrowed(factor, least), max(_SUM_SHARE * eps, LEAST_EPS[8])
            self._box = points.min(axis=0), points.max(axis=0)
            # Each image that the grid settles may err by this much, and the rest by `eps`.
            lows, highs = (x[None] for x in self._box)
            reach = _GRID_REACH * deviations(factor)
            atol *= _SUM_SHARE / domain.most_images(lows - reach, highs + reach)[0]
            atol *= factor.ndim == 1  # with correlations, the grid's corners reach further
        self._cut = -2 * math.log(_IMAGE_SHARE * min(self.eps, 1))
        self.factor, self._deviations = factor, greatest * deviations(factor)
        self._sum = (
            GaussianSum(points, factor, weights, eps, atol=atol)
            if scales is None
            else AdaptiveSum(points, factor, weights, eps, scales)
        )

    def log_density(self, queries: Array, workers: int) -> Array:
        if not self.domain.has_images:
            return self._sum.log_density(queries, workers)
        log_pdf, is_inside = np.full(len(queries), -np.inf), self.domain.contains(queries)
        if is_inside.any():
            queries = self.domain.wrap(queries[is_inside])
            direct = self._sum.log_density(queries, workers)
            log_pdf[is_inside] = self._with_images(queries, direct, workers, False)
        return log_pdf

    def leave_one_out(self, workers: int) -> Array:
        """The log density at each point, without that point and its images."""
        assert isinstance(self._sum, GaussianSum)
        direct = self._sum.leave_one_out(workers)
        if not self.domain.has_images:
            return direct
        return self._with_images(self.points, direct, workers, True)

    @np.errstate(under="ignore")
    def _with_images(self, queries: Array, direct: Array, workers: int, skips_own: bool) -> Array:
        # No kernel is above the greatest peak, and the density is at least its direct term.
        squares, total = self._cut + 2 * (self._sum.log_peak - direct).clip(0), direct.copy()
        reach = np.minimum(np.sqrt(squares)[:, None] * self._deviations, self._nearest_reach())
        lows, highs = self._box[0] - reach, self._box[1] + reach
        counts = self.domain.most_images(lows, highs)
        if counts.max() > _MOST_IMAGES:
            raise ValueError(
                f"a query has up to {counts.max():.0e} reflections and periodic images within "
                f"reach of the kernel; expected at most {_MOST_IMAGES}. Give fewer axes bounds "
                "or a period, or use a bandwidth that is narrower or has no correlation on them"
            )
        cuts = np.diff(counts.cumsum() // _BATCH_IMAGES).nonzero()[0] + 1
        for batch in np.split(np.arange(len(queries)), cuts):
            images, rows = self.domain.images(queries[batch], lows[batch], highs[batch])
            is_near = self._squared_gaps(images) <= squares[batch[rows]]
            images, rows = images[is_near], rows[is_near]
            if len(rows):
                terms = self._sum.log_density(images, workers)
                if skips_own:
                    terms = self._without_own(terms, images, batch[rows])
                np.logaddexp.at(total, batch[rows], terms)
        return total

    def _nearest_reach(self) -> Array:
        """On an independent axis, a query has an image within half a stride of each point."""
        reach = np.hypot(self.domain.strides / 2, self._deviations * math.sqrt(self._cut))
        return np.where(is_correlated(self.factor), np.inf, reach)

    def _squared_gaps(self, images: Array) -> Array:
        """At most their squared Mahalanobis distance from any point."""
        squares = np.square((images - images.clip(*self._box)) / self._deviations)
        return np.asarray(squares.sum(axis=1) if self.factor.ndim == 1 else squares.max(axis=1))

    def _without_own(self, terms: Array, images: Array, rows: Array) -> Array:
        """Less the kernel of the point that each is an image of. What is lost in error is zero."""
        share = shares(self.weights, len(self.points))[rows]
        squares = np.square((images - self.points[rows]) / self.factor).sum(axis=1)
        rest = 1 - share * np.exp(np.minimum(self._sum.log_peak - squares / 2 - terms, 700))
        with np.errstate(divide="ignore"):
            others = np.maximum(1 - share, np.finfo(float).eps)
            return np.asarray(terms + np.log(np.where(rest > self.eps, rest / others, 0)))
