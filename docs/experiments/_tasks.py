"""Tasks: name the state of an automaton after each random symbol, or recall a key's value."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

UNSCORED = -100  # the target that `cross_entropy` ignores


@dataclass(frozen=True)
class Task:
    """An automaton on the integers below `states`, started at 0.

    ``table[symbol, state]`` is the next state, and `weights` are the symbols' probabilities.
    """

    table: np.ndarray
    weights: np.ndarray | None = None

    @property
    def symbols(self) -> int:
        return self.table.shape[0]

    @property
    def states(self) -> int:
        return self.table.shape[1]

    def track(self, symbols: np.ndarray) -> np.ndarray:
        """The state after each of `symbols`, which is (B, T).

        Pairs of symbols are composed into one map, so it takes log T passes and not T.

        >>> counter(5).track(np.array([[3, 4, 0, 2, 1]]))
        array([[3, 2, 2, 4, 0]], dtype=int8)
        """
        return _orbit(self.table.astype(np.int8)[symbols])

    def sample(self, rng: np.random.Generator, batch: int, length: int) -> tuple[Tensor, Tensor]:
        """Independent symbols and the states that they lead to, both (batch, length)."""
        symbols = rng.choice(self.symbols, (batch, length), p=self.weights)
        return torch.from_numpy(symbols), torch.from_numpy(self.track(symbols)).long()


@dataclass(frozen=True)
class Recall:
    """Associative recall. The symbols are `states` keys and then as many values.

    Two thirds of a sequence are pairs of a key and a value, with no key twice. The rest are keys
    drawn from those, and the target of each is its value.
    """

    states: int

    @property
    def symbols(self) -> int:
        return 2 * self.states

    def sample(self, rng: np.random.Generator, batch: int, length: int) -> tuple[Tensor, Tensor]:
        """Symbols and targets, both (batch, length), for a `length` of three times the pairs."""
        pairs, rows = length // 3, np.arange(batch)[:, None]
        keys = rng.random((batch, self.states)).argsort()[:, :pairs]
        values, asked = (rng.integers(n, size=keys.shape) for n in (self.states, pairs))
        shown = np.stack([keys, self.states + values], axis=2).reshape(batch, -1)
        symbols = np.hstack([shown, keys[rows, asked]])
        targets = np.hstack([np.full_like(shown, UNSCORED), values[rows, asked]])
        return torch.from_numpy(symbols), torch.from_numpy(targets)


def _orbit(maps: np.ndarray) -> np.ndarray:
    """Where 0 is after each of `maps`, which is (B, T, states)."""
    if maps.shape[1] == 1:
        return maps[..., 0]
    even, odd = maps[:, ::2], maps[:, 1::2]
    states = np.zeros((len(maps), maps.shape[1] + 1), maps.dtype)  # with the start in front
    states[:, 2::2] = _orbit(np.take_along_axis(odd, even[:, : odd.shape[1]], axis=2))
    states[:, 1::2] = np.take_along_axis(even, states[:, :-1:2, None], axis=2)[..., 0]
    return states[:, 1:]


def counter(modulus: int) -> Task:
    """Symbol `a` adds `a`."""
    residues = np.arange(modulus)
    return Task((residues[:, None] + residues) % modulus)


def reset_counter(modulus: int, rate: float) -> Task:
    """A counter with one more symbol, of probability `rate`, that sets it to zero.

    >>> reset_counter(3, 0.1).track(np.array([[2, 2, 3, 1]]))
    array([[2, 1, 0, 1]], dtype=int8)
    """
    table = np.vstack([counter(modulus).table, np.zeros(modulus, int)])
    return Task(table, np.append(np.full(modulus, (1 - rate) / modulus), rate))


def dihedral(sides: int) -> Task:
    """The symmetries of a polygon. Element ``f * sides + a`` is the map x → (−1)^f x + a.

    A turn and a reflection don't commute:

    >>> dihedral(3).track(np.array([[1, 3], [3, 1]]))[:, -1]
    array([5, 4], dtype=int8)
    """
    flip, turn = np.divmod(np.arange(2 * sides), sides)
    flips = flip[:, None] ^ flip
    turns = (turn[:, None] + (-1) ** flip[:, None] * turn) % sides
    return Task(flips * sides + turns)
