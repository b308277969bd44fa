"""Writing in any direction of a key's orbit, with that one key."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._core.arguments import INTEGER, REAL, as_array, result_dtype
from .._core.problems import Array
from .._core.symbols import Check, as_permutations, check_entries, check_finite
from ._memory import Memory, gate_of

# What float64 can lose from the three angles of a symbol.
_ANGLE_ROUNDING = 2.0**-50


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
    With permutations and a one-hot key, orthogonality is checked exactly, and if the reads are
    one-hot too and the decays zero or one, values come back unchanged. Otherwise they are as
    accurate as `sfda`, and the conditions are checked to 2e-5 if any array is in single precision,
    or else to 4e-11. For orthogonality, that is relative to the largest value written so far, and
    grows by 1e-15 a symbol.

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
            control = as_permutations(name, _as_shaped(name, permutation, shape, INTEGER))
            controls, decay, misses = _route_by_permutation(key, targets, control, decay)
        else:
            name, orbit = "rotation", "the key's norm in each pair"
            check_finite(name, control := _as_shaped(name, rotation, shape))
            controls, misses = _route_by_rotation(key, targets, control)
        check_entries("writes", writes, misses > tolerance, f"zeros, or the key's orbit: {orbit}")

        # With a one-hot key and permutations, a row that holds nothing reads as exactly zero.
        self._is_exact = rotation is None and np.count_nonzero(key) == 1
        self._tolerance = tolerance if rotation is None else max(tolerance, _tolerance(control))
        probes, no_decay = does_write[:, None] * key, np.zeros(shape)
        super().__init__(
            alphabet,
            np.zeros((1, d, 1)),
            q=gate_of(probes, probes, reads),
            k=gate_of(key[None] / norm),
            log_decay=gate_of(decay, no_decay, no_decay),
            beta=gate_of(0 * does_write, does_write, 0 * does_write),
            **{name: controls},
        )

    @np.errstate(invalid="ignore")
    def _check_output(self, output: Array, check: Check) -> None:
        erased, written = output[:, 0::3, 0], output[:, 1::3, 0]
        drift = _ANGLE_ROUNDING * np.arange(erased.shape[1])[:, None]
        tolerance = 0 if self._is_exact else max(self._tolerance, _tolerance(output)) + drift
        limit = tolerance * np.maximum.accumulate(abs(written), axis=1)
        expected = "zero, as a write must be orthogonal to the state"
        check("what is erased at symbols", erased, (abs(erased) > limit).any(2), expected)

    def _read(self, output: Array) -> Array:
        return output[:, 2::3, 0]


def _route_by_permutation(
    key: Array, targets: Array, control: Array, log_decay: Array
) -> tuple[Array, Array, Array]:
    """A symbol's three permutations, the decay beside the first, and how far R k is from w."""
    # Stable sorts make the route to the key itself the identity.
    route = key.argsort(kind="stable")[targets.argsort(kind="stable").argsort()]
    back, stay = route.argsort(), np.broadcast_to(np.arange(len(key)), route.shape)
    control, log_decay = (np.take_along_axis(x, back, axis=1) for x in (control, log_decay))
    misses = abs(key[route] - targets).max(axis=1)
    return gate_of(control, stay, route).astype(np.int32), log_decay, misses


def _route_by_rotation(key: Array, targets: Array, control: Array) -> tuple[Array, Array]:
    """A symbol's three rotations, and how far R k is from w. They commute with the decay."""
    key, targets = (x[..., 0::2] + 1j * x[..., 1::2] for x in (key, targets))
    route = np.angle(targets * key.conj())
    misses = abs(abs(key) - abs(targets)).max(axis=1)
    return gate_of(control - route, 0 * route, route), misses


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
