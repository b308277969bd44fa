"""The reference's implementation of `BackendProtocol`."""

import hashlib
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
from ..softmax import _merging
from ..softmax._problem import GradientRequest, SoftmaxGradients, SoftmaxProblem
from . import delta, delta_gradients, softmax, softmax_gradients, template, wy
from . import layer as layer

xp = np


def checksum(x: Array) -> bytes:
    return hashlib.sha256(x.tobytes()).digest()


def works_in_place(problem: DeltaProblem, how: Execution) -> bool:
    return False


def delta_forward(
    problem: DeltaProblem,
    method: str,
    in_place: bool,
    output: Array,
    checkpoints: Array | None,
    how: Execution,
) -> DeltaResult:
    return delta.solve(problem, method, output, how.progress)


def delta_backward(
    problem: DeltaProblem,
    checkpoints: Array | None,
    d_output: Array,
    result: DeltaGradients,
    how: Execution,
) -> None:
    delta_gradients.gradients(problem, d_output, result)


def wy_factors(problem: DeltaProblem, result: FactorArrays, how: Execution) -> None:
    wy.factorize(problem, result)


def dense_delta(
    problem: DeltaProblem,
    matrices: Array,
    symbols: Array,
    output: Array,
    state: Array,
    history: Array,
    how: Execution,
) -> None:
    template.solve(problem, matrices, symbols, output, state, history, how.progress)


def attend(
    problem: SoftmaxProblem, method: str, wants_lse: bool, how: Execution
) -> tuple[Array, Array]:
    return softmax.attend(problem, how.progress)


def merge(
    outputs: Sequence[Array], lses: Sequence[Array], dtype: np.dtype[Any], how: Execution
) -> tuple[Array, Array]:
    return _merging.merge(outputs, [x.astype(float) for x in lses])


def add_pairwise_gradients(
    problem: SoftmaxProblem,
    request: GradientRequest,
    rows: Array,
    may_defer: bool,
    gradients: SoftmaxGradients,
    how: Execution,
) -> Sequence[tuple[Array, Array, Array]]:
    softmax_gradients.add_gradients(problem, request, rows, gradients, how.progress)
    return []


def _decline(*_: Any, **__: Any) -> None:
    return None


checkpoints_shape = _decline
try_unchecked = try_unchecked_gradients = try_gaussian_gradients = _decline
