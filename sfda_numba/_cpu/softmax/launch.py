"""The CPU's entry points: the dense kernels on unchecked values, and the driver for the rest."""

import functools
from typing import Any

import numpy as np

from ..._core.backend import Execution
from ..._core.problems import Array
from ...softmax import _driver
from ...softmax._budget import Budget
from ...softmax._inputs import SoftmaxInputs, UncheckedResults
from ...softmax._planning import methods
from ...softmax._planning.splines import AXES
from ...softmax._problem import GradientRequest, Results, Score, SoftmaxProblem
from ..runtime import replay
from . import dense, steps
from .costs import COSTS

# The gradient of a weight is that of its logarithm over the weight, so that mustn't underflow.
_LEAST_BIAS = -20
_DOUBLE = np.dtype(float)


def attend(problem: SoftmaxProblem, method: str, wants_lse: bool, how: Execution) -> Results:
    """The results of a checked problem, in float64."""
    replay.refuse()
    # The dense kernel can refuse even checked Gaussian scores, so the driver doesn't count on it.
    may_be_dense = problem.score.is_gaussian and _suits_dense(problem, "auto")
    if may_be_dense and (results := dense.try_attend(problem, _DOUBLE, wants_lse, how)):
        return results
    if method == "auto" and problem.gradient_moments and not problem.is_causal:
        # Moments double the dense method's time, as double precision would.
        _, n, m, d, dv = problem.shape
        plain, doubled = (_is_small(n, m, d, dv, problem.eps, x) for x in (problem.dtype, _DOUBLE))
        method = "halfspace" if d <= AXES and plain and not doubled else method
    return _driver.solve(problem, method, wants_lse, how, steps, COSTS)


def try_unchecked(
    inputs: SoftmaxInputs, wants_lse: bool, how: Execution
) -> UncheckedResults | None:
    """The results in the inputs' dtype, if the dense method suits them and accepts their values."""
    if not _suits_dense(problem := inputs.problem(), inputs.method):
        return None
    results = dense.try_attend(problem, problem.dtype, wants_lse, how)
    return results and (*results, False)


def try_unchecked_gradients(
    inputs: SoftmaxInputs, request: GradientRequest, how: Execution
) -> tuple[Array, Array, Array, Array] | None:
    """Each entry's gradients of q, k, v and the bias, if the dense kernel can give them."""
    problem = inputs.problem()
    planned = problem._replace(dtype=dense.least_precision(problem))
    if not _suits_dense(planned, inputs.method, is_backward=True):
        return None
    return dense.try_gradients(problem, request, planned.dtype, how)


def try_gaussian_gradients(
    problem: SoftmaxProblem, request: GradientRequest, how: Execution
) -> tuple[Array, Array, Array, Array] | None:
    """For a Gaussian score and weights of at most 1, if the dense kernel can give them.

    With dS the scores' gradients, they are ``dS @ k``, ``dS.T @ q``, the values' gradient, and the
    column sums of dS.
    """
    if problem.skips_own or problem.bias.min() < _LEAST_BIAS or not _suits_dense(problem, "auto"):
        return None
    # Apart from a term for each query, the scores are dot products.
    q, k, v, bias = problem.entry(0)
    root = np.sqrt(problem.score.gains(q.shape[1]))
    q, k = (np.multiply(x, root, dtype=float) for x in (q, k))
    products = problem.with_entry(q, k, v, bias - np.einsum("ja,ja->j", k, k) / 2)
    request = request._replace(wanted=frozenset(["q", "k", "v", "bias"]))
    found = dense.try_gradients(products._replace(score=Score()), request, problem.dtype, how)
    return found and (found[0] / root, found[1] / root, found[2], found[3])


def _suits_dense(problem: SoftmaxProblem, method: str, is_backward: bool = False) -> bool:
    """Whether the dense method would take all entries, and would read every value."""
    (_, n, d), (_, m, dv) = problem.q.shape, problem.v.shape
    if not (len(problem.which) and n and m) or n + problem.diagonal < m or problem.gradient_moments:
        return False
    if method != "auto":
        return method == "dense"
    if _is_small(n, m, d, dv, problem.eps, problem.dtype):
        return True
    replay.refuse()  # the values decide
    return not methods.may_any_gain(problem, COSTS, is_backward)


@functools.lru_cache(maxsize=64)  # working it out takes a tenth of the shortest calls
def _is_small(n: int, m: int, d: int, dv: int, eps: float, dtype: np.dtype[Any]) -> bool:
    return not methods.may_gain(n, m, d, dv, Budget.split(eps, dtype), COSTS)
