"""What all the cells of a batch share."""

from typing import NamedTuple

import cupy
import numpy as np

from ..._core.problems import Array
from ..._core.progress import Advance
from ..._cuda.softmax.cells import Scores
from ..._cuda.softmax.rows import Points, Results
from ...softmax._budget import Budget
from ...softmax._driver import Call
from ...softmax._planning.cells import Planner
from ...softmax._planning.report import Plan
from ...softmax._problem import SoftmaxProblem
from ..arrays import to_device
from .packing import PreparedKeys, end_to_end, query_rows


class Sum(NamedTuple):
    """The batch's queries lie end to end, as do its sets of keys."""

    points: Points
    scores: Scores
    #: That of the scores, on the host.
    gain: Array
    budget: Budget
    planner: Planner
    results: Results
    #: Reports a number of finished queries.
    advance: Advance
    plan: Plan | None

    @classmethod
    def of(cls, problem: SoftmaxProblem, prepared: PreparedKeys, call: Call) -> "Sum":
        """Its results start as those of queries that have no key."""
        (batch, n, _, d, dv), score = problem.shape, problem.score
        probes = cupy.empty((0, dv))
        if moments := problem.gradient_moments:
            probes = end_to_end(cupy.ascontiguousarray(moments.cotangents * prepared.units))
        gain = np.ones(d) if score.gain is None else score.gain  # a scale goes into the queries
        return cls(
            Points(query_rows(problem), prepared.keys, prepared.values, probes),
            Scores(to_device(gain), score.is_gaussian, bool(problem.skips_own)),
            gain,
            call.budget,
            Planner.of(problem, call.budget, call.costs),
            Results(cupy.zeros((batch * n, problem.columns)), cupy.full(batch * n, -np.inf)),
            call.pool.advance,
            call.plan,
        )

    @property
    def is_probed(self) -> bool:
        return len(self.points.probes) > 0
