"""Choosing a method for softmax attention, and putting a problem in the form that it takes."""

from typing import Any

import numpy as np

from ..._core.blas import serial_blas_for
from ..._core.problems import ONLY_ENTRY, Array, AttentionProblem, Probes
from ..._core.progress import progress_bar
from ...softmax._budget import Budget
from ...softmax._planning import causal, methods
from ..runtime.fork_join import ForkJoinPool
from . import dense, prefix, sums, tree
from .boxes import Scores
from .costs import COSTS
from .merging import merge

_DOUBLE = np.dtype(float)


def attend_unchecked(
    problem: AttentionProblem, method: str, wants_lse: bool, workers: int, progress: bool
) -> tuple[Array, Array] | None:
    """The results in the problem's dtype, if it suits the dense method and its values are plain."""
    if not _is_dense(problem, method):
        return None
    return dense.try_attention(problem, dense.Request(problem.dtype, wants_lse, workers, progress))


def gradients_unchecked(
    problem: AttentionProblem,
    method: str,
    cotangents: tuple[Array, Array],
    wants_bias: bool,
    workers: int,
    progress: bool,
) -> tuple[Array, Array, Array, Array] | None:
    """Likewise, each entry's gradients of q, k, v and the bias."""
    if not _is_dense(problem, method):
        return None
    return dense.try_gradients(problem, *cotangents, wants_bias, workers, progress)


def _is_dense(problem: AttentionProblem, method: str) -> bool:
    """Whether the dense method would take all entries, and so read every value."""
    batch, (_, n, d), (_, m, dv) = len(problem.which), problem.q.shape, problem.v.shape
    if not (batch and n and m) or n + problem.diagonal < m:
        return False
    if method != "auto":
        return method == "dense"
    budget = Budget.split(problem.eps, problem.dtype)
    if not methods.may_gain(n, m, d, dv, budget, COSTS):
        return True
    return not any(methods.may_suit_tree(problem, number, budget) for number in range(batch))


def attend(
    problem: AttentionProblem, method: str, wants_lse: bool, workers: int, progress: bool
) -> tuple[Array, Array]:
    """The outputs (batch, n, dv) and, if wanted, `lse` (batch, n), both in float64.

    A problem with probes gets their columns too, and must want `lse`.
    """
    batch, (_, n, d), (_, m, dv) = len(problem.which), problem.q.shape, problem.v.shape
    budget = Budget.split(problem.eps, problem.dtype, problem.probes.reach if problem.probes else 1)

    def by_pairs(entries: AttentionProblem) -> tuple[Array, Array]:
        request = dense.Request(_DOUBLE, wants_lse, workers, progress)
        return dense.attend(entries, budget.without_tail(), request)

    is_small = method == "auto" and not methods.may_gain(n, m, d, dv, budget, COSTS)
    if method == "dense" or d == 0 or is_small:
        return by_pairs(problem)

    def solve_entry(number: int) -> tuple[Array, Array] | None:
        return _attend_entry(problem, number, method, budget, wants_lse, pool)

    rows = batch * int(n if problem.diagonal >= m - 1 else causal.visits(n, COSTS))
    # The low-rank searches of several entries overlap, so BLAS is limited once for them all.
    limit = serial_blas_for((batch - 1) * (n + m) * d)
    with progress_bar(rows, progress, delay=0.1) as advance, limit:
        pool = ForkJoinPool(workers, advance)
        results = pool.map(solve_entry, range(batch))
        pool.advance(rows)
    if batch == 1 and results[0]:
        return results[0][0][None], results[0][1][None]

    left = [number for number, result in enumerate(results) if result is None]
    if left:
        remainder = problem._replace(which=problem.which[left], probes=_part(problem.probes, left))
        rest = by_pairs(remainder)
        if len(left) == batch:
            return rest
        for number, *result in zip(left, *rest, strict=True):
            results[number] = result
    outputs, lses = zip(*results, strict=True)
    return np.stack(outputs), np.stack(lses)


def _part(probes: Probes | None, index: Any) -> Probes | None:
    return probes and probes._replace(vectors=probes.vectors[index])


def _attend_entry(
    problem: AttentionProblem,
    number: int,
    method: str,
    budget: Budget,
    wants_lse: bool,
    pool: ForkJoinPool,
) -> tuple[Array, Array] | None:
    """One batch entry, or None if it is better left to the dense method."""

    def solve(
        arrays: tuple[Array, Array, Array, Array], budget: Budget, probes: Probes | None = None
    ) -> tuple[Array, Array]:
        return _attend_arrays(problem, arrays, probes, method, budget, wants_lse, pool)

    if reduced := methods.low_rank(problem, number, method, budget):
        return methods.attend_reduced(problem, number, reduced, method, budget, COSTS, solve)
    if method == "auto" and not methods.may_trim(problem, number, budget):
        return None
    return solve(problem.entry(number), budget, _part(problem.probes, number))


def _attend_arrays(
    problem: AttentionProblem,
    arrays: tuple[Array, Array, Array, Array],
    probes: Probes | None,
    method: str,
    budget: Budget,
    wants_lse: bool,
    pool: ForkJoinPool,
) -> tuple[Array, Array]:
    """These queries, keys, values and bias, with the problem's scale and diagonal."""
    (q, k, v, bias), scale = arrays, problem.scale
    (n, d), (m, dv) = q.shape, v.shape
    if scale < 0:
        q, scale = np.negative(q, dtype=float), -scale
    scores = Scores(np.full(d, scale), is_gaussian=False, skips_own=False)

    def block(rows: slice, keys: slice, is_causal: bool, wants_lse: bool) -> tuple[Array, Array]:
        arrays, own = (q[rows], k[keys], v[keys], bias[keys]), _part(probes, rows)
        n, m = len(arrays[0]), len(arrays[1])
        if not is_causal and (method != "auto" or methods.may_gain(n, m, d, dv, budget, COSTS)):
            walk = prefix.solve if method == "prefix" else tree.solve
            vectors = own.vectors if own else None
            return sums.evaluate(walk, *arrays, vectors, scores, budget, wants_lse, pool)
        alone: dict[str, Any] = dict(zip(problem._fields, (x[None] for x in arrays), strict=False))
        alone |= {"which": ONLY_ENTRY, "scale": scale, "probes": _part(own, None)}
        part = problem._replace(**alone, diagonal=0 if is_causal else m)
        output, lse = dense.attend(part, budget, dense.Request(_DOUBLE, wants_lse, 1, False))
        pool.advance(n)
        return output[0], lse[0]

    if problem.diagonal >= m - 1:
        return block(slice(0, n), slice(0, m), False, wants_lse)
    output, lse = np.zeros((n, dv + 2 * d * bool(probes))), np.full(n, -np.inf)

    def add(part: causal.Block) -> None:
        rows, (means, logs) = part.queries, block(part.queries, part.keys, part.is_triangle, True)
        output[rows], lse[rows] = merge([output[rows], means], [lse[rows], logs], _DOUBLE, 1)

    causal.cover(n, m, problem.diagonal, COSTS, add, pool.map)
    return output, lse if wants_lse else lse[:0]
