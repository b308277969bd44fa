"""From a problem to the kernel's arguments, and back to a result."""

import functools

import numpy as np

from ..._core.backend import Execution
from ..._core.problems import Array, DeltaGradients, DeltaProblem, DeltaResult
from ..primitives.packing import converted, readable, readable_or_half
from ..runtime import replay, threads
from ..runtime.recording import Launch
from . import backward, batched_recurrent
from .forward import Options, States, forward
from .plan import plan
from .staging import Operands
from .tape import segment_length, tape
from .unstaging import Targets
from .workspace import workspace

# Up to this many tokens, a state is updated in place. Longer calls work on a copy, which adds
# little to their time and leaves the state intact if they fail.
_LONGEST_IN_PLACE = 16

# The backward pass takes about this many times as long as the forward one.
_BACKWARD_COST = 3
# The backward pass cuts a sequence into at most this many parts, as each repeats some of the work.
_MOST_PARTS = 4
# Each part needs a tape, which is small compared with the inputs of this many segments.
_SEGMENTS_PER_PART = 16

_INDEX_TYPES = frozenset(map(np.dtype, (np.int32, np.int64)))


def works_in_place(problem: DeltaProblem, how: Execution) -> bool:
    """Whether `solve` can and should overwrite the initial state as it goes."""
    state = problem.initial_state
    return (
        state is not None
        and (state.strides[3] == state.itemsize or state.shape[3] == 1)
        and problem.longest <= _LONGEST_IN_PLACE
    )


def solve(
    problem: DeltaProblem,
    method: str,
    in_place: bool,
    output: Array,
    checkpoints: Array | None,
    how: Execution,
) -> DeltaResult:
    """Run a problem whose state isn't empty, and fill in any checkpoints for `gradients`."""
    dtype, initial, shape = problem.dtype, problem.initial_state, problem.state_shape
    final = initial if in_place and initial is not None else np.empty(shape, dtype)
    if method != "chunk" and not in_place and batched_recurrent.applies_to(problem, output):
        is_finite = batched_recurrent.solve(
            problem, _initial(problem), output, final, how.workers, how.progress
        )
        return DeltaResult(output, final, is_finite)

    batch, length, heads, _ = problem.v.shape
    chosen = plan(shape, dtype, batch * length, problem.longest, method, how.workers)
    was_non_finite = np.zeros((shape[0], heads if in_place else 0), bool)
    saved, segment = (final, 0) if checkpoints is None else (checkpoints, segment_length(shape[2]))
    states = States(problem.bounds, _initial(problem), final, was_non_finite, saved)
    checks_first = bool(in_place and how.check_values)
    options = Options(*_options(problem), checks_first, chosen.heads, chosen.columns, segment)
    arguments = operands_of(problem, output), states, options
    spec = workspace, dtype, shape[2], chosen.columns, chosen.heads, chosen.method
    if checks_first and _has_controls(problem):
        replay.refuse()  # the kernel checks only the decay before it overwrites the state
    launch = Launch(forward, arguments, spec, chosen.load, how.workers)
    is_finite = replay.run(launch, how.progress, in_place)
    return DeltaResult(output, final, is_finite, was_non_finite if in_place else None)


def gradients(
    problem: DeltaProblem,
    checkpoints: Array | None,
    d_output: Array,
    result: DeltaGradients,
    how: Execution,
) -> None:
    """Fill in `result`. On entry, its `initial_state` holds the final state's cotangent."""
    assert checkpoints is not None
    dtype, (sequences, _, d, dv) = problem.dtype, problem.state_shape
    operands = operands_of(problem, readable_or_half(d_output, dtype))
    tokens, jobs = problem.v.shape[0] * problem.v.shape[1], sequences * problem.k.shape[2]
    seconds = _BACKWARD_COST * plan(problem.state_shape, dtype, tokens, 1, "chunk", 1).load.seconds
    count = threads.useful_threads(how.workers, seconds)
    segments = problem.longest // segment_length(d)
    parts = max(1, min(count // jobs, _MOST_PARTS, segments // _SEGMENTS_PER_PART))
    d_states = result.initial_state[None]
    if parts > 1:
        d_states = d_states.repeat(parts, axis=0)
    states = backward.States(problem.bounds, _initial(problem), checkpoints, d_states)
    targets = Targets(*(_as_reals(getattr(result, name)) for name in Targets._fields))
    options = backward.Options(*_options(problem))
    spec = tape, dtype, d, dv, _has_controls(problem), problem.v.shape[2] > problem.k.shape[2]
    load = threads.Load(jobs * parts, seconds, d_output.size // dv)
    threads.run(
        backward.backward,
        (operands, states, targets, options),
        spec,
        load,
        how.workers,
        how.progress,
    )
    result.initial_state[...] = d_states[0]


def _options(problem: DeltaProblem) -> tuple[float, bool, bool]:
    """Those that both passes have."""
    return problem.scale, problem.normalize, problem.has_head_decay and problem.erase is None


def _has_controls(problem: DeltaProblem) -> bool:
    return not (problem.phase is problem.rotation is problem.permutation is None)


def _as_reals(x: Array) -> Array:
    return x.view(x.real.dtype) if x.dtype.kind == "c" else x


def _initial(problem: DeltaProblem) -> Array:
    state = problem.initial_state
    return _zeros(problem.state_shape) if state is None else readable(state, problem.dtype)


@functools.lru_cache(maxsize=8)
def _zeros(shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(np.float32(0), shape)


def operands_of(problem: DeltaProblem, output: Array) -> Operands:
    dtype, permutation = problem.dtype, problem.permutation
    real = dtype.char.lower()
    absent = output[..., :0]
    if permutation is not None and permutation.dtype not in _INDEX_TYPES:
        permutation = converted(permutation, np.int32 if permutation.itemsize < 4 else np.int64)
    return Operands(
        readable_or_half(problem.q, dtype),
        readable_or_half(problem.k, dtype),
        readable_or_half(problem.v, dtype),
        readable_or_half(problem.log_decay, real),
        readable_or_half(problem.beta[..., None], real),
        absent if problem.phase is None else readable_or_half(problem.phase, np.float64),
        absent if problem.rotation is None else readable_or_half(problem.rotation, np.float64),
        absent if permutation is None else permutation,
        absent if problem.erase is None else readable_or_half(problem.erase, dtype),
        output,
    )
