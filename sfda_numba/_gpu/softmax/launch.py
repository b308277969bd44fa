"""Choosing a method for softmax attention, and putting a problem in the form that it takes."""

import math
from typing import Any

import cupy
import numpy as np

from ..._core.problems import Array, AttentionProblem, GaussianProblem
from ..._core.progress import Advance, progress_bar
from ..._cuda.softmax.rows import Results
from ...softmax._budget import Budget
from ...softmax._merging import merge
from ...softmax._planning import causal, methods
from ...softmax._planning.causal import Block
from ...softmax._planning.splines import AXES
from ..arrays import to_device
from . import convolution, costs, dense, prefix, sums, tree
from .lists import Lists


def attend_unchecked(
    arrays: dense.Arrays,
    batch: tuple[int, ...],
    scale: float,
    diagonal: int,
    eps: float,
    dtype: np.dtype[Any],
    method: str,
) -> dense.Results | None:
    """The results in this dtype, with no wait, if the shapes alone settle on the dense method."""
    entries, (n, d), (m, dv) = math.prod(batch), arrays.q.shape[-2:], arrays.v.shape[-2:]
    if entries and n and m and _is_dense(method, entries, n, m, d, dv, Budget.split(eps, dtype)):
        return dense.solve(arrays, batch, scale, diagonal, Budget.for_pairs(eps, dtype), dtype)
    return None


def _is_dense(method: str, batch: int, n: int, m: int, d: int, dv: int, budget: Budget) -> bool:
    if method != "auto" or d == 0:
        return method == "dense" or d == 0
    # The entries of a batch share the tree's launches, but not those of the search for a low rank.
    shared = costs.COSTS._replace(tree=costs.COSTS.tree / batch)
    return not methods.may_gain(n, m, d, dv, budget, shared)


def attend(problem: AttentionProblem, method: str, progress: bool) -> tuple[Array, Array]:
    """The outputs (batch, n, dv) and `lse` (batch, n), in float64, and any probes' columns."""
    batch, (_, n, d), (_, m, dv) = len(problem.which), problem.q.shape, problem.v.shape
    budget = Budget.split(problem.eps, problem.dtype, problem.probes.reach if problem.probes else 1)
    if _is_dense(method, batch, n, m, d, dv, budget):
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
    whole = Block(slice(0, n), slice(0, m), False, 1)
    if method == "dense":
        return _attend_densely(problem, _dense_arrays(problem), whole, budget.without_tail())
    packed = sums.of_attention(problem, budget, advance)
    entries = np.arange(len(packed.sets))
    query_rows = cupy.arange(len(packed.total.points.queries))

    def add(total: sums.Sum, blocks: list[Block]) -> Results:
        """These blocks of every entry."""
        if blocks[0].is_triangle:
            arrays = _dense_arrays(problem)
            for block in blocks:
                output, lse = _attend_densely(problem, arrays, block, budget)
                packed.insert(total.results, block.queries, output, lse)
                advance(lse.size)
            return total.results
        ranges = [(x.queries.start, x.queries.stop, x.keys.start, x.keys.stop) for x in blocks]
        first, last, start, stop = np.tile(np.array(ranges).T, len(entries))
        queries = Lists(query_rows, n * entries.repeat(len(blocks)) + first, last - first)
        keys = total.unmasked(m * packed.sets.repeat(len(blocks)) + start, stop - start)
        (prefix.solve if method == "prefix" else tree.solve)(total, queries, keys, budget.tail)
        return total.results

    blocks = [whole]
    if diagonal < m - 1:
        blocks = []
        causal.cover(n, m, diagonal, costs.COSTS, blocks.append, lambda f, x: list(map(f, x)))
    first, *others = ([x for x in blocks if x.layer == y] for y in {x.layer for x in blocks})
    results = add(packed.total, first)
    for layer in others:
        part = add(packed.total.afresh(), layer)
        results = Results(*merge([results.output, part.output], [results.lse, part.lse]))
    return packed.unpack(results)


def _dense_arrays(problem: AttentionProblem) -> dense.Arrays:
    """With a matrix for each batch entry, or one for them all."""
    given = problem.q, problem.k, problem.v, problem.bias
    q, k, v, bias = (
        x if len(x) == 1 else sums.chosen(x, which)
        for x, which in zip(given, problem.which.T, strict=True)
    )
    return dense.Arrays(q, k, v, bias, probes=problem.probes.vectors if problem.probes else None)


def _attend_densely(
    problem: AttentionProblem, arrays: dense.Arrays, block: Block, budget: Budget
) -> tuple[Array, Array]:
    """One block of every entry."""
    (q, k, v, bias, _, probes), rows, keys = arrays, block.queries, block.keys
    bias, probes = (x if x is None else x[:, some] for x, some in [(bias, keys), (probes, rows)])
    part = dense.Arrays(q[:, rows], k[:, keys], v[:, keys], bias, probes=probes)
    shape, diagonal = (
        (len(problem.which), part.q.shape[1]),
        problem.diagonal + rows.start - keys.start,
    )
    output, lse, _ = dense.solve(part, shape[:1], problem.scale, diagonal, budget, np.dtype(float))
    return output.reshape(*shape, output.shape[1]), lse.reshape(shape)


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
