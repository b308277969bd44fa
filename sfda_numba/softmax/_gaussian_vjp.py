"""The backward passes of Gaussian kernel regression and density estimation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from .._backends import backend_named, execution_of
from .._core.arguments import as_operand, result_dtype
from .._core.arrays import to_device
from .._core.blas import serial_blas_for
from .._core.differentiation import Gradients, Pullback, Rule, Spec, Wanted
from .._core.problems import Array
from .._core.signatures import Arguments, same_signature
from ._backward import gradients, times_exp
from ._gaussian import heaviest, kernel_log_density, kernel_regression, log_total_weight, on_device
from ._gaussian_arguments import parse_gaussian, query_shape
from ._problem import GradientRequest
from ._times import accepts_times

_VARIABLES = "queries", "points", "values", "bandwidth", "covariance", "weights", "log_weights"
_PARSED = *_VARIABLES, "leave_one_out", "eps"
# What each variable's gradient is made from, as in `GradientRequest`.
_SOURCES = {
    "queries": "q",
    "points": "k",
    "values": "v",
    "weights": "weights",
    "log_weights": "bias",
    "covariance": "spread",
}


@accepts_times
@on_device
@same_signature(kernel_regression)
def kernel_regression_vjp(*positional: Any, **keywords: Any) -> tuple[Array, Pullback]:
    """`kernel_regression`, and a function that gives its gradients.

    Parameters
    ----------
    queries, points, values, bandwidth, ...
        As in `kernel_regression`. The pullback raises if a NumPy array has changed since.

    Returns
    -------
    fitted : ndarray
    pullback : callable
        ``pullback(d_fitted)`` takes an array of that shape, or a scalar. It returns a dict with the
        gradient of each of `queries`, `points`, `values`, `bandwidth`, `covariance`, `weights` and
        `log_weights` that was given, in that argument's shape. That of `covariance` is symmetric.
        Those of times and durations are per second. With ``wrt=``, a name or several, it finds
        only those.

    See Also
    --------
    attention_vjp : The same error bound, and the same treatment of bad values.

    Examples
    --------
    >>> from sfda_numba import kernel_regression_vjp
    >>> _, pullback = kernel_regression_vjp([0.5], points=[0, 1], values=[10, 20], bandwidth=0.5)
    >>> pullback(1)["queries"].round(6)
    array([10.])
    """
    arguments = REGRESSION.bind(*positional, **keywords)
    return REGRESSION.vjp(arguments, ("fitted",), backend_named(arguments["backend"]).checksum)


@accepts_times
@on_device
@same_signature(kernel_log_density)
def kernel_log_density_vjp(*positional: Any, **keywords: Any) -> tuple[Array, Pullback]:
    """`kernel_log_density`, and a function that gives its gradients.

    Parameters
    ----------
    queries, points, bandwidth, ...
        As in `kernel_log_density`.

    Returns
    -------
    log_pdf : ndarray
    pullback : callable
        ``pullback(d_log_pdf)``, as in `kernel_regression_vjp`. It is quickest for the kernel's
        gradient alone, as with ``wrt="bandwidth"``.

    Examples
    --------
    The likelihood of a point at a distance of 2 is greatest for a bandwidth of 2.

    >>> from sfda_numba import kernel_log_density_vjp
    >>> for bandwidth in 1, 2, 4:
    ...     _, pullback = kernel_log_density_vjp([2], [0], bandwidth)
    ...     print(pullback(1, wrt="bandwidth")["bandwidth"].round(6))
    3.0
    0.0
    -0.1875
    """
    arguments = DENSITY.bind(*positional, **keywords)
    return DENSITY.vjp(arguments, ("log_pdf",), backend_named(arguments["backend"]).checksum)


def _regression_specs(arguments: Arguments) -> tuple[list[Spec], list[Spec]]:
    queries, points, values = arguments["queries"], arguments["points"], arguments["values"]
    rows = query_shape(queries.shape, points.shape)
    return [Spec((*rows, *values.shape[1:]), result_dtype((queries, points, values)))], []


def _density_specs(arguments: Arguments) -> tuple[list[Spec], list[Spec]]:
    rows = query_shape(arguments["queries"].shape, arguments["points"].shape)
    return [Spec(rows, np.dtype(float))], []


@np.errstate(all="ignore")
def _backward(
    arguments: Arguments, _saved: Any, cotangents: Sequence[Array], _buffers: Any, wanted: Wanted
) -> Gradients:
    how, is_density = execution_of(arguments), "values" not in arguments
    xp, parsed = how.backend.xp, {name: arguments.get(name) for name in _PARSED}
    inputs, kernel = parse_gaussian(**cast(Arguments, parsed), xp=xp)
    sanitized = kernel.validate(inputs, how.check_values)
    (n, d), (m, dv), bias = inputs.q.shape, inputs.v.shape, inputs.masked_bias()
    if sanitized.invalid_keys or not (n and m):
        fill = np.nan if sanitized.invalid_keys else 0
        given = {name: x for name in _VARIABLES if (x := parsed[name]) is not None}
        return {k: xp.full(as_operand(k, x).shape, fill, inputs.dtype) for k, x in given.items()}
    g, d_lse = (xp.empty((n, 0)), cotangents[0]) if is_density else (cotangents[0], xp.zeros(n))
    is_per_axis = "bandwidth" in wanted and as_operand("bandwidth", arguments["bandwidth"]).ndim
    sources = _SOURCES | {"bandwidth": "diagonal" if is_per_axis else "trace"}
    request = GradientRequest(
        g.reshape(1, n, dv), d_lse.reshape(1, n), frozenset(sources[name] for name in wanted)
    )
    found = gradients(sanitized, request, how)
    d_q, d_lse, d_k, d_v, d_log_weights, d_weights, spread, trace = (x[0] for x in found)

    if sanitized.replaced_keys is not None:  # as for a point that is infinitely far away
        d_weights = np.where(sanitized.replaced_keys, 0, d_weights)
    if is_density:  # it is divided by the total weight, and by the kernel's normalising constant
        if "log_weights" in wanted:
            d_log_weights -= _through_total(bias, d_lse, inputs.skips_own, bias)
        if "weights" in wanted:
            d_weights -= _through_total(bias, d_lse, inputs.skips_own, 0.0)
        total = d_lse.sum()
        spread, trace = spread - total * xp.eye(d), trace - total * d

    with serial_blas_for(max(d_q.size, d_k.size, d * d)):
        is_diagonal = kernel.factor.ndim == 1
        whitening = np.diag(1 / kernel.factor) if is_diagonal else np.linalg.inv(kernel.factor)
        if kernel.needs_whitening:  # back to the caller's coordinates
            units = np.sqrt(sanitized.inputs.score.gains(d))
            jacobian = to_device(whitening / units[:, None], xp)
            d_q, d_k = d_q @ jacobian, d_k @ jacobian
        of_kernel = {}
        if "covariance" in wanted:
            whitening = to_device(whitening, xp)
            of_kernel = {"covariance": whitening.T @ (spread + spread.T) @ whitening / 4}
        elif is_per_axis:
            of_kernel = {"bandwidth": spread.diagonal() / to_device(kernel.factor, xp)}
        elif "bandwidth" in wanted:
            of_kernel = {"bandwidth": trace / kernel.factor[0]}
    d_q, d_k, d_v = (x.astype(inputs.dtype, copy=False) for x in (d_q, d_k, d_v))
    of_weights = {"weights": d_weights, "log_weights": d_log_weights}
    return {"queries": d_q, "points": d_k, "values": d_v, **of_kernel, **of_weights}


def _through_total(
    bias: Array, d_lse: Array, leave_one_out: bool, log_factors: Array | float
) -> Array:
    """For each point, a factor times Σ d_lse / W over the queries whose total W it is in."""
    top = bias.max()
    log_totals, log_factors = log_total_weight(bias - top, leave_one_out), log_factors - top
    if not leave_one_out:
        return times_exp(d_lse.sum(), log_factors - log_totals)
    # Only the heaviest point's query can have a total that is far below 1.
    is_heaviest, first = heaviest(bias), bias.argmax()
    terms = np.where(is_heaviest, 0, d_lse * np.exp(-np.maximum(log_totals, 0)))
    from_heaviest = times_exp(d_lse[first], log_factors - log_totals[first])
    from_others = times_exp(terms.sum() - terms, log_factors)
    return from_others + np.where(is_heaviest, 0, from_heaviest)


REGRESSION = Rule(
    kernel_regression,
    _VARIABLES,
    (),
    lambda arguments, *_: [kernel_regression(**arguments)],
    _regression_specs,
    _backward,
)
DENSITY = Rule(
    kernel_log_density,
    tuple(name for name in _VARIABLES if name != "values"),
    (),
    lambda arguments, *_: [kernel_log_density(**arguments)],
    _density_specs,
    _backward,
)
