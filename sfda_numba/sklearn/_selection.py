"""Bandwidths by leave-one-out cross-validation.

Copies of a row would predict each other perfectly, and drive the bandwidth to zero. So they are
merged into one weighted row, and are left out together.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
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
# A signal with two scales has two minima, so its scan goes on until the loss has risen by this.
_DECISIVE_RISE = 0.1
# One axis of a regression, and a density, are scanned until these rises, which pass a plateau.
_AXIS_RISE, _DENSITY_RISE = 0.02, 0.01
_NORMAL_MEDIAN_DEVIATION = 0.6745
# A kernel of this many spreads is flat across the data.
_MOST_SPREADS = 64
# Wider kernels would gain little, and have many images. This is a fraction of an axis's length.
_MOST_LENGTHS = 1 / 4
# A density's kernel of this many rounding steps leaves a ripple of 1.4% between them. A
# regression's, of this many of the least gap, keeps all distinct values apart.
_LEAST_STEPS, _LEAST_GAPS = 1 / 2, 1 / 8
# Differences below these fractions of a column's median, or of its median deviation, are noise.
_NOISE_OF_SIZE, _NOISE_OF_SPREAD = 2.0**-46, 2.0**-29
# A value is common if it has this fraction of the weight that a typical point's value has.
_COMMON = 0.1
# Among other values, a lattice must hold this share of the weight, on this many nodes.
_LATTICE_SHARE, _LEAST_LATTICE = 1 / 4, 8
# On a lattice, most gaps are at least this fraction of the next. Among random values 1 in 9 is.
_EVEN_GAPS = 0.8
# A value is an atom if it has this many times the rows of the third commonest in a window of values
# around it. The third, since two fill values are often next to each other.
_ATOM_RATIO, _ATOM_WINDOW = 4, 7
# A feature is discrete if this many distinct rows share its typical value.
_LEVEL_ROWS = 4
# A value is an outlier beyond this many median absolute deviations: 13 of a normal's deviations.
_OUTLIER_DEVIATIONS = 20
# The weight of the Cauchy density that explains outliers. It takes over about 5 bandwidths away.
_CONTAMINATION = 1e-5
# Above this leverage, the shortcut from a fit's residual to its left-out one would cancel.
_HIGH_LEVERAGE = 0.99
# With up to this many features, a regression's bandwidths are also searched one by one.
_MOST_SEARCHED_AXES = 5


class Trial(NamedTuple):
    #: A negative log likelihood, for each point.
    loss: float
    #: Whether narrower kernels would be no different.
    is_narrowest: bool = False


def density_bandwidth(
    points: Array, weights: Array | None, spread: Array, domain: Domain, workers: int
) -> Array:
    """The multiple of the robust spreads with the greatest leave-one-out likelihood.

    On rounded data, leaving out a value empties its whole cell of the lattice. So the kernel is
    normalised over the other cells, which makes the estimate a distribution on the lattice.

    No bandwidth suits an atom or an outlier, so neither may decide it. An atom counts no more than
    the values around it, and the estimate is mixed with a trace of a fixed, heavy-tailed density.
    """
    share = shares(weights, len(points))
    columns, sizes = zip(*(_lattice(column, share) for column in _snapped(points).T), strict=True)
    points, steps = np.column_stack(columns).clip(domain.low, domain.high), np.array(sizes, float)
    discounts = [*map(_atom_discounts, points.T)]
    # A spread takes only its own feature's discounts, since few rows may be free of every atom.
    centre, robust = _robust_moments(points, share * np.array(discounts), domain.periods)
    spread = np.where(robust > 0, robust, spread)
    for discount in discounts:
        share = shares(share * discount, len(share))
    first, groups = _distinct(points)
    points, share = points[first], np.bincount(groups, share)
    points, share = points[share > 0], share[share > 0]
    if len(points) == 1:
        return spread
    log_cauchy = -2 * np.log(np.hypot(1, (points - centre) / spread)) - np.log(np.pi * spread)
    log_floor = math.log(_CONTAMINATION) + log_cauchy.sum(axis=1)
    least = _LEAST_STEPS * np.where(steps > 0, steps, [*map(_level_gap, points.T)])
    most = np.maximum(np.minimum(_MOST_SPREADS * spread, _MOST_LENGTHS * domain.lengths), least)

    def trial(widths: Array) -> Trial:
        log_pdf = Density(points, widths, share, domain, _EPS).leave_one_out(workers)
        # By Poisson's summation formula, the kernel's sum over the lattice, times a cell's volume.
        with np.errstate(divide="ignore", over="ignore", under="ignore"):
            total = np.prod(1 + 2 * np.exp(-2 * np.square(np.pi * widths / steps)))
            own_cell = np.prod(steps / widths / math.tau**0.5)
            log_pdf = np.logaddexp(log_pdf - math.log(total - own_cell), log_floor)
        return Trial(-(share * log_pdf).sum())

    start = 2 * spread * rule_factor("scott", share, *points.shape)
    return _search(trial, start.clip(least, most), least, most, _DENSITY_RISE)


def regression_bandwidth(
    points: Array, targets: Array, weights: Array | None, domain: Domain, degree: int, workers: int
) -> Array:
    """The bandwidths with the least leave-one-out squared error, over the targets' variances.

    Where rows share their features but differ in their targets, they are replicates and not copies.
    Each is left out alone, or if its weight is above 1, one unit of it.
    """
    points = _snapped(points)
    first, groups = _distinct(np.c_[points, _snapped(targets)])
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

    most = np.minimum(_MOST_SPREADS * widths, _MOST_LENGTHS * domain.lengths)
    gaps = np.diff(np.sort(points, axis=0), axis=0)
    least = np.minimum(_LEAST_GAPS * gaps.min(axis=0, where=gaps > 0, initial=np.inf), most)
    # A fill value would inflate its feature's spread, and start the search far from the others.
    robust = np.array([_median_and_deviation(x)[1] for x in points.T]) / _NORMAL_MEDIAN_DEVIATION
    widths = np.where(robust > 0, np.minimum(robust, widths), widths)
    widths = _search(trial, widths.clip(least, most), least, most, _DECISIVE_RISE)
    if 1 < len(axes) <= _MOST_SEARCHED_AXES:
        for axis in axes:
            is_free = np.arange(len(widths)) == axis
            limits = np.where(is_free, least, widths), np.where(is_free, most, widths)
            widths = _search(trial, widths, *limits, _AXIS_RISE)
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


def _snapped(rows: Array) -> Array:
    """With values made equal if they differ only by the rounding of some earlier arithmetic."""
    centre, deviation = np.transpose([*map(_median_and_deviation, rows.T)])
    quanta = np.maximum(_NOISE_OF_SIZE * abs(centre), _NOISE_OF_SPREAD * deviation)
    quanta = np.maximum(quanta, np.spacing(abs(rows)))  # which leaves a value as it is
    quanta = np.ldexp(0.5, np.frexp(quanta)[1])
    return np.asarray(np.rint(rows / quanta) * quanta)


def _atom_discounts(column: Array) -> Array:
    """Factors for the rows' weights, by which an atom counts as much as the values around it."""
    _, groups, counts = np.unique(column, return_inverse=True, return_counts=True)
    if len(counts) < _ATOM_WINDOW:
        return np.ones(len(column))
    usual = np.sort(sliding_window_view(counts, _ATOM_WINDOW), axis=1)[:, -3]
    usual = np.pad(usual, _ATOM_WINDOW // 2, mode="edge")
    return np.where(counts > _ATOM_RATIO * usual, usual / counts, 1)[groups]


def _median_and_deviation(column: Array) -> tuple[float, float]:
    """The median and the median absolute deviation, with each value counted once, as a fill is."""
    values = np.unique(column)
    median = float(np.median(values))
    return median, float(np.median(abs(values - median)))


def _robust_moments(points: Array, weights: Array, periods: Array) -> tuple[Array, Array]:
    """Each feature's median, and its standard deviation without outliers, for `weights` (d, m)."""
    centre, spread = np.empty((2, len(periods)))
    for axis, column in enumerate(points.T):
        centre[axis], deviation = _median_and_deviation(column)
        is_kept = abs(column - centre[axis]) <= _OUTLIER_DEVIATIONS * deviation
        (spread[axis],) = spreads(column[is_kept, None], weights[axis, is_kept], periods[[axis]])
    return centre, spread


def _level_gap(column: Array) -> float:
    """The typical gap between the levels of a discrete feature of distinct rows, or else zero."""
    values, counts = np.unique(column, return_counts=True)
    if len(values) < 2 or np.median(counts) < _LEVEL_ROWS:
        return 0
    return float(np.quantile(np.diff(values), 0.5, method="lower"))


def _lattice(column: Array, share: Array) -> tuple[Array, float]:
    """The column and the step to which it was rounded, or zero if it seems not to have been.

    If only the commonest values form a lattice, the others are moved onto it.
    """
    values, groups = np.unique(column, return_inverse=True)
    mass = np.bincount(groups, share)
    if step := _even_step(values, mass):
        return column, step
    is_common = mass > max(mass.mean(), _COMMON * (mass * mass).sum())
    if mass[is_common].sum() < _LATTICE_SHARE or is_common.sum() < _LEAST_LATTICE:
        return column, 0
    common = values[is_common]
    if not (step := _even_step(common, mass[is_common])):
        return column, 0
    nearest = common[(common[1:] / 2 + common[:-1] / 2).searchsorted(column)]
    return nearest + np.rint((column - nearest) / step) * step, step


def _even_step(values: Array, mass: Array) -> float:
    """The typical gap between these sorted values if they are evenly spaced, and otherwise zero."""
    gaps, mass = np.diff(values), mass[1:-1]
    if len(gaps) < 2:
        return float(gaps.sum())
    narrow, wide = np.minimum(gaps[1:], gaps[:-1]), np.maximum(gaps[1:], gaps[:-1])
    if mass[narrow >= _EVEN_GAPS * wide].sum() <= mass.sum() / 2:
        return 0
    return float(np.quantile(narrow, 0.5, weights=mass, method="inverted_cdf"))
