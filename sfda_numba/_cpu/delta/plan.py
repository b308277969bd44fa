"""Choosing the method, cutting a problem into jobs, and running them."""

from typing import Any

import numpy as np

from ..._problems import Array, DeltaProblem, DeltaResult
from .. import threads
from ..machine import VECTOR_BYTES
from ..simd import Erased
from ..transfer import converted, readable
from .forward import Options, States, forward
from .staging import Operands
from .workspace import CHUNK, Method, panel_width, workspace

# Below this mean length, packing the state for the chunk method costs more than it saves.
_SHORTEST_CHUNKED = 5
_TINY = 16
# Up to this mean length a state is updated where it lies. Longer calls work on a copy, which is
# cheap beside them and leaves the state whole if they fail.
_LONGEST_IN_PLACE = 2 * CHUNK
# Heads share a job until a token's keys make this many contiguous bytes, or until their states
# would crowd the second-level cache.
_RUN_BYTES = 2048
_STATE_BYTES = 256 * 1024
# Staging a token and building its factors costs as much as this many vectors of state columns.
_SETUP_VECTORS = 3
# A rough rate of vector multiply-adds per second, for deciding on threads.
_RATE = 4e9

_INDEX_TYPES = frozenset(map(np.dtype, (np.int32, np.int64)))


def works_in_place(problem: DeltaProblem) -> bool:
    """Whether `solve` can and should overwrite the initial state as it goes."""
    state, bounds = problem.initial_state, problem.bounds
    return (
        state is not None
        and state.strides[3] == state.itemsize
        and bounds[-1] <= _LONGEST_IN_PLACE * len(state)
    )


def solve(
    problem: DeltaProblem, method: str, in_place: bool, workers: int, progress: bool
) -> DeltaResult:
    """Run a problem that has at least one key channel and one value column."""
    dtype, initial = problem.dtype, problem.initial_state
    sequences, all_heads, d, dv = shape = problem.state_shape
    tokens = problem.v.shape[0] * problem.v.shape[1]

    output = np.empty(problem.v.shape, dtype)
    final = initial if in_place and initial is not None else np.empty(shape, dtype)
    if initial is None:
        initial = np.broadcast_to(np.zeros((), dtype), shape)
    started_finite = np.ones((sequences, all_heads if in_place else 0), bool)
    states = States(problem.bounds, readable(initial, dtype), final, started_finite)
    operands = _operands(problem, output)

    chosen = _method(method, tokens / sequences, d, dv * dtype.itemsize)
    vectors = dv * dtype.itemsize / VECTOR_BYTES + _SETUP_VECTORS
    products = 6 if dtype.kind == "c" else 3
    seconds = (tokens + sequences) * all_heads * (d + CHUNK) * vectors * products / _RATE
    thread_count = threads.useful_threads(workers, seconds)
    heads, columns = _job_shape(problem, thread_count)
    options = Options(problem.scale, problem.normalize, heads, columns)
    thread_count = min(thread_count, sequences * -(-all_heads // heads) * -(-dv // columns))

    def work(shift: threads.Shift) -> bool:
        room = workspace(dtype, d, columns, heads, chosen)
        return forward(operands, states, options, room, shift)

    finite = threads.run(work, thread_count, seconds=seconds, total=output.size, progress=progress)
    return DeltaResult(output, final, all(finite), started_finite if in_place else None)


def _method(asked: str, length: float, d: int, row_bytes: int) -> Method:
    if asked == "chunk":
        return Method.CHUNK
    if length < _SHORTEST_CHUNKED:
        return Method.DIRECT
    is_tiny = d * -(-row_bytes // 16) <= _TINY
    return Method.RECURRENT if asked == "recurrent" or is_tiny else Method.CHUNK


def _operands(problem: DeltaProblem, output: Array) -> Operands:
    dtype, permutation = problem.dtype, problem.permutation
    real = dtype.char.lower()
    absent = output[..., :0].view(Erased)

    def optional(array: Array | None, dtype: Any) -> Erased:
        return absent if array is None else readable(array, dtype)

    if permutation is not None and permutation.dtype not in _INDEX_TYPES:
        permutation = converted(permutation, np.int32 if permutation.itemsize < 4 else np.int64)
    return Operands(
        readable(problem.q, dtype),
        readable(problem.k, dtype),
        readable(problem.v, dtype),
        readable(problem.log_decay, real),
        readable(problem.beta[..., None], real),
        optional(problem.phase, np.float64),
        optional(problem.rotation, np.float64),
        absent if permutation is None else permutation.view(Erased),
        optional(problem.erase, dtype),
        output,
    )


def _job_shape(problem: DeltaProblem, thread_count: int) -> tuple[int, int]:
    """The heads and columns of a job that should finish soonest. They don't affect the results."""
    sequences, all_heads, d, dv = problem.state_shape
    itemsize, width = problem.dtype.itemsize, panel_width(problem.dtype)
    panels = -(-dv // width)
    most_heads = min(all_heads, _RUN_BYTES // (d * itemsize), _STATE_BYTES // (d * dv * itemsize))
    most_heads = max(most_heads, 1)
    if thread_count == 1:
        return most_heads, panels * width

    lengths = np.diff(problem.bounds)
    longest, mean = int(lengths.max()), float(lengths.mean())

    def duration(shape: tuple[int, int]) -> float:
        heads, columns = shape
        jobs = sequences * -(-all_heads // heads) * -(-dv // columns)
        tokens = max(-(-jobs // thread_count) * mean, longest)
        return tokens * heads * (columns * itemsize / VECTOR_BYTES + _SETUP_VECTORS)

    # Columns are independent, but each part of a head repeats its setup.
    splits = range(2, min(thread_count, panels) + 1)
    shapes = [(heads, panels * width) for heads in range(most_heads, 0, -1)]
    shapes += [(1, -(-panels // parts) * width) for parts in splits]
    return min(shapes, key=duration)
