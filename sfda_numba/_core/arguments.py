"""Checks of the arguments that all public functions share."""

import collections
import itertools
import math
import sys
from typing import Any, Literal, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from .arrays import BFLOAT16, computed, is_on_gpu
from .problems import Array

Backend: TypeAlias = Literal["auto", "cpu", "cuda", "reference"]

INTEGER, REAL, NUMERIC = "iu", "biuf", "biufc"
_EXPECTED = {INTEGER: "integers", REAL: "real numbers", NUMERIC: "real or complex numbers"}
_SURELY_FITS = 2**28
_FLAGS = int, np.bool_
_NESTED = list, tuple, collections.deque
_UNMASKED = {bool, int, float, complex, np.float32, np.float64, np.ndarray}
# Up to this length, looking at the types in a list is quicker than a call of NumPy.
_SHORT_LIST = 64
_SINGLE = frozenset("EefF")  # E is bfloat16
_SINGLES, _DOUBLES = (tuple(map(np.dtype, pair)) for pair in ("fF", "dD"))


def as_array(name: str, value: ArrayLike | None, kinds: str = NUMERIC) -> Array:
    """The argument as a NumPy array of one of these kinds of dtype, sharing memory if it can."""
    if type(value) is np.ndarray and value.dtype.kind in kinds:
        return value
    if value is None:
        raise TypeError(f"{name} is None; expected {_EXPECTED[kinds]}")
    return _of_kind(name, convert(name, value), kinds)


def as_operand(name: str, value: Any, kinds: str = NUMERIC) -> Array:
    """`as_array` for a function that runs on the GPU too. An array there stays, even bfloat16."""
    if type(value) is np.ndarray and value.dtype.kind in kinds:
        return value
    if not is_on_gpu(value):
        return as_array(name, value, kinds)
    is_bfloat16 = value.dtype.char == "E" and "f" in kinds
    return cast(Array, value) if is_bfloat16 else _of_kind(name, value, kinds)


def as_stored(name: str, value: Any, kinds: str = NUMERIC) -> Array:
    """`as_operand` for a function whose kernels read bfloat16 on the host too."""
    if type(value) is np.ndarray and (
        value.dtype.kind in kinds or (value.dtype == BFLOAT16 and "f" in kinds)
    ):
        return value
    return as_operand(name, value, kinds)


def _of_kind(name: str, array: Array, kinds: str) -> Array:
    if array.dtype.kind == "O":  # Python's numbers, as in a table of mixed columns
        array = _from_objects(name, array)
    elif array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32):  # such as bfloat16
        array = array.astype(np.float32)
    if array.dtype.kind in kinds:
        return array
    if array.size == 0:  # an empty list has no dtype of its own
        return np.empty(array.shape, np.intp)
    raise TypeError(f"{name} has dtype {array.dtype}; expected {_EXPECTED[kinds]}")


def convert(name: str, value: Any) -> Array:
    """`np.asarray`, which by itself would drop the mask of a masked array."""
    try:
        array: Array = np.asanyarray(computed(value))  # which may be a masked array
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from error
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} can't be read as a NumPy array: {error}") from error
    except np.ma.MaskError:  # a masked integer in a list
        raise _masked_error(name) from None
    if type(array) is not np.ndarray:
        value, array = array, np.asarray(array)
    elif not isinstance(value, _NESTED):
        return array
    if _has_masked_entries(value, array.ndim - _shows_no_masked_scalar(array)):
        raise _masked_error(name)
    return array


def _masked_error(name: str) -> ValueError:
    return ValueError(f"{name} has masked entries; fill them first, with `{name}.filled(...)`")


def _shows_no_masked_scalar(array: Array) -> bool:
    """If so, a long list needs no search. NumPy refuses a masked integer, and makes a float NaN."""
    if array.dtype.kind != "f":
        return array.dtype.kind in INTEGER
    return array.size > _SHORT_LIST and not np.isnan(array).any()


def _has_masked_entries(value: Any, depth: int) -> bool:
    """In an array-like, or in those within `depth` levels of nested lists."""
    if not isinstance(value, _NESTED):
        is_array_like = hasattr(value, "__array__") and not isinstance(value, np.generic)
        return is_array_like and bool(np.any(np.ma.getmask(np.asanyarray(computed(value)))))
    if depth < 1:
        return False
    if (kinds := set(map(type, value))) <= _UNMASKED:
        return False
    if kinds <= {*_NESTED}:
        return depth > 1 and _has_masked_entries([*itertools.chain.from_iterable(value)], depth - 1)
    return any(_has_masked_entries(x, depth - 1) for x in value)


def _from_objects(name: str, array: Array) -> Array:
    """With NaN for pandas' missing value."""
    numbers = convert(name, array.tolist())
    if numbers.dtype.kind == "O" and (pandas := sys.modules.get("pandas")):
        numbers = convert(name, [np.nan if x is pandas.NA else x for x in array.flat])
    return numbers.reshape(array.shape)


def result_dtype(tensors: tuple[Array, ...], is_complex: bool = False) -> np.dtype[Any]:
    """Single precision if all the main tensors are single or half, and otherwise double."""
    for x in tensors:
        if x.dtype.char not in _SINGLE:
            return _DOUBLES[is_complex]
    return _SINGLES[is_complex]


def check_allocatable(
    name: str, shape: tuple[int, ...], dtype: np.dtype[Any], xp: Any = np
) -> None:
    """Refuse a result that NumPy can't allocate, before any time is spent on it."""
    if (size := math.prod(shape) * dtype.itemsize) > _SURELY_FITS and xp is np:
        try:
            np.empty(size, np.uint8)
        except (MemoryError, ValueError):
            raise MemoryError(
                f"{name} would have shape {shape} and take {size / 2**30:,.0f} GiB, which is more "
                "than can be allocated"
            ) from None


def finite_scalar(name: str, value: Any) -> float:
    """The argument as a finite float."""
    if type(value) is float and math.isfinite(value):
        return value
    array = as_operand(name, value, REAL)
    if array.ndim:
        raise ValueError(f"{name} has shape {array.shape}; expected a scalar")
    if not math.isfinite(array):
        raise ValueError(f"{name} is {value}; expected a finite number")
    return float(array)


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")


def check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, _FLAGS):
            raise TypeError(f"{name} is {value!r}; expected True or False")
