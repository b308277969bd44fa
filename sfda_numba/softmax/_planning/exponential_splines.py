"""Exponential B-splines, which allow steps nearly twice as long as the cardinal ones do.

A cardinal B-spline is a convolution of boxes, and reproduces ``exp(θx)`` best near θ = 0. Here each
box is tilted by ``exp(αx)``, with the α at the Chebyshev points of a band ``|θ| ≤ step``. That
spreads the error evenly over the band, and the spline stays positive.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial, chebyshev

from ..._core.problems import Array

# The terms in `Spline.log_gain`, which then adds under `_TRUNCATION` to the error.
_GAIN_TERMS = 11
# A piece's Taylor series is found to this many terms, after which they are below 1e-30.
_TERMS = 40
# The terms that are then cut off may add this share to the error.
_TRUNCATION = 0.01


class Spline(NamedTuple):
    #: (2, order, terms): as in `splines.pieces_and_derivatives`.
    pieces: Array
    #: The logarithm of the factor by which it multiplies ``exp(θx)``, as a polynomial in θ².
    log_gain: Array


def error(order: int, step: float) -> float:
    """The relative error on one side of an axis: 4 ζ(order) (step / 4π)^order, and truncation."""
    return (1 + 2 * _TRUNCATION) * (4 + 12 / 2.0**order) * (step / (4 * math.pi)) ** order


def longest_step(order: int, allowed: float, allowed_slope: float) -> float:
    """The step for this error in a weight, and in a mean of the keys over their half-width."""
    unit = error(order, 1)
    by_slope = (allowed_slope / (5 * order**2 * unit)) ** (1 / (order - 1))
    return float(min((allowed / unit) ** (1 / order), by_slope))


@functools.lru_cache(maxsize=64)
def spline_for(order: int, step: float) -> Spline:
    """The spline for scores that change by at most `step` from one node to the next."""
    rates, powers = step * chebyshev.chebpts1(order), np.arange(_TERMS)
    pieces = _exponential(rates[0])[:1]
    for rate in rates[1:]:
        pieces = _convolved(pieces, rate)
    pieces = pieces[::-1]  # node 0 is the leftmost, so its weight is the spline's last piece

    # A node's weight counts for up to exp(step · its distance). The powers cover the derivative.
    reach = np.exp(step * (abs(np.arange(order) - (order - 1) / 2) + 0.5))
    tails = (reach @ abs(pieces) * (powers + 1) * 0.5**powers)[::-1].cumsum()[::-1]
    terms = 2 * int(np.argmax(tails[::2] <= _TRUNCATION * error(order, step)))
    both = np.stack([pieces[:, :terms], (pieces * powers)[:, 1 : terms + 1]])

    def log_gain(squares: Array) -> Array:
        halves = np.add.outer(np.sqrt(squares), rates) / 2
        return np.asarray(np.log(np.sinc(1j * halves / np.pi).real).sum(axis=1))

    series = Chebyshev.interpolate(log_gain, _GAIN_TERMS - 1, (0, step**2))
    return Spline(both, series.convert(kind=Polynomial).coef)


def _exponential(rate: float) -> Array:
    """The matrix that multiplies a row of Taylor coefficients by ``exp(rate · x)``."""
    series = np.cumprod(np.r_[1, rate / np.arange(1, _TERMS)])
    lags = np.arange(_TERMS) - np.arange(_TERMS)[:, None]
    return np.asarray(np.triu(series[lags]))


def _convolved(pieces: Array, rate: float) -> Array:
    """Convolve with ``exp(rate · x)`` on ``|x| ≤ 1/2``. Rows are pieces, about their middles."""
    powers = np.arange(_TERMS)
    integrals = np.zeros(pieces.shape)
    integrals[:, 1:] = (pieces @ _exponential(-rate))[:, :-1] / powers[1:]
    # The box covers the start of one piece, and the end of the piece before it.
    starts, ends = integrals.copy(), -integrals
    starts[:, 0], ends[:, 0] = -integrals @ (-0.5) ** powers, integrals @ 0.5**powers
    total = np.zeros((len(pieces) + 1, _TERMS))
    total[:-1] += math.exp(-rate / 2) * starts
    total[1:] += math.exp(rate / 2) * ends
    return np.asarray(total @ _exponential(rate))
