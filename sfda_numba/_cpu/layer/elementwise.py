"""The activations, and the precision that a layer's kernels work in."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from ..primitives.elementary import exp
from ..runtime.jit import REAL_DTYPES, inline
from ..runtime.machine import VECTOR_BYTES
from ..simd import Tile, fma, lanes, span, where, zeros

_IDENTITY, _SILU, _SIGMOID = range(3)
#: What a kernel is given for each of `ACTIVATIONS`.
CODES = {None: _IDENTITY, "silu": _SILU, "swish": _SILU, "sigmoid": _SIGMOID}

#: Loops take this many registers at once, which hides the latency of an exponential.
UNROLL = 2
#: Rows of scratch space are padded to a multiple of this, which suits either precision.
UNIT = UNROLL * VECTOR_BYTES // 4
#: A rough time for one entry of an output.
ENTRY_SECONDS = 8e-9 / VECTOR_BYTES * 4


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return REAL_DTYPES[dtype.itemsize == 8]


@functools.cache
def largest(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


@inline
def exceeds(x: Tile, limit: float) -> Tile:
    """Where `x` is NaN, or beyond the `largest` number of the dtype that it will be stored in."""
    return (abs(x) > limit) | (x != x)


@inline
def _sigmoid(z: Tile) -> tuple[Tile, Tile]:
    """Its value and its derivative, with no overflow or cancellation."""
    small = exp(-abs(z))
    upper = 1.0 / (1.0 + small)
    lower = small * upper
    return where(z < 0.0, lower, upper), lower * upper


@inline
def activation(code: int, z: Tile) -> tuple[Tile, Tile]:
    """Its value and derivative on `UNROLL` registers. The compiler drops one that isn't used."""
    if code == _IDENTITY:
        return z, zeros(z, span(0, lanes(z, UNROLL))) + 1.0
    sigmoid, slope = _sigmoid(z)
    if code == _SIGMOID:
        return sigmoid, slope
    return z * sigmoid, fma(z, slope, sigmoid)
