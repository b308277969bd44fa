"""Choosing a method for softmax attention, and putting a problem in the form that it takes."""

from typing import Any

import numpy as np

from ..._budget import DROPPED_AXES, Budget
from ..._problems import Array, AttentionProblem, GaussianProblem
from .. import threads
from ..team import Team
from . import basis, causal, convolution, dense, prefix, sums, tree
from .cells import Scores
from .splines import AXES

# Up to this many axes, trimming can pay even without moments.
_MOST_TRIMMED_AXES = 8
# What the tree costs at best: once, and for each coordinate and value of a query or key.
_TREE_SECONDS = 6e-4
_ENTRY_SECONDS = 1e-8
# Looking for a low rank costs about this, for each query or key and each pair of axes.
_BASIS_SECONDS = 3e-10

_ONLY_ENTRY = np.zeros((1, 4), np.intp)


def attend(
    problem: AttentionProblem, method: str, wants_lse: bool, workers: int, progress: bool
) -> tuple[Array, Array]:
    """The outputs (batch, n, dv) and, if wanted, `lse` (batch, n), both in float64."""
    batch, (_, n, d), (_, m, dv) = len(problem.which), problem.q.shape, problem.v.shape
    budget = Budget.split(problem.eps, problem.dtype)
    if method == "dense" or d == 0 or (method == "auto" and not _may_gain(n, m, d, dv, budget)):
        return dense.solve(problem, budget.without_tail(), wants_lse, workers, progress)

    def solve_entry(number: int) -> tuple[Array, Array] | None:
        return _attend_entry(problem, number, method, budget, wants_lse, team)

    rows = batch * int(n if problem.diagonal >= m - 1 else causal.visits(n))
    with threads.progress_bar(rows, progress, delay=0.1) as bar:
        team = Team(workers, bar)
        results = team.map(solve_entry, range(batch))
        team.advance(rows)
    if batch == 1 and results[0]:
        return results[0][0][None], results[0][1][None]

    left = [number for number, result in enumerate(results) if result is None]
    if left:
        remainder = problem._replace(which=problem.which[left])
        rest = dense.solve(remainder, budget.without_tail(), wants_lse, workers, progress)
        if len(left) == batch:
            return rest
        for number, *result in zip(left, *rest, strict=True):
            results[number] = result
    outputs, lses = zip(*results, strict=True)
    return np.stack(outputs), np.stack(lses)


def _may_gain(n: int, m: int, d: int, dv: int, budget: Budget) -> bool:
    """Whether the dense method would take long enough for another to be worth a try."""
    least = _TREE_SECONDS + (n + m) * (min(d, _MOST_TRIMMED_AXES) + dv + 2) * _ENTRY_SECONDS
    if d > _MOST_TRIMMED_AXES:
        least = 5 * least + (n + m) * d * d * _BASIS_SECONDS
    return n * m * dense.pair_seconds(d, dv, budget) > 2 * least


def _attend_entry(
    problem: AttentionProblem, number: int, method: str, budget: Budget, wants_lse: bool, team: Team
) -> tuple[Array, Array] | None:
    """One batch entry, or None if it is better left to the dense method."""
    q, k, v, bias = problem.entry(number)
    scale, (n, d), (m, dv) = problem.scale, q.shape, v.shape
    row_terms: Array | float = 0.0
    if d > 1 and bias.max() > -np.inf:
        most_axes = 1 if method == "prefix" else min(d - 1, AXES)
        allowance = DROPPED_AXES * budget.weights / max(abs(scale), 1e-300)
        if reduced := basis.reduce(q, k, bias > -np.inf, most_axes, allowance):
            q, k, row_terms = reduced.queries, reduced.keys, scale * reduced.row_terms
            budget = budget._replace(weights=budget.weights - abs(scale) * reduced.error)
        elif method == "prefix":
            raise ValueError(
                f"method is 'prefix', but the scores of q and k, with d = {d}, don't have rank "
                "one to within eps; use 'halfspace' or 'auto'"
            )
    d = q.shape[1]
    if method == "auto" and d > _MOST_TRIMMED_AXES:
        return None
    if scale < 0:
        q, scale = np.negative(q, dtype=float), -scale
    scores = Scores(np.full(d, scale), is_gaussian=False, skips_own=False)

    def block(rows: slice, keys: slice, is_causal: bool, wants_lse: bool) -> tuple[Array, Array]:
        arrays = q[rows], k[keys], v[keys], bias[keys]
        n, m = len(arrays[0]), len(arrays[1])
        if not is_causal and (method != "auto" or _may_gain(n, m, d, dv, budget)):
            walk = prefix.solve if method == "prefix" else tree.solve
            return sums.evaluate(walk, *arrays, scores, budget, wants_lse, team)
        alone: dict[str, Any] = dict(zip(problem._fields, (x[None] for x in arrays), strict=False))
        part = problem._replace(
            **alone, which=_ONLY_ENTRY, scale=scale, diagonal=0 if is_causal else m
        )
        output, lse = dense.solve(part, budget, wants_lse, 1, False)
        team.advance(n)
        return output[0], lse[0]

    if problem.diagonal >= m - 1:
        output, lse = block(slice(0, n), slice(0, m), False, wants_lse)
    else:
        output, lse = causal.solve(n, m, dv, problem.diagonal, block, team)
    return output, lse + row_terms if wants_lse else lse[:0]


def gaussian(
    problem: GaussianProblem, wants_lse: bool, workers: int, progress: bool
) -> tuple[Array, Array]:
    """The outputs (n, dv) and, if wanted, the logarithms of the sums (n,), both in float64."""

    def walk(total: sums.Sum, queries: Array, keys: Array) -> None:
        tree.solve(total, convolution.solve(total, queries, keys), keys)

    scores = Scores(problem.gain, is_gaussian=True, skips_own=problem.leave_one_out)
    # Values are scaled before they are summed, so only eps can call for double precision.
    budget = Budget.split(problem.eps, np.dtype(np.float32))
    with threads.progress_bar(len(problem.queries), progress, delay=0.1) as bar:
        wants_lse |= problem.leave_one_out
        return sums.evaluate(walk, *problem[:4], scores, budget, wants_lse, Team(workers, bar))
