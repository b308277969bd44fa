"""What `normalize` does to queries and keys, on arrays of any backend."""

from typing import cast

import numpy as np

from .problems import Array

_SMALLEST = 1e-3


def unit_rows(x: Array) -> Array:
    """``x / sqrt(sum(abs(x) ** 2) + 1e-6)`` along the last axis, with no square that overflows."""
    if not x.size:
        return x
    size = np.maximum(abs(x).max(axis=-1, keepdims=True), _SMALLEST)
    x = x / size
    squares = (abs(x) ** 2).sum(axis=-1, keepdims=True) + (_SMALLEST / size) ** 2
    return cast(Array, x / np.sqrt(squares))
