"""What the cells of one softmax sum share, and the two ways to finish a cell."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._core.blas import serial_blas_for
from ..._core.problems import Array
from ...softmax._budget import GREATEST_OWN_SHARE, Budget
from ...softmax._driver import Call
from ...softmax._planning.cells import Planner
from ...softmax._planning.grids import GridPlan
from ...softmax._planning.report import Kind, Plan
from ...softmax._problem import SoftmaxProblem
from ..runtime.fork_join import ForkJoinPool, pieces
from . import leaves, moments
from .boxes import Scores
from .cells import Cell
from .merging import merge
from .packing import PreparedKeys
from .results import Results

#: A leaf that would take longer than this is cut into tasks.
TASK_SECONDS = 0.05

# A task's scratch space is several copies of its keys. So tasks of one size may together have only
# `_SHARED_KEYS` keys, or `_SHARED_COPIES` times those of the whole sum.
_SHARED_KEYS = 2**19
_SHARED_COPIES = 2
# However many keys a leaf has, this many threads may work on it.
_LEAST_THREADS = 16
# However many keys a cell has, this many threads may split it. Each holds its cell's ancestors.
_LEAST_SPLITTERS = 4


class Frame(NamedTuple):
    """How a cell's coordinates come from the given ones: ``(x − origin) @ matrix``.

    Each rotation starts again from the given points, so that roundings don't add up.
    """

    queries: Array
    keys: Array
    #: That of the scale, which goes into the queries.
    sign: float
    #: (d,): the factors on the given axes after which a rotation leaves the scores alone.
    stretch: Array
    origin: Array
    matrix: Array

    def coordinates(self, queries: Array, keys: Array) -> tuple[Array, Array]:
        """Those of some queries and keys, as rows that end in their ids."""
        x = self.queries.take(queries[:, -1].astype(np.intp), axis=0) - self.origin
        y = self.keys.take(keys[:, -1].astype(np.intp), axis=0) - self.origin
        with serial_blas_for(x.size + y.size):
            return x @ (self.sign * self.matrix), y @ self.matrix


class TreeContext(NamedTuple):
    """The values, limits and results of one block of one batch entry."""

    #: As in `PreparedKeys`.
    values: Array
    #: With `skips_own`, each query's score with its own key, and with cotangents, that key too.
    own: Array
    scores: Scores
    frame: Frame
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
        diagonal = float(problem.diagonal) if problem.is_causal else np.inf
        scores = Scores(abs(score.gains(d)), score.is_gaussian, skips_own, diagonal)
        stretch = np.sqrt(scores.gain) if score.is_gaussian else np.ones(d)
        frame = Frame(q, k, np.copysign(1, score.scale or 1), stretch, np.zeros(d), np.eye(d))
        own = np.empty((0, 1))
        if skips_own:
            with serial_blas_for(q.size):
                own = (bias - np.subtract(q, k, dtype=float) ** 2 @ scores.gain / 2)[:, None]
            own = np.hstack([own, k], dtype=float) if moments else own
        cotangents = moments.cotangents[0] if moments else np.empty((0, dv))
        if prepared.units is not None:
            cotangents = cotangents * prepared.units
        lse = np.empty(n if call.wants_lse or skips_own or problem.is_causal else 0)
        results = Results(np.empty((n, problem.columns)), lse, np.ascontiguousarray(cotangents))
        planner = Planner.of(problem, call.budget, call.costs)
        planner = planner._replace(channels=prepared.values.shape[1])
        return cls(
            prepared.values, own, scores, frame, call.budget, planner, results, pool, call.plan
        )

    @property
    def has_cotangents(self) -> bool:
        return len(self.results.cotangents) > 0

    def masked_keys(self, cell: Cell) -> int:
        """How many of its keys some of its queries don't see."""
        ids, diagonal = cell.keys[-1], self.scores.diagonal
        if diagonal == np.inf:
            return 0
        return len(ids) - int(ids.searchsorted(cell.queries[:, -1].min() + diagonal, side="right"))

    def record(self, kind: Kind, queries: int) -> None:
        if self.plan and queries:
            self.plan.add_cell(kind, queries)

    @contextlib.contextmanager
    def merging(self, queries: Array) -> Iterator[None]:
        """Merge what the block writes for these queries with their results over other keys."""
        ids, (output, lse, _) = queries[:, -1].astype(np.intp), self.results
        before = output.take(ids, axis=0), lse[ids]
        yield
        outputs, lses = zip(before, (output.take(ids, axis=0), lse[ids]), strict=True)
        output[ids], lse[ids] = merge(outputs, lses, output.dtype, 1)

    def threads_for(self, keys: Array) -> int:
        """How many threads may take cells of these keys, so that memory follows the input."""
        shared = max(_SHARED_KEYS, _SHARED_COPIES * len(self.values))
        return shared // max(int(keys.shape[1]), 1)

    def splitters_for(self, keys: Array) -> int:
        return max(self.threads_for(keys), _LEAST_SPLITTERS)

    def by_pairs(self, queries: Array, keys: Array, tail: float) -> None:
        budget = self.budget._replace(tail=tail)
        self.record("pairs", len(queries))
        if self.scores.diagonal < np.inf:
            queries = queries.take(queries[:, -1].argsort(kind="stable"), axis=0)

        def solve(part: slice) -> None:
            leaves.solve(queries[part], keys, self.values, self.scores, budget, self.results)
            self.pool.advance(part.stop - part.start)

        size = int(TASK_SECONDS / (self.planner.pair_seconds * (keys.shape[1] + 200)))
        threads = max(self.threads_for(keys), _LEAST_THREADS)
        self.pool.map(solve, pieces(len(queries), max(size, 128)), threads)

    def by_moments(self, cell: Cell, chosen: GridPlan) -> None:
        self.record("moments", len(cell.queries))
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
