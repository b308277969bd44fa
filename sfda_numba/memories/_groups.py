"""Memories that only move their state: counters, dihedral groups and permutation automata."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from .._core.arguments import INTEGER, as_array
from .._core.problems import Array
from .._core.symbols import as_index, as_indices, as_permutations, one_hot
from ._memory import MOST_ROWS, Memory, gate_of

# Half the angle between neighbouring roots of unity is then five times sfda's error of 1e-5.
_GREATEST_MODULUS = 2**16


class CyclicCounters(Memory):
    """Counters, each modulo its own number: the group Z_m₁ × … × Z_mₗ.

    A counter is a head with one complex coordinate, which a step of ``a`` turns by ``2π a / m``.
    It shows the ``(..., T, counters)`` counts, which start from zero.

    Parameters
    ----------
    moduli : array_like of int, shape (counters,), or int
        Each is at most 65536.
    steps : array_like of int, shape (alphabet, counters) or (alphabet,)
        What each symbol adds to each counter, or to all of them.

    Examples
    --------
    >>> from sfda_numba.memories import CyclicCounters
    >>> CyclicCounters([2, 5], steps=[[1, 2], [0, -1]]).run([0, 0, 0, 1]).T
    array([[1, 0, 1, 1],
           [2, 4, 1, 0]])
    """

    def __init__(self, moduli: ArrayLike, steps: ArrayLike) -> None:
        moduli = np.array(as_indices("moduli", moduli, _GREATEST_MODULUS + 1, 1), ndmin=1)
        if moduli.ndim > 1:
            raise ValueError(f"moduli has shape {moduli.shape}; expected (counters,)")
        steps = as_array("steps", steps, INTEGER)
        if not steps.ndim or steps.shape[1:] not in ((), moduli.shape):
            raise ValueError(
                f"steps has shape {steps.shape}; expected (alphabet, {len(moduli)}) or (alphabet,)"
            )
        # Unsigned moduli keep the remainder of any integer dtype out of floating point.
        steps = (steps[:, None] if steps.ndim == 1 else steps) % moduli.astype(np.uint32)
        self._moduli = moduli
        super().__init__(
            len(steps),
            np.ones((len(moduli), 1, 1)),
            q=np.ones((1, 1, len(moduli), 1)),
            phase=(math.tau * steps / moduli)[:, None, :, None],
        )

    def _read(self, output: Array) -> Array:
        return _nearest_root(output[..., 0], self._moduli)


class Dihedral(Memory):
    """The symmetries of a regular polygon: the dihedral group of order ``2 * sides``.

    The symbol ``a + sides * f`` is the map ``x → (-1)**f * x + a`` on the corners, and each acts
    after those before it. The memory shows their ``(..., T)`` products, numbered in the same way.

    The state is the product's 2 × 2 matrix, in the basis where a rotation is a pair of opposite
    phases and a reflection is a permutation.

    Parameters
    ----------
    sides : int
        At most 65536.

    Examples
    --------
    A turn and a reflection of the square don't commute:

    >>> from sfda_numba.memories import Dihedral
    >>> Dihedral(4).run([[1, 4], [4, 1]])
    array([[1, 7],
           [4, 5]])
    """

    def __init__(self, sides: int) -> None:
        self._sides = sides = as_index("sides", sides, _GREATEST_MODULUS + 1, 1)
        flips, turns = np.divmod(np.arange(2 * sides)[:, None], sides)
        super().__init__(
            2 * sides,
            np.eye(2)[None],
            q=gate_of(np.eye(1, 2)),
            phase=gate_of(math.tau * turns / sides * [1, -1]),
            permutation=gate_of((flips ^ [0, 1]).astype(np.int32)),
        )

    def _read(self, output: Array) -> Array:
        # The first row holds a root of unity: on the left for a rotation, else on the right.
        left, right = output[:, :, 0, 0], output[:, :, 0, 1]
        is_flipped = abs(right) > abs(left)
        return np.asarray(_nearest_root(left + right, self._sides) + self._sides * is_flipped)


class PermutationAutomaton(Memory):
    """A finite automaton in which each symbol permutes the states.

    The state is a one-hot column. The memory shows the ``(..., T)`` states.

    Parameters
    ----------
    table : array_like of int, shape (alphabet, states)
        ``table[symbol, state]`` is the next state.
    start : int, optional
        The state before the first symbol.

    See Also
    --------
    sfda_numba.template.run_automaton : For any table.

    Examples
    --------
    Follow a ball under three cups, as the first two or the last two are swapped:

    >>> from sfda_numba.memories import PermutationAutomaton
    >>> PermutationAutomaton([[1, 0, 2], [0, 2, 1]]).run([0, 1, 0, 1])
    array([1, 2, 2, 1])
    """

    def __init__(self, table: ArrayLike, start: int = 0) -> None:
        table = as_permutations("table", table)
        states = as_index("the number of states", table.shape[1], MOST_ROWS + 1, 1)
        super().__init__(
            len(table),
            one_hot(start, states)[None, :, None],
            q=gate_of(np.arange(states)[None]),
            permutation=gate_of(table.argsort().astype(np.int32)),
        )

    def _read(self, output: Array) -> Array:
        return output[:, :, 0, 0].astype(np.intp)


def _nearest_root(output: Array, modulus: Array | int) -> Array:
    """Which root of unity the state is nearest to. An output is the state's conjugate."""
    turns: Array = np.rint(np.angle(output) * (modulus / -math.tau)).astype(np.intp)
    return turns % modulus
