"""Parsing the Gaussian functions' arguments, and validating their values."""

import datetime
import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from .._core.arguments import REAL, as_operand, check_allocatable, check_flags, result_dtype
from .._core.arrays import namespace, to_device, to_host, without_bfloat16
from .._core.blas import serial_blas_for
from .._core.problems import Array
from ._arguments import as_reals, tolerance, with_columns
from ._coordinates import as_coordinates, as_doubles, centre_of, exceeds_double, whitened
from ._covariance import cholesky_factor
from ._inputs import SoftmaxInputs
from ._problem import Score
from ._validation import Sanitized, check_score, either, extremes, sanitize, size_of

#: Durations have become numbers before the arguments are parsed.
Bandwidth: TypeAlias = ArrayLike | datetime.timedelta | list[Any]

# Within this many bandwidths, a point of weight zero keeps its place for its weight's gradient.
_FARTHEST_WEIGHTLESS = 1e30
# Bandwidths further than this factor from 1 are scaled, as gradients sum coordinates in float32.
_MODERATE = 1e6
_SCORE = "(queries / bandwidth)²"


class Kernel(NamedTuple):
    """What the Gaussian functions know of their arguments beyond the `SoftmaxInputs`."""

    #: The Cholesky factor of the kernel's covariance, or just its diagonal if it has no more.
    factor: Array
    #: If so, the inputs have a gain of 1, and are unusable until `validate` has transformed them.
    needs_whitening: bool
    weights_error: str | None

    @property
    def widths(self) -> Array:
        """The factor's diagonal."""
        return self.factor if self.factor.ndim == 1 else self.factor.diagonal()

    @property
    def may_try_unchecked(self) -> bool:
        return not (self.needs_whitening or self.weights_error)

    def validate(self, inputs: SoftmaxInputs, check_values: bool) -> Sanitized:
        """The `Validate` of Gaussian scores."""
        sanitized, error = sanitize(inputs), self.weights_error
        for key, name in ("k", "points"), ("v", "values"):
            if key in sanitized.invalid_keys:
                row = np.flatnonzero(sanitized.invalid_keys[key])[0]
                error = f"{name} isn't finite in row {row}; expected it finite or of zero weight"
        if not error:
            return _whiten(sanitized, self) if len(inputs.q) and len(inputs.k) else sanitized
        if check_values:
            raise ValueError(error)
        # Every result is NaN, so no point needs to be summed.
        inputs, every_key = sanitized.inputs, namespace(inputs.k).ones(len(inputs.k), bool)
        inputs = inputs._replace(k=inputs.k[:0], v=inputs.v[:0], bias=None)
        return sanitized._replace(inputs=inputs, invalid_keys={"bias": every_key})


def parse_gaussian(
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
    share: float = 1,
) -> tuple[SoftmaxInputs, Kernel]:
    """The points are the keys, and their log weights the bias. A density's values are None.

    Coordinates that float64 can't hold may be rounded by this `share` of `eps`, in bandwidths.
    """
    check_flags(leave_one_out=leave_one_out)
    q, k = _as_coordinates("queries", queries), _as_coordinates("points", points)
    shape, rows = q.shape, query_shape(q.shape, k.shape)
    q, k = as_rows(q, rows), with_columns("points", k)
    check_coordinates(q, k, shape)
    v = k[:, :0] if values is None else without_bfloat16(as_reals("values", values, xp))
    v, value_shape = with_columns("values", v), None if values is None else v.shape[1:]
    _check_counts(len(q), len(k), v, leave_one_out)
    dtype = result_dtype((q, k, v))
    check_allocatable("the result", (len(q), v.shape[1] or 1), dtype, xp)
    eps = tolerance(eps, dtype)
    bias, weights_error = _log_weights(weights, log_weights, len(k), xp)
    factor = _kernel_factor(bandwidth, covariance, k, bias, eps)
    kernel = Kernel(factor, factor.ndim == 2 or not _are_moderate(factor), weights_error)
    score = Score(1.0, np.ones(len(factor)) if kernel.needs_whitening else factor**-2)
    skips_own = bool(leave_one_out)  # with an int, the kernels would be compiled again
    if exceeds_double(q) or exceeds_double(k):
        is_kept = to_host(bias > -np.inf)
        q, k = as_doubles(to_host(q), to_host(k), kernel.widths, share * eps, skips_own, is_kept)
    if xp is not np:
        q, k, v = (without_bfloat16(to_device(x, xp)) for x in (q, k, v))
    inputs = SoftmaxInputs(
        q, k, v, bias, None, (), rows, value_shape, score, len(k), eps, dtype, "auto", skips_own
    )
    return inputs, kernel


def _are_moderate(widths: Array) -> bool:
    entries: list[float] = widths.tolist()
    return min(entries) > 1 / _MODERATE and max(entries) < _MODERATE


def _as_coordinates(name: str, value: ArrayLike) -> Array:
    """An array on the host stays there, since a copy to the GPU would round a long double."""
    if type(value) is np.ndarray and value.dtype.kind in REAL:
        return value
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
    """Both have columns by now. `shape` is that in which the queries were given."""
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
    with np.errstate(under="ignore", over="ignore"):
        widths: Array = to_host(as_operand("bandwidth", bandwidth, REAL)).astype(np.float64)
    if widths.shape not in ((), (d,)):
        raise ValueError(f"bandwidth has shape {widths.shape}; expected a scalar or {(d,)}")
    if not all(0 < width < np.inf for width in widths.ravel().tolist()):
        raise ValueError(f"bandwidth is {widths}; expected positive, finite values")
    return widths if widths.ndim else widths.repeat(d)


def _log_weights(
    weights: ArrayLike | None, log_weights: ArrayLike | None, m: int, xp: Any
) -> tuple[Array, str | None]:
    """The logarithms of the weights, and an error message if they are invalid."""
    if weights is not None and log_weights is not None:
        raise ValueError("weights and log_weights are both given; expected at most one of them")
    name, given = ("log_weights", log_weights) if weights is None else ("weights", weights)
    if given is None:
        return xp.zeros(m), None
    array = without_bfloat16(as_reals(name, given, xp))
    if array.shape != (m,):
        raise ValueError(f"{name} has shape {array.shape}; expected {(m,)}, one for each point")
    with np.errstate(all="ignore"):
        array = array.astype(np.float64)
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


def _whiten(sanitized: Sanitized, kernel: Kernel) -> Sanitized:
    """In coordinates where the kernel has independent axes of moderate widths."""
    inputs, widths, is_full = sanitized.inputs, kernel.widths, kernel.factor.ndim == 2
    q, k, is_kept, is_moved = inputs.q, inputs.k, inputs.masked_bias() > -np.inf, None
    # Only a full covariance subtracts the centre, and so rounds by the distance from it.
    centre = centre_of(k, is_kept) if is_full else k[is_kept.argmax()].astype(np.float64)
    # Distant points of weight zero and invalid queries go to the centre, where they can't overflow.
    if np.count_nonzero(is_kept) < len(k):
        with np.errstate(over="ignore"):
            distances = abs(k - centre) / to_device(widths, namespace(k))
        is_moved = ~(is_kept | (distances < _FARTHEST_WEIGHTLESS).all(axis=1))
        k = np.where(is_moved[:, None], centre, k)
    if sanitized.invalid_queries is not None:
        q = np.where(sanitized.invalid_queries[:, None], centre, q)
    with np.errstate(all="ignore"):
        if is_full:
            with serial_blas_for(max(q.size, k.size)):
                q, k, size = whitened(
                    q, k, kernel.factor, centre, is_kept, inputs.eps, inputs.skips_own
                )
            score = inputs.score
        else:
            if kernel.needs_whitening:
                # Scaling by a power of two is exact, so differences of coordinates stay exact.
                widths, exponents = np.frexp(widths)
                exponents = to_device(-exponents, namespace(k))
                q, k = (np.ldexp(x.astype(float), exponents) for x in (q, k))
            size = max(map(size_of, extremes(q, k))) * max(1, 1 / min(widths.tolist()))
            score = Score(gain=widths**-2)
        check_score(float(size * size), _SCORE)
    inputs = inputs._replace(q=q, k=k, score=score)
    replaced_keys = either(sanitized.replaced_keys, is_moved)
    return Sanitized(inputs, sanitized.sizes, sanitized.invalid_queries, {}, replaced_keys)
