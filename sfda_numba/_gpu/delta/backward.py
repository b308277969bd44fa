"""The backward pass. It starts from the arguments alone, so the forward pass saves nothing."""

from typing import Any

import numpy as np

from ..._arrays import xp as cupy
from ..._cuda.delta import finish
from ..._cuda.delta import gradients as kernels
from ..._cuda.delta.finish import Gate, Keys
from ..._cuda.delta.frame import Vectors
from ..._cuda.delta.mode import Mode
from ..._cuda.delta.record import Record
from ..._cuda.delta.sequences import CHUNK_SHIFT, SEGMENT_SHIFT
from ..._cuda.delta.tape import tape_bytes
from ..._cuda.delta.tokens import Norms
from ..._cuda.jit import WARP, Static
from ..._cuda.views import Packed
from ..._problems import Array, DeltaGradients, DeltaProblem
from . import passes, plan
from .forward import initial_of
from .operands import Operands, in_packets, packed_like, readable


def gradients(problem: DeltaProblem, cotangent: Array, result: DeltaGradients) -> None:
    """Fill in the gradients, whose `initial_state` comes holding the final state's cotangent."""
    operands, tokens, d = Operands.of(problem), problem.beta.shape, problem.k.shape[3]
    forward, reverse = _records(problem, operands, readable(cotangent, problem.dtype), result)
    real, slabs, mode = forward.norms.dtype, plan.tiles_in(d), operands.mode
    by_head = mode.has_head_decay and mode.is_half and result.log_decay.shape[3] <= 1

    def unsummed(gradient: Array, size: int) -> Array:
        """Room for the slopes of each value head and channel, if they have to be summed."""
        is_final = gradient.shape[2:] == (tokens[2], size) or not gradient.shape[3]
        dtype = np.promote_types(real, gradient.dtype) if gradient.dtype.kind == "c" else real
        return gradient if is_final else cupy.empty((*tokens, size), dtype)

    log_decay = unsummed(result.log_decay, slabs if by_head else problem.log_decay.shape[3])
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
    beta = Gate(cupy.empty((*tokens, slabs), real), result.beta)
    _find_slopes(operands, mode._replace(has_head_decay=by_head), forward, reverse, inner, beta)
    if operands.frame:
        operands.frame.move(inner, slopes, is_reverse=True)
    _finish(operands, slopes, beta, forward.norms, result)


def _records(
    problem: DeltaProblem, operands: Operands, cotangent: Array, result: DeltaGradients
) -> tuple[Record, Record]:
    """Run both ways. That gives the gradients of the initial state and of v."""
    (_, heads, d, dv), batch = problem.state_shape, len(problem.beta)

    def tiles(shift: int, count: int) -> Packed:
        slots, size = plan.slots(operands.sequences, batch, shift), operands.mode.rounded_bytes
        return Packed(cupy.empty((slots, heads, plan.tiles_in(dv), count * size), np.uint8))

    def record(vectors: int, norms: int) -> Record:
        states, columns = tiles(SEGMENT_SHIFT, plan.chunk_slabs(d)), tiles(CHUNK_SHIFT, vectors)
        return Record(
            states, columns, cupy.empty((*problem.beta.shape, norms), problem.dtype.char.lower())
        )

    forward, reverse = record(1, len(Norms._fields)), record(2, 0)
    spare = cupy.empty_like(result.initial_state)
    initial = initial_of(problem, spare)
    passes.by_chunks(operands, operands.v, cotangent[..., :0], initial, spare, forward)
    d_state = result.initial_state
    if operands.frame:
        operands.frame.turn(operands.frame.ends, d_state, spare, is_reverse=True)
        d_state = spare
    passes.by_chunks(operands, cotangent, result.v, d_state, result.initial_state, reverse, True)
    return forward, reverse


def _find_slopes(
    operands: Operands, mode: Mode, forward: Record, reverse: Record, slopes: Vectors, beta: Gate
) -> None:
    (slots, heads, _, _), slabs = forward.states.array.shape, beta.slopes.shape[3]
    common, size = kernels.triangle_bytes(mode), tape_bytes(mode)
    parts = -(-slabs // plan.sharing_warps(size, kernels.WARPS, common))
    warps = -(-slabs // parts)
    tokens, v, q, k, erase, angle = operands.with_others(
        operands.v, slopes.q, slopes.k, slopes.erase, slopes.angle
    )
    log_decay = slopes.log_decay if mode.has_head_decay else packed_like(q, slopes.log_decay)
    targets = kernels.Slopes(q, k, erase, angle, log_decay, beta.slopes)
    call = kernels.Call(operands.sequences, tokens, v, forward, reverse, targets, size)
    grid = slots * heads * parts, WARP * warps, common + warps * size
    plan.launch_with_rooms(kernels.gradients, *grid, Static(mode), call)


def _finish(
    operands: Operands, slopes: Vectors, beta: Gate, norms: Array, result: DeltaGradients
) -> None:
    given, (batch, length, heads, _) = operands.given, result.k.shape
    keys: Any = slice(0 if slopes.k is result.k and not given.normalize else None)
    decays: Any = slice(0 if slopes.log_decay is result.log_decay else None)
    arrays = in_packets(
        *(given.q, slopes.q, result.q[..., keys]), *(given.k, slopes.k, result.k[..., keys])
    )
    mode = Mode(operands.mode.precision, operands.mode.is_complex)
    blocks = -(-batch * plan.tiles_in(length) * heads // finish.WARPS)
    finish.finish[blocks, WARP * finish.WARPS](
        Static(mode), Keys(*arrays[:3]), Keys(*arrays[3:]),
        beta, Gate(slopes.log_decay, result.log_decay[..., decays]), norms, given.normalize,
    )  # fmt: skip
