"""A few trees over consecutive runs of a growing store, and the choice to walk them.

A tree never changes. New keys are summed one by one until there are enough to rebuild the last tree
with them, and a tree that has grown too large is rebuilt with the one before it. This is Bentley
and Saxe's transformation of a static structure, with a fixed number of levels.
"""

import functools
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
# The probe may always take as long as calling it does.
_PROBE_SECONDS = 6e-6
# A task takes about this long.
_TASK_SECONDS = 1e-3
# For each number of axes, the least that a walk takes; and what the one-shot functions take for
# each key and for each query, when they use their own tree.
_LEAST_WALK_SECONDS = 3e-7, 5e-7, 1e-6, 2e-6
_POINT_SECONDS = (2e-8, 2e-8), (4e-8, 6e-8), (1e-7, 1.5e-7), (3e-7, 5e-7)
# Their Gaussian grid, for each axis of each cube whose side is a bandwidth.
_CELL_SECONDS = 1e-7
# The one-shot functions' checks and planning, and a key's entry in their kernel for few queries.
_CALL_SECONDS, _DECODE_SECONDS = 3e-5, 4e-10


class Forest(NamedTuple):
    #: The largest first.
    trees: tuple[tree.Tree, ...]
    #: Tree i has the store's rows from ``bounds[i]`` to ``bounds[i + 1]``.
    bounds: tuple[int, ...]
    basis: Basis

    @classmethod
    def empty(cls, d: int, eps: float) -> "Forest":
        return cls((tree.EMPTY,) * _LEVELS, (0,) * (_LEVELS + 1), basis_for(d, eps))

    def covering(self, store: Store, widths: Array, workers: int) -> "Forest":
        """A forest of all the store's keys, which shares the trees that needn't be rebuilt.

        The new tree suits these bandwidths best, if there are any. It serves all others too.
        """
        m, level = store.length, _LEVELS - 1
        while level and m - self.bounds[level] > m * (RECENT / m) ** (level / _LEVELS):
            level -= 1
        rows, pool = slice(self.bounds[level], m), ForkJoinPool(worker_count(workers))
        k, v, bias = store.keys[rows], store.values[rows], store.bias[rows]
        units = widths if len(widths) else np.ones(k.shape[1])
        new = tree.build(k, v, bias, units, self.basis, pool)
        trees = (*self.trees[:level], new, *(tree.EMPTY,) * (_LEVELS - 1 - level))
        return Forest(trees, self.bounds[: level + 1] + (m,) * (_LEVELS - level), self.basis)

    def try_attend(
        self,
        store: Store,
        q: Array,
        request: walk.Request,
        rival: float,
        results: Results,
        workers: int,
        progress: bool,
    ) -> bool:
        """Fill in the results, unless the walk refuses or would take over `rival` seconds."""
        (n, d), (output, lse), basis = q.shape, results, self.basis
        recent = walk.Recent(store.keys, store.values, store.bias, self.bounds[-1], store.length)
        fixed = request, self.trees, recent, basis
        spec = walk.scratch, d, output.shape[1], len(basis.points), len(basis.degrees)
        if n == 1:
            return walk.solve(q, *fixed, rival, reused(spec), output, lse) < math.inf

        def solve(rows: slice, limit: float = math.inf) -> float:
            return walk.solve(q[rows], *fixed, limit, reused(spec), output[rows], lse[rows])

        stride = max(_PROBE_STEP, n // _MOST_PROBES)
        count, limit = math.ceil(n / stride), max(rival / stride, min(rival / n, _PROBE_SECONDS))
        seconds = solve(slice(0, n, stride), limit) / count
        if seconds == math.inf:
            return False
        parts = pieces(n, int(_TASK_SECONDS / max(seconds, _LEAST_WALK_SECONDS[0])))
        if len(parts) == 1:
            return solve(parts[0]) < math.inf
        with progress_bar(n, progress, delay=0.1) as advance:

            def solve_part(part: slice) -> float:
                seconds = solve(part)
                advance(part.stop - part.start)
                return seconds

            return bool(max(ForkJoinPool(worker_count(workers)).map(solve_part, parts)) < math.inf)


def rival_seconds(
    store: Store, n: int, dv: int, widths: Array, eps: float, dtype: np.dtype[Any]
) -> float:
    """About the least time that a one-shot function takes, or 0 if no walk could be faster."""
    m, d = store.length, store.keys.shape[1]
    if n == 1 and d <= AXES:
        return math.inf
    seconds, axes = _dense_seconds(n, m, d, dv, eps, dtype), min(d, AXES)
    per_key, per_query = _POINT_SECONDS[axes - 1]
    if (by_tree := COSTS.tree + m * per_key + n * per_query) < seconds:
        if len(widths):  # a narrow kernel needs a large grid, or else many cells
            ranges = zip(store.ranges.tolist(), widths.tolist(), strict=False)
            cells = math.prod(1 + (high - low) / width for (low, high), width in ranges)
            by_tree += d * min(cells * _CELL_SECONDS, m * COSTS.gaussian_tree / 2)
        seconds = min(seconds, by_tree)
    return seconds if seconds > n * _LEAST_WALK_SECONDS[axes - 1] else 0.0


@functools.lru_cache(maxsize=64)  # working it out takes a tenth of the shortest calls
def _dense_seconds(n: int, m: int, d: int, dv: int, eps: float, dtype: np.dtype[Any]) -> float:
    reading = (d + dv) * _DECODE_SECONDS
    pair = reading if n <= MOST_QUERIES else COSTS.pair_seconds(d, dv, Budget.split(eps, dtype))
    return _CALL_SECONDS + m * (reading + n * pair)
