"""Bounded and periodic axes, by the method of images.

Folding the whole space into the domain turns a density `f` into ``Σ f(x′)``, over the images `x′`
of `x`: its reflections in the bounds and its shifts by whole periods.
"""

from typing import Any

import numpy as np

from .._core.problems import Array

# A Gaussian this many periods wide wraps to a constant, within exp(−2π² · 1.5²) = 5e-20.
_UNIFORM_WIDTH = 1.5


def parse_bounds(bounds: Any, d: int) -> Array:
    """The limits (d, 2), which are infinite at an open end. A single pair serves every axis."""
    message = f"bounds is {bounds!r}; expected (low, high) or None for each of the {d} features"
    try:
        pairs: list[Any] = [None] * d if bounds is None else list(bounds)
        if len(pairs) == 2 and all(np.ndim(end) == 0 for end in pairs):
            pairs = [pairs] * d
        limits = np.array(
            [
                (-np.inf if low is None else low, np.inf if high is None else high)
                for low, high in ((None, None) if pair is None else pair for pair in pairs)
            ],
            float,
        )
    except (TypeError, ValueError):
        raise ValueError(message) from None
    if limits.shape != (d, 2) or not (limits[:, 0] < limits[:, 1]).all():
        raise ValueError(f"{message}, with low < high")
    return limits


def parse_period(period: Any, d: int) -> Array:
    """The periods (d,), which are infinite on other axes. A single one serves every axis."""
    message = (
        f"period is {period!r}; expected a positive length or None for each of the {d} features"
    )
    try:
        lengths = [period] * d if np.ndim(period) == 0 else period
        periods = np.array([np.inf if length is None else length for length in lengths], float)
    except (TypeError, ValueError):
        raise ValueError(message) from None
    if periods.shape != (d,) or not (periods > 0).all():
        raise ValueError(message)
    return periods


class Domain:
    """Where `points` (m, d) lie, given the `periods` (d,) and `bounds` (d, 2) of their axes."""

    def __init__(self, points: Array, periods: Array, bounds: Array | None = None) -> None:
        self.low, self.high = (parse_bounds(None, len(periods)) if bounds is None else bounds).T
        self.periods, self.is_periodic = periods, periods < np.inf
        self.is_bounded = (self.low > -np.inf) | (self.high < np.inf)
        self.has_images = bool((self.is_periodic | self.is_bounded).any())
        self.lengths = np.minimum(periods, self.high - self.low)
        #: The shift that takes images to images. Two reflections make one.
        self.strides = self.lengths * (1 + self.is_bounded)
        #: Where each periodic axis starts. Signed angles, such as longitudes, keep their signs.
        self.origins = np.zeros(len(periods))
        if not self.has_images:
            return
        for axis in np.flatnonzero(self.is_periodic):
            if self.is_bounded[axis]:
                raise ValueError(f"feature {axis} has bounds and a period; expected at most one")
            self.origins[axis] = -periods[axis] / 2 * (points[:, axis].min() < 0)
        if not (is_inside := self.contains(points)).all():
            raise ValueError(
                f"X has the row {points[is_inside.argmin()].tolist()}; expected it within bounds, "
                f"{np.c_[self.low, self.high].tolist()}"
            )

    def contains(self, x: Array) -> Array:
        return np.asarray(((self.low <= x) & (x <= self.high)).all(axis=1))

    def wrap(self, x: Array) -> Array:
        """With each periodic coordinate in the period that starts at its origin."""
        if not self.has_images:
            return x
        x = x.copy()
        for axis in np.flatnonzero(self.is_periodic):
            column, origin, period = x[:, axis], self.origins[axis], self.periods[axis]
            np.fmod(column, period, out=column)  # this is exact
            column[column < origin] += period
            column[column >= origin + period] -= period
        return x

    def fold(self, x: Array) -> Array:
        """The images of `x` that lie in the domain."""
        x = self.wrap(x)
        for axis in np.flatnonzero(self.is_bounded):
            low, high, stride = self.low[axis], self.high[axis], self.strides[axis]
            depth = abs(x[:, axis] - self._mirror(axis)) % stride
            depth = np.minimum(depth, stride - depth)
            x[:, axis] = (low + depth if low > -np.inf else high - depth).clip(low, high)
        return x

    def narrowed(self, factor: Array, least_scale: float = 1) -> Array:
        """Bandwidths that give the same folded kernel, but have a bounded number of images."""
        if factor.ndim == 2:
            return factor
        return np.asarray(np.minimum(factor, _UNIFORM_WIDTH * self.strides / least_scale))

    def most_images(self, lows: Array, highs: Array) -> Array:
        """A bound on how many images a point has in each of these boxes."""
        counts = (np.floor((highs - lows) / self.strides) + 1) * (1 + self.is_bounded)
        return np.asarray(counts.prod(axis=1))

    def images(self, x: Array, lows: Array, highs: Array) -> tuple[Array, Array]:
        """The other images of each row of `x` within its own box, and the row that each is of."""
        rows, is_moved = np.arange(len(x)), np.zeros(len(x), bool)
        for axis in np.flatnonzero(self.is_periodic | self.is_bounded):
            if self.is_bounded[axis]:
                mirrored = x.copy()
                mirrored[:, axis] = 2 * self._mirror(axis) - x[:, axis]
                x, is_moved = np.r_[x, mirrored], np.r_[is_moved, np.ones(len(x), bool)]
                rows = np.tile(rows, 2)
            below, above = lows[rows, axis] - x[:, axis], highs[rows, axis] - x[:, axis]
            sources, shifts = _multiples(self.strides[axis], below, above)
            x, rows, is_moved = x[sources], rows[sources], is_moved[sources] | (shifts != 0)
            x[:, axis] += shifts
        return x[is_moved], rows[is_moved]

    def _mirror(self, axis: Any) -> Any:
        return self.low[axis] if self.low[axis] > -np.inf else self.high[axis]


def _multiples(stride: float, lows: Array, highs: Array) -> tuple[Array, Array]:
    """For each multiple of `stride` in each interval, the interval's index and the multiple."""
    if stride == np.inf:
        (sources,) = ((lows <= 0) & (highs >= 0)).nonzero()
        return sources, np.zeros(len(sources))
    first = np.ceil(lows / stride)
    counts = (np.floor(highs / stride) - first + 1).astype(int)
    sources = np.arange(len(counts)).repeat(counts)
    ranks = np.arange(len(sources)) - (counts.cumsum() - counts)[sources]
    return sources, (first[sources] + ranks) * stride
