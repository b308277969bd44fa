"""The chunk-WY method, forwards or in reverse, in the notation of `factors`.

A block's warps are specialised, and work in rounds. Each producer builds the factors of one chunk
in shared memory. Meanwhile each consumer applies all those of the round before to its own columns
of the state, which are in its registers. So the factors have two buffers, and a round one barrier.
"""

import functools
from typing import Any, NamedTuple

from numba import cuda

from ..control import rolled, split, unrolled, warp_number
from ..jit import WARP, Kernel, device, kernel
from ..tiles import (
    TILE,
    Stack,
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
from .mode import Mode
from .record import Record, save_norms, saved_in
from .sequences import CHUNK_SHIFT, SEGMENT_SHIFT, Piece, Sequences, chunks_in, piece_at, slot_of
from .state import State, load_state, store_state
from .steps import advance, retreat
from .tokens import Tokens, expect, head_of, norms_at, rows_of, weights_at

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


@device
def _start_of(mode: Mode, piece: Piece, step: int) -> int:
    """The first token of the chunk that is taken at this step."""
    return TILE * (chunks_in(piece) - 1 - step if mode.is_reverse else step)


@device
def _job(call: Call, first_block: int) -> Job:
    (_, heads, _, dv), width = call.final.shape, TILE * call.cut.consumers
    block = first_block + cuda.blockIdx.x
    owner, part = split(block, split(dv + width - 1, width)[0])
    slot, h = split(owner, heads)
    piece = piece_at(call.sequences, slot, call.cut.shift)
    return Job(block, slot, piece, h, part * call.cut.consumers)


@device
def _factors(mode: Mode, call: Call, memory: View, buffer: int, i: int) -> Factors:
    start = (buffer * call.cut.producers + i) * mode.factor_bytes
    return factors_in(mode, memory[start:], call.tokens.k.shape[3])


@device
def _build(mode: Mode, call: Call, job: Job, step: int, factors: Factors) -> None:
    """Build the factors of the chunk that is taken at this step."""
    piece, t = job.piece, _start_of(mode, job.piece, step)
    head, first = head_of(call.tokens, piece, job.h), TILE * job.first_tile
    if step + call.cut.producers < chunks_in(piece):
        v = rows_of(call.values, piece, job.h)[:, first : first + TILE * call.cut.consumers]
        expect(head, v, _start_of(mode, piece, step + call.cut.producers))
    norms = norms_at(mode, call.tokens, head, t)
    if mode.records and not mode.is_reverse and first == 0:
        save_norms(rows_of(call.record.norms, piece, job.h)[t:], norms)
    build_factors(mode, head, norms, weights_at(mode, call.tokens, head, t, norms), t, factors)


@device
def _produce(mode: Mode, call: Call, memory: View, first_block: int, i: int) -> None:
    job, buffer = _job(call, first_block), 0
    for first in rolled(0, chunks_in(job.piece), call.cut.producers):
        if first + i < chunks_in(job.piece):
            _build(mode, call, job, first + i, _factors(mode, call, memory, buffer, i))
        cuda.syncthreads()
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
def _own_records(call: Call, job: Job, saved: View, j: int, shift: int) -> View:
    """(·, bytes): a consumer's part of a record, from the start of the piece on."""
    slot = slot_of(call.sequences, job.piece.sequence, job.piece.offset, shift)
    return saved[slot:, job.h, j]


@device
def _apply(mode: Mode, state: State, factors: Factors, given: Tile, saved: Stack) -> Tile:
    """Take the state through a chunk, whose values have a row for each token."""
    x = like(mode, given.T)
    if not mode.is_reverse:
        result = advance(mode, state, factors, factors.beta[0] * x)
    else:
        result = retreat(mode, state, factors, conj(x))
    if mode.records:
        saved[0] = result
    if mode.records and mode.is_reverse:
        saved[1] = conj(x)
    return factors.beta[0] * conj(result) if mode.is_reverse else result


@device
def _consume(mode: Mode, call: Call, memory: View, first_block: int, own: int) -> None:
    job, blank, record, buffer = _job(call, first_block), zeros(mode, TILE, TILE), call.record, 0
    piece, j, chunks = job.piece, job.first_tile + own, chunks_in(job.piece)
    values = rows_of(call.values, piece, job.h)[:, TILE * j :]
    output = rows_of(call.output, piece, job.h)[:, TILE * j :]
    states = _own_records(call, job, record.states, j, SEGMENT_SHIFT)
    columns = _own_records(call, job, record.columns, j, CHUNK_SHIFT)
    state = State(registers(blank, mode.slabs), stack(call.errors[job.block, own], coarse(blank)))
    _begin(mode, call, job, TILE * j, state)

    upcoming = read(mode, values[max(_start_of(mode, piece, 0), 0) :], TILE, TILE)
    for first in rolled(0, chunks, call.cut.producers):
        cuda.syncthreads()
        last = min(first + call.cut.producers, chunks) if TILE * j < call.final.shape[3] else 0
        for step in rolled(first, last):
            t, given = _start_of(mode, piece, step), upcoming
            upcoming = read(mode, values[max(_start_of(mode, piece, step + 1), 0) :], TILE, TILE)
            edge = t + TILE if mode.is_reverse else t
            if mode.records and (step == 0 or edge & ((1 << SEGMENT_SHIFT) - 1) == 0):
                saved = saved_in(mode, states[t >> SEGMENT_SHIFT])
                for c in unrolled(mode.slabs):
                    saved[c] = state.values[c]
            factors = _factors(mode, call, memory, buffer, step - first)
            result = _apply(mode, state, factors, given, saved_in(mode, columns[t >> CHUNK_SHIFT]))
            if mode.is_reverse or not mode.records:
                write(output[t:], rounded_for(output, result).T)
        buffer ^= 1
    store_state(mode, state, call.final[job.slot, job.h, :, TILE * j :])


def chunked(mode: Mode, call: Call, rooms: Any, first_block: int) -> None:
    warp, memory = warp_number(), workspace(rooms)
    if warp < call.cut.consumers:
        _consume(mode, call, memory, first_block, warp)
    else:
        _produce(mode, call, memory, first_block, warp - call.cut.consumers)


@functools.cache
def chunked_for(warps: int) -> Kernel:
    """The kernel for `Mode.warps`."""
    return kernel(threads=WARP * warps)(chunked)
