"""Delta attention's arguments and results, as a backend sees them."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

#: The largest step of a phase or rotation, in radians, that float64 reduces modulo 2π exactly.
LARGEST_ANGLE = 1e12
#: A positive log decay up to this is taken for a rounding error, and counts as 0.
LARGEST_LOG_DECAY = 2.0**-16


class DeltaProblem(NamedTuple):
    """The arguments of `sfda`, with every axis at its full size.

    The arrays are views of the caller's, in any numeric dtype and with any strides. Only their
    shapes are known to be right.
    """

    q: Array  # (B, T, H, d)
    k: Array  # (B, T, H, d)
    v: Array  # (B, T, HV, dv)
    log_decay: Array  # (B, T, HV, d), or (B, T, HV, d/2) beside a rotation
    beta: Array  # (B, T, HV)
    phase: Array | None  # (B, T, HV, d)
    rotation: Array | None  # (B, T, HV, d/2)
    permutation: Array | None  # (B, T, HV, d)
    erase: Array | None  # (B, T, HV, d)
    initial_state: Array | None  # (N, HV, d, dv)
    #: Sequence n holds tokens bounds[n] to bounds[n + 1], counted through the whole batch.
    bounds: NDArray[np.int64]
    #: The length of the longest sequence.
    longest: int
    scale: float
    normalize: bool
    #: The dtype of the results.
    dtype: np.dtype[Any]
    #: (N, HV, d, dv). A summary's state has more columns, for which the values are zero, and its
    #: output has none.
    state_shape: tuple[int, int, int, int]
    #: Whether `log_decay` was given with no axis for the channels, or not at all.
    has_head_decay: bool
    #: Whether packed sequences may end before T. The tokens after them are padding, whose outputs
    #: and gradients are zero.
    allows_padding: bool = False


class DeltaResult(NamedTuple):
    """What a backend makes of a `DeltaProblem`. Values out of range show as NaN."""

    output: Array  # (B, T, HV, dv)
    state: Array  # (N, HV, d, dv)
    #: True only if both are finite throughout.
    is_finite: bool
    #: (N, HV): where the initial state wasn't finite, from a backend that has overwritten it.
    was_non_finite: NDArray[np.bool_] | None = None


class FactorArrays(NamedTuple):
    """The WY factors of the last P prefixes of a chunk, in double precision; P is 1 or T.

    Row i of Γ takes row ``sources[i]``, scales it by ``decays[i]`` and turns it by ``angles[i]``.
    Beside a rotation, each pair of rows shares a decay, and the first d/2 angles are the pairs'.
    """

    decays: Array  # (B, HV, P, d)
    angles: Array  # (B, HV, P, d)
    sources: Array  # (B, HV, P, d)
    Y: Array  # (B, HV, P, d, T), with zeros for the tokens to come
    M: Array  # (B, HV, T, T)
    W: Array  # (B, HV, d, T)


class DeltaGradients(NamedTuple):
    """Contiguous arrays for a backend to fill, in the problem's precision.

    A real array takes the real part of its gradient, and a last axis of size 1 takes the sum along
    that axis. The last axis of an absent argument's is empty.
    """

    q: Array
    k: Array
    v: Array
    log_decay: Array
    beta: Array  # (B, T, HV, 1)
    #: Of the phase or the rotation.
    angle: Array
    erase: Array
    #: In the problem's dtype.
    initial_state: Array
