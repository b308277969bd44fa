"""The gradients of a softmax sum whose scores are moderate, from two more such sums.

With p the probabilities, g and l the cotangents of the output o and of `lse`, and δ = g·o − l, the
gradient of a score is p_ij (g_i·v_j − δ_i). Its sums over the keys are means of the sum itself,
with g as its probes. Its sums over the queries are means of the transposed sum, where the keys ask
and the probes are (v, −1). There, a query whose cotangents have the size s has the values (g, δ)/s
and the bias log s − lse, so it weighs as much as it can add to a gradient.
"""

import math
from typing import NamedTuple

import numpy as np

from .._core.arrays import namespace, to_device
from .._core.backend import Execution
from .._core.blas import serial_blas_for
from .._core.problems import (
    Array,
    BackwardProblem,
    SoftmaxGradients,
)
from . import _attention
from ._budget import LEAST_EPS, eps_at_reach, largest_score, longest_reach
from ._centring import centred, offset_of, without_cliffs
from ._checks import extremes, greatest_size, size_of
from ._problem import GradientMoments, Score, SoftmaxProblem

# Single-precision sums round by about 2e-7, which a gradient may magnify up to 4 times the default
# eps. They also need sizes that are within this factor of 1.
_LONGEST_SINGLE_REACH = 200
_SINGLE_RANGE = 1e6
# A key that trails by this much has a weight of zero in float64.
_VANISHING = 750
# Cotangents within this factor of the greatest weigh alike, which keeps the transposed sum as even
# as the convolution likes it. The error of that sum counts up to so many times.
_ALIKE = 16
# Cotangents this far below the greatest count as zero.
_NEGLIGIBLE = 2.0**-1000

#: The gradients, and any queries (batch, n) that they leave out.
Partial = tuple[SoftmaxGradients, Array | None]


class _Sizes(NamedTuple):
    """The greatest entries of the queries and unmasked keys, in any bandwidths, and of values."""

    q: float
    k: float
    v: float


class _Moments(NamedTuple):
    """Sums of the scores' gradients, alone and times the other side's coordinates."""

    lse: Array  # (batch, n)
    of_keys: Array  # (batch, n, d)
    bias: Array  # (batch, m)
    of_queries: Array  # (batch, m, d)
    #: These two are the gradients themselves.
    v: Array
    weights: Array


class _Rows(NamedTuple):
    """What the first sum finds: two of the `_Moments`, and any queries that it leaves out."""

    lse: Array
    of_keys: Array
    is_left: Array | None
    #: The queries' part in the transposed sum, whose results are to be multiplied by the unit.
    values: Array
    bias: Array
    unit: float
    reach: float


def within_reach(problem: BackwardProblem, method: str, how: Execution) -> Partial:
    """The gradients from the queries whose scores are moderate about one origin."""
    origin = offset_of(problem.k, problem.bias > -np.inf)
    problem = _translated(problem, origin)
    sizes, is_left = _sizes(problem), None
    if not _is_moderate(problem, sizes.q, sizes.k):
        q = problem.q * _units(problem)
        is_near = _is_moderate(problem, np.sqrt(np.einsum("...a,...a->...", q, q)), sizes.k)
        is_live = np.einsum("...c->...", abs(problem.d_output.astype(float))) > 0
        is_live |= problem.d_lse != 0
        is_left = is_live & ~is_near
        if 2 * is_left.sum() >= is_live.sum():  # the sums would take as long for the few others
            return SoftmaxGradients.zeros(problem, namespace(problem.q)), is_live
        q, g = (x * is_near[..., None] for x in (problem.q, problem.d_output))
        problem = problem._replace(q=q, d_output=g, d_lse=problem.d_lse * is_near)
        sizes = _sizes(problem)
    found, is_rounded = _gradients(problem, origin, sizes, method, how)
    if is_left is None or is_rounded is None:
        return found, is_rounded if is_left is None else is_left
    return found, is_left | is_rounded


def about(problem: BackwardProblem, origin: Array, method: str, how: Execution) -> Partial:
    """The gradients of a problem whose scores are known to be moderate about this origin."""
    problem = _translated(problem, origin)
    return _gradients(problem, origin, _sizes(problem), method, how)


def times_exp(x: Array, exponent: Array | float) -> Array:
    """``x * exp(exponent)``, which overflows only if the product does."""
    product: Array = np.copysign(np.exp(exponent + np.log(abs(x))), x)
    return product


def _translated(problem: BackwardProblem, origin: Array | None) -> BackwardProblem:
    """The same probabilities, with little left to cancel and nothing in the masked keys."""
    q, k, v, is_kept = problem.q, problem.k, problem.v, problem.bias > -np.inf
    if origin is not None:
        k = np.subtract(k, origin, dtype=float)
        q = np.subtract(q, origin, dtype=float) if problem.is_gaussian else q
    v = centred(v, is_kept)
    if not (problem.wants_weights or is_kept.all()):
        v = np.where(is_kept[..., None], v, 0)
        k = k if problem.is_gaussian else np.where(is_kept[..., None], k, 0)
    return problem._replace(q=q, k=k, v=v)


def _units(problem: BackwardProblem) -> Array | float:
    return to_device(np.sqrt(problem.gain), namespace(problem.q)) if problem.is_gaussian else 1.0


def _sizes(problem: BackwardProblem) -> _Sizes:
    q, k, v = problem.q, problem.k, problem.v
    if not problem.is_gaussian:
        return _Sizes(*map(size_of, extremes(q, k, v)))
    if not (is_kept := problem.bias > -np.inf).all():
        k, v = (np.where(is_kept[..., None], x, 0) for x in (k, v))
    units = _units(problem)
    return _Sizes(*map(size_of, extremes(q * units, k * units, v)))


def _reach(problem: BackwardProblem, q_size: Array | float, k_size: float) -> Array:
    """That of the error budget, for queries and keys of these sizes."""
    if problem.is_gaussian:
        return np.maximum(q_size, k_size)
    return np.maximum(q_size, 1) * (abs(_scale(problem)) * max(k_size, 1))


def _scale(problem: BackwardProblem) -> float:
    """That of attention. With no axes it has no effect."""
    return float(problem.gain[0]) if len(problem.gain) else 0.0


def _is_moderate(problem: BackwardProblem, q_size: Array | float, k_size: float) -> Array:
    reach = _reach(problem, q_size, k_size)
    if problem.is_gaussian:
        return reach <= longest_reach(problem.eps)
    return reach * len(problem.gain) <= largest_score(problem.eps)


def _gradients(
    problem: BackwardProblem, origin: Array | None, sizes: _Sizes, method: str, how: Execution
) -> Partial:
    """Those of the problem before this origin was subtracted."""
    xp, reach = namespace(problem.q), float(_reach(problem, sizes.q, sizes.k))
    moments, is_left = _moments(problem, sizes, reach, method, how)
    lse, d_q, d_bias, d_k, d_v, d_weights = moments
    if problem.is_gaussian:
        (x,), (p,), gain, units = problem.q, problem.k, to_device(problem.gain, xp), _units(problem)
        for moment, total, coordinates in (d_q, lse, x), (d_k, d_bias, p):
            moment -= total[..., None] * coordinates
            moment *= gain
        # Scaling all coordinates and the bandwidth alike changes nothing, and so for any strain.
        with serial_blas_for(max(x.size, p.size)):
            spread = ((x.T @ d_q[0] + p.T @ d_k[0]) * -np.outer(units, 1 / units))[None]
        trace = spread[0].trace()[None]
    else:
        if origin is not None:
            d_q += lse[..., None] * origin
        d_q *= _scale(problem)
        d_k *= _scale(problem)
        spread, trace = xp.zeros((len(lse), 0, 0)), xp.zeros(len(lse))
    return SoftmaxGradients(d_q, lse, d_k, d_v, d_bias, d_weights, spread, trace), is_left


def _moments(
    problem: BackwardProblem, sizes: _Sizes, reach: float, method: str, how: Execution
) -> tuple[_Moments, Array | None]:
    """By the cheapest way that is accurate enough, and any queries that they leave out."""
    top = problem.bias.max(axis=1, keepdims=True)
    top, largest = np.where(top > -np.inf, top, 0), largest_score(problem.eps)
    if problem.is_causal:
        bias = without_cliffs(problem.bias, 2 * len(problem.gain) * reach + _VANISHING)
    else:
        bias = problem.bias - top
    problem = problem._replace(bias=namespace(problem.q).ascontiguousarray(bias))
    if problem.is_gaussian:
        problem, reach = problem._replace(eps=eps_at_reach(problem.eps, reach)), 1
        if moments := _by_dense_kernel(problem, top, sizes, how):
            return moments, None
    elif reach > _LONGEST_SINGLE_REACH or not all(
        1 / _SINGLE_RANGE < size < _SINGLE_RANGE for size in sizes
    ):
        problem = problem._replace(dtype=np.dtype(float))
    rows = _over_keys(problem, sizes, reach, largest, method, how)
    return _over_queries(problem, rows, top, method, how), rows.is_left


def _by_dense_kernel(
    problem: BackwardProblem, top: Array, sizes: _Sizes, how: Execution
) -> _Moments | None:
    """For a Gaussian sum that suits that kernel. `top` was subtracted from the bias."""
    alone = _forward(problem._replace(eps=max(problem.eps, LEAST_EPS[8])))
    if 8 * sizes.q * sizes.k > largest_score(alone.eps):  # it would only find that out afterwards
        return None
    cotangents = problem.d_output, problem.d_lse
    found = how.backend.try_gaussian_gradients(alone, cotangents, how)
    if not found:
        return None
    of_keys, of_queries, d_v, d_bias = found
    d_weights = times_exp(d_bias, -problem.bias - top) if problem.wants_weights else 0 * d_bias
    return _Moments(problem.d_lse.astype(float), of_keys, d_bias, of_queries, d_v, d_weights)


def _over_keys(
    problem: BackwardProblem,
    sizes: _Sizes,
    reach: float,
    largest: float,
    method: str,
    how: Execution,
) -> _Rows:
    """Queries are left out if their `lse`, times what magnifies its rounding, exceeds `largest`."""
    dv, d = problem.v.shape[2], len(problem.gain)
    g, d_lse, row_sizes, unit, imbalance = _normalized(problem, sizes.v or 1.0)
    means, lse = _solve(problem, GradientMoments(g, reach), method, how)
    output, centre, tilted = means[..., :dv], means[..., dv : dv + d], means[..., dv + d :]
    is_live = (lse > -np.inf) & (row_sizes >= _NEGLIGIBLE)
    lse = np.where(is_live, lse, 0)
    if (is_left := _rounded_rows(problem, sizes, lse, centre, largest)) is not None:
        is_live &= ~is_left
    row_sizes *= is_live
    bias = np.log(row_sizes) - lse

    row_sizes *= unit
    delta = (np.einsum("...c,...c->...", g, output) - d_lse)[..., None]
    of_keys = tilted - delta * centre
    of_keys *= row_sizes[..., None]
    values = np.concatenate([g, delta], axis=-1)
    return _Rows(d_lse * row_sizes, of_keys, is_left, values, bias, unit, reach * imbalance)


def _over_queries(
    problem: BackwardProblem, rows: _Rows, top: Array, method: str, how: Execution
) -> _Moments:
    """`top` was subtracted from the bias."""
    xp, (batch, m, dv), d = namespace(problem.q), problem.v.shape, len(problem.gain)
    probes = xp.empty((batch, m, dv + 1))
    probes[..., :dv], probes[..., dv] = problem.v, -1
    # Reversing both sides puts a causal mask's triangle the right way up again.
    order = np.s_[:, :: -1 if problem.is_causal else 1]
    transposed = problem._replace(
        q=problem.k[order],
        k=problem.q[order],
        v=rows.values[order],
        bias=xp.ascontiguousarray(rows.bias[order]),
        diagonal=problem.q.shape[1] - m + problem.diagonal,
    )
    method = "halfspace" if method == "prefix" else method
    means, lse = (
        x[order]
        for x in _solve(transposed, GradientMoments(probes[order], rows.reach), method, how)
    )

    total = np.einsum("...c,...c->...", probes, means[..., : dv + 1])
    shares = rows.unit * np.exp(lse + problem.bias)
    d_bias, of_queries = total * shares, means[..., dv + 1 + d :] * shares[..., None]
    d_weights = xp.zeros((batch, m))
    if problem.wants_weights:
        # A point of weight zero may hold anything, and this gradient may be far from 1.
        d_bias, of_queries = np.where(shares, d_bias, 0), np.where(shares[..., None], of_queries, 0)
        d_weights = times_exp(total * rows.unit, lse - top)
    d_v = means[..., :dv] * shares[..., None]
    return _Moments(rows.lse, rows.of_keys, d_bias, of_queries, d_v, d_weights)


def _normalized(
    problem: BackwardProblem, value_size: float
) -> tuple[Array, Array, Array, float, float]:
    """Each row's cotangents over its size, and those sizes over a power of two, which follows.

    With products of probes and values near 1, nothing leaves the range of single precision. Last
    comes how far the cotangents of `lse` outweigh the output's, on which alone the values depend.
    """
    xp, g, d_lse = namespace(problem.q), problem.d_output, problem.d_lse
    g_size, lse_size = map(size_of, extremes(g, d_lse))
    largest = min(max(g_size * value_size, lse_size, 2.0**-1000), 2.0**1000)
    unit = 2.0 ** math.frexp(largest / _ALIKE)[1]
    g, d_lse = (np.divide(x, unit, dtype=float, out=xp.empty(x.shape)) for x in (g, d_lse))
    sizes = abs(d_lse)
    if g_size:
        sizes += np.einsum("...c->...", abs(g)) * value_size
    divisors = np.maximum(np.minimum(sizes, 1, out=sizes), _NEGLIGIBLE)
    g /= divisors[..., None]
    d_lse /= divisors
    return g, d_lse, sizes, unit, min(largest / g_size / value_size, 1e100) if g_size else 1


def _rounded_rows(
    problem: BackwardProblem, sizes: _Sizes, lse: Array, centre: Array, largest: float
) -> Array | None:
    """Any queries whose `lse` is too coarse to rebuild their probabilities from.

    A bandwidth's gradient magnifies that by the query's distance from its keys' mean, the `centre`,
    and by the keys' from the origin. A log density's own grows as the square of the former.
    """
    d = len(problem.gain)
    most = 1 + d * (sizes.q + sizes.k) * d * sizes.k if problem.is_gaussian else 1
    if not greatest_size(lse) * most > largest:
        return None
    if problem.is_gaussian:
        units = _units(problem)
        distances = np.einsum("...a,a->...", abs(centre - problem.q), units)
        levers = np.minimum(np.einsum("...a,a->...", abs(centre), units) + 1, sizes.k)
        own = 1 if problem.v.shape[2] else 1 + distances**2
        lse = lse * (1 + distances * levers / own)
    is_left: Array = abs(lse) > largest
    return is_left if is_left.any() else None


def _forward(problem: BackwardProblem, moments: GradientMoments | None = None) -> SoftmaxProblem:
    q, k, v, bias = problem.q, problem.k, problem.v, problem.bias
    which = np.arange(len(q)).repeat(4).reshape(-1, 4)
    score = Score(gain=problem.gain) if problem.is_gaussian else Score(_scale(problem))
    rest = problem.diagonal, problem.eps, problem.dtype, problem.skips_own, moments
    return SoftmaxProblem(q, k, v, bias, which, score, *rest)


def _solve(
    problem: BackwardProblem, moments: GradientMoments, method: str, how: Execution
) -> tuple[Array, Array]:
    """The outputs with these moments, and `lse`."""
    return _attention.solve(_forward(problem, moments), method, True, how)
