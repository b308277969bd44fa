"""The scratch space of one thread. Its size doesn't depend on the length of the sequence."""

import enum
import math
from typing import Any, NamedTuple

import numpy as np

from ..runtime.machine import REGISTERS, VECTOR_BYTES
from ..runtime.scratch import aligned, padded
from ..simd import View

#: Tokens in a chunk. A longer one has more pairs of tokens, but fewer passes over the state.
CHUNK = 8
#: A tile of a matrix product is ROWS rows of PANEL registers: half of all registers, which is
#: enough to hide the latency of a multiply-add and leaves room for the operands.
PANEL = 2
ROWS = REGISTERS // 2 // PANEL
#: States are saved for the backward pass at multiples of this many tokens.
SEGMENT_UNIT = 64
# The recurrent method stages this many bytes of keys at once: many tokens, if heads are small.
_BLOCK_BYTES = 64 * VECTOR_BYTES


class Method(enum.IntEnum):
    CHUNK = enum.auto()
    RECURRENT = enum.auto()
    #: Recurrent, on the final state's own memory.
    DIRECT = enum.auto()


class Tokens(NamedTuple):
    """A chunk of one head's tokens. Rows are padded with zeros to whole vectors."""

    q: View  # (tokens, channels)
    k: View  # (tokens, channels)
    erase: View  # (tokens, channels)
    log_decay: View  # (tokens, channels), real
    beta: View  # (tokens, a vector), real, in column 0
    v: View  # (tokens, columns)
    output: View  # (tokens, columns)
    inverse_norms: View  # (2, tokens), real: the factors that have normalised q and k


class Controls(NamedTuple):
    """The same chunk's change of frame."""

    steps: View  # (tokens, channels), float64: phases or rotations
    cosines: View  # (tokens, channels), real
    sines: View  # (tokens, channels), real
    slots: View  # (tokens, channels), int32
    spare: View  # (2, channels), float64
    spare_key: View  # (channels,)


class Frame(NamedTuple):
    """What separates the stored state from the true one, for each head of a job.

    Row i of the true state is ``exp(pending + i·angle)[slot] * stored[slot]``, for
    ``slot = slots[i]``. With `rotation`, an angle turns a pair of rows instead.
    """

    angle: View  # (heads, 2, channels), float64: a sum and its rounding error
    pending: View  # (heads, channels), float64: log decay that is yet to be applied
    deferred: View  # (heads, channels), real: exp(pending)
    slots: View  # (heads, channels), int32


class Factors(NamedTuple):
    """The WY factors of a chunk; see `chunk`."""

    readers: View  # (2 CHUNK, channels): rows of W*, then their counterparts for the queries
    writers: View  # (CHUNK, channels): rows of Yᵀ
    overlaps: View  # (2 CHUNK, CHUNK): each reader's product with the earlier writers
    gamma: View  # (2, channels), real: the decay to apply to the state, and its rounding error
    #: With one decay for the head, (2 CHUNK, CHUNK): K K* and Q K*, with no decay; and its λ.
    products: View
    decays: View


class Workspace(NamedTuple):
    """Everything that a job needs. The states of the methods not in use are empty."""

    #: A `Method`. As a plain integer it is quicker to pass to a kernel.
    method: int
    tokens: Tokens
    controls: Controls
    frame: Frame
    factors: Factors
    #: (2 CHUNK, a panel): the readers' products with the state.
    reads: View
    #: (heads, panels, channels, a panel): the chunk method's states. A panel stays in the cache.
    panels: View
    #: Kahan's compensation terms for `panels`, used by the heads that `is_compensated` marks. It
    #: has no panels in double precision.
    errors: View
    is_compensated: View
    #: (heads, d, columns): the recurrent method's states, in double precision.
    double_states: View
    #: (2, tokens · channels): the recurrent methods' decays, real and float64.
    decay: View
    double_decay: View


def panel_width(dtype: np.dtype[Any]) -> int:
    """How many columns of the state make a panel."""
    return PANEL * VECTOR_BYTES // dtype.itemsize


def channel_count(dtype: np.dtype[Any], d: int) -> int:
    """The length of a padded key."""
    return padded(d, math.lcm(VECTOR_BYTES // np.finfo(dtype).dtype.itemsize, ROWS))


def new_tokens(dtype: np.dtype[Any], channels: int, columns: int, *rows: int) -> Tokens:
    """Space for ``rows[-1]`` tokens. Here and below, extra sizes are leading axes, for `each`."""
    real = np.finfo(dtype).dtype
    return Tokens(
        q=aligned(dtype, *rows, channels),
        k=aligned(dtype, *rows, channels),
        erase=aligned(dtype, *rows, channels),
        log_decay=aligned(real, *rows, channels),
        beta=aligned(real, *rows, VECTOR_BYTES // real.itemsize),
        v=aligned(dtype, *rows, columns),
        output=aligned(dtype, *rows, columns),
        inverse_norms=aligned(real, *rows[:-1], 2, rows[-1]),
    )


def new_controls(dtype: np.dtype[Any], channels: int, *rows: int) -> Controls:
    real = np.finfo(dtype).dtype
    return Controls(
        steps=aligned(np.float64, *rows, channels),
        cosines=aligned(real, *rows, channels),
        sines=aligned(real, *rows, channels),
        slots=aligned(np.int32, *rows, channels),
        spare=aligned(np.float64, *rows[:-1], 2, channels),
        spare_key=aligned(dtype, *rows[:-1], channels),
    )


def new_frame(dtype: np.dtype[Any], channels: int, *heads: int) -> Frame:
    return Frame(
        angle=aligned(np.float64, *heads, 2, channels),
        pending=aligned(np.float64, *heads, channels),
        deferred=aligned(np.finfo(dtype).dtype, *heads, channels),
        slots=aligned(np.int32, *heads, channels),
    )


def new_factors(dtype: np.dtype[Any], channels: int, *chunks: int) -> Factors:
    return Factors(
        readers=aligned(dtype, *chunks, 2 * CHUNK, channels),
        writers=aligned(dtype, *chunks, CHUNK, channels),
        overlaps=aligned(dtype, *chunks, 2 * CHUNK, CHUNK),
        gamma=aligned(np.finfo(dtype).dtype, *chunks, 2, channels),
        products=aligned(dtype, *chunks, 2 * CHUNK, CHUNK),
        decays=aligned(np.finfo(dtype).dtype, *chunks, CHUNK),
    )


def workspace(dtype: np.dtype[Any], d: int, columns: int, heads: int, method: Method) -> Workspace:
    """Space for jobs of `heads` heads and `columns` value columns."""
    real, double = np.finfo(dtype).dtype, np.promote_types(dtype, np.float64)
    channels, width = channel_count(dtype, d), panel_width(dtype)
    is_recurrent = method == Method.RECURRENT
    count = CHUNK
    while is_recurrent and count < min(SEGMENT_UNIT, _BLOCK_BYTES / (channels * dtype.itemsize)):
        count *= 2
    panels = columns // width if method == Method.CHUNK else 0
    return Workspace(
        int(method),
        new_tokens(dtype, channels, columns, count),
        new_controls(dtype, channels, count),
        new_frame(dtype, channels, heads),
        new_factors(dtype, channels),
        reads=aligned(dtype, 2 * CHUNK, width),
        panels=aligned(dtype, heads, panels, channels, width),
        errors=aligned(dtype, heads, panels if real == np.float32 else 0, channels, width),
        is_compensated=aligned(bool, heads),
        double_states=aligned(double, heads if is_recurrent else 0, d, columns),
        decay=aligned(real, 2, count * channels),
        double_decay=aligned(np.float64, 2, count * channels),
    )
