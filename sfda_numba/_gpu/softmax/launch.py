"""Choosing a method for softmax attention, and putting a problem in the form that it takes."""

import cupy
import numpy as np

from ..._arrays import to_device
from ..._budget import Budget
from ..._cuda.softmax.rows import Results
from ..._merging import merge
from ..._planning import causal, methods
from ..._planning.causal import Block
from ..._planning.splines import AXES
from ..._problems import Array, AttentionProblem, GaussianProblem
from ..._progress import Advance, progress_bar
from . import convolution, costs, dense, prefix, sums, tree
from .lists import Lists


def attend(problem: AttentionProblem, method: str, progress: bool) -> tuple[Array, Array]:
    """The outputs (batch, n, dv) and `lse` (batch, n), in float64, and any probes' columns."""
    batch, (_, n, d), (_, m, dv) = len(problem.which), problem.q.shape, problem.v.shape
    budget = Budget.split(problem.eps, problem.dtype, problem.probes.reach if problem.probes else 1)
    # The entries of a batch share the tree's launches, but not those of the search for a low rank.
    shared = costs.COSTS._replace(tree=costs.COSTS.tree / batch)
    if d == 0 or (method == "auto" and not methods.may_gain(n, m, d, dv, budget, shared)):
        method = "dense"
    is_worth_it = (batch == 1 or d > AXES) and methods.may_gain(n, m, d, dv, budget, costs.COSTS)
    is_searched = method == "prefix" or is_worth_it
    searched = range(batch if is_searched and method != "dense" else 0)
    otherwise = "dense" if method == "auto" and d > methods.MOST_TRIMMED_AXES else method

    rows = batch * int(n if problem.diagonal >= m - 1 else causal.visits(n, costs.COSTS))
    with progress_bar(rows, progress, delay=0.1) as advance:
        tried = ((x, _attend_reduced(problem, x, method, budget, advance)) for x in searched)
        found = {number: result for number, result in tried if result}
        if not found:
            results = _attend_together(problem, otherwise, budget, advance)
        else:
            if left := sorted(set(searched) - found.keys()):
                rest = _attend_together(_entries(problem, left), otherwise, budget, advance)
                found |= zip(left, zip(*rest, strict=True), strict=True)
            outputs, lses = zip(*(found[number] for number in searched), strict=True)
            results = cupy.stack(outputs), cupy.stack(lses)
        advance(rows)
    return results


def _entries(problem: AttentionProblem, numbers: list[int]) -> AttentionProblem:
    probes = problem.probes
    probes = probes and probes._replace(vectors=probes.vectors[to_device(np.array(numbers))])
    return problem._replace(which=problem.which[numbers], probes=probes)


def _attend_reduced(
    problem: AttentionProblem, number: int, method: str, budget: Budget, advance: Advance
) -> tuple[Array, Array] | None:
    """One batch entry, if it has a low rank and that pays."""

    def solve(arrays: tuple[Array, Array, Array, Array], budget: Budget) -> tuple[Array, Array]:
        q, k, v, bias = (x[None] for x in arrays)
        alone = problem._replace(q=q, k=k, v=v, bias=bias, which=np.zeros((1, 4), int), probes=None)
        output, lse = _attend_together(alone, method, budget, advance)
        return output[0], lse[0]

    reduced = methods.low_rank(problem, number, method, budget)
    if not reduced:
        return None
    return methods.attend_reduced(problem, number, reduced, method, budget, costs.COSTS, solve)


def _attend_together(
    problem: AttentionProblem, method: str, budget: Budget, advance: Advance
) -> tuple[Array, Array]:
    """All the entries in the same launches."""
    n, m, diagonal = problem.q.shape[1], problem.k.shape[1], problem.diagonal
    budget = budget.without_tail() if method == "dense" else budget
    packed = sums.of_attention(problem, budget, advance)
    entries = np.arange(len(packed.sets))
    query_rows, key_rows = (cupy.arange(len(x)) for x in packed.total.points[:2])

    def add(total: sums.Sum, blocks: list[Block]) -> Results:
        """These blocks of every entry."""
        ranges = [(x.queries.start, x.queries.stop, x.keys.start, x.keys.stop) for x in blocks]
        first, last, start, stop = np.tile(np.array(ranges).T, len(entries))
        queries = Lists(query_rows, n * entries.repeat(len(blocks)) + first, last - first)
        keys = Lists(key_rows, m * packed.sets.repeat(len(blocks)) + start, stop - start)
        if method == "dense" or blocks[0].is_triangle:
            dense.solve(total, queries, keys, diagonal + first - start)
        else:
            walk = prefix.solve if method == "prefix" else tree.solve
            walk(total, queries, total.unmasked(keys.starts, keys.counts), budget.tail)
        return total.results

    blocks = [Block(slice(0, n), slice(0, m), False, 1)]
    if method != "dense" and diagonal < m - 1:
        blocks = []
        causal.cover(n, m, diagonal, costs.COSTS, blocks.append, lambda f, x: list(map(f, x)))
    first, *others = ([x for x in blocks if x.layer == y] for y in {x.layer for x in blocks})
    results = add(packed.total, first)
    for layer in others:
        part = add(packed.total.afresh(), layer)
        results = Results(*merge([results.output, part.output], [results.lse, part.lse]))
    return packed.unpack(results)


def gaussian(problem: GaussianProblem, progress: bool) -> tuple[Array, Array]:
    """The outputs (n, dv) and the logarithms of the sums (n,), both in float64."""
    n, m, budget = len(problem.queries), len(problem.points), Budget.for_gaussians(problem.eps)
    with progress_bar(n, progress, delay=0.1) as advance:
        packed = sums.of_gaussian(problem, budget, advance)
        total, queries = packed.total, Lists.end_to_end(cupy.arange(n), np.array([n]))
        keys = total.unmasked(np.array([0]), np.array([m]))
        tree.solve(total, convolution.solve(total, queries, keys), keys, budget.tail)
    output, lse = packed.unpack(total.results)
    return output[0], lse[0]
