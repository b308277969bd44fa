"""What all the cells of a batch share."""

from typing import NamedTuple

import cupy
import numpy as np

from ..._core.problems import Array
from ..._core.progress import Advance
from ..._cuda.softmax.cells import Scores
from ..._cuda.softmax.results import Points, Results
from ...softmax._budget import Budget
from ...softmax._driver import Call
from ...softmax._planning.cells import Planner
from ...softmax._planning.report import Plan
from ...softmax._problem import SoftmaxProblem
from ..arrays import to_device
from .packing import PreparedKeys, end_to_end, query_rows


class BatchContext(NamedTuple):
    """The batch's queries lie end to end, as do its sets of keys."""

    points: Points
    scores: Scores
    #: `scores.gain`, on the host.
    gain: Array
    budget: Budget
    planner: Planner
    results: Results
    #: Reports a number of finished queries.
    advance: Advance
    plan: Plan | None

    @classmethod
    def of(cls, problem: SoftmaxProblem, prepared: PreparedKeys, call: Call) -> "BatchContext":
        """The results start at 0 and -inf, which is right for a query that has no key."""
        (batch, n, _, d, dv), score = problem.shape, problem.score
        cotangents = cupy.empty((0, dv))
        if moments := problem.gradient_moments:
            cotangents = end_to_end(cupy.ascontiguousarray(moments.cotangents * prepared.units))
        gain = np.ones(d) if score.gain is None else score.gain  # a scale goes into the queries
        return cls(
            Points(query_rows(problem), prepared.keys, prepared.values, cotangents),
            Scores(to_device(gain), score.is_gaussian, bool(problem.skips_own)),
            gain,
            call.budget,
            Planner.of(problem, call.budget, call.costs),
            Results(cupy.zeros((batch * n, problem.columns)), cupy.full(batch * n, -np.inf)),
            call.pool.advance,
            call.plan,
        )

    @property
    def has_cotangents(self) -> bool:
        return len(self.points.cotangents) > 0
