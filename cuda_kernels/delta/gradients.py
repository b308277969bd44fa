"""The gradients of the tokens, from the records of a forward pass and a reverse one.

A block takes one segment of one head, and each warp one slab of its channels. The warps find the
cotangents of the factors on a `tape`, share those of the triangles, and then follow the `paths`.
"""

from typing import Any, NamedTuple

from numba import cuda

from ..control import anew, rolled, split, warp_number
from ..jit import WARP, device, kernel
from ..tiles import (
    TILE,
    Stack,
    Tile,
    conj,
    prefetch,
    read,
    real_zeros,
    row_sums,
    stack,
    workspace,
    write,
    zeros,
)
from ..views import View
from .decays import whole_chunk
from .mode import SEGMENT, Mode
from .paths import Cotangents, slopes_by_channel, slopes_by_head
from .record import Record, saved_in, saved_norms
from .sequences import CHUNK_SHIFT, SEGMENT_SHIFT, Piece, Sequences, chunks_in, piece_at, slot_of
from .tape import Segment, Tape, store_factors, sum_columns, tape_in, triangle
from .tokens import (
    Norms,
    Slab,
    Tokens,
    expect,
    head_decay_at,
    head_of,
    read_slab,
    rows_of,
    weighted,
    weights_at,
)

WARPS = 8


class Slopes(NamedTuple):
    """(B, T, HV, ·), for the normalised queries and keys. What isn't wanted has no columns."""

    q: View
    k: View
    erase: View
    angle: View
    #: If the mode `has_head_decay`, these have each slab's part, as beta's always do.
    log_decay: View
    beta: View


class Call(NamedTuple):
    sequences: Sequences
    tokens: Tokens
    v: View
    forward: Record
    reverse: Record
    slopes: Slopes
    tape_bytes: int


class Job(NamedTuple):
    piece: Piece
    h: int
    #: The warp's slab.
    c: int


def triangle_bytes(mode: Mode) -> int:
    """A block's workspace starts with these, and goes on with its tapes."""
    return 2 * SEGMENT * mode.tile_bytes


@device
def _norms_at(mode: Mode, call: Call, job: Job, t: int) -> Norms:
    return saved_norms(mode, rows_of(call.forward.norms, job.piece, job.h)[t:])


@device
def _expect(mode: Mode, call: Call, job: Job, segment: Segment) -> None:
    """Start to fetch what the block will read."""
    head, v = head_of(call.tokens, job.piece, job.h), rows_of(call.v, job.piece, job.h)
    for i in rolled(warp_number(), chunks_in(job.piece), cuda.blockDim.x >> 5):
        expect(head, v, TILE * i)
        prefetch(segment.writes[i])
        prefetch(segment.pulls[i])
        prefetch(segment.pulls[i, :, mode.rounded_bytes :])
    prefetch(segment.state[:, job.c * mode.rounded_bytes :])
    prefetch(segment.cotangent[:, job.c * mode.rounded_bytes :])


@device
def _fill_tape(mode: Mode, call: Call, job: Job, tape: Tape, segment: Segment) -> None:
    head = head_of(call.tokens, job.piece, job.h)
    for i in rolled(SEGMENT):
        t = TILE * i
        weights = weights_at(mode, call.tokens, head, t, _norms_at(mode, call, job, t))
        x = weighted(mode, read_slab(mode, head, t, TILE * job.c), weights)
        if mode.has_head_decay:
            store_factors(tape, i, x, whole_chunk(mode, head_decay_at(mode, head, t)))
        else:
            store_factors(tape, i, x, whole_chunk(mode, x.log_decay))
    sum_columns(mode, tape, segment, job.c)


@device
def _through_values(mode: Mode, call: Call, job: Job, pulls: View, t: int) -> Tile:
    """A slab's share of the tiles of v, times the cotangent of βV."""
    v, total = rows_of(call.v, job.piece, job.h)[t:], real_zeros(mode, TILE, TILE)
    for j in rolled(job.c, pulls.shape[0], call.slopes.beta.shape[3]):
        total += (saved_in(mode, pulls[j])[0].T * read(mode, v[:, TILE * j :], TILE, TILE)).real
    return total


@device
def _write_slopes(
    mode: Mode, call: Call, job: Job, t: int, found: Slab, key: Tile, beta: Tile, of_beta: Tile
) -> None:
    """As PyTorch's gradients, which are the conjugates of these derivatives."""
    slopes, piece, h, first = call.slopes, job.piece, anew(job.h), TILE * job.c
    k, erase = found.k, conj(found.erase)
    if mode.has_erase:
        write(rows_of(slopes.erase, piece, h)[t:, first:], erase)
    else:
        k, of_beta = k + beta * erase, of_beta + (key * erase).real
    write(rows_of(slopes.beta, piece, h)[t:, job.c :], row_sums(of_beta))
    write(rows_of(slopes.q, piece, h)[t:, first:], conj(found.q) * call.tokens.scale)
    write(rows_of(slopes.k, piece, h)[t:, first:], k)
    column = job.c if mode.has_head_decay else first
    write(rows_of(slopes.log_decay, piece, h)[t:, column:], found.log_decay.real)
    if mode.has_phase or mode.has_rotation:
        write(rows_of(slopes.angle, piece, h)[t:, first:], found.log_decay.imag)


@device
def _finish_chunk(
    mode: Mode, call: Call, job: Job, tape: Tape, triangles: Stack, pulls: View, i: int
) -> None:
    head, t, sums = head_of(call.tokens, job.piece, job.h), TILE * i, tape.sums
    norms = _norms_at(mode, call, job, t)
    weights = weights_at(mode, call.tokens, head, t, norms)
    x = weighted(mode, read_slab(mode, head, t, TILE * job.c), weights)
    of_beta = _through_values(mode, call, job, pulls, t)
    given = Cotangents(
        -sums.erasers[i], sums.queries[i], sums.writers[i],
        -triangles[2 * i], triangles[2 * i + 1], sums.carried[i],
    )  # fmt: skip
    if mode.has_head_decay:
        by_head = slopes_by_head(mode, x, head_decay_at(mode, head, t), given)
        _write_slopes(mode, call, job, t, by_head, x.k, weights.beta, of_beta)
    else:
        by_channel = slopes_by_channel(mode, x, norms.is_moderate, given)
        _write_slopes(mode, call, job, t, by_channel, x.k, weights.beta, of_beta)


@kernel(threads=WARP * WARPS)
def gradients(mode: Mode, call: Call, rooms: Any, first_block: int) -> None:
    (_, _, heads, slabs), warps, warp = call.slopes.beta.shape, cuda.blockDim.x >> 5, warp_number()
    owner, part = split(first_block + cuda.blockIdx.x, split(slabs + warps - 1, warps)[0])
    slot, h = split(owner, heads)
    piece = piece_at(call.sequences, slot, SEGMENT_SHIFT)
    if piece.start >= piece.stop:
        return
    job, chunks = Job(piece, h, part * warps + warp), chunks_in(piece)
    first = slot_of(call.sequences, piece.sequence, piece.offset, CHUNK_SHIFT)
    segment = Segment(
        call.forward.states[slot, h],
        call.reverse.states[slot, h],
        call.forward.columns[first : first + chunks, h],
        call.reverse.columns[first : first + chunks, h],
    )
    triangles = stack(workspace(rooms), zeros(mode, TILE, TILE))
    tape = tape_in(mode, workspace(rooms)[2 * SEGMENT * mode.tile_bytes + warp * call.tape_bytes :])

    _expect(mode, call, job, segment)
    if job.c < slabs:
        _fill_tape(mode, call, job, tape, segment)
    for n in rolled(warp, 2 * chunks, warps):
        triangles[n] = triangle(mode, segment, n >> 1, n & 1)
    cuda.syncthreads()
    for i in rolled(chunks if job.c < slabs else 0):
        _finish_chunk(mode, call, job, tape, triangles, segment.pulls[i], i)
