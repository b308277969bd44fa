"""The gradients of a softmax sum whose scores are moderate, from the two more sums of `sums`."""

from typing import TypeAlias

import numpy as np

from ..._core.arrays import namespace
from ..._core.backend import Execution
from ..._core.problems import Array
from .._budget import LEAST_EPS, largest_score
from .._problem import GradientRequest, SoftmaxGradients, SoftmaxProblem
from .._validation import Sizes, either
from .centring import centred, offset_of, with_bounded_rises
from .scores import Moments, ScoreFormulas, formulas_for
from .sums import PartialMoments, Sums, times_exp

# A key whose score is this far below the best has a weight of zero in float64.
_UNDERFLOW_GAP = 750

#: The gradients, and any queries (batch, n) that they leave out, which are deferred to the caller.
PartialGradients: TypeAlias = tuple[SoftmaxGradients, Array | None]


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
    moments, is_coarse = _moments(problem, request, score, sizes, True, method, how)
    return score.gradients(problem, origin, moments), either(is_far, is_coarse)


def about_origin(
    problem: SoftmaxProblem, request: GradientRequest, origin: Array, method: str, how: Execution
) -> PartialGradients:
    """The gradients of a problem whose scores are known to be moderate about this origin."""
    score = formulas_for(problem)
    problem = _translated(problem, request, score, origin)
    moments, is_coarse = _moments(problem, request, score, score.sizes(problem), False, method, how)
    return score.gradients(problem, origin, moments), is_coarse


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
    may_isolate: bool,
    method: str,
    how: Execution,
) -> PartialMoments:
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
    sums = Sums(problem, request, score, sizes, reach, max_bias, may_isolate, method, how)
    is_density = problem.score.is_gaussian and not problem.v.shape[2]
    return sums.of_density() if is_density else sums.with_values()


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
