"""Bandwidths by leave-one-out cross-validation.

Copies of a row would predict each other perfectly, and drive the bandwidth to zero. So they are
merged into one weighted row, and are left out together.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from .._core.problems import Array
from .._gaussian_sum import shares
from ._bandwidth import rule_factor, spreads
from ._domain import Domain
from ._mixtures import Density
from ._smoother import Smoother

# Near its minimum a loss changes by about 1e-5, on 10⁵ points.
_EPS = 1e-6
# The search scans the bandwidth's logarithm in these steps, and finds it to this tolerance.
_STEP, _TOLERANCE = math.log(2), 0.06
# Data with two scales have two minima, so the scan goes on until the loss has risen by this much.
_DECISIVE_RISE = 0.1
# A kernel of this many spreads is flat across the data, and one of this many strides across a
# periodic axis. One of this many rounding steps leaves a ripple of 1.4% between them.
_MOST_SPREADS, _MOST_STRIDES, _LEAST_STEPS = 64, 0.25, 0.5
# On a lattice, most gaps are at least this fraction of the next. Among random values 1 in 9 is.
_EVEN_GAPS = 0.8
# Above this leverage, the shortcut from a fit's residual to its left-out one would cancel.
_HIGH_LEVERAGE = 0.99
# With up to this many features, a regression's bandwidths are also searched one by one.
_MOST_SEARCHED_AXES = 5


class Trial(NamedTuple):
    #: A negative log likelihood, for each point.
    loss: float
    #: Whether narrower kernels would be no different.
    is_narrowest: bool = False


def density_bandwidth(points: Array, weights: Array | None, domain: Domain, workers: int) -> Array:
    """The multiple of the spreads with the greatest leave-one-out likelihood.

    On rounded data, leaving out a value empties its whole cell of the lattice. So the kernel is
    normalised over the other cells, which makes the estimate a distribution on the lattice.
    """
    given, (first, groups) = shares(weights, len(points)), _distinct(points)
    points, share = points[first], np.bincount(groups, given)
    points, share = points[share > 0], share[share > 0]
    spread = spreads(points, share, domain.periods)
    steps = np.array([_rounding_step(column, share) for column in points.T])
    least = _LEAST_STEPS * steps
    most = np.maximum(np.minimum(_MOST_SPREADS * spread, _MOST_STRIDES * domain.strides), least)

    def trial(widths: Array) -> Trial:
        log_pdf = Density(points, widths, share, domain, _EPS).leave_one_out(workers)
        # By Poisson's summation formula, the kernel's sum over the lattice, times a cell's volume.
        with np.errstate(divide="ignore", over="ignore", under="ignore"):
            total = np.prod(1 + 2 * np.exp(-2 * np.square(np.pi * widths / steps)))
            own_cell = np.prod(steps / widths / math.tau**0.5)
        return Trial(math.log(total - own_cell) - (share * log_pdf).sum())

    start = 2 * spread * rule_factor("scott", share, *points.shape)
    return _search(trial, start.clip(least, most), least, most, _DECISIVE_RISE)


def regression_bandwidth(
    points: Array, targets: Array, weights: Array | None, domain: Domain, degree: int, workers: int
) -> Array:
    """The bandwidths with the least leave-one-out squared error, over the targets' variances.

    Where rows share their features but differ in their targets, they are replicates and not copies.
    Each is left out alone, or if its weight is above 1, one unit of it.
    """
    first, groups = _distinct(np.c_[points, targets])
    points, targets, weights = points[first], targets[first], np.bincount(groups, weights)
    first, sites = _distinct(points)
    points, totals, share = points[first], np.bincount(sites, weights), shares(weights, len(sites))
    left_out = np.where(np.bincount(sites)[sites] > 1, np.minimum(weights, 1), weights)
    scale = spreads(targets, weights, np.full(targets.shape[1], np.inf))
    targets = (targets - targets[0]) / np.where(scale > 0, scale, 1)
    means = np.transpose([np.bincount(sites, weights * y) / totals for y in targets.T])
    spread = spreads(points, totals, domain.periods)
    (axes,), widths = spread.nonzero(), np.where(spread > 0, spread, 1)
    if not len(axes):
        return widths

    def trial(widths: Array) -> Trial:
        smoother = Smoother(points, means, totals, widths, domain, degree, _EPS)
        fitted, leverage = smoother.fit.in_sample(points, workers)
        leverage *= smoother.own_kernel()
        own = (left_out * leverage[sites])[:, None]
        fitted = (smoother.centre + smoother.scale * fitted)[sites]
        predicted = targets - (targets - fitted) / (1 - np.minimum(own, _HIGH_LEVERAGE))
        (alone,) = (own[:, 0] > _HIGH_LEVERAGE).nonzero()
        predicted[alone] = smoother.centre + smoother.scale * smoother.fit.leave_out(sites[alone])
        # A line through a few stray points can be arbitrarily wrong, and would decide the loss.
        errors = predicted.clip(targets.min(axis=0), targets.max(axis=0)) - targets
        loss = math.log((share[:, None] * errors**2).sum() + _EPS**2)
        return Trial(loss, bool(np.median(totals * leverage) > _HIGH_LEVERAGE))

    most = np.minimum(_MOST_SPREADS * widths, _MOST_STRIDES * domain.strides)
    least = np.finfo(float).eps * widths
    widths = _search(trial, np.minimum(widths, most), least, most, _DECISIVE_RISE)
    if 1 < len(axes) <= _MOST_SEARCHED_AXES:
        for axis in axes:
            is_free = np.arange(len(widths)) == axis
            limits = np.where(is_free, least, widths), np.where(is_free, most, widths)
            widths = _search(trial, widths, *limits, rise=0)
        widths = _search(trial, widths, least, most, rise=0)
    return np.where(spread > 0, widths, 1)


def _search(
    trial: Callable[[Array], Trial], start: Array, least: Array, most: Array, rise: float
) -> Array:
    """The best multiple of `start`, clipped to the limits: by a scan, and then Brent's method."""
    losses: dict[float, float] = {}

    def widths(x: float) -> Array:
        return np.asarray((start * math.exp(x * _STEP)).clip(least, most))

    @functools.cache
    def at(x: float) -> Trial:
        result = trial(widths(x))
        losses[x] = result.loss
        return result

    def best() -> float:
        return min(losses, key=losses.__getitem__)

    low = high = 0
    while at(low).loss <= losses[best()] + rise and (widths(low) > least).any():
        if at(low).is_narrowest:
            break
        low -= 1
    while best() == high and (widths(high) < most).any():
        high += 1
        at(high)
    if low < high:
        bracket = max(best() - 1, low), min(best() + 1, high)
        minimize_scalar(lambda x: at(x).loss, bounds=bracket, options={"xatol": _TOLERANCE / _STEP})
    return widths(best())


def _distinct(rows: Array) -> tuple[Array, Array]:
    """An index of each distinct row, and which of those each row is. ``np.unique`` is slower."""
    order = np.lexsort(rows.T)
    is_new = np.r_[True, (rows[order[1:]] != rows[order[:-1]]).any(axis=1)]
    groups = np.empty(len(rows), int)
    groups[order] = is_new.cumsum() - 1
    return order[is_new], groups


def _rounding_step(column: Array, share: Array) -> float:
    """The typical gap between the distinct values if they are evenly spaced, and otherwise zero."""
    values, groups = np.unique(column, return_inverse=True)
    gaps, mass = np.diff(values), np.bincount(groups, share)[1:-1]
    if len(gaps) < 2:
        return 0.0
    narrow, wide = np.minimum(gaps[1:], gaps[:-1]), np.maximum(gaps[1:], gaps[:-1])
    if mass[narrow >= _EVEN_GAPS * wide].sum() <= mass.sum() / 2:
        return 0.0
    return float(np.quantile(narrow, 0.5, weights=mass, method="inverted_cdf"))
