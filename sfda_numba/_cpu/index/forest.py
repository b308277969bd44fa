"""A few trees over consecutive runs of a growing store, and the choice to walk them.

A tree never changes. New keys are summed one by one until there are enough to rebuild the last tree
with them, and a tree that has grown too large is rebuilt with the one before it. This is Bentley
and Saxe's transformation of a static structure, with a fixed number of levels.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._core.problems import Array
from ..._core.progress import progress_bar
from ..._core.workers import worker_count
from ...softmax._budget import Budget
from ...softmax._planning.splines import AXES
from ...softmax._problem import Results
from ..runtime.fork_join import ForkJoinPool, pieces
from ..runtime.scratch import reused
from ..softmax.costs import COSTS
from ..softmax.dense.decode import MOST_QUERIES
from . import tree, walk
from .moments import Basis, basis_for
from .store import Store

#: With more axes, boxes prune too little to be worth their bounds.
MOST_AXES = 8
#: This many keys may be in no tree. They take about as long as one walk.
RECENT = 256

_LEVELS = 3
# At most one query in `_PROBE_STEP`, and `_MOST_PROBES` in all, is walked to estimate the cost.
_PROBE_STEP, _MOST_PROBES = 16, 16
# A task takes about this long.
_TASK_SECONDS = 1e-3
# For each number of axes, the least that a walk takes; and what the one-shot functions take for
# each key and for each query, when they use their own tree.
_LEAST_WALK_SECONDS = 3e-7, 5e-7, 1e-6, 2e-6
_POINT_SECONDS = (2e-8, 2e-8), (4e-8, 1e-7), (1e-7, 1e-6), (3e-7, 1e-5)
# The one-shot functions' checks and planning, and a key's entry in their kernel for few queries.
_CALL_SECONDS, _DECODE_SECONDS = 2e-5, 4e-10


class Forest(NamedTuple):
    #: The largest first.
    trees: tuple[tree.Tree, ...]
    #: Tree i has the store's rows from ``bounds[i]`` to ``bounds[i + 1]``.
    bounds: tuple[int, ...]
    basis: Basis

    @classmethod
    def empty(cls, d: int, eps: float) -> "Forest":
        return cls((tree.EMPTY,) * _LEVELS, (0,) * (_LEVELS + 1), basis_for(d, eps))

    def covering(self, store: Store, workers: int) -> "Forest":
        """A forest of all the store's keys, which shares the trees that needn't be rebuilt."""
        m, level = store.length, _LEVELS - 1
        while level and m - self.bounds[level] > m * (RECENT / m) ** (level / _LEVELS):
            level -= 1
        rows, pool = slice(self.bounds[level], m), ForkJoinPool(worker_count(workers))
        new = tree.build(store.keys[rows], store.values[rows], store.bias[rows], self.basis, pool)
        trees = (*self.trees[:level], new, *(tree.EMPTY,) * (_LEVELS - 1 - level))
        return Forest(trees, self.bounds[: level + 1] + (m,) * (_LEVELS - level), self.basis)

    def try_attend(
        self,
        store: Store,
        q: Array,
        dv: int,
        dtype: np.dtype[Any],
        request: walk.Request,
        rival: float,
        workers: int,
        progress: bool,
    ) -> Results | None:
        """The output and `lse`, unless the walk refuses or would take over `rival` seconds."""
        (n, d), basis = q.shape, self.basis
        recent = walk.Recent(store.keys, store.values, store.bias, self.bounds[-1], store.length)
        spec = walk.scratch, d, dv, len(basis.points), basis.terms

        def solve(queries: Array, limit: float, output: Array, lse: Array) -> float:
            queries, work = np.ascontiguousarray(queries, float), reused(spec)
            return walk.solve(queries, request, self.trees, recent, basis, limit, work, output, lse)

        probes = q if n == 1 else q[:: max(_PROBE_STEP, n // _MOST_PROBES)]
        count = len(probes)
        output, lse = np.empty((count, dv), dtype), np.empty(count)
        seconds = solve(probes, rival * count / n, output, lse) / count
        if seconds == math.inf:
            return None
        if n == 1:
            return output, lse
        output, lse = np.empty((n, dv), dtype), np.empty(n)
        parts = pieces(n, int(_TASK_SECONDS / max(seconds, _LEAST_WALK_SECONDS[0])))
        if len(parts) == 1:
            return (output, lse) if solve(q, math.inf, output, lse) < math.inf else None
        with progress_bar(n, progress, delay=0.1) as advance:

            def solve_part(part: slice) -> float:
                seconds = solve(q[part], math.inf, output[part], lse[part])
                advance(part.stop - part.start)
                return seconds

            times = ForkJoinPool(worker_count(workers)).map(solve_part, parts)
        return (output, lse) if max(times) < math.inf else None


def rival_seconds(n: int, m: int, d: int, dv: int, eps: float, dtype: np.dtype[Any]) -> float:
    """About how long the one-shot functions take, or 0 if no walk could be faster."""
    if n == 1 and d <= AXES:
        return math.inf
    if n <= MOST_QUERIES:
        seconds = (n + 1) * m * (d + dv) * _DECODE_SECONDS
    else:
        pair = COSTS.pair_seconds(d, dv, Budget.split(eps, dtype))
        seconds = m * (n * pair + (d + dv) * _DECODE_SECONDS)
    per_key, per_query = _POINT_SECONDS[min(d, AXES) - 1]
    seconds = _CALL_SECONDS + min(seconds, COSTS.tree + m * per_key + n * per_query)
    return seconds if seconds > n * _LEAST_WALK_SECONDS[min(d, AXES) - 1] else 0.0
