"""Checked arguments, as the public functions hand them to a backend."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

#: The largest step of a phase or rotation, in radians, that float64 reduces modulo 2π exactly.
LARGEST_ANGLE = 1e12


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
    #: (N, HV, d, dv)
    state_shape: tuple[int, int, int, int]


class DeltaResult(NamedTuple):
    """What a backend makes of a `DeltaProblem`. Values out of range show as NaN."""

    output: Array  # (B, T, HV, dv)
    state: Array  # (N, HV, d, dv)
    #: True only if both are finite throughout.
    is_finite: bool
    #: (N, HV): where the initial state wasn't finite, from a backend that has overwritten it.
    had_faults: NDArray[np.bool_] | None = None
