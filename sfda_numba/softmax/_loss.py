"""The training objective of the paper on attention at any temperature."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._backends import backend_named
from .._core.arguments import Backend, check_allocatable, result_dtype
from .._core.arrays import without_bfloat16
from .._core.blas import serial_blas_for
from .._gpu.placement import placed
from ._arguments import as_reals, tolerance, with_columns
from ._attention_vjp import attention_vjp


@placed("A1", "A2", "A3", "X", "Y", "E")
@np.errstate(under="ignore", over="ignore", invalid="ignore")
def attention_loss_gradient(
    A1: ArrayLike,
    A2: ArrayLike,
    A3: ArrayLike,
    X: ArrayLike,
    Y: ArrayLike,
    E: ArrayLike,
    *,
    eps: float | None = None,
    backend: Backend = "auto",
    workers: int = -1,
    progress: bool = False,
    check_values: bool = True,
) -> tuple[float, NDArray[Any]]:
    r"""The loss of one attention unit, and its gradient in the matrix that couples its scores.

    .. math:: L(X) = \tfrac12 \|\operatorname{softmax}(A_1 X A_2^T)\, A_3 Y - E\|_F^2

    Parameters
    ----------
    A1, A2, A3 : array_like, shapes (n, d1), (m, d2) and (m, d3)
        The inputs of the queries, the keys and the values. Here and below, a 1-D array is a column.
    X, Y : array_like, shapes (d1, d2) and (d3, dv)
        The weights. A scalar stands for a matrix of one entry.
    E : array_like, shape (n, dv)
        The targets.
    eps, backend, workers, progress, check_values : optional
        As in `attention`, by the precision of `A1`, `A2` and `A3`.

    Returns
    -------
    loss : float
    gradient : ndarray
        In the shape of `X`.

    Notes
    -----
    This is the objective of [1]_, Definition 4.1. The gradient printed there doesn't agree with
    finite differences. With :math:`F` the probabilities, :math:`H = A_3 Y`, :math:`Z = FH` and
    :math:`C = Z - E`, the right one is

    .. math:: A_1^T [F \circ (C H^T) - \operatorname{diag}((C \circ Z) \mathbf 1)\, F] A_2

    References
    ----------
    .. [1] S. Gupta, B. Huang, B. Saha, Y. Xu and C. Ye, "Subquadratic Algorithms and Hardness for
       Attention with Any Temperature", arXiv:2505.14840.

    Examples
    --------
    >>> from sfda_numba import attention_loss_gradient
    >>> loss, gradient = attention_loss_gradient([1, 2], [-1, 1], [1, 3], 0.4, 1, [0.2, -0.1])
    >>> print(gradient.round(10))
    4.9557469642
    """
    xp = backend_named(backend).xp
    names = "A1", "A2", "A3", "X", "Y", "E"
    given = A1, A2, A3, X, Y, E
    a1, a2, a3, x, y, e = (
        without_bfloat16(as_reals(name, x, xp)) for name, x in zip(names, given, strict=True)
    )
    x_shape, x, y = x.shape, np.atleast_1d(x), np.atleast_1d(y)
    arrays = a1, a2, a3, x, y, e = list(map(with_columns, names, (a1, a2, a3, x, y, e)))
    (n, d1), (m, d2), d3, dv = a1.shape[-2:], a2.shape[-2:], a3.shape[-1], y.shape[-1]
    shapes = (n, d1), (m, d2), (m, d3), (d1, d2), (d3, dv), (n, dv)
    for name, array, shape in zip(names, arrays, shapes, strict=True):
        if array.shape != shape:
            raise ValueError(f"{name} has shape {array.shape}; expected {shape}")

    check_allocatable("the residual", e.shape, np.dtype(float), xp)
    dtype = result_dtype((a1, a2, a3))
    entries = max(array.size for array in arrays)
    with serial_blas_for(entries):
        q, v = a1.astype(float) @ x, a3.astype(float) @ y
    output, pullback = attention_vjp(
        q, a2, v, scale=1, eps=tolerance(eps, dtype),
        backend=backend, workers=workers, progress=progress, check_values=check_values,
    )  # fmt: skip
    residual = output - e
    d_q = pullback(residual, wrt="q")["q"]
    with serial_blas_for(entries):
        gradient = a1.T @ d_q
    return float((residual**2).sum() / 2), gradient.astype(dtype).reshape(x_shape)
