"""The backward passes of Gaussian kernel regression and density estimation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from .._arguments import Execution, as_array, result_dtype
from .._arrays import namespace, to_device
from .._budget import DEFAULT_EPS, LEAST_EPS
from .._cpu import softmax as cpu
from .._differentiable import Gradients, Pullback, Rule, Spec
from .._problems import Array, GaussianProblem, Probes
from .._signatures import Arguments, execution, same_signature
from . import _passes
from ._checks import extremes, size_of
from ._gaussian import (
    heaviest,
    kernel_log_density,
    kernel_regression,
    log_total_weight,
    on_device,
    solve,
)
from ._gaussian_problem import Given, checked, query_shape
from ._passes import Side, Sums
from ._times import accepts_times

_VARIABLES = "queries", "points", "values", "bandwidth", "covariance", "weights", "log_weights"
# The gradient of the bandwidth is a sum of coordinates times their gradients. Beyond the first
# number of bandwidths from zero, eps shrinks to make up for what cancels there. Beyond the second,
# float64 itself falls short, and central differences with this step take over.
_FREE_REACH, _LONGEST_REACH = 10, 3000
_STEP = 2.0**-13
# The values of a point of weight zero count towards the gradient of that weight up to this size.
_LARGEST_WEIGHTLESS = 1e100


@accepts_times
@on_device
@same_signature(kernel_regression)
def kernel_regression_vjp(*positional: Any, **keywords: Any) -> tuple[Array, Pullback]:
    """`kernel_regression`, and a function that gives its gradients.

    Parameters
    ----------
    queries, points, values, bandwidth, ...
        As in `kernel_regression`. The pullback keeps copies of the arrays, so they may change
        afterwards.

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
    return REGRESSION.vjp(REGRESSION.bind(*positional, **keywords), ("fitted",))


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
    return DENSITY.vjp(DENSITY.bind(*positional, **keywords), ("log_pdf",))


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
    how, is_density = execution(arguments), "values" not in arguments
    given = Given.of(*map(arguments.get, (*_VARIABLES, "leave_one_out", "eps")))  # type: ignore[arg-type]
    problem, faults = checked(given, how.check_values)
    (n, d), (m, dv), xp = problem.queries.shape, problem.values.shape, namespace()
    if faults.is_spoilt or not (n and m):
        arrays = {
            name: as_array(name, x) for name in _VARIABLES if (x := arguments.get(name)) is not None
        }
        fill = np.nan if faults.is_spoilt else 0
        return {name: xp.full(x.shape, fill, problem.dtype) for name, x in arrays.items()}
    top, (problem, reach) = problem.bias.max(), _conditioned(problem)
    x, p, bias = problem.queries, problem.points, problem.bias

    g, d_lse = (xp.empty((n, 0)), cotangents[0]) if is_density else (cotangents[0], xp.zeros(n))
    g, d_lse, sums = g.reshape(n, dv), d_lse.reshape(n), None
    if how.backend == "cpu" and faults.bad_queries is None:
        sums = _by_pairs(problem, g, d_lse, how)
    sums = sums or _by_two_sums(problem, g, d_lse, faults.bad_queries, how)

    # The next three are in coordinates where the kernel is the standard normal.
    shares, root, d_lse = sums.shares(bias), to_device(np.sqrt(problem.gain)), sums.queries.total
    d_x = (sums.queries.moment - d_lse * x) * root
    d_p = (sums.keys.moment - sums.keys.total * p) * (shares * root)
    good = slice(None) if faults.bad_queries is None else ~faults.bad_queries
    if reach <= _LONGEST_REACH:
        d_spread = -root[:, None] * (x[good].T @ d_x[good] + p.T @ d_p)
    else:
        is_full = arguments["covariance"] is not None
        d_spread = _spread_by_differences(problem, g, d_lse[:, 0], good, is_full, how)
    d_spread -= d_lse.sum() * xp.eye(d)

    d_log_weights = (shares * sums.keys.total)[:, 0]
    d_weights = (sums.unit * np.exp(sums.log_share - top) * sums.keys.total)[:, 0]
    if is_density:
        d_log_weights -= _through_total(bias, d_lse[:, 0], problem.leave_one_out, bias)
        d_weights -= _through_total(bias, d_lse[:, 0], problem.leave_one_out, xp.zeros(m) - top)
    factor = np.diag(given.factor) if given.factor.ndim == 1 else given.factor
    whitening = to_device(np.linalg.inv(factor))
    return {
        "queries": (d_x @ whitening).astype(problem.dtype),
        "points": (d_p @ whitening).astype(problem.dtype),
        "values": (shares * sums.values).astype(problem.dtype),
        "bandwidth": d_spread.diagonal() / to_device(factor.diagonal()),
        "covariance": whitening.T @ (d_spread + d_spread.T) @ whitening / 4,
        "weights": d_weights,
        "log_weights": d_log_weights,
    }


def _by_pairs(problem: GaussianProblem, g: Array, d_lse: Array, how: Execution) -> Sums | None:
    """The sums of the dense backward kernel, if it suits the problem."""
    found = cpu.gaussian_gradients(problem, (g, d_lse), how.workers, how.progress)
    if not found:
        return None
    d_q, d_k, d_v, d_bias = found
    queries, keys = Side(d_lse[:, None].astype(float), d_q), Side(d_bias[:, None], d_k)
    return Sums(queries, keys, d_v, -problem.bias[:, None], 1)


def _by_two_sums(
    problem: GaussianProblem, g: Array, d_lse: Array, bad_queries: Array | None, how: Execution
) -> Sums:
    def solve_forwards(probes: Array) -> tuple[Array, Array]:
        return solve(problem._replace(probes=Probes(probes, 1)), True, how)

    def solve_transposed(values: Array, bias: Array, probes: Array) -> tuple[Array, Array]:
        sides: Arguments = {"queries": problem.points, "points": problem.queries}
        swapped = problem._replace(**sides, values=values, bias=bias, probes=Probes(probes, 1))
        return solve(swapped, True, how)

    return _passes.both_sides(
        solve_forwards, solve_transposed, problem.values, g, d_lse, bad_queries
    )


def _conditioned(problem: GaussianProblem) -> tuple[GaussianProblem, float]:
    """The same gradients, from coordinates and values near zero and weights up to 1.

    Also return the greatest coordinate, in bandwidths.
    """
    queries, points, values, bias = problem[:4]
    is_kept = bias > -np.inf
    if (offset := _passes.offset_of(points, is_kept)) is not None:
        queries, points = (np.subtract(x, offset, dtype=float) for x in (queries, points))
    values = _passes.centred(values, is_kept)[0]
    if not is_kept.all():
        values = np.where(is_kept[:, None] | (abs(values) < _LARGEST_WEIGHTLESS), values, 0)
    root = to_device(np.sqrt(problem.gain))
    ends = extremes(queries * root, np.where(is_kept[:, None], points * root, 0))
    reach = max(*map(size_of, ends), _FREE_REACH)
    # A query's gradient cancels too, so far out even a loose eps needs sums in float64.
    eps = problem.eps if reach <= _LONGEST_REACH else min(problem.eps, DEFAULT_EPS[4])
    eps = max(eps * _FREE_REACH / min(reach, _LONGEST_REACH), LEAST_EPS[8])
    arrays: Arguments = {
        "queries": queries,
        "points": points,
        "values": values,
        "bias": bias - bias.max(),
    }
    return problem._replace(**arrays, eps=eps), reach


def _spread_by_differences(
    problem: GaussianProblem, g: Array, d_lse: Array, rows: Any, is_full: bool, how: Execution
) -> Array:
    """The sum of the scores' gradients times z zᵀ, for z a pair's gap in bandwidths.

    Entries off the diagonal are found only if the matrix `is_full`.
    """
    d, root = len(problem.gain), np.sqrt(problem.gain)

    def strained(a: int, b: int, step: float) -> tuple[Array, Array]:
        """The results with ``step · z_a z_b`` added to every score."""
        gain, sides = problem.gain.copy(), [x.astype(float) for x in problem[:2]]
        if a == b:
            gain[a] *= 1 - 2 * step
        else:
            for x in sides:
                x[:, a] -= step * root[b] / root[a] * x[:, b]
        changed = problem._replace(queries=sides[0], points=sides[1], gain=gain, eps=LEAST_EPS[8])
        return solve(changed, True, how)

    spread: Array = namespace().zeros((d, d))
    for a, b in zip(*(np.triu_indices(d) if is_full else np.diag_indices(d)), strict=True):
        (up, up_lse), (down, down_lse) = strained(a, b, _STEP), strained(a, b, -_STEP)
        change = (g * (up - down)).sum(axis=1) + np.where(d_lse, d_lse * (up_lse - down_lse), 0)
        spread[a, b] = spread[b, a] = change[rows].sum() / (2 * _STEP)
    return spread


def _through_total(bias: Array, d_lse: Array, leave_one_out: bool, log_factors: Array) -> Array:
    """For each point, a factor times Σ d_lse / W over the queries whose total W it is in."""
    log_totals = log_total_weight(bias, leave_one_out)
    if not leave_one_out:
        return cast(Array, d_lse.sum() * np.exp(log_factors - log_totals))
    # Only the heaviest point's query can have a total that is far below 1.
    is_heaviest, first = heaviest(bias), bias.argmax()
    terms = np.where(is_heaviest, 0, d_lse * np.exp(-np.maximum(log_totals, 0)))
    from_heaviest = np.where(is_heaviest, 0, d_lse[first] * np.exp(log_factors - log_totals[first]))
    return cast(Array, (terms.sum() - terms) * np.exp(log_factors) + from_heaviest)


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
