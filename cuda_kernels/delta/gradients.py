"""The gradients of the tokens, from the records of a forward pass and a reverse one.

A block takes one segment of one head. Its warps share the cotangents of the triangles. Each then
takes a slab of channels at a time: it finds the other factors' cotangents on a `tape`, and follows
the `paths`. Last come the steps that need whole `rows`.
"""

from typing import Any, NamedTuple

from numba import cuda

from ..control import opaque, rolled, split, warp_number
from ..jit import WARP, device, kernel
from ..tiles import (
    PREFETCHED,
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
from .decays import between_tokens, whole_chunk
from .mode import SEGMENT, Mode
from .paths import Cotangents, gradients_by_channel, gradients_by_head
from .record import Record, saved_in, saved_weights
from .rows import remove_radial, sum_slabs
from .sequences import SEGMENT_SHIFT, Piece, Sequences, chunks_in, piece_at
from .tape import Segment, Tape, store_factors, sum_columns, tape_in, triangle
from .tokens import (
    Slab,
    Tokens,
    head_decay_at,
    head_of,
    mostly_valid,
    prefetch_chunk,
    read_slab,
    rows_of,
    weighted,
)

WARPS = 8


class Gradients(NamedTuple):
    """(B, T, HV, ·): the gradients for each value head. What isn't wanted has no columns."""

    q: View
    k: View
    erase: View
    angle: View
    log_decay: View
    beta: View
    #: Each slab's part in the last two; for the decay, only if the mode `has_head_decay`.
    decay_parts: View
    beta_parts: View


class Call(NamedTuple):
    sequences: Sequences
    tokens: Tokens
    v: View
    forward: Record
    reverse: Record
    grads: Gradients
    tape_bytes: int


class Job(NamedTuple):
    piece: Piece
    h: int
    segment: Segment


def triangle_bytes(mode: Mode) -> int:
    """A block's workspace starts with these, and goes on with its tapes."""
    return 2 * SEGMENT * mode.tile_bytes


@device
def _warps() -> int:
    return cuda.blockDim.x >> 5


@device
def _prefetch_segment(mode: Mode, call: Call, job: Job) -> None:
    """Start to fetch what the block will read."""
    head, v = head_of(call.tokens, job.piece, job.h), rows_of(call.v, job.piece, job.h)
    warp, warps, segment = warp_number(), _warps(), job.segment
    for first in rolled(warp * PREFETCHED, segment.reverse.shape[1], warps * PREFETCHED):
        prefetch(segment.forward[:, first:])
        prefetch(segment.reverse[:, first:])
    for i in rolled(warp, chunks_in(job.piece), warps):
        prefetch_chunk(mode, head, v, TILE * i)


@device
def _fill_tape(mode: Mode, call: Call, job: Job, tape: Tape, c: int) -> None:
    head = head_of(call.tokens, job.piece, job.h)
    for i in rolled(SEGMENT):
        weights = saved_weights(mode, job.segment.weights, i)
        x = weighted(mode, head, read_slab(mode, head, TILE * i, TILE * c), weights)
        if mode.has_head_decay:
            store_factors(tape, i, x, whole_chunk(mode, head_decay_at(mode, head, TILE * i)))
        else:
            store_factors(tape, i, x, whole_chunk(mode, mostly_valid(x.log_decay)))
    sum_columns(mode, tape, job.segment, c)


@device
def _through_values(mode: Mode, call: Call, job: Job, i: int, c: int) -> Tile:
    """Slab c's share of the tiles of v, times the cotangent of βV."""
    v, total = rows_of(call.v, job.piece, job.h)[TILE * i :], real_zeros(mode, TILE, TILE)
    for j in rolled(c, job.segment.reverse.shape[0], call.grads.beta_parts.shape[3]):
        d_residuals = saved_in(mode, job.segment.reverse[j]).results[i].T
        total += (d_residuals * read(mode, v[:, TILE * j :], TILE, TILE)).real
    return total


@device
def _write_gradients(
    mode: Mode, call: Call, job: Job, i: int, c: int, found: Slab, key: Tile
) -> None:
    """As PyTorch's gradients, which are the conjugates of these derivatives."""
    grads, piece, h, t, first = call.grads, job.piece, job.h, TILE * i, TILE * c
    weights = saved_weights(mode, job.segment.weights, opaque(i))
    k, erase, of_beta = found.k, conj(found.erase), _through_values(mode, call, job, i, c)
    if mode.may_erase and grads.erase.shape[3]:
        write(rows_of(grads.erase, piece, h)[t:, first:], erase)
    else:
        k, of_beta = k + weights.beta * erase, of_beta + (key * erase).real
    write(rows_of(grads.beta_parts, piece, h)[t:, c:], row_sums(of_beta))
    write(rows_of(grads.q, piece, h)[t:, first:], conj(found.q) * (weights.q * call.tokens.scale))
    write(rows_of(grads.k, piece, h)[t:, first:], k * weights.k)
    if mode.has_head_decay:
        write(rows_of(grads.decay_parts, piece, h)[t:, c:], found.log_decay.real)
    else:
        write(rows_of(grads.log_decay, piece, h)[t:, first:], found.log_decay.real)
    if mode.has_phase or mode.has_rotation:
        write(rows_of(grads.angle, piece, h)[t:, first:], found.log_decay.imag)


@device
def _follow_paths(
    mode: Mode, call: Call, job: Job, tape: Tape, triangles: Stack, i: int, c: int
) -> None:
    head, sums = head_of(call.tokens, job.piece, job.h), tape.sums
    weights = saved_weights(mode, job.segment.weights, i)
    x = weighted(mode, head, read_slab(mode, head, TILE * i, TILE * c), weights)
    given = Cotangents(
        -sums.erasers[i], sums.queries[i], sums.writers[i],
        -triangles[2 * i], triangles[2 * i + 1], sums.carried[i],
    )  # fmt: skip
    if mode.has_head_decay:
        by_head = gradients_by_head(mode, x, head_decay_at(mode, head, TILE * i), given)
        _write_gradients(mode, call, job, i, c, by_head, x.k)
    else:
        by_channel = gradients_by_channel(
            mode, x, mostly_valid(x.log_decay), weights.is_moderate, given
        )
        _write_gradients(mode, call, job, i, c, by_channel, x.k)


@device
def _share_triangle(mode: Mode, call: Call, job: Job, triangles: Stack, n: int) -> None:
    found = triangle(mode, job.segment, n >> 1, n & 1)
    if mode.has_head_decay:
        log_decay = head_decay_at(mode, head_of(call.tokens, job.piece, job.h), TILE * (n >> 1))
        found *= between_tokens(mode, log_decay)
    triangles[n] = found


@device
def _finish_rows(mode: Mode, call: Call, job: Job, i: int, is_for_keys: bool) -> None:
    """Half of the work on chunk i."""
    head, grads = head_of(call.tokens, job.piece, job.h), call.grads
    weights, piece, h, t = saved_weights(mode, job.segment.weights, i), job.piece, job.h, TILE * i
    if is_for_keys:
        sum_slabs(mode, rows_of(grads.beta_parts, piece, h)[t:], rows_of(grads.beta, piece, h)[t:])
        if head.normalize:
            remove_radial(mode, head.k[t:], weights.k, rows_of(grads.k, piece, h)[t:])
    else:
        if mode.has_head_decay:
            parts = rows_of(grads.decay_parts, piece, h)[t:]
            sum_slabs(mode, parts, rows_of(grads.log_decay, piece, h)[t:])
        if head.normalize:
            remove_radial(mode, head.q[t:], weights.q, rows_of(grads.q, piece, h)[t:])


@device
def _job(call: Call, first_block: int) -> Job:
    """Each phase recomputes it, so that no other phase's addresses take up registers."""
    slot, h = split(opaque(first_block) + cuda.blockIdx.x, call.grads.beta.shape[2])
    forward, reverse = call.forward, call.reverse
    segment = Segment(forward.tiles[slot, h], reverse.tiles[slot, h], forward.weights[slot, h])
    return Job(piece_at(call.sequences, slot, SEGMENT_SHIFT), h, segment)


@device
def _own_tape(mode: Mode, call: Call, scratch: Any) -> Tape:
    start = 2 * SEGMENT * mode.tile_bytes + warp_number() * call.tape_bytes
    return tape_in(mode, workspace(scratch)[start:])


@kernel(threads=WARP * WARPS)
def gradients(mode: Mode, call: Call, scratch: Any, first_block: int) -> None:
    job, triangles = _job(call, first_block), stack(workspace(scratch), zeros(mode, TILE, TILE))
    if job.piece.start >= job.piece.stop:
        return
    _prefetch_segment(mode, call, job)
    for n in rolled(warp_number(), 2 * chunks_in(job.piece), _warps()):
        _share_triangle(mode, call, job, triangles, n)
    cuda.syncthreads()

    for c in rolled(warp_number(), call.grads.beta_parts.shape[3], _warps()):
        _fill_tape(mode, call, _job(call, first_block), _own_tape(mode, call, scratch), opaque(c))
        job, tape = _job(call, first_block), _own_tape(mode, call, scratch)
        for i in rolled(chunks_in(job.piece)):
            _follow_paths(mode, call, job, tape, triangles, i, opaque(c))
        cuda.syncwarp()
    cuda.syncthreads()

    job = _job(call, first_block)
    for n in rolled(warp_number(), 2 * chunks_in(job.piece), _warps()):
        _finish_rows(mode, call, job, n >> 1, n & 1 == 1)
