"""The softmax driver's `Steps` on the GPU. Batch entries and blocks are the roots of one tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from ..._core.progress import Advance
from ...softmax._budget import Budget
from ...softmax._driver import Call
from ...softmax._merging import merge as merge
from ...softmax._planning.causal import Block
from ...softmax._problem import Results, SoftmaxProblem
from . import convolution, dense, prefix, tree
from .context import BatchContext
from .lists import Lists
from .packing import PreparedKeys, chosen

SHARES_LAUNCHES = True
TREE_TAKES_MASK = False


@dataclass
class SerialPool:
    """Launches don't wait, so one thread keeps the device busy."""

    advance: Advance

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return [function(item) for item in items]


def new_pool(workers: int, advance: Advance) -> SerialPool:
    return SerialPool(advance)


def solve_dense(
    problem: SoftmaxProblem, budget: Budget, wants_lse: bool, workers: int, progress: bool
) -> Results:
    (batch, n, _, _, _), moments = problem.shape, problem.gradient_moments
    given = problem.q, problem.k, problem.v, problem.bias
    q, k, v, bias = (
        x if len(x) == 1 else chosen(x, which)
        for x, which in zip(given, problem.which.T, strict=True)
    )
    arrays = dense.Arrays(q, k, v, bias, cotangents=moments.cotangents if moments else None)
    scale, double = problem.score.scale, np.dtype(float)
    found = dense.solve(arrays, (batch,), scale, problem.diagonal, budget, double)
    return found.output.reshape(batch, n, problem.columns), found.lse.reshape(batch, n)


def prepare_keys(problem: SoftmaxProblem, pool: SerialPool) -> PreparedKeys:
    return PreparedKeys.of(problem)


def solve_tree(
    problem: SoftmaxProblem,
    prepared: PreparedKeys,
    blocks: list[Block],
    call: Call,
    pool: SerialPool,
) -> Results:
    batch, n, m, _, dv = problem.shape
    context = BatchContext.of(problem, prepared, call)

    # There is a root for each block of each entry.
    ranges = [(x.queries.start, x.queries.stop, x.keys.start, x.keys.stop) for x in blocks]
    first, last, start, stop = np.tile(np.array(ranges).T, batch)
    entries = np.arange(batch).repeat(len(blocks))
    queries = Lists(cupy.arange(batch * n), n * entries + first, last - first)
    keys = prepared.unmasked(m * prepared.sets[entries] + start, stop - start)

    if call.method == "convolution":
        queries = convolution.solve(context, queries, keys)
    traverse = prefix.solve if call.method == "prefix" else tree.solve
    traverse(context, queries, keys, call.budget.tail)
    output = context.results.output.reshape(batch, n, problem.columns)
    output[..., :dv] *= prepared.units
    return output, context.results.lse.reshape(batch, n)
