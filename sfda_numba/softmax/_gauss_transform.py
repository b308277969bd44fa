"""The Gauss transform as a linear operator."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from scipy.sparse.linalg import LinearOperator

from .._backends import execution
from .._core.arguments import Backend, as_array, check_allocatable, result_dtype
from .._core.arrays import is_on_gpu
from .._core.backend import Execution
from .._core.problems import Array
from ._gaussian_arguments import Bandwidth, parse_gaussian
from ._times import without_times

# Weights further than this factor from 1 are scaled, so that no grid overflows or underflows.
_MODERATE = 1e100
# A change of coordinates may round them by this share of eps, in bandwidths.
_COORDINATES = 1 / 8


class GaussTransform(LinearOperator):  # type: ignore[misc]
    r"""The matrix of a Gaussian kernel as a linear operator, planned once for many products.

    .. math:: (G w)_i = \sum_j w_j \exp\left(-\tfrac12 (x_i - p_j)^T \Sigma^{-1} (x_i - p_j)\right)

    ``G @ weights`` takes weights of shape (m,) or (m, c), of any sign, real or complex. ``G.T`` is
    the transpose, and shares the plan. The operator is a fixed matrix that is close to the exact
    one, and is symmetric if the queries are the points, so SciPy's iterative solvers can use it.

    Parameters
    ----------
    queries : array_like, shape (..., d)
        For ``d = 1``, also shape (n,). The operator has a row for each, in C order.
    points : array_like, shape (m, d) or (m,)
        They must be finite. Both may hold times, as in `kernel_regression`, and both are copied.
    bandwidth : float, timedelta or array_like of shape (d,), optional
        The kernel's standard deviation, for all axes or for each.
    covariance : array_like, shape (d, d), optional
        The kernel's covariance, in place of `bandwidth`. It mustn't be singular.
    eps : float, optional
        Each result is within `eps` times the greatest value, anywhere in space, of the same sum
        with ``abs(weights)``. The defaults and floors are those of `attention`, by the precision
        of `queries` and `points`.
    backend : {"auto", "cpu", "reference"}, optional
        It has no GPU kernels.
    workers, progress, check_values : optional
        As in `attention`. They apply to every product.

    Attributes
    ----------
    shape : tuple of int
        (n, m), with n the number of queries.
    dtype : numpy.dtype
        Single precision if `queries` and `points` are single or half, and otherwise double. A
        product is single if its weights are too.
    eps : float

    See Also
    --------
    kernel_regression, kernel_log_density : Their error is relative, in the tails too.

    Notes
    -----
    The error is absolute. Far from the points, a result may be zero, or have the wrong sign. A
    query that isn't finite has a result of NaN.

    Examples
    --------
    >>> from sfda_numba import GaussTransform
    >>> G = GaussTransform([0, 0.5, 100], points=[0, 1], bandwidth=0.5)
    >>> (G @ [3, -1]).round(4).tolist()
    [2.8647, 1.2131, 0.0]
    >>> (G.T @ [1, 1, 1]).round(4).tolist()
    [1.6065, 0.7419]
    """

    def __init__(
        self,
        queries: ArrayLike,
        points: ArrayLike,
        bandwidth: Bandwidth | None = None,
        *,
        covariance: ArrayLike | None = None,
        eps: float | None = None,
        backend: Backend = "auto",
        workers: int = -1,
        progress: bool = False,
        check_values: bool = True,
    ) -> None:
        self._options = backend, workers, progress, check_values
        how = execution(*self._options)
        plan = how.backend.plan_gauss_transform
        if plan is None or is_on_gpu(queries) or is_on_gpu(points):
            raise ValueError(
                "GaussTransform has no GPU kernels; expected queries and points on the host, and "
                "a backend of 'auto', 'cpu' or 'reference'"
            )
        is_square = queries is points
        queries, points, bandwidth = without_times(queries, points, bandwidth, eps, _COORDINATES)
        given, kernel = parse_gaussian(
            queries, points, None, bandwidth, covariance, None, None, False, eps, np, _COORDINATES
        )
        super().__init__(given.dtype, (len(given.q), len(given.k)))
        self.eps = given.eps

        with np.errstate(under="ignore", over="ignore"):
            checked = kernel.validate(given._replace(eps=_COORDINATES * given.eps), check_values)
        q, k, gain = (
            checked.inputs.q,
            checked.inputs.k,
            checked.inputs.score.gains(len(kernel.widths)),
        )
        #: The rows and the columns of the matrix that are NaN.
        self._invalid = (
            _indices(checked.invalid_queries),
            _indices(checked.invalid_keys.get("bias")),
        )
        if checked.invalid_keys:
            k, is_square = np.zeros(given.k.shape), False
        self._operator = plan(
            q, q if is_square and q.shape == k.shape else k, gain**-0.5, self.eps, how
        )

    def dot(self, x: Any) -> Any:
        """``self @ x``, for weights, a scalar or another operator."""
        if _is_weights(x):
            x, m = as_array("weights", x), self.shape[1]
            if x.ndim not in (1, 2) or len(x) != m:
                raise ValueError(f"weights has shape {x.shape}; expected ({m},) or ({m}, c)")
        return super().dot(x)

    def __rmul__(self, x: Any) -> Any:
        """``x @ self`` comes here too. SciPy would drop the mask of a masked array."""
        if _is_weights(x):
            x, n = as_array("weights", x), self.shape[0]
            if x.ndim not in (1, 2) or x.shape[-1] != n:
                raise ValueError(f"weights has shape {x.shape}; expected ({n},) or (c, {n})")
        return super().__rmul__(x)

    def _matmat(self, weights: ArrayLike) -> Array:
        weights, how = as_array("weights", weights), execution(*self._options)
        is_complex = weights.dtype.kind == "c"
        dtype = result_dtype((np.empty(0, self.dtype), weights), is_complex)
        check_allocatable("the result", (self.shape[0], weights.shape[1]), dtype)
        with np.errstate(under="ignore"):
            sums = self._apply(weights.real, how).astype(dtype, copy=False)
            if is_complex:
                sums.imag = self._apply(weights.imag, how)
        return sums

    def _adjoint(self) -> GaussTransform:
        other = copy.copy(self)
        other.shape, other._invalid = self.shape[::-1], self._invalid[::-1]
        other._operator = self._operator.transposed()
        return other

    _transpose = _adjoint

    def _apply(self, weights: Array, how: Execution) -> Array:
        """The product with real weights (m, c), in float64."""
        columns, (bad_rows, bad_columns) = np.ascontiguousarray(weights.T, float), self._invalid
        sizes = np.maximum(columns.max(1, initial=0), -columns.min(1, initial=0))
        is_valid = np.isfinite(sizes) & ~columns[:, bad_columns].any(axis=1)
        if not is_valid.all():
            if how.check_values:
                raise _weights_error(weights, bad_columns)
            columns, sizes = np.where(is_valid[:, None], columns, 0), np.where(is_valid, sizes, 1)

        if ((sizes < _MODERATE) & (sizes > 1 / _MODERATE)).all():
            sums = self._operator.apply(columns, how)
        else:
            exponents = np.frexp(sizes)[1][:, None]
            sums = np.ldexp(self._operator.apply(np.ldexp(columns, -exponents), how), exponents)
        sums[~is_valid] = sums[:, bad_rows] = np.nan
        return sums.T


def _is_weights(x: Any) -> bool:
    return not (isinstance(x, LinearOperator) or np.isscalar(x) or issparse(x))


def _indices(flags: Array | None) -> Array:
    return np.empty(0, np.intp) if flags is None else np.flatnonzero(flags)


def _weights_error(weights: Array, bad_columns: Array) -> ValueError:
    if len(rows := np.flatnonzero(~np.isfinite(weights.astype(float)).all(axis=1))):
        return ValueError(f"weights isn't finite in row {rows[0]}; expected finite values")
    row = bad_columns[weights[bad_columns].any(axis=1)][0]
    return ValueError(f"queries isn't finite in row {row}; expected it finite or of zero weight")
