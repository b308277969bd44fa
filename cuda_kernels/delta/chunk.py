"""The chunk-WY method, forwards or in reverse, in the notation of `factors`.

A block takes a few chunks at a time. Each warp builds the factors of one in shared memory, and then
each applies them all to its own columns of the state, which are in its registers.
"""

from typing import Any, NamedTuple

from numba import cuda

from ..control import anew, split, unrolled, warp_number
from ..jit import WARP, device, kernel
from ..tiles import (
    TILE,
    Stack,
    coarse,
    column_numbers,
    conj,
    like,
    read,
    registers,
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
from .record import Record, saved_in
from .sequences import CHUNK_SHIFT, Piece, Sequences, chunks_in, piece_at, slot_of
from .state import State, load_state, store_state
from .steps import advance, retreat
from .tokens import Tokens, expect, head_of, norms_at, rows_of, weights_at

WARPS = 8


class Cut(NamedTuple):
    """A job is one piece, one head and a range of value columns."""

    shift: int
    #: The tiles of columns in a job, and the chunks that it takes at a time.
    tiles: int
    depth: int
    #: The value column from which on the initial state is an identity matrix, to find a transition.
    identity: int


class Call(NamedTuple):
    sequences: Sequences
    tokens: Tokens
    #: In reverse, these two are the cotangents of O and of βV.
    values: View
    output: View
    #: By slot.
    initial: View
    final: View
    cut: Cut
    record: Record
    #: (blocks, warps, `Mode.parked_bytes`), or empty if there are no such bytes.
    parked: View


class Job(NamedTuple):
    block: int
    slot: int
    piece: Piece
    h: int
    #: The block's tiles of columns. Warp j applies chunks to the j-th of them.
    first_tile: int
    tiles: int
    warp: int


@device
def _start_of(mode: Mode, piece: Piece, step: int) -> int:
    """The first token of the chunk that is taken at this step."""
    return TILE * (chunks_in(piece) - 1 - step if mode.is_reverse else step)


@device
def _job(call: Call, first_block: int) -> Job:
    """Each phase asks anew, so that nothing of the others takes up its registers."""
    (_, heads, _, dv), most = call.final.shape, call.cut.tiles
    block, tiles = anew(first_block + cuda.blockIdx.x), split(dv + TILE - 1, TILE)[0]
    owner, part = split(block, split(tiles + most - 1, most)[0])
    slot, h = split(owner, heads)
    piece = piece_at(call.sequences, slot, call.cut.shift)
    return Job(block, slot, piece, h, part * most, min(most, tiles - part * most), warp_number())


@device
def _factors(mode: Mode, call: Call, rooms: Any, i: int) -> Factors:
    size = mode.factor_bytes + call.cut.tiles * mode.tile_bytes
    return factors_in(mode, workspace(rooms)[i * size :], call.tokens.k.shape[3])


@device
def _begin(mode: Mode, call: Call, job: Job, state: State) -> None:
    column = TILE * (job.first_tile + job.warp)
    rows = call.initial.shape[2] if job.warp < job.tiles else 0
    load_state(mode, state, call.initial[job.slot, job.h, :rows, column:])
    offset = column - call.cut.identity
    if offset > -TILE:
        for c in unrolled(mode.slabs):
            is_one = row_numbers() + (offset - TILE * c) == column_numbers()
            state.values[c] = where(is_one, 1, state.values[c])


@device
def _saved_at(mode: Mode, call: Call, job: Job, saved: View, t: int, j: int, shift: int) -> Stack:
    slot = slot_of(call.sequences, job.piece.sequence, job.piece.offset + t, shift)
    return saved_in(mode, saved[slot, job.h, job.first_tile + j])


@device
def _prepare(mode: Mode, call: Call, job: Job, factors: Factors, step: int) -> None:
    """Build the factors of the chunk that is taken at this step."""
    piece, t = job.piece, _start_of(mode, job.piece, step)
    head, first = head_of(call.tokens, piece, job.h), TILE * job.first_tile
    v = rows_of(call.values, piece, job.h)[:, first : first + TILE * job.tiles]
    if step + call.cut.depth < chunks_in(piece):
        expect(head, v, _start_of(mode, piece, step + call.cut.depth))
    norms = norms_at(mode, call.tokens, head, t)
    if mode.records and not mode.is_reverse and first == 0:
        write(rows_of(call.record.norms, piece, job.h)[t:], norms[0])
        write(rows_of(call.record.norms, piece, job.h)[t:, 1:], norms[1])
    weights = weights_at(mode, head, t, norms)
    for j in range(job.tiles):
        x = like(mode, read(mode, v[t:, TILE * j :], TILE, TILE))
        factors.values[j] = x = (conj(x) if mode.is_reverse else weights.beta * x).T
        if mode.records and mode.is_reverse:
            _saved_at(mode, call, job, call.record.columns, t, j, CHUNK_SHIFT)[1] = x
    build_factors(mode, call.tokens, head, weights, t, factors)


@device
def _apply(mode: Mode, call: Call, job: Job, factors: Factors, step: int, state: State) -> None:
    """Take the warp's columns through that chunk. Their results replace their values."""
    t, record, j = _start_of(mode, job.piece, step), call.record, job.warp
    edge = t + TILE if mode.is_reverse else t
    if mode.records and (step == 0 or edge & ((1 << record.shift) - 1) == 0):
        saved = _saved_at(mode, call, job, record.states, t, j, record.shift)
        for c in unrolled(mode.slabs):
            saved[c] = state.values[c]
    if mode.is_reverse:
        factors.values[j] = retreat(mode, state, factors, factors.values[j])
    else:
        factors.values[j] = advance(mode, state, factors, factors.values[j])


@device
def _deliver(mode: Mode, call: Call, job: Job, factors: Factors, step: int) -> None:
    """Write out that chunk's results."""
    t = _start_of(mode, job.piece, step)
    output = rows_of(call.output, job.piece, job.h)[t:, TILE * job.first_tile :]
    for j in range(job.tiles):
        x = factors.values[j]
        if mode.records:
            _saved_at(mode, call, job, call.record.columns, t, j, CHUNK_SHIFT)[0] = x
        if mode.is_reverse or not mode.records:
            write(output[:, TILE * j :], (conj(x) if mode.is_reverse else x).T)


@device
def _move(mode: Mode, source: Stack, target: Stack) -> None:
    """Park a large state while factors are built, or fetch it back."""
    if mode.parks:
        for c in unrolled(mode.slabs):
            target[c] = source[c]


@kernel(threads=WARP * WARPS)
def chunked(mode: Mode, call: Call, rooms: Any, first_block: int) -> None:
    job, blank, depth, first = _job(call, first_block), zeros(mode, TILE, TILE), call.cut.depth, 0
    own = call.parked[job.block, job.warp]
    parked = stack(own, blank)
    errors = stack(own[mode.parks * mode.slabs * mode.tile_bytes :], coarse(blank))
    state = State(registers(blank, mode.slabs), errors)
    if mode.parks:
        _begin(mode, call, job, State(parked, errors))
    else:
        _begin(mode, call, job, state)
    while first < chunks_in(job.piece):
        if job.warp < min(depth, chunks_in(job.piece) - first):
            _prepare(mode, call, job, _factors(mode, call, rooms, job.warp), first + job.warp)

        job = _job(call, first_block)
        _move(mode, parked, state.values)
        cuda.syncthreads()
        for i in range(min(depth, chunks_in(job.piece) - first) if job.warp < job.tiles else 0):
            _apply(mode, call, job, _factors(mode, call, rooms, i), first + i, state)
        _move(mode, state.values, parked)
        cuda.syncthreads()

        job = _job(call, first_block)
        if job.warp < min(depth, chunks_in(job.piece) - first):
            _deliver(mode, call, job, _factors(mode, call, rooms, job.warp), first + job.warp)
        first += depth
    _move(mode, parked, state.values)
    if job.warp < job.tiles:
        column = TILE * (job.first_tile + job.warp)
        store_state(mode, state, call.final[job.slot, job.h, :, column:])
