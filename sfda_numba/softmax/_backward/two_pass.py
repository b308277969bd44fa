"""The gradients of a softmax sum whose scores are moderate, from two more such sums.

With p the probabilities, g and l the cotangents of the output o and of `lse`, and δ = g·o − l, the
gradient of a score is p_ij (g_i·v_j − δ_i). The first pass sums that over the keys: it is the sum
itself, with gradient moments for the cotangents g. The second sums it over the queries: it is the
transposed sum, with gradient moments for the cotangents (v, −1). There, a query whose cotangents
have the size s becomes a key with the values (g, δ)/s and the bias log s − lse, so its weight is in
proportion to what it can add to a gradient.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from ..._core.arrays import namespace
from ..._core.backend import Execution
from ..._core.problems import Array
from .._budget import LEAST_EPS, largest_score
from .._forward import solve
from .._problem import GradientMoments, GradientRequest, SoftmaxGradients, SoftmaxProblem
from .._validation import Sizes, either, extremes, size_of
from .centring import centred, offset_of, with_bounded_rises
from .scores import Moments, ScoreFormulas, formulas_for

# A key whose score is this far below the best has a weight of zero in float64.
_UNDERFLOW_GAP = 750
# Cotangents within this factor of the greatest get equal weights in the transposed sum, since the
# convolution is fastest for even weights. That sum's error is magnified by up to this factor.
_EQUAL_WEIGHT_RANGE = 16
# Cotangents this far below the greatest count as zero.
_NEGLIGIBLE = 2.0**-1000

#: The gradients, and any queries (batch, n) that they leave out, which are deferred to the caller.
PartialGradients: TypeAlias = tuple[SoftmaxGradients, Array | None]


class _FirstPass(NamedTuple):
    #: Two of the `Moments`.
    lse: Array
    of_keys: Array
    is_deferred: Array | None
    #: The values and bias of the transposed sum, whose results are to be multiplied by `unit`.
    values: Array
    bias: Array
    unit: float
    reach: float


def moderate_rows(
    problem: SoftmaxProblem, request: GradientRequest, method: str, how: Execution
) -> PartialGradients:
    """The gradients from the queries whose scores are moderate about one origin."""
    score, origin = formulas_for(problem), offset_of(problem.k, problem.bias > -np.inf)
    problem = _translated(problem, request, score, origin)
    sizes, is_far = score.sizes(problem), None
    if not score.is_moderate(score.reach(sizes.q, sizes.k)):
        q, d_output, d_lse = problem.q * score.units, request.d_output, request.d_lse
        is_near = score.is_moderate(
            score.reach(np.sqrt(np.einsum("...a,...a->...", q, q)), sizes.k)
        )
        has_cotangent = (np.einsum("...c->...", abs(d_output.astype(float))) > 0) | (d_lse != 0)
        is_far = has_cotangent & ~is_near
        if 2 * is_far.sum() >= has_cotangent.sum():  # two passes cost too much for the few others
            return SoftmaxGradients.zeros(problem, namespace(problem.q)), has_cotangent
        problem = problem._replace(q=problem.q * is_near[..., None])
        request = request._replace(d_output=d_output * is_near[..., None], d_lse=d_lse * is_near)
        sizes = score.sizes(problem)
    moments, is_coarse = _moments(problem, request, score, sizes, method, how)
    return score.gradients(problem, origin, moments), either(is_far, is_coarse)


def about_origin(
    problem: SoftmaxProblem, request: GradientRequest, origin: Array, method: str, how: Execution
) -> PartialGradients:
    """The gradients of a problem whose scores are known to be moderate about this origin."""
    score = formulas_for(problem)
    problem = _translated(problem, request, score, origin)
    moments, is_coarse = _moments(problem, request, score, score.sizes(problem), method, how)
    return score.gradients(problem, origin, moments), is_coarse


def times_exp(x: Array, exponent: Array | float) -> Array:
    """``x * exp(exponent)``, which overflows only if the product does."""
    product: Array = np.copysign(np.exp(exponent + np.log(abs(x))), x)
    return product


def _translated(
    problem: SoftmaxProblem, request: GradientRequest, score: ScoreFormulas, origin: Array | None
) -> SoftmaxProblem:
    """With keys and values near zero, so that little cancels, and no unneeded masked values."""
    is_kept = problem.bias > -np.inf
    v = centred(problem.v, is_kept)
    if not (request.wants("weights") or is_kept.all()):
        v = np.where(is_kept[..., None], v, 0)
    return score.translated(problem._replace(v=v), origin)


def _moments(
    problem: SoftmaxProblem,
    request: GradientRequest,
    score: ScoreFormulas,
    sizes: Sizes,
    method: str,
    how: Execution,
) -> tuple[Moments, Array | None]:
    """By the cheapest way that is accurate enough, and any queries that they leave out."""
    reach, max_bias = float(score.reach(sizes.q, sizes.k)), problem.bias.max(axis=1, keepdims=True)
    max_bias = np.where(max_bias > -np.inf, max_bias, 0)
    if problem.is_causal:
        bias = with_bounded_rises(problem.bias, 2 * score.d * reach + _UNDERFLOW_GAP)
    else:
        bias = problem.bias - max_bias
    problem = problem._replace(bias=namespace(bias).ascontiguousarray(bias))
    problem, reach = score.tightened(problem, sizes, reach)
    # Dot products have already been offered to the dense backward kernel, unchecked.
    if problem.score.is_gaussian and (found := _try_dense(problem, request, max_bias, sizes, how)):
        return found, None
    first = _first_pass(problem, request, score, sizes, reach, method, how)
    return _second_pass(problem, request, first, max_bias, method, how), first.is_deferred


def _try_dense(
    problem: SoftmaxProblem, request: GradientRequest, max_bias: Array, sizes: Sizes, how: Execution
) -> Moments | None:
    """From the dense backward kernel. `max_bias` has been subtracted from the bias."""
    problem = problem._replace(eps=max(problem.eps, LEAST_EPS[8]))
    if 8 * sizes.q * sizes.k > largest_score(problem.eps):  # the kernel would run, and then refuse
        return None
    found = how.backend.try_gaussian_gradients(problem, request, how)
    if not found:
        return None
    of_keys, of_queries, d_v, d_bias = found
    d_weights = (
        times_exp(d_bias, -problem.bias - max_bias) if request.wants("weights") else 0 * d_bias
    )
    return Moments(request.d_lse.astype(float), of_keys, d_bias, of_queries, d_v, d_weights)


def _first_pass(
    problem: SoftmaxProblem,
    request: GradientRequest,
    score: ScoreFormulas,
    sizes: Sizes,
    reach: float,
    method: str,
    how: Execution,
) -> _FirstPass:
    """Sum over the keys."""
    _, _, _, d, dv = problem.shape
    g, d_lse, row_sizes, unit, imbalance = _normalized(request, sizes.v or 1.0)
    problem = problem._replace(gradient_moments=GradientMoments(g, reach))
    means, lse = solve(problem, method, True, how)
    output, mean_key, weighted_key = means[..., :dv], means[..., dv : dv + d], means[..., dv + d :]
    contributes = (lse > -np.inf) & (row_sizes >= _NEGLIGIBLE)
    lse = np.where(contributes, lse, 0)
    if (is_deferred := score.coarse_rows(problem, sizes, lse, mean_key)) is not None:
        contributes &= ~is_deferred
    row_sizes *= contributes
    bias = np.log(row_sizes) - lse

    row_sizes *= unit
    delta = (np.einsum("...c,...c->...", g, output) - d_lse)[..., None]
    of_keys = weighted_key - delta * mean_key
    of_keys *= row_sizes[..., None]
    values, reach = np.concatenate([g, delta], axis=-1), reach * imbalance
    return _FirstPass(d_lse * row_sizes, of_keys, is_deferred, values, bias, unit, reach)


def _second_pass(
    problem: SoftmaxProblem,
    request: GradientRequest,
    first: _FirstPass,
    max_bias: Array,
    method: str,
    how: Execution,
) -> Moments:
    """Sum over the queries. `max_bias` has been subtracted from the bias."""
    xp, (batch, n, m, d, dv) = namespace(problem.q), problem.shape
    cotangents = xp.empty((batch, m, dv + 1))
    cotangents[..., :dv], cotangents[..., dv] = problem.v, -1
    # Transposing makes a causal mask upper triangular, and reversing both sides undoes that.
    order = np.s_[:, :: -1 if problem.is_causal else 1]
    transposed = problem._replace(
        q=problem.k[order],
        k=problem.q[order],
        v=first.values[order],
        bias=xp.ascontiguousarray(first.bias[order]),
        diagonal=n - m + problem.diagonal,
        gradient_moments=GradientMoments(cotangents[order], first.reach),
    )
    method = "halfspace" if method == "prefix" else method
    means, lse = (x[order] for x in solve(transposed, method, True, how))

    total = np.einsum("...c,...c->...", cotangents, means[..., : dv + 1])
    shares = first.unit * np.exp(lse + problem.bias)
    d_bias, of_queries = total * shares, means[..., dv + 1 + d :] * shares[..., None]
    d_weights = xp.zeros((batch, m))
    if request.wants("weights"):
        # A point of weight zero may hold anything, and this gradient may be far from 1.
        d_bias, of_queries = np.where(shares, d_bias, 0), np.where(shares[..., None], of_queries, 0)
        d_weights = times_exp(total * first.unit, lse - max_bias)
    d_v = means[..., :dv] * shares[..., None]
    return Moments(first.lse, first.of_keys, d_bias, of_queries, d_v, d_weights)


def _normalized(
    request: GradientRequest, value_size: float
) -> tuple[Array, Array, Array, float, float]:
    """Scale each row's cotangents, so that their products with values fit single precision.

    It returns both cotangents; each row's size, in a unit that is a power of two; that unit; and
    the factor by which the cotangents of `lse` outweigh the output's, which alone reach the values.
    """
    xp, g, d_lse = namespace(request.d_lse), request.d_output, request.d_lse
    g_size, lse_size = map(size_of, extremes(g, d_lse))
    largest = min(max(g_size * value_size, lse_size, 2.0**-1000), 2.0**1000)
    unit = 2.0 ** math.frexp(largest / _EQUAL_WEIGHT_RANGE)[1]
    g, d_lse = (np.divide(x, unit, dtype=float, out=xp.empty(x.shape)) for x in (g, d_lse))
    sizes = abs(d_lse)
    if g_size:
        sizes += np.einsum("...c->...", abs(g)) * value_size
    divisors = np.maximum(np.minimum(sizes, 1, out=sizes), _NEGLIGIBLE)
    g /= divisors[..., None]
    d_lse /= divisors
    return g, d_lse, sizes, unit, min(largest / g_size / value_size, 1e100) if g_size else 1
