"""The GPU's implementation of `BackendProtocol`. It loads without CuPy, unlike the kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.arrays import is_on_gpu, widened
from .._core.backend import Execution
from .._core.problems import Array, DeltaGradients, DeltaProblem, DeltaResult, FactorArrays
from .._cpu import backend as cpu
from ..softmax import _driver, _merging
from ..softmax._budget import Budget
from ..softmax._inputs import SoftmaxInputs, UncheckedResults
from ..softmax._planning import methods
from ..softmax._planning.report import Choice, current_plan
from ..softmax._problem import Results, SoftmaxProblem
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


def attend(problem: SoftmaxProblem, method: str, wants_lse: bool, how: Execution) -> Results:
    """The kernels write `lse` in any case."""
    from .softmax import costs, steps

    return _driver.solve(problem, method, True, how, steps, costs.COSTS)


def merge(
    outputs: Sequence[Array], lses: Sequence[Array], dtype: np.dtype[Any], workers: int
) -> Results:
    return _merging.merge(list(map(widened, outputs)), [x.astype(float) for x in lses])


def try_unchecked(
    inputs: SoftmaxInputs, wants_lse: bool, how: Execution
) -> UncheckedResults | None:
    """The results, with no wait, if the shapes alone settle on the dense method."""
    entries, (n, d), (m, dv) = inputs.entries, inputs.q.shape[-2:], inputs.v.shape[-2:]
    if inputs.score.is_gaussian or not (entries and n and m):  # the kernel has only dot products
        return None
    from .softmax import costs, dense

    budget = Budget.split(inputs.eps, inputs.dtype)
    if not methods.is_dense(inputs.method, n, m, d, dv, budget, costs.COSTS, entries):
        return None
    if plan := current_plan():
        plan.choices.append(Choice("dense", entries, d))
    arrays = dense.Arrays(inputs.q, inputs.k, inputs.v, inputs.bias, inputs.mask)
    budget, scale = Budget.for_pairs(inputs.eps, inputs.dtype), inputs.score.scale
    return dense.solve(arrays, inputs.batch, scale, inputs.diagonal, budget, inputs.dtype)


def _decline(*_: Any, **__: Any) -> None:
    return None


# These two are only given arrays on the host.
checksum, add_pairwise_gradients = cpu.checksum, cpu.add_pairwise_gradients
checkpoints_shape = _decline
try_unchecked_gradients = try_gaussian_gradients = _decline
dense_delta = layer = plan_gauss_transform = None
