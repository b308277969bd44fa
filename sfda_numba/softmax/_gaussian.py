"""Gaussian kernel regression and density estimation."""

import contextlib
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._arguments import (
    INTEGER,
    REAL,
    Backend,
    as_array,
    check_flags,
    result_dtype,
    uses_reference,
    worker_count,
)
from .._cpu import softmax as cpu
from .._problems import Array, GaussianProblem
from ..reference import softmax as reference
from ._checks import as_matrices, check_score, greatest_size, rounded, tolerance, without_faults


def kernel_regression(
    queries: ArrayLike,
    points: ArrayLike,
    values: ArrayLike,
    bandwidth: ArrayLike | None = None,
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
    queries : array_like, shape (n, d) or (n,)
    points : array_like, shape (m, d) or (m,)
    values : array_like, shape (m, dv) or (m,)
    bandwidth : float or array_like of shape (d,), optional
        The kernel's standard deviation, for all axes or for each.
    covariance : array_like, shape (d, d), optional
        The kernel's covariance, in place of `bandwidth`.
    weights, log_weights : array_like, shape (m,), optional
        The points' weights, or their logarithms. A point of weight zero has no effect, whatever it
        holds.
    leave_one_out : bool, optional
        Leave point ``i`` out for query ``i``. It needs ``n == m``.
    eps : float, optional
        Each result is within ``eps * max(abs(values))`` of the exact one, taken over its own
        column. The defaults and floors are those of `attention`.
    backend, workers, progress, check_values : optional
        As in `attention`.

    Returns
    -------
    fitted : ndarray, shape (n, dv) or (n,)
        In single precision if `queries`, `points` and `values` are all single or half, and
        otherwise in double. It is NaN for a query that isn't finite, and zero for one that is left
        no point.

    See Also
    --------
    kernel_log_density, attention

    Examples
    --------
    >>> from sfda_numba import kernel_regression
    >>> kernel_regression([0.5, 100], points=[0, 1], values=[10, 20], bandwidth=0.1).round(6)
    array([15., 20.])
    """
    values = as_array("values", values, REAL)
    fitted, _ = _evaluate(
        queries, points, as_matrices("values", values), bandwidth, covariance, weights, log_weights,
        leave_one_out, eps, backend, workers, progress, check_values,
    )  # fmt: skip
    return fitted[:, 0] if values.ndim == 1 else fitted


def kernel_log_density(
    queries: ArrayLike,
    points: ArrayLike,
    bandwidth: ArrayLike | None = None,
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
        Leave point ``i`` out of both sums for query ``i``. It needs ``n == m``.
    eps : float, optional
        Each result is within `eps` of the exact one, far in the tails too. The defaults and floors
        are those of `attention`, by the precision of `queries` and `points`.
    backend, workers, progress, check_values : optional
        As in `attention`.

    Returns
    -------
    log_pdf : ndarray of float64, shape (n,)
        It is NaN for a query that isn't finite, and ``-inf`` for one that is left no point.

    See Also
    --------
    kernel_regression, scipy.stats.gaussian_kde

    Examples
    --------
    >>> from sfda_numba import kernel_log_density
    >>> kernel_log_density([0, 100], points=[0, 1], bandwidth=0.1).round(4).tolist()
    [0.6905, -490049.3095]
    """
    return _evaluate(
        queries, points, None, bandwidth, covariance, weights, log_weights,
        leave_one_out, eps, backend, workers, progress, check_values,
    )[1]  # fmt: skip


@np.errstate(under="ignore", over="ignore")
def _evaluate(
    queries: ArrayLike,
    points: ArrayLike,
    values: Array | None,
    bandwidth: ArrayLike | None,
    covariance: ArrayLike | None,
    weights: ArrayLike | None,
    log_weights: ArrayLike | None,
    leave_one_out: bool,
    eps: float | None,
    backend: Backend,
    workers: int,
    progress: bool,
    check_values: bool,
) -> tuple[Array, Array]:
    """The regression of the values, or if there are none, the log density."""
    check_flags(leave_one_out=leave_one_out, progress=progress, check_values=check_values)
    is_reference, workers = uses_reference(backend), worker_count(workers)
    queries, points = as_matrices("queries", queries), as_matrices("points", points)
    wants_density = values is None
    values = points[:, :0] if values is None else values
    _check_shapes(queries, points, values, leave_one_out)
    (n, d), (m, dv) = queries.shape, values.shape
    dtype = result_dtype((queries, points, values))
    eps, factor = tolerance(eps, dtype), _kernel_factor(bandwidth, covariance, d)

    bias, fault = _log_weights(weights, log_weights, m)
    queries, bad_queries, _ = without_faults(queries)
    (points, bad_points, _), (values, bad_values, largest) = map(without_faults, (points, values))
    for name, is_bad in ("points", bad_points), ("values", bad_values):
        if is_bad is not None and (rows := np.flatnonzero(is_bad & (bias > -np.inf))).size:
            fault = f"{name} isn't finite in row {rows[0]}; expected it finite or of zero weight"
    if fault and check_values:
        raise ValueError(fault)
    if fault or not (n and m):
        fill = (np.nan, np.nan) if fault else (0, -np.inf)
        output, log_pdf = np.full((n, dv), fill[0], dtype), np.full(n, fill[1])
    else:
        queries, points, gain = _whiten(queries, points, factor, bias > -np.inf, bad_queries)
        problem = GaussianProblem(queries, points, values, bias, gain, leave_one_out, eps, dtype)
        if is_reference:
            output, log_pdf = reference.gaussian(problem, progress)
        else:
            output, log_pdf = cpu.gaussian(problem, wants_density, workers, progress)
        output = rounded(output, dtype, largest)
        if wants_density:
            log_volume = np.log(factor.diagonal()).sum() + d / 2 * math.log(math.tau)
            log_pdf -= _log_total_weight(bias, leave_one_out) + log_volume
    if bad_queries is not None:
        (log_pdf if wants_density else output)[bad_queries] = np.nan
    return output, log_pdf


def _check_shapes(queries: Array, points: Array, values: Array, leave_one_out: bool) -> None:
    for name, array in ("queries", queries), ("points", points), ("values", values):
        if array.ndim != 2:
            raise ValueError(f"{name} has shape {array.shape}; expected one or two axes")
    if queries.shape[1] == 0:
        raise ValueError(f"queries has shape {queries.shape}; expected at least one coordinate")
    if points.shape[1] != queries.shape[1]:
        raise ValueError(
            f"points has shape {points.shape} and queries {queries.shape}; expected (m, d) and "
            "(n, d), with a row for each. If they are laid out as for scipy.stats.gaussian_kde, "
            "pass the transpose, as in points.T"
        )
    if len(values) != len(points):
        raise ValueError(
            f"values has shape {values.shape}; expected {len(points)} rows, as in points"
        )
    if leave_one_out and len(queries) != len(points):
        raise ValueError(
            f"leave_one_out is True with {len(queries)} queries and {len(points)} points; expected "
            "as many of each"
        )


def _kernel_factor(bandwidth: ArrayLike | None, covariance: ArrayLike | None, d: int) -> Array:
    """The Cholesky factor of the kernel's covariance."""
    if (bandwidth is None) == (covariance is None):
        state = "missing" if bandwidth is None else "given"
        raise ValueError(f"bandwidth and covariance are both {state}; expected exactly one of them")
    if bandwidth is not None:
        widths = as_array("bandwidth", bandwidth, REAL).astype(np.float64)
        if widths.shape not in ((), (d,)):
            raise ValueError(f"bandwidth has shape {widths.shape}; expected a scalar or {(d,)}")
        if not np.all((widths > 0) & (widths < np.inf)):
            raise ValueError(f"bandwidth is {widths}; expected positive, finite values")
        return np.diag(np.broadcast_to(widths, d))
    matrix = as_array("covariance", covariance, REAL).astype(np.float64)
    if matrix.shape != (d, d) and not (d == 1 and matrix.ndim == 0):
        raise ValueError(f"covariance has shape {matrix.shape}; expected {(d, d)}")
    matrix = matrix.reshape(d, d)
    spreads = np.sqrt(abs(matrix.diagonal()))
    if np.isfinite(matrix).all() and np.all(
        abs(matrix - matrix.T) <= 1e-6 * np.outer(spreads, spreads)
    ):
        with contextlib.suppress(np.linalg.LinAlgError):
            return np.linalg.cholesky(matrix / 2 + matrix.T / 2)
    raise ValueError(
        f"covariance is {matrix.tolist()}; expected it symmetric and positive definite"
    )


def _log_weights(
    weights: ArrayLike | None, log_weights: ArrayLike | None, m: int
) -> tuple[Array, str | None]:
    """The logarithms of the weights, and what is wrong with their values."""
    if weights is not None and log_weights is not None:
        raise ValueError("weights and log_weights are both given; expected at most one of them")
    name, given = ("log_weights", log_weights) if weights is None else ("weights", weights)
    if given is None:
        return np.zeros(m), None
    array = as_array(name, given, REAL).astype(np.float64)
    if array.shape != (m,):
        raise ValueError(f"{name} has shape {array.shape}; expected {(m,)}, one for each point")
    with np.errstate(all="ignore"):
        logs = array if weights is None else np.log(array)
        if not (is_valid := logs < np.inf).all():
            expected = (
                "finite values or -inf" if weights is None else "finite values, none negative"
            )
            return logs, f"{name} has the entry {array[~is_valid][0]}; expected {expected}"
        if m and logs.max() == -np.inf:
            return logs, f"{name} gives every point a weight of zero; expected some to be positive"
        return logs, None


def _whiten(
    queries: Array, points: Array, factor: Array, is_kept: Array, bad_queries: Array | None
) -> tuple[Array, Array, Array]:
    """Coordinates in which the kernel has independent axes, and its inverse variances there."""
    if {queries.dtype.kind, points.dtype.kind} <= {*INTEGER} and greatest_size(points) > 2**53:
        # Such as times in nanoseconds, whose differences float64 holds although it can't hold them.
        origin = points[is_kept.argmax()].astype(object)
        queries, points = ((x.astype(object) - origin).astype(float) for x in (queries, points))
    centre = points[is_kept.argmax()].astype(np.float64)
    # What has no effect is moved in among the rest.
    if not is_kept.all():
        points = np.where(is_kept[:, None], points, centre)
    if bad_queries is not None:
        queries = np.where(bad_queries[:, None], centre, queries)
    widths = factor.diagonal()
    with np.errstate(all="ignore"):
        if np.tril(factor, -1).any():
            inverse = np.linalg.inv(factor).T
            queries, points = (queries - centre) @ inverse, (points - centre) @ inverse
            widths = np.ones_like(widths)
        elif not np.all((widths > 1e-30) & (widths < 1e30)):
            # Scaling by a power of two is exact, so differences of coordinates stay exact.
            widths, exponents = np.frexp(widths)
            queries, points = (np.ldexp(x, -exponents, dtype=np.float64) for x in (queries, points))
        size = np.float64(max(greatest_size(queries), greatest_size(points)))
        check_score(float((size * max(1, 1 / widths.min())) ** 2), "(queries / bandwidth)²")
    return queries, points, widths**-2


def _log_total_weight(bias: Array, leave_one_out: bool) -> Any:
    """The logarithm of the sum of the weights, for each query if it leaves its own out."""
    top = bias.max()
    weights = np.exp(bias - top)
    if not leave_one_out:
        return top + math.log(weights.sum())
    # Only the heaviest point can hold so much of the sum that subtracting it cancels.
    heaviest = bias.argmax()
    others = np.logaddexp.reduce(np.delete(bias, heaviest)) if len(bias) > 1 else -np.inf
    totals = top + np.log(np.maximum(weights.sum() - weights, 1))
    totals[heaviest] = others if others > -np.inf else 0
    return totals
