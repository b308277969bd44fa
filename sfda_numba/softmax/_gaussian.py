"""Gaussian kernel regression and density estimation."""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._backends import execution
from .._core.arguments import REAL, Backend, as_operand
from .._core.arrays import namespace
from .._core.problems import Array
from .._gpu.placement import placed
from ._forward import forward
from ._gaussian_arguments import Bandwidth, parse_gaussian
from ._times import accepts_times

# Log weights of this size round a score by far less than the least `eps`.
_HARMLESS_OFFSET = 100

#: Runs a function where its arrays live. `parse_gaussian` copies them, once it has centred any long
#: doubles. The bandwidth and covariance may be on either side.
on_device = placed(unmoved=("queries", "points", "values", "weights", "log_weights"))


@accepts_times
@on_device
def kernel_regression(
    queries: ArrayLike,
    points: ArrayLike,
    values: ArrayLike,
    bandwidth: Bandwidth | None = None,
    *,
    covariance: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    log_weights: ArrayLike | None = None,
    leave_one_out: bool = False,
    eps: float | None = None,
    backend: Backend = "auto",
    workers: int = -1,
    progress: bool = False,
    check_values: bool = True,
) -> NDArray[Any]:
    r"""Nadaraya–Watson regression with a Gaussian kernel, with a guaranteed error.

    .. math:: f(x) = \frac{\sum_j w_j\, N(x; p_j, \Sigma)\, v_j}{\sum_j w_j\, N(x; p_j, \Sigma)}

    The guarantee holds for every query, however far it is from the points.

    Parameters
    ----------
    queries : array_like, shape (..., d)
        One query, a list of them or a mesh. For ``d = 1``, also a scalar or shape (n,).
    points : array_like, shape (m, d) or (m,)
        On an axis whose bandwidth is a duration, both hold dates or durations: NumPy's, Python's
        or pandas', with or without a time zone.
    values : array_like, shape (m, dv) or (m,)
    bandwidth : float, timedelta or array_like of shape (d,), optional
        The kernel's standard deviation, for all axes or for each.
    covariance : array_like, shape (d, d), optional
        The kernel's covariance, in place of `bandwidth`. It mustn't be singular.
    weights, log_weights : array_like, shape (m,), optional
        The points' weights, or their logarithms. A point of weight zero has no effect, whatever it
        holds.
    leave_one_out : bool, optional
        Leave point ``i`` out for query ``i``. It needs as many queries as points.
    eps : float, optional
        Each result is within ``eps * max(abs(values))`` of the exact one, taken over its own
        column. The defaults, floors and notes on rounding are those of `attention`.
    backend, workers, progress, check_values : optional
        As in `attention`.

    Returns
    -------
    fitted : ndarray, shape (..., dv), or (...) if `values` is 1-D
        In single precision if `queries`, `points` and `values` are all single or half, and
        otherwise in double. It is NaN for a query that isn't finite or that is left no point.

    See Also
    --------
    kernel_regression_vjp, kernel_log_density, attention

    Examples
    --------
    >>> from sfda_numba import kernel_regression
    >>> kernel_regression([0.5, 100], points=[0, 1], values=[10, 20], bandwidth=0.1).round(6)
    array([15., 20.])
    """
    how = execution(backend, workers, progress, check_values)
    values = as_operand("values", values, REAL)
    options = bandwidth, covariance, weights, log_weights, leave_one_out, eps
    inputs, kernel = parse_gaussian(queries, points, values, *options, how.backend.xp)
    fitted, _ = forward(inputs, kernel.validate, False, how, kernel.may_try_unchecked)
    # Attention gives zero to a query with no key, where regression gives NaN.
    if len(inputs.k) <= inputs.skips_own:
        fitted[...] = np.nan
    elif leave_one_out and (weights is not None or log_weights is not None):
        is_kept = inputs.masked_bias() > -np.inf
        if np.count_nonzero(is_kept) == 1:
            fitted[is_kept.reshape(inputs.rows)] = np.nan
    return cast(Array, fitted)


@accepts_times
@on_device
def kernel_log_density(
    queries: ArrayLike,
    points: ArrayLike,
    bandwidth: Bandwidth | None = None,
    *,
    covariance: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    log_weights: ArrayLike | None = None,
    leave_one_out: bool = False,
    eps: float | None = None,
    backend: Backend = "auto",
    workers: int = -1,
    progress: bool = False,
    check_values: bool = True,
) -> NDArray[np.float64]:
    r"""The logarithm of a Gaussian kernel density estimate, with a guaranteed error.

    .. math:: \log \frac{\sum_j w_j\, N(x; p_j, \Sigma)}{\sum_j w_j}

    Parameters
    ----------
    queries, points, bandwidth, covariance, weights, log_weights
        As in `kernel_regression`.
    leave_one_out : bool, optional
        Leave point ``i`` out of both sums for query ``i``. It needs as many queries as points.
    eps : float, optional
        Each result is within `eps` of the exact one, far in the tails too. The defaults and floors
        are those of `attention`, by the precision of `queries` and `points`.
    backend, workers, progress, check_values : optional
        As in `attention`.

    Returns
    -------
    log_pdf : ndarray of float64, shape (...)
        It is NaN for a query that isn't finite, and ``-inf`` for one that is left no point. On an
        axis of times, the density is per second.

    See Also
    --------
    kernel_log_density_vjp, kernel_regression, scipy.stats.gaussian_kde

    Examples
    --------
    >>> from sfda_numba import kernel_log_density
    >>> kernel_log_density([0, 100], points=[0, 1], bandwidth=0.1).round(4).tolist()
    [0.6905, -490049.3095]
    """
    how = execution(backend, workers, progress, check_values)
    options = bandwidth, covariance, weights, log_weights, leave_one_out, eps
    inputs, kernel = parse_gaussian(queries, points, None, *options, how.backend.xp)
    if not len(inputs.k) or kernel.weights_error:
        return cast(Array, forward(inputs, kernel.validate, True, how, kernel.may_try_unchecked)[1])
    widths = kernel.widths.tolist()
    log_volume = sum(map(math.log, widths)) + len(widths) * math.log(math.tau) / 2

    def log_density(bias: Array | None) -> Array:
        weighted = inputs if bias is None else inputs._replace(bias=bias)
        _, log_pdf = forward(weighted, kernel.validate, True, how, kernel.may_try_unchecked)
        log_pdf -= log_volume
        if bias is None:
            log_pdf -= math.log(max(len(inputs.k) - inputs.skips_own, 1))
        else:
            totals = log_total_weight(bias, leave_one_out)
            log_pdf -= totals.reshape(inputs.rows) if leave_one_out else totals
        return cast(Array, log_pdf)

    if log_weights is None:
        return log_density(None if weights is None else inputs.masked_bias())
    log_pdf = log_density(_without_offset(bias := inputs.masked_bias()))
    if leave_one_out:  # the heaviest point's own query has only the others, with their own offset
        others = np.where(is_heaviest := heaviest(bias), -np.inf, bias)
        if -np.inf < others.max() < bias.max() - _HARMLESS_OFFSET:
            again = log_density(_without_offset(others))
            return np.where(is_heaviest.reshape(inputs.rows), again, log_pdf)
    return log_pdf


@np.errstate(over="ignore")
def _without_offset(bias: Array) -> Array:
    """A term that all log weights share cancels in the density, but would round its scores."""
    return cast(Array, bias - bias.max())


@np.errstate(under="ignore", over="ignore")
def log_total_weight(bias: Array, leave_one_out: bool) -> Any:
    """The logarithm of the sum of the weights, for each query if it leaves its own out."""
    top = bias.max()
    weights = np.exp(bias - top)
    if not leave_one_out:
        return top + np.log(weights.sum())
    # Only the heaviest point can hold so much of the sum that subtracting it cancels.
    is_heaviest = heaviest(bias)
    others = np.where(is_heaviest, -np.inf, bias)
    second = others.max()
    with np.errstate(invalid="ignore"):
        without = np.where(second > -np.inf, second + np.log(np.exp(others - second).sum()), 0)
    return np.where(is_heaviest, without, top + np.log(np.maximum(weights.sum() - weights, 1)))


def heaviest(bias: Array) -> Array:
    """True for one point with the greatest weight."""
    return cast(Array, namespace(bias).arange(len(bias)) == bias.argmax())
