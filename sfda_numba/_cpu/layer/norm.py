"""The gated RMS norm. A job is a range of rows, which doesn't depend on the number of threads."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._core.layer import Norm
from ..._core.problems import Array
from ..primitives.packing import gather_any, readable_or_half, scatter_any
from ..runtime import threads
from ..runtime.jit import REAL_DTYPES, inline, kernel
from ..runtime.machine import flush_denormals, restore_mode
from ..runtime.scratch import aligned, padded
from ..runtime.threads import WorkerContext, claim, flag_error, hand_over, report
from ..simd import AnyView, View, any_lane, astype, fma, lane_sum, lanes, span, spans, zeros
from .elementwise import (
    CODES,
    ENTRY_SECONDS,
    UNIT,
    UNROLL,
    activation,
    exceeds,
    largest,
    working_dtype,
)

# Rows are packed until they have this many entries, which stay in the first-level cache.
_PACKED = 2048
# Each job has its own sum for the weight's gradient, so they are few.
_MOST_JOBS = 128


class Operands(NamedTuple):
    x: AnyView  # (rows, d)
    gate: AnyView  # (rows, d)
    weight: AnyView  # (1, d)
    activation: int
    eps: float
    rows_per_job: int


class Gradients(NamedTuple):
    x: AnyView  # (rows, d)
    gate: AnyView  # (rows, d)
    #: (jobs, padded d), float64: each job's part of the sum.
    weight: View


class Workspace(NamedTuple):
    """Packed rows. Each result takes the place of its operand."""

    x: View
    gate: View
    cotangent: View
    weight: View


def _workspace(dtype: np.dtype[Any], d: int) -> Workspace:
    size = padded(d, UNIT)
    blocks = (aligned(dtype, -(-_PACKED // size), size) for _ in range(3))
    return Workspace._make([*blocks, aligned(dtype, 1, size)])


def normalize(problem: Norm, workers: int, progress: bool) -> tuple[Array, bool]:
    output = np.empty(problem.x.shape, problem.x.dtype)
    return output, _run(_forward, problem, (output, largest(output.dtype)), workers, progress)


def norm_gradients(
    problem: Norm, d_output: Array, workers: int, progress: bool
) -> tuple[Array, Array, Array]:
    x, d = problem.x, len(problem.weight)
    dtype = working_dtype(x.dtype)
    d_gate = np.empty(x.shape, x.dtype if problem.gate.dtype == x.dtype else dtype)
    parts = np.zeros((min(len(x), _MOST_JOBS), padded(d, UNIT)))
    found = Gradients(np.empty(x.shape, x.dtype), d_gate, parts)
    _run(_backward, problem, (readable_or_half(d_output, dtype), found), workers, progress)
    with np.errstate(invalid="ignore", over="ignore"):
        return found.x, found.gate, parts[:, :d].sum(axis=0)


def _run(function: Any, problem: Norm, rest: Any, workers: int, progress: bool) -> bool:
    x, (rows, d) = problem.x, problem.x.shape
    if not x.size:
        return True
    dtype, per_job = working_dtype(x.dtype), max(-(-rows // _MOST_JOBS), _PACKED // d)
    arrays = (readable_or_half(array, dtype) for array in (x, problem.gate, problem.weight[None]))
    operands = Operands._make([*arrays, CODES[problem.activation], problem.eps, per_job])
    load = threads.Load(-(-rows // per_job), x.size * ENTRY_SECONDS, rows)
    return threads.run(function, (operands, *rest), (_workspace, dtype, d), load, workers, progress)


@inline
def dot(x: View, y: View) -> float:
    """Of two padded rows, in double precision, where no product of single ones overflows."""
    total = astype(zeros(x, span(0, lanes(x, 1))), np.float64)
    for c in spans(x.shape[0], lanes(x, 1)):
        total = fma(astype(x[c], total), y[c], total)
    return lane_sum(total)


@inline
def _inverse_rms(x: View, d: int, eps: float) -> float:
    return 1 / math.sqrt(dot(x, x) / d + eps)


@inline
def normalize_row(
    x: View, gate: View, weight: View, d: int, code: int, eps: float, limit: float
) -> bool:
    """Replace `x`, a padded row of `d` entries, and return whether a result `exceeds` the limit."""
    inverse, wide = _inverse_rms(x, d, eps), lanes(x, UNROLL)
    is_bad = exceeds(zeros(x, span(0, wide)), limit)
    for c in spans(x.shape[0], wide):
        x[c] = y = x[c] * inverse * weight[c] * activation(code, gate[c])[0]
        is_bad |= exceeds(y, limit)
    return any_lane(is_bad)


@kernel(key=lambda *arguments: arguments[-2].x.dtype, variants=REAL_DTYPES)
def _forward(
    operands: Operands, output: AnyView, limit: float, work: Workspace, context: WorkerContext
) -> None:
    """Flag an error if an output `exceeds` the limit."""
    if hand_over(context.mailbox):
        return
    (rows, d), code, eps = operands.x.shape, operands.activation, operands.eps
    mode, is_bad = flush_denormals(), False
    gather_any(operands.weight, work.weight)
    first = operands.rows_per_job * claim(context)
    while first < rows and report(context, 0):
        end = min(first + operands.rows_per_job, rows)
        for start in range(first, end, work.x.shape[0]):
            count = min(work.x.shape[0], end - start)
            gather_any(operands.x[start : start + count], work.x)
            gather_any(operands.gate[start : start + count], work.gate)
            for i in range(count):
                is_bad |= normalize_row(
                    work.x[i], work.gate[i], work.weight[0], d, code, eps, limit
                )
            scatter_any(work.x[:count], output[start:])
        report(context, end - first)
        first = operands.rows_per_job * claim(context)
    restore_mode(mode)
    if is_bad:
        flag_error(context)


@kernel(key=lambda *arguments: arguments[-2].x.dtype, variants=REAL_DTYPES)
def _backward(
    operands: Operands,
    cotangent: AnyView,
    gradients: Gradients,
    work: Workspace,
    context: WorkerContext,
) -> None:
    if hand_over(context.mailbox):
        return
    rows, mode = operands.x.shape[0], flush_denormals()
    gather_any(operands.weight, work.weight)
    job = claim(context)
    while job * operands.rows_per_job < rows and report(context, 0):
        first = job * operands.rows_per_job
        end = min(first + operands.rows_per_job, rows)
        for start in range(first, end, work.x.shape[0]):
            count = min(work.x.shape[0], end - start)
            gather_any(operands.x[start : start + count], work.x)
            gather_any(operands.gate[start : start + count], work.gate)
            gather_any(cotangent[start : start + count], work.cotangent)
            for i in range(count):
                _row_gradients(operands, work, i, gradients.weight[job])
            scatter_any(work.x[:count], gradients.x[start:])
            scatter_any(work.gate[:count], gradients.gate[start:])
        report(context, end - first)
        job = claim(context)
    restore_mode(mode)


@inline
def _row_gradients(operands: Operands, work: Workspace, i: int, d_weight: View) -> None:
    """With u = x / rms, the gradient of x is (du − u · mean(du · u)) / rms."""
    x, gate, cotangent, weight = work.x[i], work.gate[i], work.cotangent[i], work.weight[0]
    d, wide = operands.x.shape[1], lanes(x, UNROLL)
    inverse = _inverse_rms(x, d, operands.eps)
    for c in spans(x.shape[0], wide):
        value, slope = activation(operands.activation, gate[c])
        x[c] = unit = x[c] * inverse
        d_factors = cotangent[c] * unit
        d_weight[c] += d_factors * value
        gate[c] = d_factors * weight[c] * slope
        cotangent[c] *= weight[c] * value
    mean = dot(cotangent, x) / d
    for c in spans(x.shape[0], wide):
        x[c] = fma(x[c], -mean, cotangent[c]) * inverse
