"""The GPU's implementation of `BackendProtocol`. It loads without CuPy, unlike the kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.arrays import is_on_gpu, widened
from .._core.backend import Execution
from .._core.problems import (
    Array,
    DeltaGradients,
    DeltaProblem,
    DeltaResult,
    FactorArrays,
)
from .._cpu.backend import add_pairwise_gradients as add_pairwise_gradients
from .._cpu.backend import checksum as checksum
from ..softmax import _merging
from ..softmax._inputs import SoftmaxInputs, UncheckedResults
from ..softmax._problem import SoftmaxProblem
from .arrays import xp as xp


def works_in_place(problem: DeltaProblem, how: Execution) -> bool:
    """A checked call must leave the state whole if it raises."""
    return is_on_gpu(problem.initial_state) and not how.check_values


def delta_forward(
    problem: DeltaProblem,
    method: str,
    in_place: bool,
    output: Array,
    checkpoints: Array | None,
    how: Execution,
) -> DeltaResult:
    from . import capability, delta

    method = capability.delta_method(method)
    return delta.solve(problem, method, in_place, output, how.check_values)


def delta_backward(
    problem: DeltaProblem,
    checkpoints: Array | None,
    d_output: Array,
    result: DeltaGradients,
    how: Execution,
) -> None:
    from . import capability, delta

    cure = "arrays on the host with backend='cpu'"
    capability.require_bfloat16("delta attention's backward pass", cure)
    delta.gradients(problem, d_output, result)


def wy_factors(problem: DeltaProblem, result: FactorArrays, how: Execution) -> None:
    from . import delta

    delta.factorize(problem, result)


def attend(
    problem: SoftmaxProblem, method: str, wants_lse: bool, how: Execution
) -> tuple[Array, Array]:
    from . import softmax

    return softmax.attend(problem, method, wants_lse, how.workers, how.progress)


def merge(
    outputs: Sequence[Array], lses: Sequence[Array], dtype: np.dtype[Any], how: Execution
) -> tuple[Array, Array]:
    return _merging.merge(list(map(widened, outputs)), [x.astype(float) for x in lses])


def try_unchecked(
    inputs: SoftmaxInputs, wants_lse: bool, how: Execution
) -> UncheckedResults | None:
    if inputs.score.is_gaussian:  # its dense kernel has only dot products
        return None
    from . import softmax

    arrays = softmax.Arrays(inputs.q, inputs.k, inputs.v, inputs.bias, inputs.mask)
    scale = inputs.score.scale
    return softmax.attend_unchecked(
        arrays, inputs.batch, scale, inputs.diagonal, inputs.eps, inputs.dtype, inputs.method
    )


def _decline(*_: Any, **__: Any) -> None:
    return None


checkpoints_shape = _decline
try_unchecked_gradients = try_gaussian_gradients = _decline
dense_delta = layer = None
