"""Whether another method can beat the dense one, and the way through a low rank."""

from collections.abc import Callable

import numpy as np

from ..._core.problems import Array, AttentionProblem, GaussianProblem
from .._budget import DROPPED_AXES, Budget
from . import basis, columns
from .costs import Costs
from .forecast import trimming_pays
from .splines import AXES

#: Up to this many axes, trimming can pay even without moments.
MOST_TRIMMED_AXES = 8


def may_gain(n: int, m: int, d: int, dv: int, budget: Budget, costs: Costs) -> bool:
    """Whether the dense method would take long enough for another to be worth a try."""
    least = costs.tree + (n + m) * (min(d, MOST_TRIMMED_AXES) + dv + 2) * costs.tree_entry
    if 2 < d <= AXES:  # grids grow, and less is trimmed
        least *= 2 * (d - 2)
    if d > MOST_TRIMMED_AXES:
        least = 5 * least + (n + m) * d * d * costs.basis
    return n * m * costs.pair_seconds(d, dv, budget) > 2 * least


def may_suit_tree(problem: AttentionProblem, number: int, budget: Budget) -> bool:
    """Whether samples of a batch entry, whose values may be bad, leave the tree a chance."""
    q, k, _, bias = problem.entry(number)
    if may_trim(problem, number, budget):
        return True
    is_kept = bias > -np.inf
    k = k if is_kept.all() or not is_kept.any() else k[is_kept]
    return basis.may_reduce(q, k, AXES, _allowance(problem, budget))


def may_trim(problem: AttentionProblem, number: int, budget: Budget) -> bool:
    """Whether the tree can gain on a batch entry's own axes."""
    q, k, _, bias = problem.entry(number)
    d: int = q.shape[1]
    if not AXES < d <= MOST_TRIMMED_AXES:
        return d <= AXES
    return trimming_pays(q, k, bias, np.full(d, problem.scale), False, budget.tail)


def prefers_pairs(problem: GaussianProblem, costs: Costs) -> bool:
    """Whether a Gaussian sum, whose values may be bad, is best left to the dense method."""
    queries, points, values, bias, gain, _, eps, dtype, _ = problem
    (n, d), (m, dv), budget = queries.shape, values.shape, Budget.split(eps, dtype)
    if not may_gain(n, m, d, dv, budget, costs):
        return True
    return d > AXES and not trimming_pays(queries, points, bias, gain, True, budget.tail)


def _allowance(problem: AttentionProblem, budget: Budget) -> float:
    return DROPPED_AXES * budget.weights / max(abs(problem.scale), 1e-300)


def low_rank(
    problem: AttentionProblem, number: int, method: str, budget: Budget
) -> basis.Reduction | None:
    """One batch entry on fewer axes, if the budget allows that. The prefix method needs it to."""
    q, k, _, bias = problem.entry(number)
    d = q.shape[1]
    if d == 1 or not bias.max() > -np.inf:
        return None
    most_axes = 1 if method == "prefix" else min(d - 1, AXES)
    reduced = basis.reduce(q, k, bias > -np.inf, most_axes, _allowance(problem, budget))
    if method == "prefix" and not reduced:
        raise ValueError(
            f"method is 'prefix', but the scores of q and k, with d = {d}, don't have rank "
            "one to within eps; use 'halfspace' or 'auto'"
        )
    return reduced


def attend_reduced(
    problem: AttentionProblem,
    number: int,
    reduced: basis.Reduction,
    method: str,
    budget: Budget,
    costs: Costs,
    solve: Callable[[tuple[Array, Array, Array, Array], Budget], tuple[Array, Array]],
) -> tuple[Array, Array] | None:
    """That entry's results, or None if its probes make the dense method faster.

    `solve` takes queries, keys, values and a bias. An `lse` that it leaves empty stays so.
    """
    q, k, v, bias = problem.entry(number)
    (n, d), (m, dv) = q.shape, v.shape
    budget = budget._replace(weights=budget.weights - abs(problem.scale) * reduced.error)

    def average(values: Array) -> tuple[Array, Array]:
        return solve((reduced.queries, reduced.keys, values, bias), budget)

    if not problem.probes:
        output, lse = average(v)
    elif method != "auto" or columns.beats_pairs(n, d, m, dv, budget, costs):
        output, lse = columns.probe(average, k, v, problem.probes.vectors[number])
    else:
        return None
    return output, lse + problem.scale * reduced.row_terms if len(lse) else lse
