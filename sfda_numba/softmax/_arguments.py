"""The steps of parsing that attention and the Gaussian functions share."""

from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from .._core.arguments import REAL, as_operand, finite_scalar
from .._core.arrays import to_device
from .._core.problems import Array
from ._budget import DEFAULT_EPS, LEAST_EPS


def as_reals(name: str, value: ArrayLike, xp: Any) -> Array:
    """A real array in this namespace. On the GPU, it may be of bfloat16."""
    array = as_operand(name, value, REAL)
    return array if xp is np else cast(Array, to_device(array, xp))


def with_columns(name: str, array: Array) -> Array:
    """With at least two axes. An array with a single axis is a column."""
    if array.ndim == 0:
        raise ValueError(f"{name} is the scalar {array}; expected an array")
    return array[:, None] if array.ndim == 1 else array


def tolerance(eps: float | None, dtype: np.dtype[Any]) -> float:
    if eps is None:
        return DEFAULT_EPS[dtype.itemsize]
    eps, least = finite_scalar("eps", eps), LEAST_EPS[dtype.itemsize]
    if eps < least:
        raise ValueError(f"eps is {eps:g}; expected at least {least:g}, the floor in {dtype}")
    return eps
