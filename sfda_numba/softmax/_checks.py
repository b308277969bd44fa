"""Checks that attention and the Gaussian kernels share."""

from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from .._core.arguments import REAL, as_operand, finite_scalar
from .._core.arrays import compact, is_on_gpu, to_device, to_host
from .._core.problems import Array
from ._budget import DEFAULT_EPS, GREATEST_SCORE, LEAST_EPS

# Up to this many entries, `argmax` is quicker than a reduction, even if it has to copy them.
_SHORT = 256


class Sizes(NamedTuple):
    """The greatest absolute entries of the queries, the keys and the values."""

    q: float
    k: float
    v: float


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


def extremes(*arrays: Array) -> list[tuple[float, float]]:
    """The least and the greatest of each one's entries and zero. On the GPU, this waits once."""
    if not is_on_gpu(arrays[0]):
        return list(map(_host_extremes, arrays))
    arrays = tuple(map(compact, arrays))  # CuPy gives a strided reduction only one block
    ends = [end for x in arrays for end in ((x.min(), x.max()) if x.size else [x.sum()] * 2)]
    return extremes(*to_host(np.stack([end.astype(float) for end in ends])).reshape(-1, 2))


def _host_extremes(x: Array) -> tuple[float, float]:
    if 0 < x.size <= _SHORT:  # both find any NaN, which `min` and `max` keep as it comes first
        return float(min(x.item(x.argmin()), 0)), float(max(x.item(x.argmax()), 0))
    least, most = np.minimum.reduce(x, None, initial=0), np.maximum.reduce(x, None, initial=0)
    return float(least), float(most)


def greatest_size(array: Array) -> float:
    """``abs(array).max()``, with no copy."""
    return size_of(extremes(array)[0])


def size_of(ends: tuple[float, float]) -> float:
    return max(ends[1], -ends[0])


def zero_non_finite_rows(
    array: Array, ends: tuple[float, float]
) -> tuple[Array, Array | None, float]:
    """The array with zeros in its rows that aren't finite; those rows; its greatest size.

    `ends` are its `extremes`.
    """
    size = size_of(ends)
    if size < np.inf:
        return array, None, size
    with np.errstate(over="ignore"):
        is_bad: Any = ~np.isfinite(array.astype(np.float64, copy=False)).all(axis=-1)
    array = np.where(is_bad[..., None], 0, array)
    return array, is_bad, greatest_size(array)


def check_score(bound: float, cause: str) -> None:
    """Refuse inputs whose scores could leave float64."""
    if not bound < GREATEST_SCORE:
        raise ValueError(f"{cause} can reach {bound:g}; expected less than {GREATEST_SCORE:g}")
