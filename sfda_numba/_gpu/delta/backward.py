"""The backward pass. It starts from the arguments alone, so the forward pass saves nothing."""

import numpy as np

from ..._core.problems import Array, DeltaGradients, DeltaProblem
from ..._cuda.delta import gradients as kernels
from ..._cuda.delta import sums
from ..._cuda.delta.frame import Vectors
from ..._cuda.delta.mode import Mode
from ..._cuda.delta.record import Record, record_bytes
from ..._cuda.delta.sequences import SEGMENT_SHIFT
from ..._cuda.delta.tape import tape_bytes
from ..._cuda.jit import WARP, Static
from ..._cuda.views import Packed
from ..arrays import xp
from . import passes, plan
from .forward import initial_of
from .operands import Operands, packed_like, readable, zero_padding


def gradients(problem: DeltaProblem, cotangent: Array, result: DeltaGradients) -> None:
    """Fill in the gradients, whose `initial_state` comes holding the final state's cotangent."""
    operands, tokens, d = Operands.of(problem), problem.beta.shape, problem.k.shape[3]
    records = _records(problem, operands, readable(cotangent, problem.dtype), result)
    real, mode = np.finfo(problem.dtype).dtype, operands.mode
    by_head = mode.has_head_decay and result.log_decay.shape[3] <= 1
    mode = mode._replace(slabs=plan.chunk_slabs(d), has_head_decay=by_head)

    def unsummed(gradient: Array, size: int) -> Array:
        """Room for the slopes of each value head and channel, if they have to be summed."""
        is_final = gradient.shape[2:] == (tokens[2], size) or not gradient.shape[3]
        dtype = problem.dtype if gradient.dtype.kind == "c" else real
        return gradient if is_final else xp.empty((*tokens, size), dtype)

    log_decay = unsummed(result.log_decay, 1 if by_head else problem.log_decay.shape[3])
    slopes = Vectors(
        unsummed(result.q, d), unsummed(result.k, d), result.erase, log_decay, result.angle
    )
    inner = slopes
    if operands.frame:
        dtypes = [problem.dtype] * 3 + [real] * 2
        sizes = [d * bool(x.shape[3]) for x in slopes]
        inner = Vectors(
            *(xp.empty((*tokens, n), dtype) for n, dtype in zip(sizes, dtypes, strict=True))
        )
    _find_slopes(operands, mode, records, inner, result.beta)
    if operands.frame:
        operands.frame.move(inner, slopes, is_reverse=True)
    for found, gradient in (
        (slopes.q, result.q),
        (slopes.k, result.k),
        (log_decay, result.log_decay),
    ):
        if found is not gradient and gradient.size:
            _sum_groups(found, gradient)
    zero_padding(problem, operands.sequences, result[:-1])


def _records(
    problem: DeltaProblem, operands: Operands, cotangent: Array, result: DeltaGradients
) -> tuple[Record, Record]:
    """Run both ways. That gives the gradients of the initial state and of v."""
    _, heads, d, dv = problem.state_shape
    segments = plan.slots(operands.sequences, len(problem.beta), SEGMENT_SHIFT), heads

    def record(is_reverse: bool) -> Record:
        tile_bytes, weight_bytes = record_bytes(passes.chunk_mode(operands.mode, d, is_reverse))
        tiles = xp.empty((*segments, plan.tiles_in(dv), tile_bytes), np.uint8)
        return Record(Packed(tiles), Packed(xp.empty((*segments, weight_bytes), np.uint8)))

    forward, reverse, spare = record(False), record(True), xp.empty_like(result.initial_state)
    initial = initial_of(problem, spare)
    passes.by_chunks(operands, operands.v, cotangent[..., :0], initial, spare, forward)
    d_state = result.initial_state
    if operands.frame:
        operands.frame.turn(operands.frame.ends, d_state, spare, is_reverse=True)
        d_state = spare
    passes.by_chunks(operands, cotangent, result.v, d_state, result.initial_state, reverse, True)
    return forward, reverse


def _find_slopes(
    operands: Operands, mode: Mode, records: tuple[Record, Record], slopes: Vectors, beta: Array
) -> None:
    slots, heads, _, _ = records[0].tiles.array.shape
    slabs, common, size = (
        plan.tiles_in(slopes.k.shape[3]),
        kernels.triangle_bytes(mode),
        tape_bytes(mode),
    )
    turns = -(-slabs // plan.sharing_warps(size, kernels.WARPS, common))
    warps = -(-slabs // turns)
    tokens, v, q, k, erase, angle = operands.with_others(
        operands.v, slopes.q, slopes.k, slopes.erase, slopes.angle
    )
    (log_decay,) = packed_like(q, slopes.log_decay)
    parts = [
        xp.empty((*beta.shape[:3], n), beta.dtype) for n in (slabs * mode.has_head_decay, slabs)
    ]
    targets = kernels.Slopes(q, k, erase, angle, log_decay, beta, *parts)
    call = kernels.Call(operands.sequences, tokens, v, *records, targets, size)
    grid = slots * heads, WARP * warps, common + warps * size
    plan.launch_with_rooms(kernels.gradients, *grid, Static(mode), call)


def _sum_groups(slopes: Array, gradient: Array) -> None:
    """Both are contiguous, and each row of the gradient is the sum of some adjacent slopes."""
    total = gradient.reshape(-1, gradient.shape[3])
    blocks = -(-total.size // sums.THREADS)
    sums.sum_groups[blocks, sums.THREADS](slopes.reshape(len(total), -1, total.shape[1]), total)
