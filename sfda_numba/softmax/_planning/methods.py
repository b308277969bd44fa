"""Whether another method can beat the dense one, judged from shapes and from samples."""

import numpy as np

from .._budget import DROPPED_AXES, Budget
from .._problem import SoftmaxProblem
from . import basis, columns
from .cells import Planner
from .costs import Costs
from .forecast import pruning_pays
from .grids import LEAST_COUPLING
from .splines import AXES

# Up to this many axes, pruning dot products can pay even without moments.
_MOST_PRUNED_AXES = 8
# Beyond those, the tree takes this many times its least time: at a rank of up to 2, and above.
_WIDE_FACTORS = 1.5, 4
# The dense method must take this many times the tree's least time, as it uses threads better.
_MARGIN = 1.75
# From this many seconds, a sum has cells that gain from moments, whatever its scale.
_LONG_SUM = 0.07
# Where scores vary by this much, enough keys are pruned.
_SHARP_COUPLING = 400
# The rows that stand for all, in judging the size of a grid.
_SAMPLE = 1024


def may_gain(
    n: int, m: int, d: int, dv: int, budget: Budget, costs: Costs, sharers: int = 1, rank: int = 1
) -> bool:
    """Whether the dense method would take long enough for another to be worth a try.

    The tree's fixed cost is divided among `sharers` sums of this shape. Wide ones are taken to
    have this `rank`.
    """
    entries = (n + m) * (min(d, _MOST_PRUNED_AXES) + dv + 2)
    least = costs.tree / sharers + entries * costs.tree_entry
    if 2 < d <= AXES:  # grids grow, and less is pruned
        least *= 2 * (d - 2)
    if d > _MOST_PRUNED_AXES:
        least = _WIDE_FACTORS[rank > 2] * least + (n + m) * d * d * costs.basis
    return n * m * costs.pair_seconds(d, dv, budget) > _MARGIN * least


def is_dense(
    method: str, n: int, m: int, d: int, dv: int, budget: Budget, costs: Costs, sharers: int = 1
) -> bool:
    """Whether the caller's method and the shape alone settle on the dense method."""
    if method == "dense" or d == 0:
        return True
    return method == "auto" and not may_gain(n, m, d, dv, budget, costs, sharers)


def takes_prefix(problem: SoftmaxProblem, method: str, costs: Costs) -> bool:
    """Whether a sum that isn't dense goes to the prefix method."""
    if method != "auto":
        return method == "prefix"
    _, _, _, d, dv = problem.shape
    if d > 1 or dv >= costs.prefix_columns or problem.gradient_moments:
        return False
    return not problem.bias.any() or not problem.bias[problem.bias > -np.inf].any()


def may_any_gain(problem: SoftmaxProblem, costs: Costs, is_backward: bool) -> bool:
    """Whether samples of any batch entry promise pruning or a low rank. They may be unchecked."""
    budget = Budget.split(problem.eps, problem.dtype)
    return any(
        may_prune(problem, number, budget, costs)
        or _reduction_pays(problem, number, budget, costs, is_backward)
        for number in range(len(problem.which))
    )


def may_prune(problem: SoftmaxProblem, number: int, budget: Budget, costs: Costs) -> bool:
    """Whether the tree can gain on a batch entry's own axes."""
    d = problem.q.shape[2]
    if d < AXES or (d == AXES and _tree_pays(problem, number, budget, costs)):
        return True
    if d > _MOST_PRUNED_AXES and not problem.score.is_gaussian:
        return False
    q, k, _, bias = problem.entry(number)
    return pruning_pays(q, k, bias, problem.score, budget.tail, costs)


@np.errstate(all="ignore")
def _tree_pays(problem: SoftmaxProblem, number: int, budget: Budget, costs: Costs) -> bool:
    """Whether it is likely to beat the dense method, on the most axes that moments take."""
    (_, n, m, d, dv), (q, k, _, _) = problem.shape, problem.entry(number)
    seconds = n * m * costs.pair_seconds(d, dv, budget)
    if problem.score.is_gaussian or seconds > _LONG_SUM:
        return True
    q_half, k_half = (np.ptp(basis.sample(x, _SAMPLE), axis=0) / 2 for x in (q, k))
    coupling = np.maximum(abs(problem.score.scale) * q_half * k_half, LEAST_COUPLING)
    chosen = Planner.of(problem, budget, costs).grids(coupling.tolist(), n, m)
    return bool(chosen.seconds(n + m) < seconds if chosen else coupling.sum() > _SHARP_COUPLING)


def _reduction_pays(
    problem: SoftmaxProblem, number: int, budget: Budget, costs: Costs, is_backward: bool
) -> bool:
    if problem.score.is_gaussian:
        return False
    q, k, _, bias = problem.entry(number)
    is_kept = bias > -np.inf
    k = k if is_kept.all() or not is_kept.any() else k[is_kept]
    _, n, m, d, dv = problem.shape
    rank = max(basis.sampled_rank(q, k, _allowance(problem, budget)), 1)
    if rank > min(d - 1, AXES) or not may_gain(n, m, d, dv, budget, costs, rank=rank):
        return False
    return not is_backward or columns.beats_backward_kernel(problem, rank, budget, costs)


def low_rank(
    problem: SoftmaxProblem, number: int, method: str, budget: Budget
) -> basis.Reduction | None:
    """One batch entry on fewer axes, if the budget allows that. The prefix method needs it to."""
    q, k, _, bias = problem.entry(number)
    d = q.shape[1]
    if problem.score.is_gaussian or d == 1 or not bias.max() > -np.inf:
        return None
    most_axes = 1 if method == "prefix" else min(d - 1, AXES)
    reduced = basis.reduce(q, k, bias > -np.inf, most_axes, _allowance(problem, budget))
    if method == "prefix" and not reduced:
        raise ValueError(
            f"method is 'prefix', but the scores of q and k, with d = {d}, don't have rank "
            "one to within eps; use 'halfspace' or 'auto'"
        )
    return reduced


def _allowance(problem: SoftmaxProblem, budget: Budget) -> float:
    """The error that dropped axes may put into a product of a query and a key."""
    return DROPPED_AXES * budget.weights / max(abs(problem.score.scale), 1e-300)
