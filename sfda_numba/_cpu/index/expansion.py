"""A kernel's Chebyshev series on a box, with a bound on its error.

In the box's coordinates, either kernel is its greatest value there times a factor for each axis,

    f(x) = exp(slope·x − curvature·x²/2 − peak),        0 < f ≤ 1 on [−1, 1]

The curvature of attention is zero. The error budget in the manual derives the bounds.
"""

from typing import NamedTuple

import numpy as np

from ...softmax._planning.splines import AXES
from ..primitives.elementary import exp
from ..runtime.jit import inline, step
from ..runtime.scratch import aligned
from ..simd import (
    Tile,
    View,
    column_sum,
    fma,
    lane_sum,
    maximum,
    minimum,
    span,
    spans,
    sqrt,
    where,
    zeros,
)
from .moments import BLOCK, GROUP, Basis

#: The rows of `Series.factors`.
SLOPE, CURVATURE, PEAK = range(3)

# What float64's rounding of the moments and the series may cost, for coefficients of total size 1.
_ROUNDING = 2.0**-42
# The inverse radii of the Bernstein ellipses that are tried. Any in (0, 1) gives a valid bound.
_LEAST_DECAY, _GREATEST_DECAY = 1e-6, 0.75


class Series(NamedTuple):
    #: (3, AXES): the parameters of f on each axis. They are zero on the axes that aren't there.
    factors: View
    #: (points,): f at the basis's points.
    samples: View
    #: (AXES, points): the coefficients of its interpolant.
    coefficients: View
    #: (terms,): their products, which are the coefficients of the kernel.
    terms: View


def scratch(points: int, terms: int) -> Series:
    shapes = (3, AXES), (points,), (AXES, points), (terms,)
    series = Series(*(aligned(np.float64, *shape) for shape in shapes))
    series.coefficients[:, 0] = 1
    return series


@inline
def set_factors(slope: Tile, curvature: Tile, series: Series) -> None:
    axes, x = span(0, AXES), minimum(maximum(slope / curvature, -1.0), 1.0)
    series.factors[SLOPE, axes], series.factors[CURVATURE, axes] = slope, curvature
    series.factors[PEAK, axes] = x * fma(-0.5 * curvature, x, slope)


@inline
def interpolation_errors(series: Series, points: int) -> Tile:
    """On each axis, a bound on the error of interpolating f at this many Chebyshev points."""
    axes = span(0, AXES)
    a, g = 0.5 * abs(series.factors[SLOPE, axes]), 0.25 * series.factors[CURVATURE, axes]
    best = (a + sqrt(a * a + g * (4.0 * points))) * (0.5 / points)
    decay = minimum(maximum(best, _LEAST_DECAY), _GREATEST_DECAY)
    radius = 1.0 / decay
    height = a * (radius + decay) + 0.5 * g * (radius - decay) * (radius - decay)
    bound = exp(minimum(height - series.factors[PEAK, axes], 700.0)) * (4.0 / (1.0 - decay))
    fourth = (decay * decay) * (decay * decay)
    for _ in range(points // 4):
        bound *= fourth
    return where(a + g > 0.0, bound, 0.0)


@step
def expand(d: int, basis: Basis, target: float, series: Series) -> tuple[int, float]:
    """Fill in the terms until the error is within `target`; return their count and that error."""
    points, factors, coefficients = basis.points.shape[0], series.factors, series.coefficients
    # A product of d factors that are at most 1, each within its error e, is within Π(1 + e) − 1.
    errors = lane_sum(interpolation_errors(series, points))
    if not errors < min(target, 0.5):
        return 0, np.inf
    size = 1.0
    for axis in range(d):
        for c in spans(points, BLOCK):
            x = basis.points[c]
            slope = fma(-0.5 * factors[CURVATURE, axis], x, factors[SLOPE, axis])
            series.samples[c] = exp(fma(slope, x, -factors[PEAK, axis]))
        sizes = zeros(coefficients, span(0, BLOCK))
        for c in spans(points, BLOCK):
            total = zeros(coefficients, (c, c))
            for rows in spans(points, BLOCK):
                total = fma(series.samples[rows, None], basis.transform[rows, c], total)
            coefficients[axis, c] = column_sum(total)
            sizes += abs(coefficients[axis, c])
        size *= lane_sum(sizes)

    # As |T_n| ≤ 1, the terms that are left out cost at most the sum of their sizes.
    error, count = errors / (1 - errors) + _ROUNDING * size + size, 0
    while error > target and count < series.terms.shape[0]:
        sizes = zeros(coefficients, span(0, BLOCK))
        for first in range(count, count + GROUP, BLOCK):
            alpha = basis.degrees[first // BLOCK]
            rest = coefficients[1, alpha[1]] * coefficients[2, alpha[2]] * coefficients[3, alpha[3]]
            terms = rest * coefficients[0, span(alpha[0], BLOCK)]
            series.terms[span(first, BLOCK)] = terms
            sizes += abs(terms)
        error, count = error - lane_sum(sizes), count + GROUP
    return count, error


@inline
def contract(series: Series, count: int, moments: View) -> float:
    """The sum over the keys of one channel times the first `count` terms."""
    total = zeros(moments, span(0, GROUP))
    for c in spans(count, GROUP):
        total = fma(series.terms[c], moments[c], total)
    return lane_sum(total)
