"""Parsing the keys and the queries of a `KeyIndex`."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._core.arguments import REAL, as_array, convert
from .._core.arrays import is_on_gpu
from .._core.problems import Array
from ._coordinates import Split, as_coordinates, exceeds_double


def as_points(name: str, value: ArrayLike) -> Array:
    """Real coordinates on the host, none of which has been rounded."""
    if type(value) is np.ndarray and value.dtype.kind in REAL:
        return value
    if is_on_gpu(value):
        raise TypeError(f"{name} is on a GPU; expected it on the host, as KeyIndex is for the CPU")
    try:
        return as_coordinates(name, value)
    except TypeError as error:
        if convert(name, value).dtype.kind not in "mMO":
            raise
        raise TypeError(
            f"{error}. Give KeyIndex times as numbers, such as days from a date"
        ) from None


def would_round(x: Array) -> bool:
    """Whether float64 can't hold some finite entry."""
    if x.dtype.char in "fd" or not exceeds_double(x):
        return False
    with np.errstate(all="ignore"):
        high, low = Split.of(x)
        return bool((((high + low) - high != low) & np.isfinite(x)).any())


def as_rows(name: str, points: Array, d: int) -> tuple[Array, tuple[int, ...]]:
    """Points as (n, d), and their leading shape. With one axis, they needn't have the last."""
    shape = points.shape
    if len(shape) == 2 and shape[1] == d:
        return points, shape[:1]
    if shape == (d,) and d > 1:
        return points[None], ()
    if d == 1 and len(shape) < 2:
        return points.reshape(-1, 1), shape
    if shape[-1:] != (d,):
        raise ValueError(f"{name} has shape {shape}; expected (..., {d}), as the index's keys have")
    return points.reshape(-1, d), shape[:-1]


def parse_keys(
    keys: Array,
    values: ArrayLike | None,
    bias: ArrayLike | None,
    d: int,
    value_shape: tuple[int, ...] | None,
) -> tuple[Array, Array, Array | None]:
    """The keys (m, d), the values (m, dv) and any bias (m,), from one key or several."""
    if keys.ndim > 2:
        raise ValueError(f"keys has shape {keys.shape}; expected (m, {d}), with no batch axes")
    k, rows = as_rows("keys", keys, d)
    if (values is None) != (value_shape is None):
        given, held = ("missing", "has") if values is None else ("given", "has no")
        raise ValueError(
            f"values is {given}, but the index {held} values; expected both or neither"
        )
    v = k[:, :0] if value_shape is None else _per_key("values", values, rows, value_shape)
    b = None if bias is None else _per_key("bias", bias, rows, ())[:, 0]
    if b is not None and b.dtype == bool:
        raise TypeError("bias has dtype bool; expected real numbers, with -inf to mask a key")
    if b is not None and would_round(k):
        k = np.where(b[:, None] == -np.inf, 0, k)  # a masked key may hold anything
    if would_round(k):
        raise ValueError(
            f"keys has entries of {k.dtype} that float64 would round; subtract an offset from the "
            "keys and the queries first, or convert them to float64"
        )
    return k, v, b


def _per_key(name: str, value: Any, rows: tuple[int, ...], each: tuple[int, ...]) -> Array:
    """As a matrix with a row for each key."""
    array, shape = as_array(name, value, REAL), (rows[0] if rows else 1, each[0] if each else 1)
    if array.shape != rows + each and shape not in (
        array.shape,
        (*array.shape, 1),
        (1, *array.shape),
    ):
        raise ValueError(f"{name} has shape {array.shape}; expected {rows + each}, as for keys")
    array = array.reshape(shape)
    if array.itemsize > 8:
        with np.errstate(over="ignore", under="ignore"):
            return array.astype(float)
    return array


def describe_invalid(k: Array, v: Array, bias: Array | None) -> str:
    """The error message for the first invalid key."""
    if bias is not None and not (bias < np.inf).all():
        return "bias has an entry of NaN or +inf; expected finite values or -inf"
    is_kept = True if bias is None else bias > -np.inf
    bad_keys, bad_values = (is_kept & ~np.isfinite(x).all(axis=1) for x in (k, v))
    name, is_bad = ("keys", bad_keys) if bad_keys.any() else ("values", bad_values)
    return f"{name} isn't finite in row {is_bad.argmax()}; expected it finite or its bias -inf"
