"""Local constant and local linear fits, from the kernel-weighted moments about each query.

Most rows take their moments from fast sums, about the centre of a tile of queries. Those sums are
exact for slightly different weights, the same in every column, so a change of origin magnifies only
their rounding. A row whose fit is too sensitive to its weights is summed pair by pair.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from .._core.blas import serial_blas
from .._core.problems import Array
from .._gaussian_sum import shares
from ..softmax import kernel_log_density, kernel_regression
from ..softmax._budget import LEAST_EPS

#: A direction is dropped if the points' variance along it is below this many squared units.
LEAST_VARIANCE = 1e-10
# A typical row magnifies the error of its sums by less than this.
_MAGNIFICATION = 100
#: The sums' own floor sets this one.
LEAST_LINEAR_EPS = 1e-10
# With a greater `eps` the sums would be in single precision, whose rounding no column shares.
_GREATEST_SUM_EPS = 1e-6
# The rounding of a sum, relative to its terms.
_ROUNDING = 2.0**-50
# The weights' errors lie within about this many bandwidths of a query among the points.
_ERROR_RADIUS = 7
# Up to this many bandwidths, products of distances can't overflow.
_FARTHEST = 1e140
# Sums over pairs go in blocks of this many coordinates, which stay in the cache.
_BLOCK = 2**16
# This few need no tiles, and are too few for BLAS to start threads.
_TINY = 2**11
# For up to this many queries, forming the columns of a fast sum costs more than the pairs do.
_FEW_QUERIES = 4


class Moments(NamedTuple):
    """Of the f features and the t targets, under each query's normalised weights."""

    #: The features' mean less the query's (n, f), and their covariance (n, f, f).
    offset: Array
    covariance: Array
    #: The targets' mean (n, t), and their covariance with the features (n, f, t).
    mean: Array
    cross: Array


class Solution(NamedTuple):
    fitted: Array
    #: Along the principal axes: the offset, the variances and the slopes, and which are determined.
    offset: Array
    variances: Array
    slopes: Array
    is_kept: Array

    def distance(self) -> Array:
        """The query's squared Mahalanobis distance from the features' mean."""
        return np.asarray((self.is_kept * self.offset**2 / self.variances).sum(axis=1))

    def sensitivity(self) -> Array:
        """To first order, the most that a change of the weights by a total of 1 moves the fit.

        More weight on a point moves it by that point's influence times its residual. A dropped axis
        counts too, since that weight might have determined it.
        """
        radius = _ERROR_RADIUS + 2 * np.linalg.norm(self.offset, axis=1)
        influence = 1 + radius * np.linalg.norm(self.offset / self.variances, axis=1)
        residual = 2 + radius * np.linalg.norm(self.slopes, axis=1).max(axis=1)
        return np.asarray(influence * residual)


def solve(moments: Moments) -> Solution:
    """Weighted least squares, along the principal axes that the points determine."""
    variances, axes = np.linalg.eigh(moments.covariance)
    least = LEAST_VARIANCE * variances.max(axis=1, keepdims=True, initial=1)
    is_kept, variances = variances > least, np.maximum(variances, least)
    offset = np.einsum("nf,nfa->na", moments.offset, axes)
    slopes = axes.mT @ moments.cross * (is_kept / variances)[..., None]
    fitted = moments.mean - np.einsum("na,nat->nt", offset, slopes)
    return Solution(fitted, offset, variances, slopes, is_kept)


class LocalFit:
    """Fits to `targets` (m, t), which lie within ±1, by a kernel with independent axes.

    If the points include periodic images, those come last, and `sources` says whose they are.
    """

    def __init__(
        self,
        points: Array,
        targets: Array,
        weights: Array,
        widths: Array,
        degree: int,
        eps: float,
        sources: Array,
    ) -> None:
        self.points, self.targets, self.sources = points, targets, sources
        self.widths, self.eps = widths, eps
        self.log_weights = np.log(weights)
        self._low, self._high = points.min(axis=0), points.max(axis=0)
        if not ((self._high - self._low) / _FARTHEST <= widths).all():
            raise ValueError(
                f"bandwidth is {widths}; expected at least {1 / _FARTHEST:g} of a feature's range"
            )
        #: The axes that have a slope.
        (self.features,) = ((self._low < self._high) & (degree > 0)).nonzero()
        # The features' unit is the bandwidth, or the points' spread if that is less.
        p, share = ((points - self._low) / widths)[:, self.features], shares(weights, len(points))
        spreads = np.sqrt(np.einsum("m,mf->f", share, (p - np.einsum("m,mf->f", share, p)) ** 2))
        self._units_per_width = 1 / spreads.clip(1e-150, 1)

    def predict(self, queries: Array, workers: int) -> Array:
        if queries.size * len(self.points) <= _TINY:
            with np.errstate(under="ignore", over="ignore"):
                return solve(self._by_pairs(queries, slice(None))[0]).fitted
        return self._fit(queries, workers, wants_leverage=False)[0]

    def in_sample(self, queries: Array, workers: int) -> tuple[Array, Array]:
        """The fit at some of the points, and the leverage there of a unit of weight."""
        return self._fit(queries, workers, wants_leverage=True)

    @serial_blas()
    @np.errstate(under="ignore", over="ignore")
    def leave_out(self, own: Array) -> Array:
        """The fit at each of these points, without it and its images."""
        queries, fitted = self.points[own], np.empty((len(own), self.targets.shape[1]))
        for rows, keys in self._tiles(queries, np.arange(len(own)), self._is_block):
            is_own = self.sources[keys] == own[rows, None]
            fitted[rows] = solve(self._by_pairs(queries[rows], keys, is_own)[0]).fitted
        return fitted

    @serial_blas()
    @np.errstate(under="ignore", over="ignore", invalid="ignore")
    def _fit(self, queries: Array, workers: int, wants_leverage: bool) -> tuple[Array, Array]:
        n = len(queries)
        fitted, distance, log_mass = np.empty((n, self.targets.shape[1])), np.empty(n), np.zeros(n)
        is_left = np.ones(n, bool)
        first = min(max(self.eps / _MAGNIFICATION, LEAST_EPS[8]), _GREATEST_SUM_EPS)
        for eps in dict.fromkeys([first, LEAST_EPS[8]]):
            is_tile = functools.partial(self._is_tile, radius=math.sqrt(eps / _ROUNDING))
            for rows, keys in self._tiles(queries, np.flatnonzero(is_left), is_tile):
                if len(rows) > _FEW_QUERIES and not self._is_block(queries[rows], keys):
                    moments, rounding = self._by_sums(queries[rows], keys, eps, workers)
                    solution = solve(moments)
                    fitted[rows], distance[rows] = solution.fitted, solution.distance()
                    is_left[rows] = ~((eps + rounding) * solution.sensitivity() <= self.eps)
                    if wants_leverage:
                        log_mass[rows] = self._log_mass(queries[rows], keys, eps, workers)
        for rows, keys in self._tiles(queries, np.flatnonzero(is_left), self._is_block):
            moments, log_mass[rows] = self._by_pairs(queries[rows], keys)
            solution = solve(moments)
            fitted[rows], distance[rows] = solution.fitted, solution.distance()
        return fitted, (1 + distance) * np.exp(-log_mass)

    def _by_sums(
        self, queries: Array, keys: Array, eps: float, workers: int
    ) -> tuple[Moments, Any]:
        """The moments, and their rounding as the change of the weights that would match it."""
        points, y, n = self.points[keys], self.targets[keys], len(queries)
        centre = np.median(queries, axis=0).clip(self._low, self._high)
        x, p = (self._in_units((z - centre).T / self.widths[:, None]).T for z in (queries, points))
        (m, f), t = p.shape, y.shape[1]
        i, j = np.triu_indices(f)
        columns = np.c_[p, y, p[:, i] * p[:, j], (p[:, :, None] * y[:, None]).reshape(m, f * t)]
        sums = kernel_regression(
            queries,
            points,
            columns,
            self.widths,
            log_weights=self.log_weights[keys],
            eps=eps,
            workers=workers,
        )
        mean_p, mean_y, squares, products = np.split(sums, np.cumsum([f, t, len(i)]), axis=1)
        covariance = np.empty((n, f, f))
        covariance[:, i, j] = covariance[:, j, i] = squares - mean_p[:, i] * mean_p[:, j]
        cross = products.reshape(n, f, t) - mean_p[:, :, None] * mean_y[:, None]
        rounding = _ROUNDING * np.square(mean_p).sum(axis=1) / _ERROR_RADIUS
        return Moments(mean_p - x, covariance, mean_y, cross), rounding

    def _log_mass(self, queries: Array, keys: Array, eps: float, workers: int) -> Any:
        """The logarithm of the sum of the weights, times kernels whose peak is 1."""
        logs = self.log_weights[keys]
        log_pdf = kernel_log_density(
            queries, self.points[keys], self.widths, log_weights=logs, eps=eps, workers=workers
        )
        return log_pdf + np.logaddexp.reduce(logs) + np.log(self.widths * math.tau**0.5).sum()

    def _by_pairs(
        self, queries: Array, keys: Array | slice, is_skipped: Array | None = None
    ) -> tuple[Moments, Array]:
        """The moments in two passes, and the `_log_mass` of queries among the points."""
        # A query far outside the points would round away their differences.
        anchors, widths = queries.clip(self._low, self._high), self.widths[:, None]
        gaps = (self.points[keys].T.copy() - anchors[:, :, None]) / widths  # (n, d, m)
        beyond = ((queries - anchors)[:, :, None] / widths).clip(-_FARTHEST, _FARTHEST)
        scores = self.log_weights[keys] + np.einsum("ndm,ndm->nm", gaps, beyond - gaps / 2)
        if is_skipped is not None:
            scores[is_skipped] = -np.inf
        top = scores.max(axis=1, keepdims=True)
        weights = np.exp(scores - top)
        mass = weights.sum(axis=1, keepdims=True)
        weights /= mass

        p, y = self._in_units(gaps), self.targets[keys]
        mean_p, mean_y = p @ weights[:, :, None], weights @ y
        p -= mean_p
        weighted = p * weights[:, None]
        cross = weighted @ y - weighted.sum(axis=2, keepdims=True) * mean_y[:, None]
        offset = (mean_p - self._in_units(beyond))[:, :, 0]
        return Moments(offset, weighted @ p.mT, mean_y, cross), (top + np.log(mass))[:, 0]

    def _in_units(self, gaps: Array) -> Array:
        """The features (..., f, m), from differences (..., d, m) in bandwidths."""
        return np.asarray(gaps[..., self.features, :] * self._units_per_width[:, None])

    def _is_block(self, queries: Array, keys: Array) -> bool:
        return len(queries) == 1 or queries.size * len(keys) <= _BLOCK

    def _is_tile(self, queries: Array, keys: Array, radius: float) -> bool:
        if len(queries) <= _FEW_QUERIES or self._is_block(queries, keys):
            return True
        extents = np.ptp(queries.clip(self._low, self._high), axis=0) / self.widths
        return bool((extents[self.features] <= 2 * radius).all())

    def _tiles(
        self, queries: Array, rows: Array, is_leaf: Callable[[Array, Array], bool]
    ) -> Iterator[tuple[Array, Array]]:
        """The leaves of a k-d tree of these rows, each with the points that can matter to it."""
        if not len(rows):
            return
        keys, reach = np.arange(len(self.points)), np.empty(len(queries))
        if is_leaf(queries[rows], keys):
            yield rows, keys
            return
        reach[rows] = self._squared_reach(queries[rows])
        stack = [(rows, keys)]
        while stack:
            rows, keys = stack.pop()
            x, p = queries[rows], self.points.take(keys, axis=0)
            low, high = x.min(axis=0), x.max(axis=0)
            gaps = (p - p.clip(low, high)) / self.widths
            keys = keys[np.einsum("md,md->m", gaps, gaps) <= reach[rows].max()]
            if is_leaf(x, keys):
                yield rows, keys
            else:
                order = x[:, ((high - low) / self.widths).argmax()].argpartition(len(rows) // 2)
                stack += [(half, keys) for half in np.split(rows[order], [len(rows) // 2])]

    def _squared_reach(self, queries: Array) -> Array:
        """In bandwidths. Points further away are too light to move even the least variance."""
        anchors = (queries.clip(self._low, self._high) - self._low) / self.widths
        # The weaker of two points, in case one of them is left out.
        _, nearest = self._tree.query(anchors, k=[*range(1, min(self._tree.n, 2) + 1)])
        squares = np.square((queries[:, None] - self.points[nearest]) / self.widths).sum(axis=2)
        deficits = self.log_weights.max() - self.log_weights[nearest]
        cut = math.log(len(self.points) * _MAGNIFICATION / (self.eps * LEAST_VARIANCE))
        return np.asarray((squares * (1 + _ROUNDING) + 2 * (deficits + cut)).max(axis=1))

    @functools.cached_property
    def _tree(self) -> KDTree:
        originals = self.points[: self.sources.max() + 1]
        return KDTree((originals - self._low) / self.widths, balanced_tree=False)
