"""The backward pass. It starts from the arguments alone, so the forward pass saves nothing."""

from typing import Any

import numpy as np

from ..._arrays import xp as cupy
from ..._cuda.delta import finish
from ..._cuda.delta import gradients as kernels
from ..._cuda.delta.finish import Keys, Values
from ..._cuda.delta.frame import Vectors
from ..._cuda.delta.record import Record
from ..._cuda.delta.sequences import CHUNK_SHIFT
from ..._cuda.jit import WARP, Static
from ..._problems import Array, DeltaGradients, DeltaProblem
from . import passes, plan
from .forward import initial_of
from .operands import Operands, in_packets, readable


def gradients(problem: DeltaProblem, cotangent: Array, result: DeltaGradients) -> None:
    """Fill in the gradients, whose `initial_state` comes holding the final state's cotangent."""
    operands, tokens, d = Operands.of(problem), problem.beta.shape, problem.k.shape[3]
    forward, reverse = _records(problem, operands, readable(cotangent, problem.dtype), result)
    real = forward.norms.dtype

    def unsummed(gradient: Array, size: int) -> Array:
        """Room for the slopes of each value head and channel, if they have to be summed."""
        is_final = gradient.shape[2:] == (tokens[2], size) or not gradient.shape[3]
        dtype = np.promote_types(real, gradient.dtype) if gradient.dtype.kind == "c" else real
        return gradient if is_final else cupy.empty((*tokens, size), dtype)

    log_decay = unsummed(result.log_decay, problem.log_decay.shape[3])
    slopes = Vectors(
        unsummed(result.q, d), unsummed(result.k, d), result.erase, log_decay, result.angle
    )
    inner = slopes
    if operands.frame:
        dtypes = [problem.dtype] * 3 + [real] * 2
        sizes = [d * bool(x.shape[3]) for x in slopes]
        inner = Vectors(
            *(cupy.empty((*tokens, n), dtype) for n, dtype in zip(sizes, dtypes, strict=True))
        )
    beta_slopes = cupy.empty((*tokens, plan.tiles_in(d)), real)
    _find_slopes(operands, forward, reverse, inner, beta_slopes)
    if operands.frame:
        operands.frame.move(inner, slopes, is_reverse=True)
    if log_decay is not result.log_decay:
        log_decay.sum(axis=3, keepdims=True, out=result.log_decay)
    _finish(operands, slopes, beta_slopes, forward.norms, result)


def _records(
    problem: DeltaProblem, operands: Operands, cotangent: Array, result: DeltaGradients
) -> tuple[Record, Record]:
    """Run both ways. That gives the gradient of the initial state, and in `result.v` that of βV."""
    (_, heads, d, dv), batch = problem.state_shape, len(problem.beta)
    shift, size = plan.segment_shift(d), operands.mode.rounded_bytes

    def record(vectors: int, norms: int) -> Record:
        def tiles(shift: int, count: int) -> Array:
            slots = plan.slots(operands.sequences, batch, shift)
            return cupy.empty((slots, heads, plan.tiles_in(dv), count * size), np.uint8)

        weights = cupy.empty((*problem.beta.shape, norms), problem.dtype.char.lower())
        return Record(
            tiles(shift, plan.chunk_slabs(d)), shift, tiles(CHUNK_SHIFT, vectors), weights
        )

    forward, reverse, spare = record(1, 3), record(2, 0), cupy.empty_like(result.initial_state)
    initial = initial_of(problem, spare)
    passes.by_chunks(operands, operands.v, cotangent[..., :0], initial, spare, forward)
    d_state = result.initial_state
    if operands.frame:
        operands.frame.turn(operands.frame.ends, d_state, spare, is_reverse=True)
        d_state = spare
    passes.by_chunks(operands, cotangent, result.v, d_state, result.initial_state, reverse, True)
    return forward, reverse


def _find_slopes(
    operands: Operands, forward: Record, reverse: Record, slopes: Vectors, beta_slopes: Array
) -> None:
    slots, heads, tiles, _ = forward.states.shape
    size = kernels.tape_bytes(operands.mode, tiles, 1 << forward.shift - CHUNK_SHIFT)
    warps = plan.sharing_warps(size, kernels.WARPS)
    grid = -(-slots * heads * beta_slopes.shape[3] // warps), WARP * warps, warps * size
    tokens, *targets = operands.with_others(*slopes)
    plan.launch_with_rooms(
        kernels.gradients, *grid, Static(operands.mode), operands.sequences, tokens,
        forward, reverse, kernels.Slopes(*targets, beta_slopes), size,
    )  # fmt: skip


def _finish(
    operands: Operands, slopes: Vectors, beta_slopes: Array, norms: Array, result: DeltaGradients
) -> None:
    given, (batch, length, heads, _) = operands.given, result.k.shape
    wanted: Any = slice(0 if slopes.k is result.k and not given.normalize else None)
    arrays = in_packets(
        *(given.q, slopes.q, result.q[..., wanted]),
        *(given.k, slopes.k, result.k[..., wanted]),
        *(operands.v, result.v),
    )
    blocks = -(-batch * plan.tiles_in(length) * heads // finish.WARPS)
    finish.finish[blocks, WARP * finish.WARPS](
        Static(operands.mode), Keys(*arrays[:3]), Keys(*arrays[3:6]),
        Values(*arrays[6:], given.beta, beta_slopes, result.beta),
        norms, given.normalize, bool(given.erase.shape[3]),
    )  # fmt: skip
