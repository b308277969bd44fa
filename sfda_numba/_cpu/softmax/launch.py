"""Choosing a method for softmax attention, and putting a problem in the form that it takes."""

import numpy as np

from ..._budget import DROPPED_AXES, Budget
from ..._problems import Array, AttentionProblem, GaussianProblem
from .. import threads
from ..team import Team
from . import basis, causal, convolution, dense, prefix, sums, tree
from .cells import Scores
from .leaves import Results
from .splines import AXES

# Up to this many axes, trimming can pay even without moments.
_MOST_TRIMMED_AXES = 8
# What the tree costs at best: once, and for each coordinate and value of a query or key.
_TREE_SECONDS = 6e-4
_ENTRY_SECONDS = 1e-8
# Looking for a low rank costs about this, for each query or key and each pair of axes.
_BASIS_SECONDS = 3e-10


def attend(
    problem: AttentionProblem, method: str, wants_lse: bool, workers: int, progress: bool
) -> tuple[Array, Array]:
    """The outputs (batch, n, dv) and, if wanted, `lse` (batch, n), both in float64."""
    batch, (_, n, d), (_, m, dv) = len(problem.which), problem.q.shape, problem.v.shape
    budget = Budget.split(problem.eps, problem.dtype)
    if method == "dense" or d == 0 or (method == "auto" and not _may_gain(n, m, d, dv, budget)):
        return dense.solve(problem, budget, wants_lse, workers, progress)

    def solve_entry(number: int) -> tuple[Array, Array] | None:
        return _attend_entry(problem, number, method, budget, wants_lse, team)

    with threads.progress_bar(batch * n, progress, delay=0.1) as bar:
        team = Team(workers, bar)
        results = team.map(solve_entry, range(batch))
    if batch == 1 and results[0]:
        return results[0][0][None], results[0][1][None]

    left = [number for number, result in enumerate(results) if result is None]
    if left:
        rest = dense.solve(
            problem._replace(which=problem.which[left]), budget, wants_lse, workers, progress
        )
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
    scale, d, row_terms = problem.scale, q.shape[1], 0.0
    is_kept = bias > -np.inf
    most_axes = 1 if method == "prefix" else min(d - 1, AXES)
    if d > 1 and is_kept.any():
        allowance = DROPPED_AXES * budget.weights / max(abs(scale), 1e-300)
        reduced = basis.reduce(q, k if is_kept.all() else k[is_kept], most_axes, allowance)
        if reduced:
            q, row_terms, d = reduced.queries, scale * reduced.row_terms, reduced.queries.shape[1]
            k = np.zeros((len(k), d))
            k[is_kept] = reduced.keys
            budget = budget._replace(weights=budget.weights - abs(scale) * reduced.error)
        elif method == "prefix":
            raise ValueError(
                f"method is 'prefix', but the scores of q and k, with d = {d}, don't have rank "
                "one to within eps; use 'halfspace' or 'auto'"
            )
    if method == "auto" and d > _MOST_TRIMMED_AXES:
        return None
    scores = Scores(np.full(d, abs(scale)), is_gaussian=False, skips_own=False)
    signed = np.negative(q, dtype=float) if scale < 0 else q
    (n, _), (m, dv) = q.shape, v.shape

    def block(
        rows: slice, keys: slice, diagonal: int | None, wants_lse: bool
    ) -> tuple[Array, Array]:
        sizes = rows.stop - rows.start, keys.stop - keys.start
        if diagonal is None and (method != "auto" or _may_gain(*sizes, d, dv, budget)):
            arrays = signed[rows], k[keys], v[keys], bias[keys]
            return _sum(*arrays, scores, budget, wants_lse, method == "prefix", team)
        part = AttentionProblem(
            *(x[None] for x in (q[rows], k[keys], v[keys], bias[keys])),
            np.zeros((1, 4), np.intp),
            scale,
            sizes[1] if diagonal is None else diagonal,
            problem.eps,
            problem.dtype,
        )
        output, lse = dense.solve(part, budget, wants_lse, 1, False)
        return output[0], lse[0]

    if problem.diagonal >= m - 1:
        output, lse = block(slice(0, n), slice(0, m), None, wants_lse)
    else:
        output, lse = causal.solve(n, m, dv, problem.diagonal, block, team)
    return output, lse + row_terms if wants_lse else lse[:0]


def gaussian(
    problem: GaussianProblem, wants_lse: bool, workers: int, progress: bool
) -> tuple[Array, Array]:
    """The outputs (n, dv) and, if wanted, the logarithms of the sums (n,), both in float64."""
    scores = Scores(problem.gain, is_gaussian=True, skips_own=problem.leave_one_out)
    # Values are scaled before they are summed, so only eps can call for double precision.
    budget = Budget.split(problem.eps, np.dtype(np.float32))
    with threads.progress_bar(len(problem.queries), progress, delay=0.1) as bar:
        wants_lse |= problem.leave_one_out
        return _sum(*problem[:4], scores, budget, wants_lse, False, Team(workers, bar))


def _sum(
    q: Array,
    k: Array,
    v: Array,
    bias: Array,
    scores: Scores,
    budget: Budget,
    wants_lse: bool,
    by_prefix: bool,
    team: Team,
) -> tuple[Array, Array]:
    n, dv = len(q), v.shape[1]
    if bias.max(initial=-np.inf) == -np.inf:
        return np.zeros((n, dv)), np.full(n if wants_lse else 0, -np.inf)
    (values, exponents), keys, queries = team.together(
        lambda: sums.value_rows(v, bias),
        lambda: sums.key_columns(k, bias),
        lambda: sums.query_rows(q),
    )
    results = Results(np.empty((n, dv)), np.empty(n if wants_lse else 0))
    own_scores = (
        bias - (np.subtract(q, k, dtype=float) ** 2) @ scores.gain / 2
        if scores.skips_own
        else bias[:0]
    )
    total = sums.Sum(values, own_scores, scores, budget, results, team)
    if by_prefix:
        prefix.solve(total, queries, keys)
    else:
        if scores.is_gaussian:
            queries = convolution.solve(total, queries, keys)
        tree.descend(total, queries, keys, budget.tail)
    return np.ldexp(results.output, exponents) if exponents.any() else results.output, results.lse
