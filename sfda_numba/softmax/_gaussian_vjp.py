"""The backward passes of Gaussian kernel regression and density estimation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backends import backend_named, execution_of
from .._core.arguments import as_operand, result_dtype
from .._core.arrays import to_device
from .._core.blas import serial_blas_for
from .._core.differentiation import Gradients, Pullback, Rule, Spec
from .._core.problems import Array, BackwardProblem
from .._core.signatures import Arguments, same_signature
from ._backward import rows
from ._backward.two_pass import times_exp
from ._gaussian import (
    heaviest,
    kernel_log_density,
    kernel_regression,
    log_total_weight,
    on_device,
)
from ._gaussian_arguments import Given, checked, query_shape
from ._times import accepts_times

_VARIABLES = "queries", "points", "values", "bandwidth", "covariance", "weights", "log_weights"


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
        Those of times and durations are per second.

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
        ``pullback(d_log_pdf)``, as in `kernel_regression_vjp`.

    Examples
    --------
    The likelihood of a point at a distance of 2 is greatest for a bandwidth of 2.

    >>> from sfda_numba import kernel_log_density_vjp
    >>> for bandwidth in 1, 2, 4:
    ...     _, pullback = kernel_log_density_vjp([2], [0], bandwidth)
    ...     print(pullback(1)["bandwidth"].round(6))
    3.0
    0.0
    -0.1875
    """
    arguments = DENSITY.bind(*positional, **keywords)
    return DENSITY.vjp(arguments, ("log_pdf",), backend_named(arguments["backend"]).checksum)


def _regression_specs(arguments: Arguments) -> tuple[list[Spec], list[Spec]]:
    arrays = queries, points, values = tuple(arguments[name] for name in _VARIABLES[:3])
    rows = query_shape(queries.shape, points.shape)
    return [Spec((*rows, *values.shape[1:]), result_dtype(arrays))], []


def _density_specs(arguments: Arguments) -> tuple[list[Spec], list[Spec]]:
    rows = query_shape(arguments["queries"].shape, arguments["points"].shape)
    return [Spec(rows, np.dtype(float))], []


@np.errstate(all="ignore")
def _backward(
    arguments: Arguments, _saved: Any, cotangents: Sequence[Array], _buffers: Any
) -> Gradients:
    how, is_density = execution_of(arguments), "values" not in arguments
    given = Given.of(*map(arguments.get, (*_VARIABLES, "leave_one_out", "eps")), xp=how.backend.xp)  # type: ignore[arg-type, misc]
    problem, faults = checked(given, how.check_values)
    (n, d), (m, dv), xp = problem.queries.shape, problem.values.shape, how.backend.xp
    if faults.is_spoilt or not (n and m):
        arrays = {
            name: as_operand(name, x)
            for name in _VARIABLES
            if (x := arguments.get(name)) is not None
        }
        fill = np.nan if faults.is_spoilt else 0
        return {name: xp.full(x.shape, fill, problem.dtype) for name, x in arrays.items()}
    g, d_lse = (xp.empty((n, 0)), cotangents[0]) if is_density else (cotangents[0], xp.zeros(n))
    backward = BackwardProblem(
        q=problem.queries[None],
        k=problem.points[None],
        v=problem.values[None],
        bias=problem.bias[None],
        d_output=g.reshape(1, n, dv),
        d_lse=d_lse.reshape(1, n),
        gain=problem.gain,
        is_gaussian=True,
        diagonal=m,
        skips_own=problem.leave_one_out,
        eps=problem.eps,
        dtype=problem.dtype,
        wants_weights=arguments["weights"] is not None,
        wants_covariance=arguments["covariance"] is not None,
    )
    bad_queries = None if faults.bad_queries is None else faults.bad_queries[None]
    found = rows.gradients(backward, bad_queries, "auto", how)
    d_x, d_lse, d_p, d_v, d_log_weights, d_weights, spread, trace = (x[0] for x in found)

    if faults.replaced is not None:  # as for a point that is infinitely far away
        d_weights = np.where(faults.replaced, 0, d_weights)
    gradients = {"values": d_v, "weights": d_weights, "log_weights": d_log_weights}
    for name, log_factors in ("log_weights", problem.bias), ("weights", 0.0):
        if is_density and arguments[name] is not None:
            gradients[name] -= _through_total(
                problem.bias, d_lse, problem.leave_one_out, log_factors
            )
    if is_density:  # the kernel's normalising constant
        total = d_lse.sum()
        spread, trace = spread - total * xp.eye(d), trace - total * d

    with serial_blas_for(max(d_x.size, d_p.size, d * d)):
        is_diagonal = given.factor.ndim == 1
        whitening = np.diag(1 / given.factor) if is_diagonal else np.linalg.inv(given.factor)
        if not given.is_ready:  # so `checked` has changed the coordinates
            to_given = to_device(whitening / np.sqrt(problem.gain)[:, None], xp)
            d_x, d_p = d_x @ to_given, d_p @ to_given
        gradients |= {"queries": d_x, "points": d_p}
        if backward.wants_covariance:
            whitening = to_device(whitening, xp)
            gradients["covariance"] = whitening.T @ (spread + spread.T) @ whitening / 4
        elif as_operand("bandwidth", arguments["bandwidth"]).ndim:
            gradients["bandwidth"] = spread.diagonal() / to_device(given.factor, xp)
        else:
            gradients["bandwidth"] = trace / given.factor[0]
    return gradients | {
        name: gradients[name].astype(problem.dtype, copy=False) for name in _VARIABLES[:3]
    }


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
