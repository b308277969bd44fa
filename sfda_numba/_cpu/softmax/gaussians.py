"""Choosing a method for a Gaussian sum."""

from typing import Any

import numpy as np

from ..._core.problems import ONLY_ENTRY, Array, AttentionProblem, GaussianProblem
from ..._core.progress import progress_bar
from ...softmax._budget import Budget
from ...softmax._planning import methods
from ..runtime.fork_join import ForkJoinPool
from . import convolution, dense, sums, tree
from .boxes import Scores
from .costs import COSTS

# The gradient of a weight is that of its logarithm over the weight, so that mustn't underflow.
_LEAST_BIAS = -20


def gaussian_unchecked(
    problem: GaussianProblem, dtype: np.dtype[Any], wants_lse: bool, workers: int, progress: bool
) -> tuple[Array, Array] | None:
    """The results, with outputs of this dtype, if pairs suit the problem and it is plain."""
    if problem.probes or not methods.prefers_pairs(problem, COSTS):
        return None
    return dense.try_gaussian(problem, dense.Request(dtype, wants_lse, workers, progress))


def gaussian_gradients(
    problem: GaussianProblem, cotangents: tuple[Array, Array], workers: int, progress: bool
) -> tuple[Array, Array, Array, Array] | None:
    """If pairs suit it, sums of the scores' gradients, for weights of at most 1.

    They are those times the points, for each query; and for each point, those times the queries,
    the gradient of its values, and those alone.
    """
    queries, points, values, bias, gain, skips_own, eps, dtype, _ = problem
    if skips_own or bias.min() < _LEAST_BIAS or not methods.prefers_pairs(problem, COSTS):
        return None
    # Apart from a term for each query, the scores are those of attention.
    root = np.sqrt(gain)
    q, k = (np.multiply(x, root, dtype=float) for x in (queries, points))
    terms = bias - np.einsum("ja,ja->j", k, k) / 2
    entry = AttentionProblem(
        q[None], k[None], values[None], terms[None], ONLY_ENTRY, 1.0, len(k), eps, dtype
    )
    found = dense.try_gradients(
        entry, cotangents[0][None], cotangents[1][None], True, workers, progress
    )
    return found and (found[0][0] / root, found[1][0] / root, found[2][0], found[3][0])


def gaussian(
    problem: GaussianProblem, wants_lse: bool, workers: int, progress: bool
) -> tuple[Array, Array]:
    """The outputs (n, dv) and, if wanted, the logarithms of the sums (n,), both in float64."""
    if results := gaussian_unchecked(problem, np.dtype(float), wants_lse, workers, progress):
        return results

    def walk(total: sums.Sum, queries: Array, keys: Array) -> None:
        tree.solve(total, convolution.solve(total, queries, keys), keys)

    scores = Scores(problem.gain, is_gaussian=True, skips_own=problem.leave_one_out)
    budget = Budget.for_gaussians(problem.eps)
    arrays = *problem[:4], problem.probes.vectors if problem.probes else None
    with progress_bar(len(problem.queries), progress, delay=0.1) as advance:
        wants_lse |= problem.leave_one_out
        return sums.evaluate(
            walk, *arrays, scores, budget, wants_lse, ForkJoinPool(workers, advance)
        )
