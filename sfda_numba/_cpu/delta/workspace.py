"""The scratch space of one thread. Its size doesn't depend on the length of the sequence."""

import enum
import math
from typing import Any, NamedTuple

import numpy as np

from ..machine import REGISTERS, VECTOR_BYTES
from ..scratch import aligned, padded, reused
from ..simd import View

#: Tokens in a chunk. As it grows, its pairs cost more and the passes over the state less.
CHUNK = 8
#: A tile of a matrix product is ROWS rows of PANEL registers: half of all registers, which is
#: enough to hide the latency of a multiply-add and leaves room for the operands.
PANEL = 2
ROWS = REGISTERS // 2 // PANEL
# The recurrent method stages this many bytes of keys at once: many tokens, if heads are small.
_BLOCK_BYTES = 2048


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


class Controls(NamedTuple):
    """The same chunk's change of frame."""

    steps: View  # (tokens, channels), float64: phases or rotations
    cosines: View  # (tokens, channels), real
    sines: View  # (tokens, channels), real
    slots: View  # (tokens, channels), int32
    spare: View  # (2, channels), float64


class Frame(NamedTuple):
    """What separates the stored state from the true one, for each head of a job.

    Row i of the true state is ``exp(pending + i·angle)[slot] * stored[slot]``, for
    ``slot = slots[i]``. Beside a rotation, an angle turns a pair of rows instead.
    """

    angle: View  # (heads, 2, channels), float64: a sum and its rounding error
    pending: View  # (heads, channels), float64: log decay that is yet to be applied
    lag: View  # (heads, channels), real: exp(pending)
    slots: View  # (heads, channels), int32


class Factors(NamedTuple):
    """The WY factors of a chunk; see `chunk`."""

    readers: View  # (2 CHUNK, channels): rows of W*, then their counterparts for the queries
    writers: View  # (CHUNK, channels): rows of Yᵀ
    overlaps: View  # (2 CHUNK, CHUNK): each reader's product with the earlier writers
    gamma: View  # (2, channels), real: the decay to apply to the state, and its rounding error
    reads: View  # (2 CHUNK, a panel): the readers' products with the state


class Workspace(NamedTuple):
    """Everything that a job needs. The states of the methods not in use are empty."""

    method: Method
    tokens: Tokens
    controls: Controls
    frame: Frame
    factors: Factors
    #: (heads, panels, channels, a panel): the chunk method's states. A panel stays in the cache.
    panels: View
    #: What rounding has taken from the panels, for the heads that are compensated. It has no panels
    #: in double precision.
    errors: View
    is_compensated: View
    #: (heads, d, columns): the recurrent method's states, in double precision.
    precise: View
    #: (2, tokens · channels): the recurrent methods' decays, real and float64.
    decay: View
    precise_decay: View


def panel_width(dtype: np.dtype[Any]) -> int:
    """How many columns of the state make a panel."""
    return PANEL * VECTOR_BYTES // dtype.itemsize


@reused
def workspace(dtype: np.dtype[Any], d: int, columns: int, heads: int, method: Method) -> Workspace:
    """Room for jobs of so many columns and heads."""
    real, double = np.finfo(dtype).dtype, np.promote_types(dtype, np.float64)
    vector, width = VECTOR_BYTES // real.itemsize, panel_width(dtype)
    channels = padded(d, math.lcm(vector, ROWS))
    is_recurrent = method == Method.RECURRENT
    count = max(CHUNK, _BLOCK_BYTES // (channels * dtype.itemsize)) if is_recurrent else CHUNK
    panels = columns // width if method == Method.CHUNK else 0
    return Workspace(
        method,
        Tokens(
            q=aligned(dtype, count, channels),
            k=aligned(dtype, count, channels),
            erase=aligned(dtype, count, channels),
            log_decay=aligned(real, count, channels),
            beta=aligned(real, count, vector),
            v=aligned(dtype, count, columns),
            output=aligned(dtype, count, columns),
        ),
        Controls(
            steps=aligned(np.float64, count, channels),
            cosines=aligned(real, count, channels),
            sines=aligned(real, count, channels),
            slots=aligned(np.int32, count, channels),
            spare=aligned(np.float64, 2, channels),
        ),
        Frame(
            angle=aligned(np.float64, heads, 2, channels),
            pending=aligned(np.float64, heads, channels),
            lag=aligned(real, heads, channels),
            slots=aligned(np.int32, heads, channels),
        ),
        Factors(
            readers=aligned(dtype, 2 * CHUNK, channels),
            writers=aligned(dtype, CHUNK, channels),
            overlaps=aligned(dtype, 2 * CHUNK, CHUNK),
            gamma=aligned(real, 2, channels),
            reads=aligned(dtype, 2 * CHUNK, width),
        ),
        panels=aligned(dtype, heads, panels, channels, width),
        errors=aligned(dtype, heads, panels if real == np.float32 else 0, channels, width),
        is_compensated=aligned(bool, heads),
        precise=aligned(double, heads if is_recurrent else 0, d, columns),
        decay=aligned(real, 2, count * channels),
        precise_decay=aligned(np.float64, 2, count * channels),
    )
