"""The softmax driver's `Steps` on the CPU. Each block of each batch entry is a task of its own."""

from collections.abc import Sequence

import numpy as np

from ..._core.problems import Array
from ...softmax._driver import Call
from ...softmax._planning import methods
from ...softmax._planning.causal import Block
from ...softmax._problem import Results, SoftmaxProblem
from ..runtime.fork_join import ForkJoinPool
from . import convolution, dense, merging, prefix, tree
from .context import TreeContext
from .packing import PreparedKeys, query_rows

SHARES_LAUNCHES = False
TREE_TAKES_MASK = True

new_pool = ForkJoinPool
solve_dense = dense.attend
prepare_keys = PreparedKeys.of


def solve_tree(
    problem: SoftmaxProblem,
    prepared: PreparedKeys,
    blocks: list[Block],
    call: Call,
    pool: ForkJoinPool,
) -> Results:
    """There is one block, which is the whole problem."""
    _, n, _, _, dv = problem.shape
    keys, q, scale = prepared.keys, problem.entry(0)[0], problem.score.scale
    if not keys.size:
        return np.zeros((1, n, problem.columns)), np.full((1, n * call.wants_lse), -np.inf)
    if methods.takes_prefix(problem, call.method, call.costs) and not problem.gradient_moments:
        output, lse = prefix.solve(q[:, 0], scale, prepared, call.budget, call.wants_lse, dv, pool)
        if call.plan:
            call.plan.add_cell("prefix", n)
    else:
        # Cells need gains that aren't negative, so the sign of the scale goes into the queries.
        queries = query_rows(np.negative(q, dtype=float) if scale < 0 else q, pool)
        context = TreeContext.of(problem, prepared, call, pool)
        if call.method == "convolution":
            queries = convolution.solve(context, queries, keys)
        elif call.method == "auto":
            queries = convolution.solve_on_spheres(context, queries, keys)
        tree.solve(context, queries, keys)
        output, lse, _ = context.results
    if prepared.units is not None:
        with np.errstate(over="ignore"):
            output[:, :dv] *= prepared.units
    return output[None], lse[None]


def merge(outputs: Sequence[Array], lses: Sequence[Array]) -> Results:
    return merging.merge(outputs, lses, np.dtype(float), workers=1)
