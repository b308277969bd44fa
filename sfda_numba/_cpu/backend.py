"""The CPU's implementation of `BackendProtocol`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.backend import Execution
from .._core.problems import (
    Array,
    DeltaGradients,
    DeltaProblem,
    DeltaResult,
    FactorArrays,
)
from ..softmax._inputs import SoftmaxInputs, UncheckedResults
from ..softmax._problem import GradientRequest, SoftmaxGradients, SoftmaxProblem
from . import delta, softmax
from . import layer as layer
from .delta import template
from .runtime.checksum import checksum as checksum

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


def attend(
    problem: SoftmaxProblem, method: str, wants_lse: bool, how: Execution
) -> tuple[Array, Array]:
    return softmax.attend(problem, method, wants_lse, how.workers, how.progress)


def merge(
    outputs: Sequence[Array], lses: Sequence[Array], dtype: np.dtype[Any], how: Execution
) -> tuple[Array, Array]:
    return softmax.merge(outputs, lses, dtype, how.workers)


def add_pairwise_gradients(
    problem: SoftmaxProblem,
    request: GradientRequest,
    rows: Array,
    may_defer: bool,
    gradients: SoftmaxGradients,
    how: Execution,
) -> Sequence[tuple[Array, Array, Array]]:
    return softmax.gradients_by_cells(
        problem, request, rows, may_defer, gradients, how.workers, how.progress
    )


def try_unchecked(
    inputs: SoftmaxInputs, wants_lse: bool, how: Execution
) -> UncheckedResults | None:
    found = softmax.attend_unchecked(
        inputs.problem(), inputs.method, wants_lse, how.workers, how.progress
    )
    return found and (*found, False)


def try_unchecked_gradients(
    inputs: SoftmaxInputs, cotangents: tuple[Array, Array], wants_bias: bool, how: Execution
) -> tuple[Array, Array, Array, Array] | None:
    return softmax.gradients_unchecked(
        inputs.problem(), inputs.method, cotangents, wants_bias, how.workers, how.progress
    )


def try_gaussian_gradients(
    problem: SoftmaxProblem, cotangents: tuple[Array, Array], how: Execution
) -> tuple[Array, Array, Array, Array] | None:
    return softmax.gaussian_gradients(problem, cotangents, how.workers, how.progress)
