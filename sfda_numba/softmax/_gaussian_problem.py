"""Checks of the Gaussian functions' arguments, which turn them into a problem."""

import contextlib
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._arguments import INTEGER, REAL, as_array, check_flags, check_room, result_dtype
from .._arrays import namespace, to_device, to_host
from .._problems import Array, GaussianProblem
from ._checks import (
    as_matrices,
    as_reals,
    check_score,
    extremes,
    greatest_size,
    size_of,
    tolerance,
    widened,
    without_faults,
)

# A point of weight zero stays put, for the gradient of its weight, up to so many bandwidths away.
_FARTHEST_WEIGHTLESS = 1e30
# Bandwidths further than this factor from 1 are scaled, as gradients sum coordinates in float32.
_MODERATE = 1e6


class Given(NamedTuple):
    """The arguments, checked but for the values in the arrays."""

    #: Its `gain` is right only if it `is_ready`.
    problem: GaussianProblem
    #: The Cholesky factor of the kernel's covariance, or just its diagonal if it has no more.
    factor: Array
    #: Whether the problem would need no change if its arrays were finite.
    is_ready: bool
    #: What is wrong with the weights.
    fault: str | None

    @classmethod
    @np.errstate(under="ignore", over="ignore")
    def of(
        cls,
        queries: ArrayLike,
        points: ArrayLike,
        values: ArrayLike | None,
        bandwidth: ArrayLike | None,
        covariance: ArrayLike | None,
        weights: ArrayLike | None,
        log_weights: ArrayLike | None,
        leave_one_out: bool,
        eps: float | None,
    ) -> "Given":
        """A density has no values, and its problem has no value columns."""
        check_flags(leave_one_out=leave_one_out)
        queries, points = as_matrices("queries", queries), as_matrices("points", points)
        values = points[:, :0] if values is None else as_matrices("values", values)
        _check_shapes(queries, points, values, leave_one_out)
        dtype = result_dtype((queries, points, values))
        check_room("the result", (len(queries), values.shape[1] or 1), dtype)
        eps, factor = tolerance(eps, dtype), _kernel_factor(bandwidth, covariance, points.shape[1])
        is_simple = factor.ndim == 1 and _are_moderate(factor)
        gain = factor**-2 if is_simple else np.ones(len(factor))
        bias, fault = _log_weights(weights, log_weights, len(points))
        skips_own = bool(leave_one_out)  # with an int, the kernels would be compiled again
        problem = GaussianProblem(queries, points, values, bias, gain, skips_own, eps, dtype)
        # Large integers must be subtracted before they are rounded.
        return cls(problem, factor, is_simple and points.dtype.kind == "f" and not fault, fault)


class Faults(NamedTuple):
    """What the values' checks mean for the results."""

    largest_value: float
    #: The queries whose results are NaN, if any.
    bad_queries: Array | None
    #: Whether all results are NaN. The problem's coordinates are then as they were given.
    is_spoilt: bool


def checked(given: Given, check_values: bool) -> tuple[GaussianProblem, Faults]:
    """A problem with only finite values, in coordinates that suit any kernel."""
    problem, fault, is_kept = given.problem, given.fault, given.problem.bias > -np.inf
    arrays = [widened(x) for x in problem[:3]]
    (queries, bad_queries, _), (points, bad_points, _), (values, bad_values, largest) = map(
        without_faults, arrays, extremes(*arrays)
    )
    for name, is_bad in ("points", bad_points), ("values", bad_values):
        if is_bad is not None and (rows := np.flatnonzero(is_bad & is_kept)).size:
            fault = f"{name} isn't finite in row {rows[0]}; expected it finite or of zero weight"
    if fault and check_values:
        raise ValueError(fault)
    gain = problem.gain
    if len(queries) and len(points) and not fault:
        queries, points, gain = _whiten(queries, points, given.factor, is_kept, bad_queries)
    problem = problem._replace(queries=queries, points=points, values=values, gain=gain)
    return problem, Faults(largest, bad_queries, bool(fault))


def diagonal(factor: Array) -> Array:
    """That of a `Given.factor`."""
    return factor if factor.ndim == 1 else factor.diagonal()


def _are_moderate(widths: Array) -> bool:
    return all(1 / _MODERATE < width < _MODERATE for width in widths.tolist())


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
    if (bandwidth is None) == (covariance is None):
        state = "missing" if bandwidth is None else "given"
        raise ValueError(f"bandwidth and covariance are both {state}; expected exactly one of them")
    if bandwidth is not None:
        widths: Array = to_host(as_array("bandwidth", bandwidth, REAL)).astype(np.float64)
        if widths.shape not in ((), (d,)):
            raise ValueError(f"bandwidth has shape {widths.shape}; expected a scalar or {(d,)}")
        if not all(0 < width < np.inf for width in widths.ravel().tolist()):
            raise ValueError(f"bandwidth is {widths}; expected positive, finite values")
        return widths if widths.ndim else widths.repeat(d)
    matrix = to_host(as_array("covariance", covariance, REAL)).astype(np.float64)
    if matrix.shape != (d, d) and not (d == 1 and matrix.ndim == 0):
        raise ValueError(f"covariance has shape {matrix.shape}; expected {(d, d)}")
    matrix = matrix.reshape(d, d)
    spreads = np.sqrt(abs(matrix.diagonal()))
    if np.isfinite(matrix).all() and np.all(
        abs(matrix - matrix.T) <= 1e-6 * np.outer(spreads, spreads)
    ):
        with contextlib.suppress(np.linalg.LinAlgError):
            factor = np.linalg.cholesky(matrix / 2 + matrix.T / 2)
            return factor if np.tril(factor, -1).any() else factor.diagonal()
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
        return namespace().zeros(m), None
    array = as_reals(name, given).astype(np.float64)
    if array.shape != (m,):
        raise ValueError(f"{name} has shape {array.shape}; expected {(m,)}, one for each point")
    with np.errstate(all="ignore"):
        logs = array if weights is None else np.log(array)
        top = float(logs.max()) if m else 0.0
        if not top < np.inf:
            expected = (
                "finite values or -inf" if weights is None else "finite values, none negative"
            )
            return logs, f"{name} has the entry {array[~(logs < np.inf)][0]}; expected {expected}"
        if top == -np.inf:
            return logs, f"{name} gives every point a weight of zero; expected some to be positive"
        return logs, None


def _whiten(
    queries: Array, points: Array, factor: Array, is_kept: Array, bad_queries: Array | None
) -> tuple[Array, Array, Array]:
    """Coordinates in which the kernel has independent axes, and its inverse variances there."""
    if {queries.dtype.kind, points.dtype.kind} <= {*INTEGER} and greatest_size(points) > 2**53:
        # Such as times in nanoseconds, whose differences float64 holds although it can't hold them.
        origin = points[is_kept.argmax()]
        queries, points = _difference(queries, origin), _difference(points, origin)
    centre = points[is_kept.argmax()].astype(np.float64)
    # What has no effect is moved in among the rest.
    widths = diagonal(factor)
    if not is_kept.all():
        with np.errstate(over="ignore"):
            is_near = (abs(points - centre) / to_device(widths) < _FARTHEST_WEIGHTLESS).all(axis=1)
        points = np.where((is_kept | is_near)[:, None], points, centre)
    if bad_queries is not None:
        queries = np.where(bad_queries[:, None], centre, queries)
    with np.errstate(all="ignore"):
        if factor.ndim == 2:
            inverse = to_device(np.linalg.inv(factor).T)
            queries, points = (queries - centre) @ inverse, (points - centre) @ inverse
            widths = np.ones_like(widths)
        elif not _are_moderate(widths):
            # Scaling by a power of two is exact, so differences of coordinates stay exact.
            widths, exponents = np.frexp(widths)
            queries, points = (
                np.ldexp(x.astype(float), to_device(-exponents)) for x in (queries, points)
            )
        size = np.float64(max(map(size_of, extremes(queries, points))))
        check_score(float((size * max(1, 1 / widths.min())) ** 2), "(queries / bandwidth)²")
    return queries, points, widths**-2


def _difference(x: Array, y: Array) -> Array:
    """Of integers of any kinds, in float64. It is taken in halves, so it is rounded only once."""
    x, y = (z if z.itemsize == 8 else z.astype(np.int64) for z in (x, y))
    high: Array = (x >> 32).astype(float) - (y >> 32).astype(float)
    low: Array = (x & 0xFFFFFFFF).astype(float) - (y & 0xFFFFFFFF).astype(float)
    return high * 2.0**32 + low
