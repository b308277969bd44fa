"""What the cells of one softmax sum share, and the two ways to finish a cell."""

from typing import NamedTuple

import numpy as np

from ..._core.blas import serial_blas_for
from ..._core.problems import Array
from ...softmax._budget import GREATEST_OWN_SHARE, Budget
from ...softmax._driver import Call
from ...softmax._planning.cells import Planner
from ...softmax._planning.grids import GridPlan
from ...softmax._planning.report import Plan
from ...softmax._problem import SoftmaxProblem
from ..runtime.fork_join import ForkJoinPool, pieces
from . import leaves, moments
from .boxes import Scores
from .cells import Cell
from .packing import PreparedKeys
from .results import Results

_TASK_SECONDS = 0.05

# A task's scratch space is several copies of its keys. So tasks of one size may together have only
# `_SHARED_KEYS` keys, or `_SHARED_COPIES` times those of the whole sum.
_SHARED_KEYS = 2**19
_SHARED_COPIES = 2
# However many keys a leaf has, this many threads may work on it.
_LEAST_THREADS = 16


class TreeContext(NamedTuple):
    """The values, limits and results of one block of one batch entry."""

    #: As in `PreparedKeys`.
    values: Array
    #: With `skips_own`, each query's score with its own key, and with cotangents, that key too.
    own: Array
    scores: Scores
    budget: Budget
    planner: Planner
    results: Results
    pool: ForkJoinPool
    plan: Plan | None

    @classmethod
    def of(
        cls, problem: SoftmaxProblem, prepared: PreparedKeys, call: Call, pool: ForkJoinPool
    ) -> "TreeContext":
        (_, n, _, d, dv), (q, k, _, bias) = problem.shape, problem.entry(0)
        score, moments, skips_own = problem.score, problem.gradient_moments, bool(problem.skips_own)
        scores = Scores(abs(score.gains(d)), score.is_gaussian, skips_own)
        own = np.empty((0, 1))
        if skips_own:
            with serial_blas_for(q.size):
                own = (bias - np.subtract(q, k, dtype=float) ** 2 @ scores.gain / 2)[:, None]
            own = np.hstack([own, k], dtype=float) if moments else own
        cotangents = moments.cotangents[0] if moments else np.empty((0, dv))
        if prepared.units is not None:
            cotangents = cotangents * prepared.units
        lse = np.empty(n if call.wants_lse or skips_own else 0)
        results = Results(np.empty((n, problem.columns)), lse, np.ascontiguousarray(cotangents))
        planner = Planner.of(problem, call.budget, call.costs)
        return cls(prepared.values, own, scores, call.budget, planner, results, pool, call.plan)

    @property
    def has_cotangents(self) -> bool:
        return len(self.results.cotangents) > 0

    def threads_for(self, keys: Array) -> int:
        """How many threads may take cells of these keys, so that memory follows the input."""
        shared = max(_SHARED_KEYS, _SHARED_COPIES * len(self.values))
        return shared // max(int(keys.shape[1]), 1)

    def by_pairs(self, queries: Array, keys: Array, tail: float) -> None:
        budget = self.budget._replace(tail=tail)
        if self.plan and len(queries):
            self.plan.add_cell("pairs", len(queries))

        def solve(part: slice) -> None:
            leaves.solve(queries[part], keys, self.values, self.scores, budget, self.results)
            self.pool.advance(part.stop - part.start)

        size = int(_TASK_SECONDS / (self.planner.pair_seconds * (keys.shape[1] + 200)))
        threads = max(self.threads_for(keys), _LEAST_THREADS)
        self.pool.map(solve, pieces(len(queries), max(size, 128)), threads)

    def by_moments(self, cell: Cell, chosen: GridPlan) -> None:
        if self.plan:
            self.plan.add_cell("moments", len(cell.queries))
        grids = moments.CellGrids(cell, chosen, self.scores, self.pool)
        grids.read(grids.spread(cell.keys, self.values), cell.queries, self.results)
        failed = self._subtract_own(cell.queries) if self.scores.skips_own else cell.queries[:0]
        self.pool.advance(len(cell.queries) - len(failed))
        self.by_pairs(failed, cell.keys, cell.pruned.tail)

    def _subtract_own(self, queries: Array) -> Array:
        """Take each query's own key out of its results, and return the queries where that fails."""
        output, lse, cotangents = self.results
        ids = queries[:, -1].astype(np.intp)
        share = np.exp(self.own[ids, 0] - lse[ids])
        is_safe = share <= GREATEST_OWN_SHARE
        ids, share = ids[is_safe], share[is_safe, None]
        own = self.values[ids, : cotangents.shape[1]]
        if self.has_cotangents:
            key, d_prob = self.own[ids, 1:], (cotangents[ids] * own).sum(axis=1, keepdims=True)
            own = np.hstack([own, key, d_prob * key])
        output[ids] = (output[ids] - share * own) / (1 - share)
        lse[ids] += np.log1p(-share[:, 0])
        return np.asarray(queries[~is_safe])
