"""The CPU's implementation of `BackendProtocol`."""

import numpy as np

from .._core.backend import Execution
from .._core.problems import Array, DeltaGradients, DeltaProblem, DeltaResult, FactorArrays
from . import delta
from . import layer as layer
from .delta import template
from .runtime.checksum import checksum as checksum
from .softmax import backward, launch, merging

xp = np


def checkpoints_shape(tokens: int, heads: int, d: int, dv: int) -> tuple[int, ...] | None:
    return tokens // delta.segment_length(d), heads, d, dv


def works_in_place(problem: DeltaProblem, how: Execution) -> bool:
    return delta.works_in_place(problem)


def delta_forward(
    problem: DeltaProblem,
    method: str,
    in_place: bool,
    output: Array,
    checkpoints: Array | None,
    how: Execution,
) -> DeltaResult:
    return delta.solve(problem, method, in_place, output, checkpoints, how.workers, how.progress)


def delta_backward(
    problem: DeltaProblem,
    checkpoints: Array | None,
    d_output: Array,
    result: DeltaGradients,
    how: Execution,
) -> None:
    assert checkpoints is not None
    delta.gradients(problem, checkpoints, d_output, result, how.workers, how.progress)


def wy_factors(problem: DeltaProblem, result: FactorArrays, how: Execution) -> None:
    delta.factorize(problem, result, how.workers, how.progress)


def dense_delta(
    problem: DeltaProblem,
    matrices: Array,
    symbols: Array,
    output: Array,
    state: Array,
    history: Array,
    how: Execution,
) -> None:
    template.solve(problem, matrices, symbols, output, state, history, how.workers, how.progress)


attend = launch.attend
merge = merging.merge
add_pairwise_gradients = backward.add_pairwise_gradients
try_unchecked = launch.try_unchecked
try_unchecked_gradients = launch.try_unchecked_gradients
try_gaussian_gradients = launch.try_gaussian_gradients
