"""Running the backward kernel, and judging whether its precision was enough."""

import math
from typing import Any

import numpy as np

from ...._core.backend import Execution
from ...._core.problems import Array
from ....softmax._budget import Budget, GradientSizes
from ....softmax._planning.report import current_plan
from ....softmax._problem import GradientRequest, SoftmaxProblem
from ...primitives.packing import readable
from ...runtime import threads
from ...runtime.machine import CACHE_LINE
from ..costs import COSTS
from . import adjoint
from .adjoint import BLOCK, Inputs, Outputs

# A thread holds two numbers for each key and each query of a block.
_MOST_KEYS = 2**17
# The most blocks that a part adds into its dK and dV, which bounds their rounding in float32.
_MOST_BLOCKS = 1024
# Entries are split into up to `_ENOUGH_JOBS` jobs, each of at least these blocks and seconds.
_ENOUGH_JOBS, _FEWEST_BLOCKS, _SHORTEST_JOB = 16, 2, 1e-3
# Norms are taken beforehand, from this many coordinates, only in sums that take far longer.
_SAMPLE, _FEWEST_PAIRS, _SHORTEST_SIDE = 2**14, 2**19, 256


@np.errstate(all="ignore")
def least_precision(problem: SoftmaxProblem) -> np.dtype[Any]:
    """The problem's dtype, unless its first entry's norms show that it wouldn't suffice."""
    batch, n, m, d, _ = problem.shape
    if problem.dtype == float or batch * n * m < _FEWEST_PAIRS or min(n, m) < _SHORTEST_SIDE:
        return problem.dtype
    q, k, _, bias = problem.entry(0)
    step = -(-max(n, m) * max(d, 1) // _SAMPLE)
    q, k = q[::step].astype(float), k[::step][bias[::step] > -np.inf].astype(float)
    norms = (math.sqrt(np.einsum("ia,ia->i", x, x).max(initial=0)) for x in (q, k))
    sizes = GradientSizes._make([*norms, *[0.0] * (len(GradientSizes._fields) - 2)])
    return problem.dtype if sizes.allow(problem, problem.dtype) else np.dtype(float)


def try_gradients(
    problem: SoftmaxProblem, request: GradientRequest, least: np.dtype[Any], how: Execution
) -> tuple[Array, Array, Array, Array] | None:
    """Each entry's gradients of q, k, v and the bias, or None if the values aren't safe.

    The kernel is tried in the `least` precision, and then in float64.
    """
    if problem.k.shape[1] > _MOST_KEYS:
        return None
    arrays = problem.q, problem.k, problem.v, request.d_output, request.d_lse[..., None]
    q, k, v, d_output, d_lse = (readable(x, problem.dtype) for x in arrays)
    inputs = Inputs(q, k, v, problem.bias, problem.which, d_output, d_lse)
    found = None
    for dtype in dict.fromkeys([least, np.dtype(float)]):
        outputs, sizes = _run(problem, inputs, dtype, request, how)
        if sizes.allow(problem, dtype):
            parts = outputs.k, outputs.v, outputs.bias
            d_k, d_v, d_bias = (x[0] if len(x) == 1 else x.sum(axis=0) for x in parts)
            found = outputs.q, d_k, d_v, d_bias
        if found or math.inf in sizes:
            break
    if plan := current_plan():
        plan.backward_dtypes.append(dtype if found else None)
    return found


def _run(
    problem: SoftmaxProblem,
    inputs: Inputs,
    dtype: np.dtype[Any],
    request: GradientRequest,
    how: Execution,
) -> tuple[Outputs, GradientSizes]:
    (batch, n, dv), (_, m, d) = inputs.d_output.shape, problem.k.shape
    budget, blocks = Budget.for_pairs(problem.eps, dtype), -(-n // BLOCK)
    seconds = 3 * batch * (n + 16) * (m + 8) * COSTS.pair_seconds(d, dv, budget)
    wanted = min(_ENOUGH_JOBS, 2 * math.ceil(seconds / _SHORTEST_JOB / 2)) // batch
    parts = max(min(wanted, blocks // _FEWEST_BLOCKS), -(-blocks // _MOST_BLOCKS))
    load, count = threads.Load(parts * batch, seconds, batch * n), len(GradientSizes._fields)
    outputs = Outputs(
        np.empty((batch, n, d * request.wants("q")), dtype),
        np.empty((parts, batch, m, d * request.wants("k")), dtype),
        np.empty((parts, batch, m, dv * request.wants("v")), dtype),
        np.empty((parts, batch, m * request.wants("bias"))),
        np.zeros((load.threads(how.workers), count + CACHE_LINE // 8)),
    )
    arguments = inputs, outputs, problem.score.scale, problem.diagonal
    work = adjoint.scratch, dtype, n, m, d, dv
    threads.run(adjoint.solve, arguments, work, load, how.workers, how.progress)
    return outputs, GradientSizes(*outputs.sizes[:, :count].max(axis=0).tolist())
