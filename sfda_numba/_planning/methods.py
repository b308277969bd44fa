"""Whether another method can beat the dense one, and the way through a low rank."""

from collections.abc import Callable

import numpy as np

from .._budget import DROPPED_AXES, Budget
from .._problems import Array, AttentionProblem, GaussianProblem
from . import basis, columns
from .costs import Costs
from .splines import AXES

#: Up to this many axes, trimming can pay even without moments.
MOST_TRIMMED_AXES = 8
# Whether it does is judged on so many queries and keys, by the share of their pairs that matter.
_QUERIES, _KEYS, _SPARSE = 16, 256, 0.02


def may_gain(n: int, m: int, d: int, dv: int, budget: Budget, costs: Costs) -> bool:
    """Whether the dense method would take long enough for another to be worth a try."""
    least = costs.tree + (n + m) * (min(d, MOST_TRIMMED_AXES) + dv + 2) * costs.tree_entry
    if d > MOST_TRIMMED_AXES:
        least = 5 * least + (n + m) * d * d * costs.basis
    return n * m * costs.pair_seconds(d, dv, budget) > 2 * least


def may_suit_tree(problem: AttentionProblem, number: int, budget: Budget) -> bool:
    """Whether samples of a batch entry, whose values may be bad, leave the tree a chance."""
    q, k, _, bias = problem.entry(number)
    if may_trim(problem, number, budget):
        return True
    kept = np.flatnonzero(bias > -np.inf)
    few = k[kept[:: -(-len(kept) // _KEYS)]] if len(kept) else k
    return basis.may_reduce(q, few, AXES, _allowance(problem, budget))


@np.errstate(all="ignore")
def may_trim(problem: AttentionProblem, number: int, budget: Budget) -> bool:
    """Whether the tree can gain on a batch entry's own axes."""
    q, k, _, bias = problem.entry(number)
    if not AXES < q.shape[1] <= MOST_TRIMMED_AXES:
        return len(q.T) <= AXES
    scores = problem.scale * basis.sample(q, _QUERIES) @ basis.sample(k, _KEYS).T
    return _is_sparse(scores + basis.sample(bias, _KEYS), budget)


@np.errstate(all="ignore")
def prefers_pairs(problem: GaussianProblem, budget: Budget, costs: Costs) -> bool:
    """Whether a Gaussian sum, whose values may be bad, is best left to the dense method."""
    (n, d), (m, dv) = problem.queries.shape, problem.values.shape
    if not (may := may_gain(n, m, d, dv, budget, costs)) or d <= AXES:
        return not may
    gaps = basis.sample(problem.queries, _QUERIES)[:, None] - basis.sample(problem.points, _KEYS)
    scores = (
        basis.sample(problem.bias, _KEYS) - np.einsum("ija,ija,a->ij", gaps, gaps, problem.gain) / 2
    )
    return not _is_sparse(scores, budget)


def _is_sparse(scores: Array, budget: Budget) -> bool:
    """Whether so few keys matter to a query that a box of queries could drop most."""
    gaps = scores.max(axis=1, keepdims=True) - scores
    return bool((gaps < -np.log(budget.weights)).mean() < _SPARSE)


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
