"""Checks of the Gaussian functions' arguments, which turn them into a problem."""

import datetime
import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from .._core.arguments import REAL, as_operand, check_flags, check_room, result_dtype
from .._core.arrays import namespace, to_device, to_host, widened, without_bfloat16
from .._core.blas import serial_blas_for
from .._core.problems import Array, GaussianProblem
from ._checks import (
    as_reals,
    check_score,
    extremes,
    size_of,
    tolerance,
    with_columns,
    without_faults,
)
from ._coordinates import as_coordinates, as_doubles, centre_of, exceeds_double, whitened
from ._covariance import cholesky_factor

#: Durations have become numbers by the time that a problem is made.
Bandwidth: TypeAlias = ArrayLike | datetime.timedelta | list[Any]

# A point of weight zero stays put, for the gradient of its weight, up to so many bandwidths away.
_FARTHEST_WEIGHTLESS = 1e30
# Bandwidths further than this factor from 1 are scaled, as gradients sum coordinates in float32.
_MODERATE = 1e6
_SCORE = "(queries / bandwidth)²"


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
    #: The queries' leading shape, which the problem has flattened.
    rows: tuple[int, ...]

    @classmethod
    @np.errstate(under="ignore", over="ignore")
    def of(
        cls,
        queries: ArrayLike,
        points: ArrayLike,
        values: ArrayLike | None,
        bandwidth: Bandwidth | None,
        covariance: ArrayLike | None,
        weights: ArrayLike | None,
        log_weights: ArrayLike | None,
        leave_one_out: bool,
        eps: float | None,
        xp: Any,
    ) -> "Given":
        """A density has no values, and its problem has no value columns."""
        check_flags(leave_one_out=leave_one_out)
        queries, points = _as_coordinates("queries", queries), _as_coordinates("points", points)
        shape, rows = queries.shape, query_shape(queries.shape, points.shape)
        queries, points = as_rows(queries, rows), with_columns("points", points)
        check_coordinates(queries, points, shape)
        if values is not None:
            values = with_columns("values", without_bfloat16(as_reals("values", values, xp)))
        values = points[:, :0] if values is None else values
        _check_counts(len(queries), len(points), values, leave_one_out)
        dtype = result_dtype((queries, points, values))
        check_room("the result", (len(queries), values.shape[1] or 1), dtype, xp)
        eps = tolerance(eps, dtype)
        bias, fault = _log_weights(weights, log_weights, len(points), xp)
        factor = _kernel_factor(bandwidth, covariance, points, bias, eps)
        is_simple = factor.ndim == 1 and _are_moderate(factor)
        gain = factor**-2 if is_simple else np.ones(len(factor))
        skips_own = bool(leave_one_out)  # with an int, the kernels would be compiled again
        if exceeds_double(queries) or exceeds_double(points):
            is_kept = to_host(bias > -np.inf)
            queries, points = as_doubles(
                to_host(queries), to_host(points), diagonal(factor), eps, skips_own, is_kept
            )
        if xp is not np:
            arrays = queries, points, values
            queries, points, values = (without_bfloat16(to_device(x, xp)) for x in arrays)
        problem = GaussianProblem(queries, points, values, bias, gain, skips_own, eps, dtype)
        return cls(problem, factor, is_simple and not fault, fault, rows)


class Faults(NamedTuple):
    """What the values' checks mean for the results."""

    largest_value: float
    #: The queries whose results are NaN, if any.
    bad_queries: Array | None
    #: Whether all results are NaN. The problem's coordinates are then as they were given.
    is_spoilt: bool
    #: Any points of weight zero whose coordinates or values were replaced.
    replaced: Array | None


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
    gain, replaced = problem.gain, None
    if len(queries) and len(points) and not fault:
        queries, points, gain, replaced = _whiten(
            queries, points, given.factor, is_kept, bad_queries, problem.eps, problem.leave_one_out
        )
    problem = problem._replace(queries=queries, points=points, values=values, gain=gain)
    for is_bad in bad_points, bad_values:
        replaced = replaced if is_bad is None or replaced is None else replaced | is_bad
    return problem, Faults(largest, bad_queries, bool(fault), replaced)


def diagonal(factor: Array) -> Array:
    """That of a `Given.factor`."""
    return factor if factor.ndim == 1 else factor.diagonal()


def _are_moderate(widths: Array) -> bool:
    return all(1 / _MODERATE < width < _MODERATE for width in widths.tolist())


def _as_coordinates(name: str, value: ArrayLike) -> Array:
    """An array on the host stays there, since a copy to the GPU would round a long double."""
    try:
        return as_coordinates(name, value)
    except TypeError as error:
        raise TypeError(f"{error}. Times need a bandwidth that is a timedelta") from None


def query_shape(queries: tuple[Any, ...], points: tuple[Any, ...]) -> tuple[Any, ...]:
    """The shape of the queries, less the axis of coordinates, which 1-D data needn't have."""
    is_bare = len(queries) < 2 and (len(points) < 2 or points[-1] == 1)
    return queries if is_bare else queries[:-1]


def as_rows(queries: Array, rows: tuple[int, ...]) -> Array:
    """The queries (n, d), from those with this leading shape."""
    if queries.ndim == 2:
        return queries
    return queries.reshape(math.prod(rows), 1 if queries.ndim == len(rows) else queries.shape[-1])


def check_coordinates(queries: Array, points: Array, shape: tuple[int, ...]) -> None:
    """Both have columns by now. The queries were given in this shape."""
    if points.ndim != 2:
        raise ValueError(f"points has shape {points.shape}; expected one or two axes")
    if queries.shape[1] == 0:
        raise ValueError(f"queries has shape {shape}; expected at least one coordinate")
    if points.shape[1] != queries.shape[1]:
        raise ValueError(
            f"points has shape {points.shape} and queries {shape}; expected (m, d) and (..., d), "
            "with the coordinates last. If they are laid out as for scipy.stats.gaussian_kde, "
            "pass the transpose, as in points.T"
        )


def _check_counts(n: int, m: int, values: Array, leave_one_out: bool) -> None:
    if values.ndim != 2:
        raise ValueError(f"values has shape {values.shape}; expected one or two axes")
    if len(values) != m:
        raise ValueError(f"values has shape {values.shape}; expected {m} rows, as in points")
    if leave_one_out and n != m:
        raise ValueError(
            f"leave_one_out is True with {n} queries and {m} points; expected as many of each"
        )


def _kernel_factor(
    bandwidth: Bandwidth | None,
    covariance: ArrayLike | None,
    points: Array,
    bias: Array,
    eps: float,
) -> Array:
    if covariance is None and bandwidth is not None:
        return bandwidths(bandwidth, points.shape[1])
    if bandwidth is None and covariance is not None:
        return cholesky_factor(covariance, points, bias, eps)
    state = "missing" if bandwidth is None else "given"
    raise ValueError(f"bandwidth and covariance are both {state}; expected exactly one of them")


def bandwidths(bandwidth: Any, d: int) -> Array:
    """One for each axis."""
    if type(bandwidth) in (float, int) and 0 < bandwidth < 1e308:
        return np.array([bandwidth] * d, float)
    widths: Array = to_host(as_operand("bandwidth", bandwidth, REAL)).astype(np.float64)
    if widths.shape not in ((), (d,)):
        raise ValueError(f"bandwidth has shape {widths.shape}; expected a scalar or {(d,)}")
    if not all(0 < width < np.inf for width in widths.ravel().tolist()):
        raise ValueError(f"bandwidth is {widths}; expected positive, finite values")
    return widths if widths.ndim else widths.repeat(d)


def _log_weights(
    weights: ArrayLike | None, log_weights: ArrayLike | None, m: int, xp: Any
) -> tuple[Array, str | None]:
    """The logarithms of the weights, and what is wrong with their values."""
    if weights is not None and log_weights is not None:
        raise ValueError("weights and log_weights are both given; expected at most one of them")
    name, given = ("log_weights", log_weights) if weights is None else ("weights", weights)
    if given is None:
        return xp.zeros(m), None
    array = without_bfloat16(as_reals(name, given, xp)).astype(np.float64)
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
    queries: Array,
    points: Array,
    factor: Array,
    is_kept: Array,
    bad_queries: Array | None,
    eps: float,
    skips_own: bool,
) -> tuple[Array, Array, Array, Array | None]:
    """Coordinates in which the kernel has independent axes, and its inverse variances there.

    If some points have a weight of zero, also flag those that were moved.
    """
    # Only a full covariance subtracts the centre, and so rounds by the distance from it.
    is_full = factor.ndim == 2
    centre = centre_of(points, is_kept) if is_full else points[is_kept.argmax()].astype(np.float64)
    # What has no effect is moved in among the rest.
    widths, is_moved = diagonal(factor), None
    if not is_kept.all():
        with np.errstate(over="ignore"):
            is_near = (
                abs(points - centre) / to_device(widths, namespace(points)) < _FARTHEST_WEIGHTLESS
            ).all(axis=1)
        is_moved = ~(is_kept | is_near)
        points = np.where(is_moved[:, None], centre, points)
    if bad_queries is not None:
        queries = np.where(bad_queries[:, None], centre, queries)
    with np.errstate(all="ignore"):
        if is_full:
            with serial_blas_for(max(queries.size, points.size)):
                queries, points, size = whitened(
                    queries, points, factor, centre, is_kept, eps, skips_own
                )
            check_score(size * size, _SCORE)
            return queries, points, np.ones(len(widths)), is_moved
        if not _are_moderate(widths):
            # Scaling by a power of two is exact, so differences of coordinates stay exact.
            widths, exponents = np.frexp(widths)
            queries, points = (
                np.ldexp(x.astype(float), to_device(-exponents, namespace(x)))
                for x in (queries, points)
            )
        size = max(map(size_of, extremes(queries, points)))
        check_score(float((np.float64(size) * max(1, 1 / widths.min())) ** 2), _SCORE)
    return queries, points, widths**-2, is_moved
