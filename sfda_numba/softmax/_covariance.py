"""The Cholesky factor of a kernel's covariance."""

import decimal

import numpy as np
from numpy.typing import ArrayLike

from .._core.arguments import REAL, as_operand
from .._core.arrays import to_host
from .._core.blas import serial_blas_for
from .._core.problems import Array
from ._coordinates import centre_of

# For each axis, the least eigenvalue of the correlations that isn't taken for rounding, by whether
# the matrix is in single precision. Estimating it from data errs by a few units in the last place.
_NOISE = {True: 2.0**-20, False: 2.0**-44}
# The means that np.cov subtracts in float64 are off by about this much of themselves.
_MEAN_ERROR = 2.0**-48
# Factoring in float64 errs by about this over that eigenvalue. It may take a sixteenth of `eps`.
_FACTOR_ERROR, _SHARE = 2.0**-52, 1 / 16
_DIGITS = 40


@np.errstate(all="ignore")
def cholesky_factor(covariance: ArrayLike, points: Array, bias: Array, eps: float) -> Array:
    """The lower factor, or just its diagonal if it has no more."""
    d = points.shape[1]
    given = to_host(as_operand("covariance", covariance, REAL))
    if given.shape != (d, d) and not (d == 1 and given.ndim == 0):
        raise ValueError(f"covariance has shape {given.shape}; expected {(d, d)}")
    matrix = given.astype(np.float64).reshape(d, d)
    spreads = np.sqrt(matrix.diagonal())
    correlations = matrix / spreads / spreads[:, None]
    if not abs(correlations - correlations.T).max() <= 1e-6:  # NaN if a variance isn't positive
        raise ValueError(
            f"covariance is {matrix.tolist()}; expected it symmetric and positive definite"
        )
    if np.count_nonzero(matrix) == d:
        return np.asarray(spreads)
    with serial_blas_for(matrix.size):
        least = np.linalg.eigvalsh(correlations + correlations.T)[0] / 2
    noise = d * _NOISE[given.dtype.kind == "f" and given.itemsize < 8]
    if noise < least < d * _NOISE[True]:
        noise += min(_variance_of_rounding(points, bias, spreads), d * _NOISE[True])
    if least <= noise:
        raise ValueError(
            f"covariance is {matrix.tolist()}; expected it positive definite, but it is singular "
            "to within rounding, or indefinite. Drop any axis that the others determine"
        )
    half = matrix / 2
    if least * _SHARE * eps < _FACTOR_ERROR:
        return _extended_cholesky(half + half.T)
    with serial_blas_for(matrix.size):
        return np.linalg.cholesky(half + half.T)


def _variance_of_rounding(points: Array, bias: Array, spreads: Array) -> float:
    """The variance of rounding a central point to its dtype, in units of these spreads.

    A float32 column that was computed from the others is independent of them only by this much.
    """
    if points.dtype.kind != "f":
        return 0.0
    points = to_host(points)
    is_kept = np.isfinite(points).all(axis=1) & (to_host(bias) > -np.inf)
    if not is_kept.any():
        return 0.0
    rounding = max(float(np.finfo(points.dtype).eps), _MEAN_ERROR)
    roundings = centre_of(points, is_kept) * rounding / spreads
    return float(roundings @ roundings)


def _extended_cholesky(matrix: Array) -> Array:
    """With enough digits to round only the result. Not every platform has a long double."""
    with decimal.localcontext(decimal.Context(prec=_DIGITS)):
        rest = np.array([list(map(decimal.Decimal, row)) for row in matrix.tolist()])
        factor = np.zeros(matrix.shape)
        for axis in range(len(matrix)):
            factor[axis:, axis] = column = rest[:, 0] / rest[0, 0].sqrt()
            rest = rest[1:, 1:] - np.outer(column[1:], column[1:])
    return factor
