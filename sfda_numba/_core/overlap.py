"""Whether arrays share memory. NumPy can tell from a layout, with no data to read."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .problems import Array


def layout_at(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Array:
    """An array whose entries must never be read. The strides are in bytes."""
    interface = {"shape": tuple(shape), "strides": tuple(strides), "typestr": f"|V{itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"data": (address, True)}))


def layout_of(x: Any) -> Array:
    """`layout_at` for an array on the GPU."""
    return layout_at(x.data.ptr, x.shape, x.strides, x.itemsize) if x.size else np.empty(0)


def overlapping_gaps(x: Array, y: Array) -> tuple[int, int]:
    """Such arrays' extents meet if x's address less y's lies strictly between these."""
    (x_low, x_high), (y_low, y_high) = (
        [end - z.ctypes.data for end in byte_bounds(z)] for z in (x, y)
    )
    return y_low - x_high, y_high - x_low


def overlaps_itself(x: Array) -> bool:
    """Whether two entries share memory.

    If any do, shifting their indices gives a pair that is 0 on the axes before the first where they
    differ, and of which one is 0 on that axis too. So one test for each axis is enough.
    """
    if x.flags.c_contiguous:
        return False
    parts = (x[(0,) * axis] for axis in range(x.ndim))
    return any(np.shares_memory(part[:1], part[1:]) for part in parts)


def first_overlapping(x: Array, others: Sequence[Array | None]) -> int | None:
    """The position of the first that shares memory with x. Arrays with different owners can't."""
    owner = x if x.base is None else x.base
    is_owned = type(owner) is np.ndarray and owner.base is None
    for position, y in enumerate(others):
        if y is not None:
            other = y if y.base is None else y.base
            is_apart = (
                is_owned and other is not owner and type(other) is np.ndarray and other.base is None
            )
            if not is_apart and np.shares_memory(x, y):
                return position
    return None
