"""The GPU's entry points: the dense kernel on unchecked values, and the driver for the rest."""

import math
from typing import Any

import numpy as np

from ...softmax import _driver
from ...softmax._budget import Budget
from ...softmax._planning import methods
from ...softmax._planning.report import Choice, current_plan
from ...softmax._problem import Results, SoftmaxProblem
from . import costs, dense, steps


def attend(
    problem: SoftmaxProblem, method: str, wants_lse: bool, workers: int, progress: bool
) -> Results:
    """The results of a checked problem, in float64. The kernels write `lse` in any case."""
    return _driver.solve(problem, method, True, workers, progress, steps, costs.COSTS)


def attend_unchecked(
    arrays: dense.Arrays,
    batch: tuple[int, ...],
    scale: float,
    diagonal: int,
    eps: float,
    dtype: np.dtype[Any],
    method: str,
) -> dense.DenseResults | None:
    """The results in this dtype, with no wait, if the shapes alone settle on the dense method."""
    entries, (n, d), (m, dv) = math.prod(batch), arrays.q.shape[-2:], arrays.v.shape[-2:]
    if not (entries and n and m):
        return None
    if not methods.is_dense(method, n, m, d, dv, Budget.split(eps, dtype), costs.COSTS, entries):
        return None
    if plan := current_plan():
        plan.choices.append(Choice("dense", entries, d))
    return dense.solve(arrays, batch, scale, diagonal, Budget.for_pairs(eps, dtype), dtype)
