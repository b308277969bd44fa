"""The gradients of a softmax sum from all its pairs, with each row taken about its own best key."""

import numpy as np

from .._core.backend import Execution
from .._core.blas import serial_blas
from .._core.problems import Array
from ..softmax._problem import CompactCell, GradientRequest, SoftmaxGradients, SoftmaxProblem
from .progress import counted

# The most coordinates or values of pairs held at once.
_BLOCK = 2**19


@serial_blas()
def add_gradients(
    problem: SoftmaxProblem,
    request: GradientRequest,
    rows: Array,
    may_defer: bool,
    gradients: SoftmaxGradients,
    how: Execution,
) -> list[CompactCell]:
    """Add the gradients from these queries of a batch of one. None is deferred."""
    _, _, m, d, dv = problem.shape
    size = max(1, _BLOCK // max(m * (d + dv + 1), 1))
    for first in counted(range(0, len(rows) if m else 0, size), "block", how.progress):
        block = rows[first : first + size]
        part = _gradients(problem, request, block)
        gradients.q[0, block], gradients.lse[0, block] = part.q, part.lse
        for name in "k", "v", "bias", "weights", "spread", "trace":
            getattr(gradients, name)[...] += getattr(part, name)
    return []


def _about_best(problem: SoftmaxProblem, q: Array, k: Array, bias: Array) -> tuple[Array, Array]:
    """Each row's best key, and all keys' leads over it without their bias, which is (n, m)."""
    rows, best = np.arange(len(q)), (bias > -np.inf).argmax(axis=1)
    gain = problem.score.gains(k.shape[1])
    for _ in range(24):  # a far key rounds away the gaps among the leaders, by up to 2⁻⁵⁰
        gaps = k - k[best, None]
        if problem.score.is_gaussian:
            leads = (gaps * (gain * (q - k[best]))[:, None]).sum(axis=2)
            leads -= gaps**2 @ gain / 2
        else:
            leads = np.einsum("ija,ia->ij", gaps, q) * gain[:1].sum()
        scores = np.where(bias > -np.inf, leads + (bias - bias[rows, best, None]), -np.inf)
        found, best = best, np.where(scores.max(axis=1) > 1, scores.argmax(axis=1), best)
        if (found == best).all():
            break
    return found, leads


def _gradients(problem: SoftmaxProblem, request: GradientRequest, rows: Array) -> SoftmaxGradients:
    """Those from these queries, with no batch axis."""
    k, v = problem.k[0].astype(float), problem.v[0].astype(float)
    gain, is_gaussian = problem.score.gains(k.shape[1]), problem.score.is_gaussian
    q, g, d_lse = (x[0, rows].astype(float) for x in (problem.q, request.d_output, request.d_lse))
    lags = np.arange(len(k)) - rows[:, None]
    is_seen = (lags <= problem.diagonal) & ~(problem.skips_own & (lags == 0))
    bias = np.where(is_seen, problem.bias[0], -np.inf)
    has_key = bias.max(axis=1) > -np.inf
    best, leads = _about_best(problem, q, k, bias)

    best_bias = np.where(has_key, problem.bias[0, best], 0)[:, None]
    scores = np.where(bias > -np.inf, leads + (bias - best_bias), -np.inf)
    top = scores.max(axis=1, keepdims=True, initial=0)
    log_total = top + np.log(np.maximum(np.exp(scores - top).sum(axis=1, keepdims=True), 1))
    p, d_lse = np.exp(scores - log_total), d_lse * has_key
    t = np.einsum("ijc,ic->ij", v - v[best, None], g)
    d_probs = t - np.where(p, p * t, 0).sum(axis=1, keepdims=True) + d_lse[:, None]
    d_scores = np.where(p, p * d_probs, 0)
    by_weights = np.exp(leads - best_bias - log_total + np.log(abs(d_probs))) * np.sign(d_probs)
    d_weights = np.where(is_seen & has_key[:, None], by_weights, 0).sum(axis=0)

    gaps, offsets = k - k[best, None], k[best] - q * is_gaussian
    moments = np.einsum("ij,ija->ia", d_scores, gaps)
    d_q = gain * (moments + d_lse[:, None] * offsets)
    d_k = gain * np.einsum("ij,ija->ja", d_scores, q[:, None] - k * is_gaussian)
    near = far = np.zeros((0, 0))
    if is_gaussian:
        units, cross = np.sqrt(np.outer(gain, gain)), moments.T @ offsets
        near = units * np.tensordot(d_scores[..., None] * gaps, gaps, ((0, 1), (0, 1)))
        far = units * (cross + cross.T + (d_lse * offsets.T) @ offsets)
    trace = np.array(near.trace() + far.trace())
    d_v, d_bias = p.T @ g, d_scores.sum(axis=0)
    return SoftmaxGradients(d_q, d_lse, d_k, d_v, d_bias, d_weights, near + far, trace)
