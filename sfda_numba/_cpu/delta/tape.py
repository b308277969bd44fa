"""One thread's scratch space for the backward pass: the record of a segment, chunk by chunk."""

from typing import Any, NamedTuple

import numpy as np

from ..runtime.machine import VECTOR_BYTES
from ..runtime.scratch import aligned, padded
from ..simd import View
from . import workspace
from .workspace import CHUNK, SEGMENT_UNIT, Controls, Factors, Frame, Tokens


class Products(NamedTuple):
    """A chunk's sums over the value columns; see `adjoint`."""

    read: View  # (2 CHUNK, channels): the first state times each row of `d_reads`
    written: View  # (CHUNK, channels): the last state's cotangent times each write
    pairs: View  # (2 CHUNK, CHUNK): each write times each row of `d_reads`
    #: (3, channels): each row of the first state times its row of that cotangent; the same with the
    #: state rotated by a right angle; and a spare row.
    carried: View
    #: For one vector of channels, the decayed keys y_ts and the decays γ_t.
    keys: View  # (CHUNK, CHUNK, a vector)
    gammas: View  # (CHUNK, a vector), real


class ChunkGradients(NamedTuple):
    """A chunk's gradients in the frame, each (CHUNK, channels). The last four are real."""

    q: View
    k: View
    erase: View
    log_decay: View
    phase: View
    rotation: View
    beta: View  # (CHUNK, a vector), in column 0


class Tape(NamedTuple):
    """The first five fields have an axis for the chunks of a segment."""

    tokens: Tokens
    controls: Controls
    factors: Factors
    #: (chunks, panels, channels + 1, a panel): the state before each chunk. The extra row keeps the
    #: panels from competing for the same sets of the cache.
    states: View
    writes: View  # (chunks, panels, 2 CHUNK, a panel), in the first CHUNK rows
    frame: Frame
    cotangent: View  # (panels, channels + 1, a panel): of the current state
    d_reads: View  # (panels, 2 CHUNK, a panel): the cotangents of the reads
    products: Products
    gradients: ChunkGradients
    #: (chunks, 2, CHUNK, channels): the gradients of q and k from a group's value heads so far.
    key_sums: View


def segment_length(d: int) -> int:
    """Tokens between checkpoints: enough that those take no more memory than the values."""
    return padded(max(d, 1), SEGMENT_UNIT)


def tape(dtype: np.dtype[Any], d: int, dv: int, has_controls: bool, has_groups: bool) -> Tape:
    real, chunks = np.finfo(dtype).dtype, segment_length(d) // CHUNK
    channels, width = workspace.channel_count(dtype, d), workspace.panel_width(dtype)
    panels, vector = -(-dv // width), VECTOR_BYTES // real.itemsize
    return Tape(
        workspace.new_tokens(dtype, channels, panels * width, chunks, CHUNK),
        workspace.new_controls(dtype, channels * has_controls, chunks, CHUNK),
        workspace.new_factors(dtype, channels, chunks),
        states=aligned(dtype, chunks, panels, channels + 1, width),
        writes=aligned(dtype, chunks, panels, 2 * CHUNK, width),
        frame=workspace.new_frame(dtype, channels),
        cotangent=aligned(dtype, panels, channels + 1, width),
        d_reads=aligned(dtype, panels, 2 * CHUNK, width),
        products=Products(
            read=aligned(dtype, 2 * CHUNK, channels),
            written=aligned(dtype, CHUNK, channels),
            pairs=aligned(dtype, 2 * CHUNK, CHUNK),
            carried=aligned(dtype, 3, channels),
            keys=aligned(dtype, CHUNK, CHUNK, vector),
            gammas=aligned(real, CHUNK, vector),
        ),
        gradients=ChunkGradients(
            *aligned(dtype, 3, CHUNK, channels),
            *aligned(real, 3, CHUNK, channels),
            *aligned(real, 1, CHUNK, vector),
        ),
        key_sums=aligned(dtype, chunks, 2, CHUNK, channels * has_groups),
    )
