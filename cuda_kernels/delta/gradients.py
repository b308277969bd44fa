"""The gradients of the tokens, from the records of a forward pass and a reverse one.

With the writes U and their cotangent known, the channels no longer interact. So one warp takes one
slab of one segment: it replays the state onto a tape, and then takes the cotangent back through it.
"""

from typing import Any, NamedTuple

from numba import cuda

from ..control import warp_number
from ..jit import WARP, device, kernel
from ..tiles import (
    TILE,
    Stack,
    Tile,
    conj,
    dot,
    read,
    real_zeros,
    rounded,
    row,
    row_sums,
    stack,
    workspace,
    write,
    zeros,
)
from ..views import View
from .chunk import CHUNK_SHIFT, WARPS, Record
from .decays import whole_chunk
from .mode import Mode
from .paths import Cotangents, follow_paths
from .sequences import Piece, Sequences, piece_at, slot_of
from .tokens import Head, Slab, Tokens, head_of, rows_of, slab_at, weights_at


class Slopes(NamedTuple):
    """(B, T, HV, ·), for the normalised queries and keys. What isn't wanted has no columns."""

    q: View
    k: View
    erase: View
    log_decay: View
    angle: View
    #: Each slab's part in what beta gets through the erase key.
    beta: View


class Tape(NamedTuple):
    """Here a tile of a state has a row for each channel."""

    #: By tile of columns: the cotangent, and then by chunk too, the state on entering.
    cotangent: Stack
    states: Stack
    #: By chunk: Yᵀ, and γ as a column.
    writers: Stack
    gammas: Stack


def tape_bytes(mode: Mode, tiles: int, chunks: int) -> int:
    return tiles * mode.tile_bytes + chunks * ((tiles + 1) * mode.rounded_bytes + mode.row_bytes)


@device
def _tape_in(mode: Mode, memory: View, tiles: int, chunks: int) -> Tape:
    blank, states = zeros(mode, TILE, TILE), memory[tiles * mode.tile_bytes :]
    writers = states[chunks * tiles * mode.rounded_bytes :]
    return Tape(
        stack(memory, blank),
        stack(states, rounded(blank)),
        stack(writers, rounded(blank)),
        stack(writers[chunks * mode.rounded_bytes :], real_zeros(mode, TILE, 1)),
    )


@device
def _saved(mode: Mode, memory: View) -> Stack:
    return stack(memory, rounded(zeros(mode, TILE, TILE)))


@device
def _slab_of(
    mode: Mode, tokens: Tokens, head: Head, norms: View, t: int, c: int
) -> tuple[Slab, Tile]:
    """Slab c of the chunk at token t, and its beta."""
    saved = read(mode, norms[t:], TILE, 1), read(mode, norms[t:, 1:], TILE, 1)
    weights = weights_at(mode, head, t, saved)
    return slab_at(mode, tokens, head, weights, t, TILE * c), weights.beta


@device
def _replay(mode: Mode, tape: Tape, state: Tile, writes: View, j: int, tiles: int) -> None:
    """Take one tile of the state through the chunks that have these writes."""
    tape.states[j] = state
    for i in range(writes.shape[0] - 1):
        state = dot(tape.writers[i], _saved(mode, writes[i])[0], state * tape.gammas[i])
        tape.states[(i + 1) * tiles + j] = state


@device
def _contract(mode: Mode, tape: Tape, i: int, x: Slab, writes: View, pulls: View) -> Cotangents:
    """Sum chunk i's products over the value columns, and take the cotangent back through it."""
    decays, tiles = whole_chunk(mode, x.log_decay), writes.shape[0]
    erasers, queries = rounded(-(x.erase * decays.before)).T, rounded(x.q * decays.before).T
    d_erasers = d_queries = d_writers = erasures = overlaps = carried = zeros(mode, TILE, TILE)
    for j in range(tiles):
        u, pulled = _saved(mode, writes[j])[0].T, _saved(mode, pulls[j])
        d_residuals, d_outputs = pulled[0], pulled[1]
        state, cotangent = tape.states[i * tiles + j], tape.cotangent[j]
        by_token = d_residuals.T
        d_erasers, erasures = dot(by_token, state, d_erasers), dot(by_token, u, erasures)
        by_token = d_outputs.T
        d_queries, overlaps = dot(by_token, state, d_queries), dot(by_token, u, overlaps)
        d_writers, carried = dot(u, cotangent, d_writers), dot(state, cotangent, carried)
        cotangent = dot(queries, d_outputs, cotangent * tape.gammas[i])
        tape.cotangent[j] = dot(erasers, d_residuals, cotangent)
    return Cotangents(-d_erasers, d_queries, d_writers, -erasures, overlaps, carried)


@device
def _write_slopes(
    slopes: Slopes,
    piece: Piece,
    h: int,
    t: int,
    c: int,
    x: Slab,
    found: Slab,
    beta: Tile,
    scale: float,
) -> None:
    """As PyTorch's gradients, which are the conjugates of these derivatives."""
    k, erase = found.k, conj(found.erase)
    if slopes.erase.shape[3]:
        write(rows_of(slopes.erase, piece, h)[t:, TILE * c :], erase)
    else:
        k += beta * erase
        write(rows_of(slopes.beta, piece, h)[t:, c:], row_sums((x.k * erase).real))
    write(rows_of(slopes.q, piece, h)[t:, TILE * c :], conj(found.q) * scale)
    write(rows_of(slopes.k, piece, h)[t:, TILE * c :], k)
    write(rows_of(slopes.log_decay, piece, h)[t:, TILE * c :], found.log_decay.real)


@kernel(threads=WARP * WARPS)
def gradients(
    mode: Mode,
    sequences: Sequences,
    tokens: Tokens,
    forward: Record,
    reverse: Record,
    slopes: Slopes,
    rooms: Any,
    room_bytes: int,
) -> None:
    """Each warp has a tape of `room_bytes`."""
    (slots, heads, tiles, _), slabs = forward.states.shape, slopes.beta.shape[3]
    warp, warps, blank = warp_number(), cuda.blockDim.x >> 5, zeros(mode, TILE, TILE)
    memory = workspace(rooms)[warp * room_bytes :]
    tape = _tape_in(mode, memory, tiles, 1 << (forward.shift - CHUNK_SHIFT))

    for job in range(cuda.blockIdx.x * warps + warp, slots * heads * slabs, cuda.gridDim.x * warps):
        owner, c = divmod(job, slabs)
        slot, h = divmod(owner, heads)
        piece = piece_at(sequences, slot, forward.shift)
        if piece.start >= piece.stop:
            continue
        head, norms = head_of(tokens, piece, h), rows_of(forward.norms, piece, h)
        first = slot_of(sequences, piece.sequence, piece.offset, CHUNK_SHIFT)
        chunks = (piece.stop - piece.start + TILE - 1) >> CHUNK_SHIFT
        writes, pulls = forward.columns[first : first + chunks, h], reverse.columns[first:, h]

        for i in range(chunks):
            x, _ = _slab_of(mode, tokens, head, norms, TILE * i, c)
            decays = whole_chunk(mode, x.log_decay)
            tape.writers[i] = rounded(x.k * decays.after).T
            tape.gammas[i] = row(decays.total, 0).T
        cuda.syncwarp()
        for j in range(tiles):
            state = blank + _saved(mode, forward.states[slot, h, j])[c].T
            _replay(mode, tape, state, writes[:, j], j, tiles)
            tape.cotangent[j] = _saved(mode, reverse.states[slot, h, j])[c].T

        for i in range(chunks - 1, -1, -1):
            x, beta = _slab_of(mode, tokens, head, norms, TILE * i, c)
            found = follow_paths(mode, x, _contract(mode, tape, i, x, writes[i], pulls[i]))
            _write_slopes(slopes, piece, h, TILE * i, c, x, found, beta, tokens.scale)
            if mode.has_phase or mode.has_rotation:
                write(rows_of(slopes.angle, piece, h)[TILE * i :, TILE * c :], found.log_decay.imag)
        cuda.syncwarp()
