"""Checks of symbols, tables and other arrays, whose messages name the first entry at fault."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .arguments import INTEGER, as_array
from .problems import Array

#: `check_entries`, or a function that records the bad entries instead, so that they give NaN.
Check: TypeAlias = Callable[[str, Array, Any, str], None]


def check_entries(name: str, array: Array, is_bad: Any, expected: str) -> None:
    """Raise if any entry is bad, and name the first. `is_bad` may lack the last axes."""
    if is_bad.any():
        at = np.unravel_index(is_bad.argmax(), is_bad.shape)
        place = f"[{', '.join(map(str, at))}]" if at else ""
        raise ValueError(f"{name}{place} is {array[at]}; expected {expected}")


def check_finite(name: str, array: Array, check: Check = check_entries) -> None:
    check(name, array, ~np.isfinite(array), "a finite number")


def as_indices(name: str, value: ArrayLike, stop: int, first: int = 0) -> NDArray[np.intp]:
    """The argument as an array of integers in ``range(first, stop)``."""
    array = as_array(name, value, INTEGER)
    check_entries(name, array, (array < first) | (array >= stop), f"{first} to {stop - 1}")
    return array.astype(np.intp, copy=False)


def as_index(name: str, value: int, stop: int, first: int = 0) -> int:
    """The argument as one integer in ``range(first, stop)``."""
    array = as_indices(name, value, stop, first)
    if array.ndim:
        raise ValueError(f"{name} has shape {array.shape}; expected a scalar")
    return int(array)


def as_sequences(symbols: ArrayLike) -> Array:
    """One sequence of symbols, or a batch of them. They may be unknown."""
    symbols = as_array("symbols", symbols, INTEGER)
    if symbols.ndim not in (1, 2):
        raise ValueError(f"symbols has shape {symbols.shape}; expected (T,) or (B, T)")
    return symbols


def as_table(value: ArrayLike, name: str = "table") -> NDArray[np.intp]:
    """An automaton's table of next states."""
    table = as_array(name, value, INTEGER)
    if table.ndim != 2:
        raise ValueError(f"{name} has shape {table.shape}; expected a row for each symbol")
    return as_indices(name, table, table.shape[1])


def one_hot(start: int, states: int) -> Array:
    """An automaton's first state."""
    return np.eye(1, states, as_index("start", start, states), np.float32).ravel()


def as_permutations(name: str, value: ArrayLike) -> Array:
    table = as_table(value, name)
    size = table.shape[1]
    has_repeat = (np.sort(table) != np.arange(size)).any(axis=1)
    check_entries(name, table, has_repeat, f"each of 0 to {size - 1} once")
    return table
