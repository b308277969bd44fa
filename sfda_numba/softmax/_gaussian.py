"""Gaussian kernel regression and density estimation."""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._backends import execution
from .._core.arguments import REAL, Backend, as_operand
from .._core.arrays import namespace
from .._core.backend import Execution
from .._core.problems import Array, GaussianProblem
from .._gpu.placement import placed
from ._attention import solve
from ._checks import rounded
from ._gaussian_problem import Bandwidth, Given, checked, diagonal
from ._problem import ONLY_ENTRY, Score, SoftmaxProblem
from ._times import accepts_times

#: Runs a function where its arrays live. `Given` copies them, once it has centred any long doubles.
#: The bandwidth and covariance may be on either side.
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
    given = Given.of(
        queries,
        points,
        values,
        bandwidth,
        covariance,
        weights,
        log_weights,
        leave_one_out,
        eps,
        how.backend.xp,
    )
    fitted, _ = _results(given, False, how)
    bias, is_weighted = given.problem.bias, weights is not None or log_weights is not None
    if len(bias) <= bool(leave_one_out):
        fitted[...] = np.nan
    elif leave_one_out and is_weighted and np.count_nonzero(is_kept := bias > -np.inf) == 1:
        fitted[is_kept] = np.nan
    return fitted.reshape(given.rows + values.shape[1:])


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
    given = Given.of(
        queries,
        points,
        None,
        bandwidth,
        covariance,
        weights,
        log_weights,
        leave_one_out,
        eps,
        how.backend.xp,
    )
    (_, log_pdf), bias = _results(given, True, how), given.problem.bias
    if len(bias) and not given.fault:
        widths = diagonal(given.factor).tolist()
        log_pdf -= sum(map(math.log, widths)) + len(widths) * math.log(math.tau) / 2
        if weights is None and log_weights is None:
            log_pdf -= math.log(max(len(bias) - bool(leave_one_out), 1))
        else:
            log_pdf -= log_total_weight(bias, leave_one_out)
    return log_pdf.reshape(given.rows)


def _results(given: Given, wants_lse: bool, how: Execution) -> tuple[Array, Array]:
    """The outputs in the problem's dtype, and if wanted, the logarithms of the sums."""
    problem = given.problem
    (n, _), (m, dv) = problem.queries.shape, problem.values.shape
    if n and m and given.is_ready:
        found = how.backend.try_gaussian(_batch_of_one(problem), wants_lse, how)
        if found:
            return found[0][0], found[1][0]
    with np.errstate(under="ignore", over="ignore"):
        problem, faults = checked(given, how.check_values)
        if faults.is_spoilt:
            return how.backend.xp.full((n, dv), np.nan, problem.dtype), how.backend.xp.full(
                n, np.nan
            )
        (output,), (lse,) = solve(_batch_of_one(problem), "auto", wants_lse, how)
        output = rounded(output, problem.dtype, faults.largest_value)
    if faults.bad_queries is not None:
        for result in (output, lse)[: 1 + wants_lse]:
            result[faults.bad_queries] = np.nan
    return output, lse


def _batch_of_one(problem: GaussianProblem) -> SoftmaxProblem:
    q, k, v, bias, gain, skips_own, eps, dtype = problem
    arrays = q[None], k[None], v[None], bias[None]
    return SoftmaxProblem(*arrays, ONLY_ENTRY, Score(gain=gain), len(k), eps, dtype, skips_own)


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
