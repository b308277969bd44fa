"""What a chunk of tokens does to a state, as objects that apply and compose.

Every array here has the batch and head axes first, or neither.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from .._core.arguments import as_operand
from .._core.arrays import namespace
from .._core.problems import Array
from .._gpu.placement import placed

_placed = placed("state", unmoved=("self", "earlier"))


def star(x: Array) -> Array:
    """The conjugate transpose."""
    return x.mT.conj() if x.dtype.kind == "c" else x.mT


class Operator(abc.ABC):
    """A linear map of the rows of a state. ``later @ earlier`` is the composition of two."""

    __array_ufunc__ = None  # so that `@` with an array raises, instead of making objects

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The matrix's: (B, HV, d, d), or (d, d) for arguments with no batch and head axes."""

    @property
    @abc.abstractmethod
    def _xp(self) -> Any:
        """The namespace of its arrays."""

    @abc.abstractmethod
    def _times(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def _adjoint_times(self, x: Array) -> Array: ...

    @_placed
    def apply(self, state: ArrayLike) -> Array:
        """The product with a state of shape (B, HV, d, dv), with no dense matrix formed."""
        return self._times(self._checked(state))

    @_placed
    def apply_adjoint(self, state: ArrayLike) -> Array:
        """The same for the conjugate transpose, which takes queries back to the chunk's start."""
        return self._adjoint_times(self._checked(state))

    @_placed
    def dense(self) -> Array:
        """The matrix."""
        identity = self._xp.eye(self.shape[-1], dtype=np.float32)
        return self._times(np.broadcast_to(identity, self.shape))

    @_placed
    def __matmul__(self, earlier: Operator) -> Operator:
        if not isinstance(earlier, Operator):
            return NotImplemented
        if earlier.shape != self.shape:
            raise ValueError(
                f"the operators have shapes {self.shape} and {earlier.shape}; expected the same"
            )
        return self._after(earlier) or DenseOperator(self._times(earlier.dense()))

    def _after(self, earlier: Operator) -> Operator | None:
        """The composition, if it keeps any structure."""
        return None

    def _checked(self, state: ArrayLike) -> Array:
        array = as_operand("state", state)
        if array.shape[:-1] != self.shape[:-1]:
            sizes = ", ".join(map(str, self.shape[:-1]))
            raise ValueError(f"state has shape {array.shape}; expected ({sizes}, dv)")
        return array


@dataclass(frozen=True, eq=False)
class DenseOperator(Operator):
    """A transition with no structure left."""

    matrix: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    @property
    def _xp(self) -> Any:
        return namespace(self.matrix)

    def _times(self, x: Array) -> Array:
        return self.matrix @ x

    def _adjoint_times(self, x: Array) -> Array:
        return star(self.matrix) @ x

    @_placed
    def dense(self) -> Array:
        return self.matrix.copy()


@dataclass(frozen=True, eq=False)
class Control(Operator):
    """Γ, the product of a chunk's decays, phases, rotations and permutations, in O(d) numbers.

    Attributes
    ----------
    factors : ndarray, shape (B, HV, d)
        Row ``i`` of the result is ``factors[i]`` times row ``sources[i]``.
    sources : ndarray of int, shape (B, HV, d), or None
        None if the rows stay where they are.
    is_rotation : bool
        If True, there are ``d / 2`` complex factors, and ``a + ib`` multiplies a pair of rows by
        ``[[a, -b], [b, a]]``.
    """

    factors: Array
    sources: Array | None = None
    is_rotation: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        d = self.factors.shape[-1] * (1 + self.is_rotation)
        return *self.factors.shape[:-1], d, d

    @property
    def _xp(self) -> Any:
        return namespace(self.factors)

    def _scale(self, factors: Array, x: Array) -> Array:
        factors = factors[..., None]
        if not self.is_rotation:
            return factors * x
        a, b, even, odd = factors.real, factors.imag, x[..., ::2, :], x[..., 1::2, :]
        return np.stack([a * even - b * odd, b * even + a * odd], axis=-2).reshape(x.shape)

    def _times(self, x: Array) -> Array:
        return self._scale(self.factors, _rows(x, self.sources))

    def _adjoint_times(self, x: Array) -> Array:
        targets = None if self.sources is None else self.sources.argsort()
        return _rows(self._scale(self.factors.conj(), x), targets)

    def _after(self, earlier: Operator) -> Operator | None:
        if not isinstance(earlier, Control):
            return _as_factors(self)._after(earlier)
        if earlier.is_rotation != self.is_rotation:
            return None
        sources = self.sources
        if earlier.sources is not None:
            sources = _rows(earlier.sources[..., None], sources)[..., 0]
        factors = self.factors * _rows(earlier.factors[..., None], self.sources)[..., 0]
        return Control(factors, sources, self.is_rotation)


def _rows(x: Array, sources: Array | None) -> Array:
    return x if sources is None else np.take_along_axis(x, sources[..., None], axis=-2)


@dataclass(frozen=True, eq=False)
class WYFactors(Operator):
    """A transition ``P = Γ − Y M W*``, whose correction has a rank of at most ``T``.

    Two compose into factors with the columns of both, or, once those would be more than ``d``, into
    the equal `DenseOperator`.

    Attributes
    ----------
    gamma : Control
        It is dense only after composing a rotation with another kind of control.
    Y, W : ndarray, shape (B, HV, d, T)
    M : ndarray, shape (B, HV, T, T)
        Lower triangular, with ones on its diagonal.
    """

    gamma: Operator
    Y: Array
    M: Array
    W: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.gamma.shape

    @property
    def _xp(self) -> Any:
        return namespace(self.Y)

    def _times(self, x: Array) -> Array:
        return cast(Array, self.gamma._times(x) - self.Y @ (self.M @ (star(self.W) @ x)))

    def _adjoint_times(self, x: Array) -> Array:
        correction = self.W @ (star(self.M) @ (star(self.Y) @ x))
        return cast(Array, self.gamma._adjoint_times(x) - correction)

    def _after(self, earlier: Operator) -> Operator | None:
        first = _as_factors(earlier) if isinstance(earlier, Control) else earlier
        if (
            not isinstance(first, WYFactors)
            or first.M.shape[-1] + self.M.shape[-1] > self.shape[-1]
        ):
            return None
        crossing = -self.M @ (star(self.W) @ first.Y) @ first.M
        rows = _beside(first.M, np.zeros_like(crossing.mT)), _beside(crossing, self.M)
        return WYFactors(
            self.gamma @ first.gamma,
            _beside(self.gamma._times(first.Y), self.Y),
            np.concatenate(rows, axis=-2),
            _beside(first.W, first.gamma._adjoint_times(self.W)),
        )


def _beside(left: Array, right: Array) -> Array:
    return np.concatenate([left, right], axis=-1)


def _as_factors(control: Control) -> WYFactors:
    none = namespace(control.factors).empty((*control.shape[:-1], 0), np.float32)
    return WYFactors(control, none, none[..., :0, :], none)


@dataclass(frozen=True, eq=False)
class ChunkSummary:
    """All that a chunk does to a state: ``S ↦ P S + writes``. Two compose as ``later @ earlier``.

    Attributes
    ----------
    transition : WYFactors or DenseOperator
        P, which is dense for a chunk of more than ``d`` tokens.
    writes : ndarray, shape (B, HV, d, dv)
        The state that the chunk makes of a zero one.
    """

    transition: Operator
    writes: Array

    __array_ufunc__ = None

    @_placed
    def apply(self, state: ArrayLike) -> Array:
        """The state after the chunk, from the one before it."""
        array = as_operand("state", state)
        if array.shape != self.writes.shape:
            raise ValueError(f"state has shape {array.shape}; expected {self.writes.shape}")
        return self.transition.apply(array) + self.writes

    @_placed
    def __matmul__(self, earlier: ChunkSummary) -> ChunkSummary:
        if not isinstance(earlier, ChunkSummary):
            return NotImplemented
        if earlier.writes.shape != self.writes.shape:
            raise ValueError(
                f"the summaries have writes of shapes {self.writes.shape} and "
                f"{earlier.writes.shape}; expected the same"
            )
        return ChunkSummary(self.transition @ earlier.transition, self.apply(earlier.writes))
