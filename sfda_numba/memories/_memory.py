"""What all memories share: from a table of gates to the arguments of `sfda`, and back."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.arguments import (
    INTEGER,
    Backend,
    as_array,
    check_allocatable,
    check_flags,
    result_dtype,
)
from .._core.problems import Array
from .._core.symbols import Check, as_sequences, check_entries, check_finite
from ..delta import sfda

# Single precision holds every number of a state up to this.
MOST_ROWS = 2**24


class Memory:
    """A machine that `sfda` runs: `encode` gives its arguments, and `decode` reads its output.

    Attributes
    ----------
    alphabet : int
        The symbols are 0 to ``alphabet - 1``.

    Examples
    --------
    >>> from sfda_numba import sfda
    >>> from sfda_numba.memories import Dihedral
    >>> memory = Dihedral(3)
    >>> output, state = sfda(**memory.encode([[1, 3, 1]]))
    >>> memory.decode(output)
    array([[1, 5, 3]])
    >>> memory.run([1, 3, 1])
    array([1, 5, 3])
    """

    #: Whether each symbol comes with a value, which it may store.
    takes_values: ClassVar[bool] = False

    def __init__(self, alphabet: int, start: Array, **gates: Array) -> None:
        """Set the initial state, (H, d, dv), and the gates, (alphabet, tokens of a symbol, H, ...).

        A gate that is the same for all symbols may have a first axis of size 1.
        """
        self.alphabet, self._start, self._gates = alphabet, start, gates

    def encode(self, symbols: ArrayLike, values: ArrayLike | None = None) -> dict[str, Any]:
        """The keyword arguments with which `sfda` runs the machine.

        Parameters
        ----------
        symbols : array_like of int, shape (T,) or (B, T)
            A single sequence becomes a batch of one.
        values : array_like, shape (T, dv) or (B, T, dv), optional
            A finite value beside each symbol, for a memory that `takes_values`. Without the last
            axis, ``dv`` is 1. They set the precision, which is otherwise single.

        Returns
        -------
        dict

        Raises
        ------
        ValueError
            If a symbol is unknown, or can't be carried out. The message gives its position.
        """
        return self._encode(as_sequences(symbols), values, check_entries)

    def _encode(self, symbols: Array, values: ArrayLike | None, check: Check) -> dict[str, Any]:
        is_unknown = (symbols < 0) | (symbols >= self.alphabet)
        check("symbols", symbols, is_unknown, f"0 to {self.alphabet - 1}")
        symbols = np.where(is_unknown, 0, symbols).astype(np.intp, copy=False)
        self._check_symbols(symbols, check)
        values = self._as_values(values, symbols.shape, check)
        symbols = np.atleast_2d(symbols)
        (batch, length), (_, tokens, heads, d) = symbols.shape, self._gates["q"].shape
        shape = batch, length * tokens, heads

        def look_up(table: Array) -> Array:
            if table.shape[:2] == (1, 1):
                return np.broadcast_to(table, (*shape, *table.shape[3:]))
            table = np.broadcast_to(table, (self.alphabet, *table.shape[1:]))
            return table.take(symbols, axis=0).reshape(*shape, *table.shape[3:])

        if values is None:
            v = np.broadcast_to(np.float32(0), (*shape, self._start.shape[2]))
        else:
            v = values.reshape(batch, length, 1, values.shape[-1]).repeat(tokens, axis=1)
        tables = {"k": np.zeros((1, 1, 1, d)), "beta": np.zeros((1, 1, 1)), **self._gates}
        for name in ("q", "k", "beta"):
            tables[name] = tables[name].astype(np.finfo(v.dtype).dtype)
        state = np.broadcast_to(self._start, (batch, heads, d, v.shape[3]))
        fixed = {"v": v, "log_decay": None, "scale": 1, "initial_state": state}
        return fixed | {name: look_up(table) for name, table in tables.items()}

    def decode(self, output: ArrayLike) -> NDArray[Any]:
        """What the machine shows after each symbol.

        Parameters
        ----------
        output : array_like
            The first result of `sfda` on the arguments from `encode`.

        Returns
        -------
        ndarray, shape (B, T, ...)
        """
        output = as_array("output", output)
        (_, tokens, heads, _), dv = self._gates["q"].shape, self._start.shape[2]
        if (
            output.ndim != 4
            or output.shape[1] % tokens
            or output.shape[2:] != (heads, output.shape[3] if self.takes_values else dv)
        ):
            sizes = f"{tokens}·T" if tokens > 1 else "T", heads, "dv" if self.takes_values else dv
            raise ValueError(
                f"output has shape {output.shape}; expected (B, {', '.join(map(str, sizes))})"
            )
        check_finite("output", output)
        self._check_output(output, check_entries)
        return self._read(output)

    def run(
        self,
        symbols: ArrayLike,
        values: ArrayLike | None = None,
        *,
        method: Literal["auto", "chunk", "recurrent"] = "auto",
        backend: Backend = "auto",
        workers: int = -1,
        progress: bool = False,
        check_values: bool = True,
    ) -> NDArray[Any]:
        """`encode`, call `sfda`, and `decode`.

        Parameters
        ----------
        symbols, values : array_like
            As in `encode`.
        method, backend, workers, progress : optional
            As in `sfda`.
        check_values : bool, optional
            If False, a sequence shows NaN from its first fault on, and raises no error. A memory
            that shows integers has no NaN to give, and raises either way.

        Returns
        -------
        ndarray, shape (T, ...) or (B, T, ...)
            Shaped like `values`, if there are any.
        """
        check_flags(check_values=check_values)
        symbols, invalid = as_sequences(symbols), []
        check_allocatable(
            "the result", symbols.shape if values is None else np.shape(values), np.dtype("f")
        )

        def note(_name: str, _array: Array, is_bad: Array, _expected: str) -> None:
            if is_bad.any():
                invalid.append(is_bad.reshape(*np.atleast_2d(symbols).shape, -1).any(axis=2))

        raises = check_values or not self.takes_values
        check: Check = check_entries if raises else note
        output, _ = sfda(
            **self._encode(symbols, values, check),
            method=method, backend=backend, workers=workers, progress=progress, check_values=raises,
        )  # fmt: skip
        self._check_output(output, check)
        shown = self._read(output)
        for is_bad in invalid:
            shown[np.logical_or.accumulate(is_bad, axis=1)] = np.nan
        if values is not None:
            return shown.reshape(np.shape(values))
        return shown.reshape(symbols.shape + shown.shape[2:])

    def _as_values(
        self, values: ArrayLike | None, shape: tuple[int, ...], check: Check
    ) -> Array | None:
        """The values in floating point, with an axis for dv."""
        if not self.takes_values:
            if values is not None:
                raise TypeError(
                    f"values is given; expected None, as {type(self).__name__} has none"
                )
            return None
        values = as_array("values", values)
        if shape not in (values.shape, values.shape[:-1]):
            raise ValueError(f"values has shape {values.shape}; expected {shape}, or that and dv")
        check_finite("values", values, check)
        if values.dtype.kind in INTEGER:
            is_rounded = (values > 2**53) | (values < -(2**53))
            check("values", values, is_rounded, "at most 2**53 in size, to be exact")
        values = values.astype(result_dtype((values,), np.iscomplexobj(values)), copy=False)
        return values[..., None] if values.shape == shape else values

    def _check_symbols(self, symbols: Array, check: Check) -> None:
        """Check that the machine can carry out these known symbols."""

    def _check_output(self, output: Array, check: Check) -> None:
        """Check what only the output of `sfda` can tell."""

    def _read(self, output: Array) -> Array:
        return output[:, :, 0]


def gate_of(*rows: Array) -> Array:
    """A gate of one head, from an array of shape (alphabet, ...) for each token of a symbol."""
    return np.stack(rows, axis=1)[:, :, None]
