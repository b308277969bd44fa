"""The chunk-WY method, forwards or in reverse, in the notation of `factors`.

A block's warps are specialised, and work in rounds. Each producer builds the factors of one chunk
in shared memory. Meanwhile each consumer applies all those of the round before to its own columns
of the state, which are in its registers. So the factors have two buffers, and a round one barrier.
"""

from typing import Any, NamedTuple

from numba import cuda

from ..control import barrier, opaque, rolled, split, unrolled, warp_number
from ..jit import WARP, device, kernel
from ..tiles import (
    TILE,
    Tile,
    coarse,
    column_numbers,
    conj,
    like,
    read,
    registers,
    rounded_for,
    row_numbers,
    stack,
    where,
    workspace,
    write,
    zeros,
)
from ..views import View
from .factors import Factors, build_factors, factors_in
from .mode import SEGMENT, Mode
from .record import Record, save_weights, saved_in
from .sequences import CHUNK_SHIFT, SEGMENT_SHIFT, Piece, Sequences, chunks_in, piece_at, slot_of
from .state import State, load_state, store_state
from .steps import advance, retreat
from .tokens import Head, Tokens, chunk_squared_norms, head_of, prefetch_chunk, rows_of, weights_at

BUFFERS = 2


class Cut(NamedTuple):
    """A job is one piece, one head and a range of value columns."""

    shift: int
    #: A consumer has one tile of the job's columns.
    consumers: int
    producers: int
    #: The value column from which on the initial state is an identity matrix, to find a transition.
    identity: int


class Call(NamedTuple):
    sequences: Sequences
    tokens: Tokens
    #: In reverse, these two are the cotangents of O and of V.
    values: View
    output: View
    #: By slot.
    initial: View
    final: View
    cut: Cut
    record: Record
    #: (blocks, consumers, bytes): `State.errors`, or empty if the mode doesn't compensate.
    errors: View


class Job(NamedTuple):
    block: int
    slot: int
    piece: Piece
    h: int
    first_tile: int
    #: The slot of the piece's first segment.
    segment: int


@device
def _steps(mode: Mode, piece: Piece) -> int:
    """How many chunks are taken."""
    return (chunks_in(piece) + SEGMENT - 1) & -SEGMENT if mode.records else chunks_in(piece)


@device
def _start_of(mode: Mode, piece: Piece, step: int) -> int:
    """The first token of the chunk that is taken at this step."""
    return TILE * (_steps(mode, piece) - 1 - step if mode.is_reverse else step)


@device
def _job(call: Call, first_block: int) -> Job:
    (_, heads, _, dv), width = call.final.shape, TILE * call.cut.consumers
    block = first_block + cuda.blockIdx.x
    owner, part = split(block, split(dv + width - 1, width)[0])
    slot, h = split(owner, heads)
    piece = piece_at(call.sequences, slot, call.cut.shift)
    segment = slot_of(call.sequences, piece.sequence, piece.offset, SEGMENT_SHIFT)
    return Job(block, slot, piece, h, part * call.cut.consumers, segment)


@device
def _factors(mode: Mode, call: Call, memory: View, buffer: int, i: int) -> Factors:
    start = (buffer * call.cut.producers + i) * mode.factor_bytes
    return factors_in(mode, memory[start:], call.tokens.k.shape[3])


@device
def _build(mode: Mode, call: Call, job: Job, head: Head, step: int, factors: Factors) -> None:
    """Build the factors of the chunk that is taken at this step."""
    piece, t, first = job.piece, _start_of(mode, job.piece, step), TILE * job.first_tile
    if step + call.cut.producers < _steps(mode, piece):
        v = rows_of(call.values, piece, job.h)[:, first : first + TILE * call.cut.consumers]
        prefetch_chunk(mode, head, v, _start_of(mode, piece, step + call.cut.producers))
    weights = weights_at(mode, head, t, chunk_squared_norms(mode, head.q[t:], head.k[t:]))
    if mode.records and not mode.is_reverse and first == 0:
        saved = call.record.weights[job.segment + (t >> SEGMENT_SHIFT), opaque(job.h)]
        save_weights(mode, saved, t >> CHUNK_SHIFT & SEGMENT - 1, weights)
    build_factors(mode, head, weights, t, factors)


@device
def _produce(mode: Mode, call: Call, memory: View, first_block: int, i: int) -> None:
    job, buffer = _job(call, first_block), 0
    head = head_of(call.tokens, job.piece, job.h)
    for first in rolled(0, _steps(mode, job.piece), call.cut.producers):
        if first + i < _steps(mode, job.piece):
            _build(mode, call, job, head, first + i, _factors(mode, call, memory, buffer, i))
        barrier()
        buffer ^= 1


@device
def _begin(mode: Mode, call: Call, job: Job, column: int, state: State) -> None:
    load_state(mode, state, call.initial[job.slot, job.h, :, column:])
    offset = column - call.cut.identity
    if offset > -TILE:
        for c in unrolled(mode.slabs):
            is_one = row_numbers() + (offset - TILE * c) == column_numbers()
            state.values[c] = where(is_one, 1, state.values[c])


@device
def _apply(mode: Mode, state: State, factors: Factors, given: Tile, record: View, t: int) -> Tile:
    """Take the state through the chunk at token t, whose values have a row for each token."""
    saved, i = saved_in(mode, record[t >> SEGMENT_SHIFT]), t >> CHUNK_SHIFT & SEGMENT - 1
    if mode.records and i == (SEGMENT - 1) * mode.is_reverse:
        for c in unrolled(mode.slabs):
            saved.state[c] = state.values[c]
    if mode.is_reverse:
        d_outputs = conj(like(mode, given.T))
        if mode.records:
            saved.given[i] = d_outputs
        result = retreat(mode, state, factors, d_outputs)
    else:
        result = advance(mode, state, factors, factors.beta[0] * like(mode, given.T))
    if mode.records:
        saved.results[i] = result
    return factors.beta[0] * conj(result) if mode.is_reverse else result


@device
def _consume(mode: Mode, call: Call, memory: View, first_block: int, own: int) -> None:
    job, blank, buffer = _job(call, first_block), zeros(mode, TILE, TILE), 0
    piece, j, chunks = job.piece, job.first_tile + own, _steps(mode, job.piece)
    values = rows_of(call.values, piece, job.h)[:, TILE * j :]
    output = rows_of(call.output, piece, job.h)[:, TILE * j :]
    record = call.record.tiles[job.segment :, job.h, j]
    state = State(registers(blank, mode.slabs), stack(call.errors[job.block, own], coarse(blank)))
    _begin(mode, call, job, TILE * j, state)

    upcoming = read(mode, values[max(_start_of(mode, piece, 0), 0) :], TILE, TILE)
    for first in rolled(0, chunks, call.cut.producers):
        barrier()
        last = min(first + call.cut.producers, chunks) if TILE * j < call.final.shape[3] else 0
        for step in rolled(first, last):
            t = _start_of(mode, piece, step)
            # Only in real half precision is a step too short to hide the wait for its values.
            given = upcoming if mode.is_real_half else read(mode, values[t:], TILE, TILE)
            upcoming = read(mode, values[max(_start_of(mode, piece, step + 1), 0) :], TILE, TILE)
            factors = _factors(mode, call, memory, buffer, step - first)
            result = _apply(mode, state, factors, given, record, t)
            if mode.is_reverse or not mode.records:
                write(output[t:], rounded_for(output, result).T)
        buffer ^= 1
    job = _job(call, opaque(first_block))  # so that the loop needn't hold it in registers
    store_state(mode, state, call.final[job.slot, job.h, :, TILE * (job.first_tile + own) :])


def chunked(mode: Mode, call: Call, scratch: Any, first_block: int) -> None:
    warp, memory = warp_number(), workspace(scratch)
    if warp < call.cut.consumers:
        _consume(mode, call, memory, first_block, warp)
    else:
        _produce(mode, call, memory, first_block, warp - call.cut.consumers)


#: By `Mode.warps`.
KERNELS = {warps: kernel(threads=WARP * warps)(chunked) for warps in (8, 12)}
