"""Memories that hold values in rows of the state: registers and a stack."""

from __future__ import annotations

import numpy as np

from .._core.problems import Array
from .._core.symbols import Check, as_index
from ._memory import MOST_ROWS, Memory, gate_of


class Registers(Memory):
    """Registers that can be read, written and reset. They start at zero.

    A register is a row of the state. A decay of zero empties it before a write, so nothing is left
    to cancel and values keep every bit. The memory shows the ``(..., T, dv)`` contents of the
    register that each symbol names, after that symbol.

    Parameters
    ----------
    count : int
        The number of registers.

    Attributes
    ----------
    read, write, reset : ndarray of int, shape (count,)
        The symbol that does this to each register. Only `write` uses its value.
    reset_all : int
        The symbol that resets every register, and shows zero.

    Examples
    --------
    >>> from sfda_numba.memories import Registers
    >>> r = Registers(2)
    >>> symbols = [r.write[0], r.write[1], r.reset[1], r.read[0], r.read[1]]
    >>> r.run(symbols, [5, 7, 0, 0, 0])
    array([5., 7., 0., 5., 0.])
    """

    takes_values = True

    def __init__(self, count: int) -> None:
        count = as_index("count", count, MOST_ROWS + 1, 1)
        self.read, self.write, self.reset = np.arange(3 * count).reshape(3, count)
        self.reset_all = 3 * count
        one, none = np.eye(count, dtype=bool), np.zeros((1, count), bool)
        keys = gate_of(np.vstack([one, one, one, none]))
        super().__init__(
            self.reset_all + 1,
            np.zeros((1, count, 1)),
            q=keys,
            k=keys,
            log_decay=gate_of(_emptying(np.vstack([one & none, one, one, ~none]))),
            beta=gate_of(np.isin(np.arange(len(keys)), self.write)),
        )


class Stack(Memory):
    """A stack of bounded depth. It starts empty.

    The top is the first row of the state. A shift is a cyclic permutation, and a decay of zero for
    the row that wraps around. The memory shows the ``(..., T, dv)`` top after each symbol, which is
    zero if the stack is empty. A push on a full stack or a pop on an empty one raises `ValueError`.

    Parameters
    ----------
    depth : int
        The most values that it holds.

    Attributes
    ----------
    push, pop, peek : int
        The symbols, 0, 1 and 2. Only `push` uses its value.

    Examples
    --------
    >>> from sfda_numba.memories import Stack
    >>> s = Stack(2)
    >>> s.run([s.push, s.push, s.peek, s.pop, s.pop], [5, 7, 0, 0, 0])
    array([5., 7., 7., 5., 0.])
    >>> s.run([s.push, s.pop, s.pop], [5, 0, 0])
    Traceback (most recent call last):
    ValueError: symbols[2] is 1; expected no pop, as the stack is empty (underflow)
    """

    takes_values = True
    push, pop, peek = range(3)
    _GROWTH = np.array([1, -1, 0])

    def __init__(self, depth: int) -> None:
        self._depth = depth = as_index("depth", depth, MOST_ROWS + 1, 1)
        sources = np.arange(depth) - self._GROWTH[:, None]
        top = gate_of(np.eye(1, depth))
        super().__init__(
            3,
            np.zeros((1, depth, 1)),
            q=top,
            k=top,
            log_decay=gate_of(_emptying(sources != sources % depth)),
            permutation=gate_of((sources % depth).astype(np.int32)),
            beta=gate_of(self._GROWTH > 0),
        )

    def _check_symbols(self, symbols: Array, check: Check) -> None:
        heights = self._GROWTH[symbols].cumsum(axis=-1)
        is_bad = (heights < 0) | (heights > self._depth)
        if is_bad.any():
            expected = f"no push, as the stack is at its depth of {self._depth} (overflow)"
            if heights[is_bad][0] < 0:
                expected = "no pop, as the stack is empty (underflow)"
            check("symbols", symbols, is_bad, expected)


def _emptying(rows: Array) -> Array:
    """The log decay that empties these rows, and keeps the others."""
    return np.where(rows, np.float32(-np.inf), np.float32(0))
