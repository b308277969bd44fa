"""The steps of a softmax sum, for either score on any compiled backend.

1. Split `eps` into a budget. If nothing can beat the dense method, that is all.
2. Reduce the rank of each batch entry, where the budget allows it.
3. Cover a causal mask with blocks that need none, unless the backend's tree applies it.
4. Solve each block, densely or by a tree over its prepared keys.
5. Merge each block's results into its rows, by `lse`.

The choices are made here and in `_planning`. A backend brings its `Steps` and its `Costs`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from .._core.arrays import namespace, to_device
from .._core.backend import Execution
from .._core.blas import serial_blas_for
from .._core.problems import Array
from .._core.progress import Advance, progress_bar
from ._budget import Budget
from ._planning import basis, causal, columns, methods
from ._planning.causal import Block
from ._planning.costs import Costs
from ._planning.report import Choice, Plan, current_plan
from ._planning.splines import AXES
from ._problem import Results, SoftmaxProblem

_T = TypeVar("_T")
_Keys = TypeVar("_Keys")
_Pool = TypeVar("_Pool", bound="Pool")


class Pool(Protocol):
    """Runs tasks, which may start more, and takes their reports of finished queries."""

    advance: Advance

    def map(self, function: Callable[[_T], Any], items: Sequence[_T]) -> list[Any]: ...


class Steps(Protocol[_Keys, _Pool]):
    """What the driver needs from a backend. All results are in float64."""

    #: Whether batch entries and blocks are solved together, rather than each as a task of its own.
    SHARES_LAUNCHES: bool
    #: Whether `solve_tree` applies a causal mask itself, unless it takes the prefix method.
    TREE_TAKES_MASK: bool

    def new_pool(self, workers: int, advance: Advance) -> _Pool: ...

    def solve_dense(
        self, problem: SoftmaxProblem, budget: Budget, wants_lse: bool, workers: int, progress: bool
    ) -> Results:
        """Sum every pair."""

    def prepare_keys(self, problem: SoftmaxProblem, pool: _Pool) -> _Keys:
        """Do the work that depends on the keys, values and bias alone, and so serves any query."""

    def solve_tree(
        self,
        problem: SoftmaxProblem,
        prepared: _Keys,
        blocks: list[Block],
        call: "Call",
        pool: _Pool,
    ) -> Results:
        """Sum the pairs in these blocks. They have no query in common, and span the problem."""

    def merge(self, outputs: Sequence[Array], lses: Sequence[Array]) -> Results:
        """Combine results over disjoint sets of keys."""


class Call(NamedTuple):
    """What the steps of one call share."""

    #: One of `attention`'s, or "convolution": the halfspace method, after one Gauss transform.
    method: str
    budget: Budget
    wants_lse: bool
    steps: Steps[Any, Any]
    costs: Costs
    pool: Pool
    plan: Plan | None


def solve(
    problem: SoftmaxProblem,
    method: str,
    wants_lse: bool,
    how: Execution,
    steps: Steps[Any, Any],
    costs: Costs,
) -> Results:
    """The results of a checked problem that isn't empty. Gradient moments need `wants_lse`."""
    batch, n, m, d, dv = problem.shape
    budget, plan, workers, progress = Budget.of(problem), current_plan(), how.workers, how.progress
    method = "convolution" if problem.score.is_gaussian else method

    def solve_dense(entries: SoftmaxProblem) -> Results:
        if plan:
            plan.choices.append(Choice("dense", len(entries.which), d))
        return steps.solve_dense(entries, budget.without_tail(), wants_lse, workers, progress)

    groups = _launch_groups(list(range(batch)), steps)
    if methods.is_dense(method, n, m, d, dv, budget, costs, sharers=len(groups[0])):
        return solve_dense(problem)

    rows = batch * int(
        causal.visits(n, costs) if _needs_cover(problem, method, steps, costs) else n
    )
    # The rank reductions of several entries overlap, so BLAS is limited once for them all.
    limit = serial_blas_for((batch - 1) * (n + m) * d)
    with progress_bar(rows, progress, delay=0.1) as advance, limit:
        call = Call(method, budget, wants_lse, steps, costs, steps.new_pool(workers, advance), plan)
        solved = call.pool.map(lambda group: _solve_entries(problem, group, call), groups)
        advance(rows)

    parts = [part for group in solved for part in group]
    if left := sorted(set(range(batch)).difference(*(entries for entries, _ in parts))):
        parts.append((left, solve_dense(_select(problem, left))))
    return _in_batch_order(parts)


def _solve_entries(
    problem: SoftmaxProblem, entries: list[int], call: Call
) -> list[tuple[list[int], Results]]:
    """Those of the entries that aren't better left to the dense method, with their results."""
    parts, full_rank = [], []
    is_examined = _is_worth_examining(problem, call)
    for number in entries:
        if is_examined and (reduced := methods.low_rank(problem, number, call.method, call.budget)):
            if results := _solve_reduced(_select(problem, [number]), reduced, call):
                parts.append(([number], results))
        elif (
            call.method != "auto"
            or problem.q.shape[2] <= AXES
            or (is_examined and methods.may_prune(problem, number, call.budget, call.costs))
        ):
            full_rank.append(number)
    if full_rank:
        parts.append((full_rank, _solve_covered(_select(problem, full_rank), call)))
    return parts


def _is_worth_examining(problem: SoftmaxProblem, call: Call) -> bool:
    """Whether to sample each entry for a low rank, and for keys to prune.

    Entries can't share the launches for that, and one that is reduced leaves the others' tree.
    """
    if call.method == "prefix" or not call.steps.SHARES_LAUNCHES:
        return True
    batch, n, m, d, dv = problem.shape
    return (batch == 1 or d > AXES) and methods.may_gain(n, m, d, dv, call.budget, call.costs)


def _solve_reduced(entry: SoftmaxProblem, reduced: basis.Reduction, call: Call) -> Results | None:
    """One entry on fewer axes, or None if its gradient moments make the dense method faster."""
    (_, n, m, d, dv), (_, k, v, bias) = entry.shape, entry.entry(0)
    scale, moments = entry.score.scale, entry.gradient_moments
    budget = call.budget._replace(weights=call.budget.weights - abs(scale) * reduced.error)
    plain, call = entry._replace(gradient_moments=None), call._replace(budget=budget)

    def average(values: Array) -> Results:
        problem = plain.with_entry(reduced.queries, reduced.keys, values, bias)
        output, lse = _solve_covered(problem, call)
        return output[0], lse[0]

    if not moments:
        output, lse = average(v)
    elif call.method != "auto" or columns.beats_pairs(n, d, m, dv, budget, call.costs):
        output, lse = columns.gradient_moments(average, k, v, moments.cotangents[0])
    else:
        return None
    return output[None], (lse + scale * reduced.row_terms if call.wants_lse else lse)[None]


def _needs_cover(
    problem: SoftmaxProblem, method: str, steps: Steps[Any, Any], costs: Costs
) -> bool:
    """Whether a causal mask is cut into blocks. Small sums are, as most of those are then dense."""
    if not (problem.is_causal and steps.TREE_TAKES_MASK):
        return problem.is_causal
    _, n, m, d, dv = problem.shape
    is_small = methods.is_dense(method, n // 4, m // 4, d, dv, Budget.of(problem), costs)
    return is_small or methods.takes_prefix(problem, method, costs)


def _solve_covered(problem: SoftmaxProblem, call: Call) -> Results:
    """Solve the blocks that cover the problem's pairs, a layer at a time, and merge them."""
    batch, n, m, d, dv = problem.shape
    if call.plan:
        method = "halfspace" if call.method == "auto" else call.method
        method = "prefix" if methods.takes_prefix(problem, call.method, call.costs) else method
        call.plan.choices.append(Choice(method, batch, d))
    if not _needs_cover(problem, call.method, call.steps, call.costs):
        is_dense = methods.is_dense(call.method, n, m, d, dv, call.budget, call.costs, batch)
        return _solve_blocks(problem, [] if is_dense else [Block(slice(0, n), slice(0, m))], call)

    xp, merging = namespace(problem.q), call._replace(wants_lse=True)
    output, lse = xp.zeros((batch, n, problem.columns)), xp.full((batch, n), -np.inf)

    def add(task: _Task) -> None:
        rows, part = task.span.queries, problem.block(task.span.queries, task.span.keys)
        means, logs = _solve_blocks(part, task.blocks, merging)
        if not task.span.is_triangle:  # triangles come first, and have nothing to merge with
            means, logs = call.steps.merge([output[:, rows], means], [lse[:, rows], logs])
        output[:, rows], lse[:, rows] = means, logs

    for layer in causal.cover(n, m, problem.diagonal, call.costs):
        call.pool.map(add, _tasks(problem, layer, call))
    return output, lse if call.wants_lse else lse[:, :0]


class _Task(NamedTuple):
    #: The least block that holds all its pairs.
    span: Block
    #: The tree's blocks, counted from the span's corner. With none, the span is summed densely.
    blocks: list[Block]


def _tasks(problem: SoftmaxProblem, layer: list[Block], call: Call) -> list[_Task]:
    """Choose a method for each block of a layer, and group those that can share their launches."""
    batch, _, _, d, dv = problem.shape
    sharers = batch * len(layer) if call.steps.SHARES_LAUNCHES else 1
    dense, by_tree = [], []
    for block in layer:
        if block.is_triangle or methods.is_dense(
            call.method, *block.shape, d, dv, call.budget, call.costs, sharers
        ):
            dense.append(_Task(block, []))
        else:
            by_tree.append(block)
    return [_Task(*causal.enclose(x)) for x in _launch_groups(by_tree, call.steps)] + dense


def _solve_blocks(problem: SoftmaxProblem, blocks: list[Block], call: Call) -> Results:
    """Sum these blocks by a tree, or with none, the whole problem densely."""
    steps, pool = call.steps, call.pool
    if blocks:
        return steps.solve_tree(problem, steps.prepare_keys(problem, pool), blocks, call, pool)
    results = steps.solve_dense(problem, call.budget, call.wants_lse, workers=1, progress=False)
    pool.advance(len(problem.which) * problem.q.shape[1])
    return results


def _launch_groups(items: list[_T], steps: Steps[Any, Any]) -> list[list[_T]]:
    """The items in one group, or each in its own."""
    return [items] if items and steps.SHARES_LAUNCHES else [[item] for item in items]


def _select(problem: SoftmaxProblem, entries: list[int]) -> SoftmaxProblem:
    """A problem with only these batch entries."""
    if len(entries) == len(problem.which):
        return problem
    index: Any
    if len(entries) == 1:  # views suffice, and they leave the other entries' matrices behind
        problem, index = problem.with_entry(*problem.entry(entries[0])), np.s_[entries[0], None]
    else:
        problem, index = problem._replace(which=problem.which[entries]), np.array(entries)
    moments = problem.gradient_moments
    index = to_device(index, namespace(problem.q))
    return problem._replace(gradient_moments=moments and moments.select(index))


def _in_batch_order(parts: list[tuple[list[int], Results]]) -> Results:
    if len(parts) == 1:
        return parts[0][1]
    found = {
        number: (output[row], lse[row])
        for entries, (output, lse) in parts
        for row, number in enumerate(entries)
    }
    outputs, lses = zip(*(found[number] for number in sorted(found)), strict=True)
    return np.stack(outputs), np.stack(lses)
