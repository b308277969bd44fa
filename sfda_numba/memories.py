"""Counters, groups, registers, stacks and automata that `sfda` keeps exactly.

The constructions are from T. Zhang, "Semidirect Fourier Delta Attention: Phase-Controlled Delta
Memory with Constructive Chunk-WY Kernels", arXiv:2607.11897. Each is a table of gates, with a row
for each symbol, and a way to read the outputs.
"""

import math
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._arguments import INTEGER, REAL, Backend, as_array, result_dtype
from ._problems import Array
from .delta import sfda
from .template import (
    as_index,
    as_indices,
    as_sequences,
    as_table,
    check_entries,
    check_finite,
    one_hot,
)

__all__ = [
    "CyclicCounters",
    "Dihedral",
    "Memory",
    "PermutationAutomaton",
    "Registers",
    "RoutedWrite",
    "Stack",
]

# Half the angle between neighbouring roots of unity is then five times sfda's error of 1e-5.
_GREATEST_MODULUS = 2**16
# Single precision holds every number of a state up to this.
_MOST_ROWS = 2**24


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
        symbols = as_sequences(symbols, self.alphabet)
        self._check(symbols)
        values = self._as_values(values, symbols.shape)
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
    ) -> NDArray[Any]:
        """`encode`, call `sfda`, and `decode`.

        Parameters
        ----------
        symbols, values : array_like
            As in `encode`.
        method, backend, workers, progress : optional
            As in `sfda`.

        Returns
        -------
        ndarray, shape (T, ...) or (B, T, ...)
            Shaped like `values`, if there are any.
        """
        arguments = self.encode(symbols, values)
        output, _ = sfda(
            **arguments, method=method, backend=backend, workers=workers, progress=progress
        )
        shown = self.decode(output)
        if values is not None:
            return shown.reshape(np.shape(values))
        return shown.reshape(np.shape(symbols) + shown.shape[2:])

    def _as_values(self, values: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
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
        check_finite("values", values)
        if values.dtype.kind in INTEGER:
            is_rounded = (values > 2**53) | (values < -(2**53))
            check_entries("values", values, is_rounded, "at most 2**53 in size, to be exact")
        values = values.astype(result_dtype((values,), np.iscomplexobj(values)), copy=False)
        return values[..., None] if values.shape == shape else values

    def _check(self, symbols: Array) -> None:
        """Raise if the machine can't carry out these known symbols."""

    def _read(self, output: Array) -> Array:
        return output[:, :, 0]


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
            q=_tokens(np.eye(1, 2)),
            phase=_tokens(math.tau * turns / sides * [1, -1]),
            permutation=_tokens((flips ^ [0, 1]).astype(np.int32)),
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
        table = _as_permutations("table", table)
        states = as_index("the number of states", table.shape[1], _MOST_ROWS + 1, 1)
        super().__init__(
            len(table),
            one_hot(start, states)[None, :, None],
            q=_tokens(np.arange(states)[None]),
            permutation=_tokens(table.argsort().astype(np.int32)),
        )

    def _read(self, output: Array) -> Array:
        return output[:, :, 0, 0].astype(np.intp)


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
        count = as_index("count", count, _MOST_ROWS + 1, 1)
        self.read, self.write, self.reset = np.arange(3 * count).reshape(3, count)
        self.reset_all = 3 * count
        one, none = np.eye(count, dtype=bool), np.zeros((1, count), bool)
        keys = _tokens(np.vstack([one, one, one, none]))
        super().__init__(
            self.reset_all + 1,
            np.zeros((1, count, 1)),
            q=keys,
            k=keys,
            log_decay=_tokens(_emptying(np.vstack([one & none, one, one, ~none]))),
            beta=_tokens(np.isin(np.arange(len(keys)), self.write)),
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
        self._depth = depth = as_index("depth", depth, _MOST_ROWS + 1, 1)
        sources = np.arange(depth) - self._GROWTH[:, None]
        top = _tokens(np.eye(1, depth))
        super().__init__(
            3,
            np.zeros((1, depth, 1)),
            q=top,
            k=top,
            log_decay=_tokens(_emptying(sources != sources % depth)),
            permutation=_tokens((sources % depth).astype(np.int32)),
            beta=_tokens(self._GROWTH > 0),
        )

    def _check(self, symbols: Array) -> None:
        heights = self._GROWTH[symbols].cumsum(axis=-1)
        is_bad = (heights < 0) | (heights > self._depth)
        if is_bad.any():
            expected = f"no push, as the stack is at its depth of {self._depth} (overflow)"
            if heights[is_bad][0] < 0:
                expected = "no pop, as the stack is empty (underflow)"
            check_entries("symbols", symbols, is_bad, expected)


class RoutedWrite(Memory):
    r"""The update :math:`x \gets G x + w r`, by a delta rule that only ever writes at one key.

    Each symbol has a control :math:`G` and a direction :math:`w`, and comes with a value :math:`r`.
    With a route :math:`R` that takes the key :math:`k` to :math:`w`, a symbol is three tokens:

    1. Apply :math:`R^{-1} G`, and read what is then at the key.
    2. Write :math:`r` at the key.
    3. Apply :math:`R`, and read the result.

    That needs two conditions, and either one raises `ValueError` if it fails.

    - **Orbit.** The family of controls has such an :math:`R`. Permutations can only reorder the
      key's entries, and rotations keep the norm of each pair. The constructor checks this.
    - **Orthogonality.** :math:`w^T G x = 0` before each write, or the delta rule would erase that
      part of :math:`x`. This depends on the sequence, so `decode` checks the first token's reading.

    The state starts at zero, and the memory shows ``reads[symbol] @ x``, shaped ``(..., T, dv)``.

    Parameters
    ----------
    key : array_like, shape (d,)
        A real unit vector.
    writes : array_like, shape (alphabet, d)
        Each symbol's direction, or zeros if it writes nothing.
    reads : array_like, shape (alphabet, d)
        Each symbol's query.
    permutation : array_like of int, shape (alphabet, d), optional
    rotation : array_like, shape (alphabet, d / 2), optional
        Each symbol's control, as in `sfda`. Give exactly one, which also sets the family.
    log_decay : array_like, shaped like that control, optional
        The rest of :math:`G`, as in `sfda`.

    Notes
    -----
    The conditions are checked to 2e-5 in single precision and 4e-11 in double; for orthogonality,
    that is relative to the largest value written so far. Values keep every bit with permutations,
    a one-hot key and reads, and decays of zero or one. Otherwise they are as accurate as `sfda`.

    Examples
    --------
    Symbols 0 and 1 write to their own row, and symbol 2 swaps the rows. All read their sum.

    >>> from sfda_numba.memories import RoutedWrite
    >>> writes, reads = [[1, 0], [0, 1], [0, 0]], [[1, 1]] * 3
    >>> memory = RoutedWrite([1, 0], writes, reads, permutation=[[0, 1], [0, 1], [1, 0]])
    >>> memory.run([1, 2, 1], [5, 0, 7])
    array([ 5.,  5., 12.])
    >>> memory.run([1, 2, 0], [5, 0, 7])  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    ValueError: what is erased at symbols[0, 2] is [5.]; expected zero, ...
    """

    takes_values = True

    def __init__(
        self,
        key: ArrayLike,
        writes: ArrayLike,
        reads: ArrayLike,
        *,
        permutation: ArrayLike | None = None,
        rotation: ArrayLike | None = None,
        log_decay: ArrayLike | None = None,
    ) -> None:
        key, writes = as_array("key", key, REAL), as_array("writes", writes, REAL)
        if key.ndim != 1:
            raise ValueError(f"key has shape {key.shape}; expected (d,)")
        if writes.shape[1:] != key.shape:
            raise ValueError(f"writes has shape {writes.shape}; expected (alphabet, {len(key)})")
        tolerance = max(_tolerance(key), _tolerance(writes))
        key, writes, (alphabet, d) = key.astype(float), writes.astype(float), writes.shape
        if not abs((norm := np.linalg.norm(key)) - 1) <= tolerance:
            raise ValueError(f"key has norm {norm}; expected 1")
        reads = _as_shaped("reads", reads, writes.shape)
        check_finite("reads", reads)
        check_finite("writes", writes)
        if (permutation is None) == (rotation is None):
            which = "both missing" if rotation is None else "both given"
            raise ValueError(f"permutation and rotation are {which}; expected exactly one")
        if rotation is not None and d % 2:
            raise ValueError(f"rotation turns pairs of channels, but d is {d}; expected an even d")
        shape = alphabet, d if rotation is None else d // 2
        decay = np.zeros(shape) if log_decay is None else _as_shaped("log_decay", log_decay, shape)
        check_entries("log_decay", decay, ~(decay <= 0), "a value in [-inf, 0]")

        does_write: Any = writes.any(axis=1)
        targets = np.where(does_write[:, None], writes, key)
        if rotation is None:
            name, orbit = "permutation", "the key's entries in some order"
            control = _as_permutations(name, _as_shaped(name, permutation, shape, INTEGER))
            controls, decay, misses = _route_by_permutation(key, targets, control, decay)
        else:
            name, orbit = "rotation", "the key's norm in each pair"
            check_finite(name, control := _as_shaped(name, rotation, shape))
            controls, misses = _route_by_rotation(key, targets, control)
        check_entries("writes", writes, misses > tolerance, f"zeros, or the key's orbit: {orbit}")

        probes, no_decay = does_write[:, None] * key, np.zeros(shape)
        super().__init__(
            alphabet,
            np.zeros((1, d, 1)),
            q=_tokens(probes, probes, reads),
            k=_tokens(key[None] / norm),
            log_decay=_tokens(decay, no_decay, no_decay),
            beta=_tokens(0 * does_write, does_write, 0 * does_write),
            **{name: controls},
        )

    def _read(self, output: Array) -> Array:
        erased, written, shown = (output[:, token::3, 0] for token in range(3))
        limit = _tolerance(output) * np.maximum.accumulate(abs(written), axis=1)
        expected = "zero, as a write must be orthogonal to the state"
        check_entries("what is erased at symbols", erased, (abs(erased) > limit).any(2), expected)
        return shown


def _route_by_permutation(
    key: Array, targets: Array, control: Array, log_decay: Array
) -> tuple[Array, Array, Array]:
    """A symbol's three permutations, the decay beside the first, and how far R k is from w."""
    # Stable sorts make the route to the key itself the identity.
    route = key.argsort(kind="stable")[targets.argsort(kind="stable").argsort()]
    back, stay = route.argsort(), np.broadcast_to(np.arange(len(key)), route.shape)
    control, log_decay = (np.take_along_axis(x, back, axis=1) for x in (control, log_decay))
    misses = abs(key[route] - targets).max(axis=1)
    return _tokens(control, stay, route).astype(np.int32), log_decay, misses


def _route_by_rotation(key: Array, targets: Array, control: Array) -> tuple[Array, Array]:
    """A symbol's three rotations, and how far R k is from w. They commute with the decay."""
    key, targets = (x[..., 0::2] + 1j * x[..., 1::2] for x in (key, targets))
    route = np.angle(targets * key.conj())
    misses = abs(abs(key) - abs(targets)).max(axis=1)
    return _tokens(control - route, 0 * route, route), misses


def _tokens(*rows: Array) -> Array:
    """A gate of one head, from an array of shape (alphabet, ...) for each token of a symbol."""
    return np.stack(rows, axis=1)[:, :, None]


def _emptying(rows: Array) -> Array:
    """The log decay that empties these rows, and keeps the others."""
    return np.where(rows, np.float32(-np.inf), np.float32(0))


def _nearest_root(output: Array, modulus: Array | int) -> Array:
    """Which root of unity the state is nearest to. An output is the state's conjugate."""
    turns: Array = np.rint(np.angle(output) * (modulus / -math.tau)).astype(np.intp)
    return turns % modulus


def _tolerance(array: Array) -> float:
    """A few times the error of `sfda` in this array's precision."""
    return float(np.finfo(result_dtype((array,))).eps ** (2 / 3))


def _as_shaped(
    name: str, value: ArrayLike | None, shape: tuple[int, ...], kinds: str = REAL
) -> Array:
    array = as_array(name, value, kinds)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; expected {shape}")
    return array


def _as_permutations(name: str, value: ArrayLike) -> Array:
    table = as_table(value, name)
    size = table.shape[1]
    has_repeat = (np.sort(table) != np.arange(size)).any(axis=1)
    check_entries(name, table, has_repeat, f"each of 0 to {size - 1} once")
    return table
