"""The gradients of the tokens, from the records of a forward pass and a reverse one.

With the writes U and their cotangent known, the channels no longer interact. So one warp takes one
slab of one segment: it replays the state onto a tape, and then takes the cotangent back through it.
"""

from typing import Any, NamedTuple

from numba import cuda

from ..control import anew, split, warp_number
from ..jit import WARP, device, kernel
from ..tiles import (
    TILE,
    Stack,
    Tile,
    conj,
    dot,
    like,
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
from .decays import Decays, whole_chunk
from .mode import Mode
from .paths import Cotangents, follow_paths
from .record import Record, saved_in, saved_norms
from .sequences import CHUNK_SHIFT, Piece, Sequences, chunks_in, piece_at, slot_of
from .tokens import Slab, Tokens, head_of, read_slab, rows_of, weighted, weights_at

WARPS = 8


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
def _slab_of(
    mode: Mode, tokens: Tokens, forward: Record, piece: Piece, h: int, t: int, c: int
) -> tuple[Slab, Tile]:
    """Slab c of the chunk at token t, and its beta."""
    head, norms = head_of(tokens, piece, h), rows_of(forward.norms, piece, h)
    weights = weights_at(mode, tokens, head, t, saved_norms(mode, norms[t:]))
    return weighted(mode, read_slab(mode, head, t, TILE * c), weights), weights.beta


@device
def _replay(mode: Mode, tape: Tape, state: Tile, writes: View, j: int, tiles: int) -> None:
    """Take one tile of the state through the chunks that have these writes."""
    tape.states[j] = state
    for i in range(writes.shape[0] - 1):
        state = dot(tape.writers[i], saved_in(mode, writes[i])[0], state * tape.gammas[i])
        tape.states[(i + 1) * tiles + j] = state


@device
def _contract(mode: Mode, tape: Tape, i: int, writes: View, pulls: View) -> Cotangents:
    """Sum chunk i's products over the value columns."""
    tiles = writes.shape[0]
    erasers = queries = writers = erasures = overlaps = carried = zeros(mode, TILE, TILE)
    for j in range(tiles):
        u, state = saved_in(mode, writes[j])[0].T, tape.states[i * tiles + j]
        d_residuals = saved_in(mode, pulls[j])[0].T
        erasers, erasures = dot(d_residuals, state, erasers), dot(d_residuals, u, erasures)
        d_outputs = saved_in(mode, pulls[j])[1].T
        queries, overlaps = dot(d_outputs, state, queries), dot(d_outputs, u, overlaps)
        cotangent = tape.cotangent[j]
        writers, carried = dot(u, cotangent, writers), dot(state, cotangent, carried)
    return Cotangents(-erasers, queries, writers, -erasures, overlaps, carried)


@device
def _retreat(mode: Mode, tape: Tape, i: int, x: Slab, whole: Decays, pulls: View) -> None:
    """Take the cotangent back through chunk i."""
    erasers, queries = rounded(-(x.erase * whole.before)).T, rounded(x.q * whole.before).T
    for j in range(pulls.shape[0]):
        pulled = saved_in(mode, pulls[j])
        cotangent = dot(queries, pulled[1], tape.cotangent[j] * tape.gammas[i])
        tape.cotangent[j] = dot(erasers, pulled[0], cotangent)


@device
def _write_slopes(
    mode: Mode,
    slopes: Slopes,
    rows: Piece,
    h: int,
    c: int,
    key: Tile,
    found: Slab,
    beta: Tile,
    scale: float,
) -> None:
    """As PyTorch's gradients, which are the conjugates of these derivatives."""
    k, erase = found.k, conj(found.erase)
    if slopes.erase.shape[3]:
        write(rows_of(slopes.erase, rows, h)[:, TILE * c :], erase)
    else:
        k += beta * erase
        write(rows_of(slopes.beta, rows, h)[:, c:], row_sums((key * erase).real))
    write(rows_of(slopes.q, rows, h)[:, TILE * c :], conj(found.q) * scale)
    write(rows_of(slopes.k, rows, h)[:, TILE * c :], k)
    write(rows_of(slopes.log_decay, rows, h)[:, TILE * c :], found.log_decay.real)
    if mode.has_phase or mode.has_rotation:
        write(rows_of(slopes.angle, rows, h)[:, TILE * c :], found.log_decay.imag)


@kernel(threads=WARP * WARPS)
def gradients(
    mode: Mode,
    sequences: Sequences,
    tokens: Tokens,
    forward: Record,
    reverse: Record,
    slopes: Slopes,
    room_bytes: int,
    rooms: Any,
    first_block: int,
) -> None:
    """Each warp has a tape of `room_bytes`."""
    (slots, heads, tiles, _), warp = forward.states.shape, warp_number()
    job = (first_block + cuda.blockIdx.x) * (cuda.blockDim.x >> 5) + warp
    owner, c = split(job, slopes.beta.shape[3])
    slot, h = split(owner, heads)
    piece = piece_at(sequences, min(slot, slots - 1), forward.shift)
    if slot >= slots or piece.start >= piece.stop:
        return
    first, chunks = slot_of(sequences, piece.sequence, piece.offset, CHUNK_SHIFT), chunks_in(piece)
    writes, pulls = forward.columns[first : first + chunks, h], reverse.columns[first:, h]
    tape = _tape_in(mode, workspace(rooms)[warp * room_bytes :], tiles, chunks)

    for i in range(chunks):
        x, _ = _slab_of(mode, tokens, forward, piece, h, TILE * i, c)
        decays = whole_chunk(mode, x.log_decay)
        tape.writers[i] = rounded(x.k * decays.after).T
        tape.gammas[i] = row(decays.total, 0).T
    cuda.syncwarp()
    for j in range(tiles):
        state = like(mode, saved_in(mode, forward.states[slot, h, j])[c].T)
        _replay(mode, tape, state, writes[:, j], j, tiles)
        tape.cotangent[j] = saved_in(mode, reverse.states[slot, h, j])[c].T

    for i in range(chunks - 1, -1, -1):
        given = _contract(mode, tape, i, writes[i], pulls[i])
        x, beta = _slab_of(mode, tokens, forward, piece, anew(h), TILE * i, c)
        whole = whole_chunk(mode, x.log_decay)
        if i:
            _retreat(mode, tape, i, x, whole, pulls[i])
        found = follow_paths(mode, x, whole, given)
        rows = Piece(0, anew(piece.batch), piece.start + TILE * i, piece.stop, 0, False, False)
        _write_slopes(mode, slopes, rows, anew(h), c, x.k, found, beta, tokens.scale)
