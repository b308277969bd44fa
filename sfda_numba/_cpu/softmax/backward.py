"""Cutting up a backward pass whose scores are too large for one origin.

The queries are split like a k-d tree, each cell with the keys that can matter to it. A large cell
whose scores are moderate about its own origin is deferred. The others are summed by `sparse`.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from ..._core.backend import Execution
from ..._core.problems import Array
from ..._core.progress import progress_bar
from ...softmax._budget import largest_score, longest_reach
from ...softmax._planning.report import current_plan
from ...softmax._problem import CompactCell, GradientRequest, SoftmaxGradients, SoftmaxProblem
from ..runtime.fork_join import ForkJoinPool
from ..runtime.jit import kernel
from ..simd import View
from . import cells, sparse
from .boxes import CENTRE, HALF, KEY_CENTRE, KEY_HALF, Scores
from .packing import query_rows
from .pruning import SLACK

# `sparse` takes a cell with at most `_MOST_PAIRS` pairs or `_FEWEST_QUERIES` queries.
_MOST_PAIRS, _FEWEST_QUERIES = 2**18, 32
# That kernel also beats two sums if fewer than `_FEWEST_KEYS` matter to each sampled query, or
# that many for each key, if the keys outnumber the queries.
_FEWEST_KEYS, _SAMPLE = 12, 3
# The leaves' results are added in order, after each round of this many.
_ROUND = 16


def add_pairwise_gradients(
    problem: SoftmaxProblem,
    request: GradientRequest,
    rows: Array,
    may_defer: bool,
    gradients: SoftmaxGradients,
    how: Execution,
) -> list[CompactCell]:
    """Add the gradients from these queries of a batch of one, but for the cells returned."""
    q, k, _, bias = problem.entry(0)
    queries = query_rows(q[rows], ForkJoinPool(how.workers))
    ids = np.flatnonzero((bias > -np.inf) | request.wants("weights"))
    queries[:, -1] = rows
    keys = np.ascontiguousarray(np.vstack([k[ids].T, bias[ids], ids], dtype=float))
    if not len(ids):
        return []
    given, score = (problem.v, request.d_output, request.d_lse), problem.score
    sources = sparse.Sources(*(np.array(x[0], float, order="C") for x in given))
    scores = Scores(np.array(score.gains(q.shape[1])), score.is_gaussian, problem.skips_own)
    least_bias = float(bias.max()) if request.wants("weights") else -math.inf
    pruning = sparse.Pruning(int(problem.diagonal), _cut(problem, queries, keys), least_bias)

    def solve(leaf: tuple[Array, Array]) -> SoftmaxGradients:
        queries, keys = leaf
        shaped = problem._replace(q=problem.q[:, : len(queries)], v=problem.v[:, : keys.shape[1]])
        part, work = SoftmaxGradients.zeros(shaped, np), _workspace(keys)
        sparse.solve(queries, keys, sources, scores, pruning, request.wants("spread"), work, part)
        pool.advance(len(queries))
        return part

    compact: list[CompactCell] = []
    leaves = _leaves(problem, queries, keys, scores, pruning, compact if may_defer else None)
    with progress_bar(len(rows), how.progress, delay=0.1) as advance:
        pool = ForkJoinPool(how.workers, advance)
        while some := list(itertools.islice(leaves, _ROUND)):
            for leaf, part in zip(some, pool.map(solve, some), strict=True):
                add_gradients(gradients, part, *_ids(*leaf))
        advance(len(rows))
    if plan := current_plan():
        for cell in compact:
            plan.add_cell("recentred", len(cell.queries))
    return compact


def add_gradients(
    whole: SoftmaxGradients, part: SoftmaxGradients, queries: Array, keys: Array
) -> None:
    """In a batch of one, add the gradients of a problem with only these queries and keys."""
    for total, x, ids in zip(whole, part, [*[queries] * 2, *[keys] * 4], strict=False):
        if x.size:
            rows = np.ascontiguousarray(x, float).reshape(len(ids), -1)
            _add_rows(total.reshape(total.shape[1], -1), ids, rows)
    whole.spread[:] += part.spread
    whole.trace[:] += part.trace


@kernel(key=lambda *_: None)
def _add_rows(total: View, ids: View, rows: View) -> None:
    for i in range(rows.shape[0]):
        for column in range(rows.shape[1]):
            total[ids[i], column] += rows[i, column]


def _cut(problem: SoftmaxProblem, queries: Array, keys: Array) -> float:
    """How far below the best score keys may be dropped, for an error of eps in a gradient."""
    d = problem.q.shape[2]
    factors = problem.score.gains(d), queries[:, :d], keys[:d]
    gain, q, k = (math.log(max(abs(x).max(initial=0), 1)) for x in factors)
    return math.log(keys.shape[1] / min(problem.eps, 1e-5)) + gain + 2 * max(q, k)


def _workspace(keys: Array) -> Array:
    return np.empty((sparse.WORK_ROWS, keys.shape[1] + SLACK))


def _ids(queries: Array, keys: Array) -> tuple[Array, Array]:
    return queries[:, -1].astype(np.intp), keys[-1].astype(np.intp)


def _leaves(
    problem: SoftmaxProblem,
    queries: Array,
    keys: Array,
    scores: Scores,
    pruning: sparse.Pruning,
    compact: list[CompactCell] | None,
) -> Iterator[tuple[Array, Array]]:
    """The queries and keys of each cell for `sparse`. Compact cells go to `compact`, if given."""

    def is_crowded(queries: Array, keys: Array) -> bool:
        """Whether enough keys matter to a sampled query to make two forward sums cheaper."""
        box, work = np.empty((5, queries.shape[1])), _workspace(keys)
        sample = (queries[len(queries) * i // _SAMPLE :][:1] for i in range(_SAMPLE))
        counts = (sparse.prune(x, keys, box, scores, pruning, work)[0] for x in sample)
        least = _FEWEST_KEYS * max(keys.shape[1] / len(queries), 1)
        return any(count >= least for count in counts)

    pending, unsigned = [(queries, keys)], scores._replace(gain=abs(scores.gain))
    while pending:
        queries, keys = pending.pop()
        n, box, work = len(queries), np.empty((5, queries.shape[1])), _workspace(keys)
        m, common = sparse.prune(queries, keys, box, scores, pruning, work)
        if not m:
            continue
        keys, before = keys if m == keys.shape[1] else np.empty((len(keys), m)), keys
        axis = cells.gather(before, work, keys, box, unsigned)
        if n * m <= _MOST_PAIRS or n <= _FEWEST_QUERIES:
            yield queries, keys
        elif compact is not None and _is_compact(problem, box) and is_crowded(queries, keys):
            rows, columns = _ids(queries, keys)
            compact.append(CompactCell(np.sort(rows), columns, box[KEY_CENTRE, : len(keys) - 2]))
        else:
            # Only keys that all the queries see can rule others out, so a triangle is halved first.
            axis = queries.shape[1] - 1 if 3 * common < m else axis
            pivot = queries[:, -1].mean() if 3 * common < m else box[CENTRE, axis]
            cut = cells.split(queries, axis, float(pivot))
            pending += (queries[:cut], keys), (queries[cut:], keys)


def _is_compact(problem: SoftmaxProblem, box: Array) -> bool:
    """Whether scores are moderate about the centre of the keys."""
    d = problem.q.shape[2]
    gain, box = abs(problem.score.gains(d)), box[:, :d]
    if problem.score.is_gaussian:
        extents = np.maximum(abs(box[CENTRE] - box[KEY_CENTRE]) + box[HALF], box[KEY_HALF])
        return bool((extents * np.sqrt(gain)).max() <= longest_reach(problem.eps))
    scores = gain * (abs(box[CENTRE]) + box[HALF]) * box[KEY_HALF]
    return bool(scores.sum() <= largest_score(problem.eps))
