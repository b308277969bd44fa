"""The chunk-WY method, forwards or in reverse, in the notation of `factors`.

A block takes a few chunks at a time. Each warp builds the factors of one in shared memory, and then
each applies them all to its own columns of the state, which never leaves the registers.
"""

import math
from typing import Any, NamedTuple

from numba import cuda

from ..control import unrolled, warp_number
from ..jit import WARP, device, kernel
from ..tiles import (
    TILE,
    Tile,
    column_numbers,
    conj,
    dot,
    everywhere,
    is_finite,
    like,
    prefetch,
    read,
    real_zeros,
    registers,
    rounded,
    row_numbers,
    stack,
    where,
    workspace,
    write,
    zeros,
)
from ..views import View
from .factors import Factors, build_factors, factors_in, fade_at
from .mode import Mode
from .sequences import Piece, Sequences, piece_at, slot_of
from .state import State, load_state, store_state, update
from .tokens import Tokens, expect, head_of, norms_at, rows_of, weights_at

WARPS = 8
#: A chunk is a piece with this shift.
CHUNK_SHIFT = 4


class Cut(NamedTuple):
    """A job is one piece, one head and a range of value columns."""

    shift: int
    #: The tiles of columns in a job, and the chunks that it takes at a time.
    tiles: int
    depth: int
    #: The value column from which on the initial state is an identity matrix, to find a transition.
    identity: int


class Record(NamedTuple):
    """What a pass leaves for `gradients`, as rounded tiles. It is all empty if none is wanted."""

    #: (slots, heads, tiles, bytes): the state on entering each segment of 2^shift tokens.
    states: View
    shift: int
    #: (slots, heads, tiles, bytes), by chunk: U, or in reverse the cotangents of βV and of O.
    columns: View
    #: (B, T, heads, 2): `norms_at`.
    norms: View


@device
def _causal(mode: Mode, x: Tile, triangle: Tile, start: Tile) -> Tile:
    """`dot`, except that a NaN can't travel back in time through the zeros of the triangle."""
    is_sound = is_finite(x)
    if everywhere(is_sound):
        return dot(x, triangle, start)
    ones = real_zeros(mode, TILE, TILE) + 1
    faults = dot(where(is_sound, 0, ones), where(row_numbers() >= column_numbers(), ones, 0))
    return where(faults > 0, math.nan, dot(where(is_sound, x, 0), triangle, start))


@device
def _advance(mode: Mode, state: State, factors: Factors, values: Tile) -> tuple[Tile, Tile]:
    """Return U and O."""
    blank = zeros(mode, TILE, TILE)
    residuals, seen = values, blank
    for c in unrolled(mode.slabs):
        x = rounded(state.values[c])
        residuals, seen = dot(x, factors.erasers[c], residuals), dot(x, factors.queries[c], seen)
    writes = _causal(mode, residuals, factors.triangles[0], blank)
    for c in unrolled(mode.slabs):
        update(mode, state, c, fade_at(factors, c), dot(writes, factors.writers[c]))
    return writes, _causal(mode, writes, factors.triangles[1], seen)


@device
def _retreat(mode: Mode, state: State, factors: Factors, d_outputs: Tile) -> Tile:
    """The transpose of `_advance`. Return the cotangent of βV."""
    d_writes = dot(d_outputs, factors.triangles[1])
    for c in unrolled(mode.slabs):
        d_writes = dot(state.values[c], factors.writers[c], d_writes)
    d_residuals = dot(d_writes, factors.triangles[0])
    for c in unrolled(mode.slabs):
        change = dot(d_residuals, factors.erasers[c], dot(d_outputs, factors.queries[c]))
        update(mode, state, c, fade_at(factors, c), change)
    return d_residuals


@device
def _start_of(mode: Mode, piece: Piece, step: int) -> int:
    """The first token of the chunk that is taken at this step."""
    last = (piece.stop - piece.start - 1) >> CHUNK_SHIFT
    return TILE * (last - step if mode.is_reverse else step)


@device
def _save_state(
    mode: Mode,
    state: State,
    sequences: Sequences,
    piece: Piece,
    t: int,
    record: Record,
    h: int,
    j: int,
) -> None:
    """If the chunk at token t is the first of its segment to be taken."""
    edge = t + TILE if mode.is_reverse else t
    if edge & ((1 << record.shift) - 1) == 0 or piece.start + edge >= piece.stop:
        slot = slot_of(sequences, piece.sequence, piece.offset + t, record.shift)
        saved = stack(record.states[slot, h, j], rounded(state.values[0]))
        for c in unrolled(mode.slabs):
            saved[c] = state.values[c]


@kernel(threads=WARP * WARPS)
def chunked(
    mode: Mode,
    sequences: Sequences,
    tokens: Tokens,
    values: View,
    output: View,
    initial: View,
    final: View,
    cut: Cut,
    record: Record,
    rooms: Any,
) -> None:
    """The states are by slot. In reverse, `values` and `output` are the cotangents of O and βV."""
    warp, (slots, heads, _, dv) = warp_number(), final.shape
    parts = (dv + TILE * cut.tiles - 1) // (TILE * cut.tiles)
    size, blank = mode.factor_bytes + cut.tiles * mode.tile_bytes, zeros(mode, TILE, TILE)
    memory = workspace(rooms)
    state = State(registers(blank, mode.slabs), registers(blank, mode.slabs))

    for job in range(cuda.blockIdx.x, slots * heads * parts, cuda.gridDim.x):
        owner, part = divmod(job, parts)
        slot, h = divmod(owner, heads)
        piece, j = piece_at(sequences, slot, cut.shift), part * cut.tiles + warp
        head, v = head_of(tokens, piece, h), rows_of(values, piece, h)[:, TILE * part * cut.tiles :]
        has_columns = warp < cut.tiles and TILE * j < dv
        steps = (piece.stop - piece.start + TILE - 1) >> CHUNK_SHIFT

        load_state(mode, state, initial[slot, h, : initial.shape[2] * has_columns, TILE * j :])
        if TILE * (j + 1) > cut.identity:
            for c in unrolled(mode.slabs):
                is_one = row_numbers() + (TILE * (j - c) - cut.identity) == column_numbers()
                state.values[c] = where(is_one, 1, state.values[c])

        for first in range(0, steps, cut.depth):
            count = min(cut.depth, steps - first)
            if warp < count:
                t, factors = (
                    _start_of(mode, piece, first + warp),
                    factors_in(mode, memory[warp * size :]),
                )
                norms = norms_at(mode, tokens, head, t)
                if part == 0:
                    write(rows_of(record.norms, piece, h)[t:], norms[0])
                    write(rows_of(record.norms, piece, h)[t:, 1:], norms[1])
                weights = weights_at(mode, head, t, norms)
                for i in range(cut.tiles):
                    x = like(mode, read(mode, v[t:, TILE * i :], TILE, TILE))
                    factors.values[i] = (conj(x) if mode.is_reverse else weights.beta * x).T
                build_factors(mode, tokens, head, weights, t, factors)
            if warp < min(cut.depth, steps - first - count):
                t = _start_of(mode, piece, first + count + warp)
                expect(head, t)
                prefetch(v[t:, : TILE * cut.tiles])
            cuda.syncthreads()

            for i in range(count * has_columns):
                t, factors = _start_of(mode, piece, first + i), factors_in(mode, memory[i * size :])
                is_recorded, given = record.states.shape[0] > 0, factors.values[warp]
                if is_recorded:
                    _save_state(mode, state, sequences, piece, t, record, h, j)
                if mode.is_reverse:
                    solved = _retreat(mode, state, factors, given)
                    result = conj(solved)
                else:
                    solved, result = _advance(mode, state, factors, given)
                write(rows_of(output, piece, h)[t:, TILE * j :], result.T)
                if is_recorded:
                    chunk = slot_of(sequences, piece.sequence, piece.offset + t, CHUNK_SHIFT)
                    saved = stack(record.columns[chunk, h, j], rounded(blank))
                    saved[0] = solved
                    if mode.is_reverse:
                        saved[1] = given
            cuda.syncthreads()

        if has_columns:
            store_state(mode, state, final[slot, h, :, TILE * j :])
