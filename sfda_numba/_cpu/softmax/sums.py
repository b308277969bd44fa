"""One softmax sum in the form that cells take, and the two ways to finish a cell."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._core.blas import serial_blas_for
from ..._core.problems import Array
from ...softmax._budget import GREATEST_OWN_SHARE, Budget
from ...softmax._planning.cells import Planner
from ...softmax._planning.grids import Grids
from ..runtime.fork_join import ForkJoinPool, pieces
from . import leaves, moments
from .boxes import Scores
from .cells import Cell
from .costs import COSTS
from .packing import key_columns, query_rows, value_rows
from .results import Results

_TASK_SECONDS = 0.05

# A task's scratch space is several copies of its keys. So tasks of one size may together have only
# this many keys, or this many times those of the whole sum.
_SHARED_KEYS = 2**19
_SHARED_COPIES = 2
# However many keys a leaf has, this many threads may work on it.
_LEAST_THREADS = 16


class Sum(NamedTuple):
    """What all the cells of one sum share."""

    #: (m, channels): the values by key id, each column scaled to near 1, then a channel of ones.
    values: Array
    #: (n, ·), if each query skips the key with its id: that key's score, and for probes, the key.
    own: Array
    scores: Scores
    budget: Budget
    planner: Planner
    results: Results
    pool: ForkJoinPool

    @property
    def is_probed(self) -> bool:
        return len(self.results.probes) > 0

    def threads_for(self, keys: Array) -> int:
        """How many threads may take cells of these keys, so that memory follows the input."""
        shared = max(_SHARED_KEYS, _SHARED_COPIES * len(self.values))
        return shared // max(int(keys.shape[1]), 1)

    def by_pairs(self, queries: Array, keys: Array, tail: float) -> None:
        budget = self.budget._replace(tail=tail)

        def solve(part: slice) -> None:
            leaves.solve(queries[part], keys, self.values, self.scores, budget, self.results)
            self.pool.advance(part.stop - part.start)

        size = int(_TASK_SECONDS / (self.planner.pair_seconds * (keys.shape[1] + 200)))
        threads = max(self.threads_for(keys), _LEAST_THREADS)
        self.pool.map(solve, pieces(len(queries), max(size, 128)), threads)

    def by_moments(self, cell: Cell, chosen: Grids) -> None:
        moments.solve(cell, chosen, self.values, self.scores, self.results, self.pool)
        failed = self._subtract_own(cell.queries) if self.scores.skips_own else cell.queries[:0]
        self.pool.advance(len(cell.queries) - len(failed))
        self.by_pairs(failed, cell.keys, cell.trimmed.tail)

    def _subtract_own(self, queries: Array) -> Array:
        """Take each query's own key out of its results, and return the queries where that fails."""
        output, lse, probes = self.results
        ids = queries[:, -1].astype(np.intp)
        share = np.exp(self.own[ids, 0] - lse[ids])
        is_safe = share <= GREATEST_OWN_SHARE
        ids, share = ids[is_safe], share[is_safe, None]
        own = self.values[ids, : probes.shape[1]]
        if self.is_probed:
            key, tilt = self.own[ids, 1:], (probes[ids] * own).sum(axis=1, keepdims=True)
            own = np.hstack([own, key, tilt * key])
        output[ids] = (output[ids] - share * own) / (1 - share)
        lse[ids] += np.log1p(-share[:, 0])
        return np.asarray(queries[~is_safe])


def evaluate(
    walk: Callable[[Sum, Array, Array], None],
    q: Array,
    k: Array,
    v: Array,
    bias: Array,
    probes: Array | None,
    scores: Scores,
    budget: Budget,
    wants_lse: bool,
    pool: ForkJoinPool,
) -> tuple[Array, Array]:
    """The outputs and `lse` that `walk` writes, given the sum, its queries and its keys."""
    (n, d), dv = q.shape, v.shape[1]
    columns = dv if probes is None else dv + 2 * d
    if bias.max(initial=-np.inf) == -np.inf:
        return np.zeros((n, columns)), np.full(n if wants_lse else 0, -np.inf)
    (values, units), keys, queries = pool.together(
        lambda: value_rows(v, bias), lambda: key_columns(k, bias), lambda: query_rows(q)
    )
    own = np.empty((0, 1))
    if scores.skips_own:
        with serial_blas_for(q.size):
            own = (bias - np.subtract(q, k, dtype=float) ** 2 @ scores.gain / 2)[:, None]
        own = own if probes is None else np.hstack([own, k], dtype=float)
    error = budget.spline_error(scores.skips_own, probes is not None)
    planner = Planner(d, values.shape[1], error, COSTS.pair_seconds(d, columns, budget), COSTS)
    if probes is None:
        probes = np.empty((0, dv))
    is_scaled = (units != 1).any()
    probes = np.ascontiguousarray(probes * units if is_scaled else probes)
    output, lse = np.empty((n, columns)), np.empty(n if wants_lse else 0)
    results = Results(output, lse, probes)
    walk(Sum(values, own, scores, budget, planner, results, pool), queries, keys)
    if is_scaled:
        with np.errstate(over="ignore"):
            output[:, :dv] *= units
    return output, lse
