"""Checks of delta attention's shapes and dtypes, which turn arguments into a problem."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._core.arguments import (
    INTEGER,
    NUMERIC,
    REAL,
    as_operand,
    as_stored,
    check_allocatable,
    check_flags,
    finite_scalar,
    result_dtype,
)
from .._core.arrays import is_on_gpu, stretched
from .._core.overlap import first_overlapping, layout_of, overlaps_itself
from .._core.problems import Array, DeltaProblem

#: The arrays of a problem that have a token axis.
TOKEN_ARRAYS = "q", "k", "v", "log_decay", "beta", "phase", "rotation", "permutation", "erase"
#: For `placed`: the arrays that must live in one place. The backend copies any from the host.
ARRAYS = *TOKEN_ARRAYS, "initial_state"

_token_arrays = operator.attrgetter(*TOKEN_ARRAYS)
_NO_DECAY = np.zeros((1, 1, 1, 1), np.float32)


class Layout:
    """The sizes that `k` and `v` set, and whether the batch and head axes are dropped."""

    def __init__(self, q: Array, k: Array, v: Array, is_packed: bool, first: str) -> None:
        """`first` is the name that error messages give to q."""
        if q.ndim == 3:
            raise ValueError(
                f"{first} has shape {q.shape}, which is ambiguous: pass {first}[None] if it is "
                f"(T, H, d), or {first}[:, :, None] if it is (B, T, d), and likewise for the others"
            )
        if q.ndim not in (2, 4):
            raise ValueError(f"{first} has shape {q.shape}; expected (B, T, H, d) or (T, d)")
        if k.shape != q.shape:
            raise ValueError(f"k has shape {k.shape}; expected that of q, {q.shape}")
        self.is_bare, self.is_packed = q.ndim == 2, is_packed
        shared = q.ndim // 2
        if v.ndim != q.ndim or v.shape[:shared] != q.shape[:shared]:
            names = "(T, dv) with T" if self.is_bare else "(B, T, HV, dv) with B, T"
            sizes = ", ".join(map(str, q.shape[:shared]))
            raise ValueError(f"v has shape {v.shape}; expected {names} = {sizes}, as in {first}")
        key_heads, self.d = self.full(k).shape[2:]
        self.batch, self.length, self.heads, self.dv = self.full(v).shape
        if self.heads and (not key_heads or self.heads % key_heads):
            raise ValueError(
                f"v has {self.heads} heads; expected a multiple of {first}'s {key_heads}"
            )

    def full(self, array: Array) -> Array:
        """An array with a token axis, given any axes that the caller has dropped."""
        return array[None, :, None] if self.is_bare else array

    def gate(
        self,
        name: str,
        value: ArrayLike,
        kinds: str,
        *endings: tuple[int, ...],
        scalar: bool = False,
    ) -> Array:
        """A gate of shape (B, T, HV) plus any of these endings, broadcast to the first."""
        array = as_stored(name, value, kinds)
        tokens = self.batch, self.length, self.heads
        if array.shape == tokens + endings[0] and not self.is_bare:
            return array
        if scalar and array.ndim == 0:
            return stretched(array.reshape(1, 1, 1), tokens)
        shapes = [((self.length,) if self.is_bare else tokens) + ending for ending in endings]
        for shape, ending in zip(shapes, endings, strict=True):
            sizes = zip(array.shape, shape, strict=False)
            if array.ndim == len(shape) and all(have in (1, want) for have, want in sizes):
                array = self.full(array if ending == endings[0] else array[..., None])
                return stretched(array, tokens + endings[0])
        expected = " or ".join([*map(str, shapes), *["a scalar"] * scalar])
        raise ValueError(
            f"{name} has shape {array.shape}; expected {expected}, where any axis may have size 1"
        )

    def full_state(self, state: Array, shape: tuple[int, ...]) -> Array:
        """The initial state as (N, HV, d, dv)."""
        expected = shape[: self.is_packed] + shape[2:] if self.is_bare else shape
        if state.shape != expected:
            raise ValueError(f"initial_state has shape {state.shape}; expected {expected}")
        if not self.is_bare:
            return state
        return state[:, None] if self.is_packed else state[None, None]

    def as_given(self, output: Array, state: Array) -> tuple[Array, Array]:
        """The results, without any axes that the caller has dropped."""
        if not self.is_bare:
            return output, state
        return output[0, :, 0], state[:, 0] if self.is_packed else state[0, 0]


def make_problem(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_decay: ArrayLike | None,
    beta: ArrayLike,
    phase: ArrayLike | None,
    rotation: ArrayLike | None,
    permutation: ArrayLike | None,
    erase: ArrayLike | None,
    scale: float | None,
    normalize: bool,
    initial_state: ArrayLike | None,
    cu_seqlens: ArrayLike | None,
    xp: Any,
    first: str = "q",
) -> tuple[DeltaProblem, Layout]:
    """Check everything about the arguments of `sfda` except the values in its arrays.

    A function with no queries passes its keys for them, and "k" as the name of the `first` array.
    `xp` is the namespace of the results. If that is NumPy, they must fit in the host's memory.
    """
    check_flags(normalize=normalize)
    q, k, v = as_stored(first, q), as_stored("k", k), as_stored("v", v)
    layout = Layout(q, k, v, cu_seqlens is not None, first)
    d = decays = layout.d

    if rotation is not None:
        if phase is not None or permutation is not None:
            other = "phase" if phase is not None else "permutation"
            raise ValueError(f"rotation and {other} are both given; expected at most one of them")
        if d % 2:
            raise ValueError(f"rotation turns pairs of channels, but d is {d}; expected an even d")
        decays = d // 2
        rotation = layout.gate("rotation", rotation, REAL, (decays,))
    if phase is not None:
        phase = layout.gate("phase", phase, REAL, (d,))
    if permutation is not None:
        permutation = layout.gate("permutation", permutation, INTEGER, (d,))
    if erase is not None:
        erase = layout.gate("erase", erase, NUMERIC, (d,))
    has_head_decay = True
    if log_decay is None:
        log_decay = stretched(_NO_DECAY, (layout.batch, layout.length, layout.heads, decays))
    else:
        log_decay = as_stored("log_decay", log_decay, REAL)
        has_head_decay = log_decay.ndim in (1, 3)
        log_decay = layout.gate("log_decay", log_decay, REAL, (decays,), ())
    beta = layout.gate("beta", beta, REAL, (), scalar=True)

    bounds = None if cu_seqlens is None else _packed_bounds(cu_seqlens, layout)
    state_shape = layout.batch if bounds is None else len(bounds) - 1, layout.heads, d, layout.dv
    if initial_state is not None:
        initial_state = layout.full_state(as_operand("initial_state", initial_state), state_shape)

    is_complex = phase is not None
    for x in q, k, v, erase, initial_state:
        is_complex = is_complex or (x is not None and x.dtype.kind == "c")
    dtype = result_dtype((q, k, v), is_complex)
    check_allocatable("the output", v.shape, dtype, xp)
    check_allocatable("the state", state_shape, dtype, xp)
    problem = DeltaProblem(
        layout.full(q),
        layout.full(k),
        layout.full(v),
        log_decay,
        beta,
        phase,
        rotation,
        permutation,
        erase,
        initial_state,
        _even_bounds(layout.batch, layout.length) if bounds is None else bounds,
        layout.length if bounds is None else longest_of(bounds, layout.length),
        max(d, 1) ** -0.5 if scale is None else finite_scalar("scale", scale),
        bool(normalize),
        dtype,
        state_shape,
        has_head_decay,
    )
    return problem, layout


def longest_of(bounds: Array, length: int) -> int:
    """The length of the longest packed sequence, or a bound that needs no wait for the GPU."""
    return length if is_on_gpu(bounds) else int(np.diff(bounds).max(initial=0))


@functools.lru_cache(maxsize=8)
def _even_bounds(batch: int, length: int) -> Array:
    return np.arange(batch + 1, dtype=np.int64) * length


def _packed_bounds(cu_seqlens: ArrayLike, layout: Layout) -> Array:
    bounds = as_operand("cu_seqlens", cu_seqlens, INTEGER)
    if bounds.ndim != 1 or not len(bounds):
        raise ValueError(f"cu_seqlens has shape {bounds.shape}; expected (N + 1,) for N sequences")
    if layout.batch != 1:
        raise ValueError(f"cu_seqlens is given with B = {layout.batch}; expected B = 1")
    return bounds if is_on_gpu(bounds) else bounds.astype(np.int64)


def check_overwritable(state: Any, problem: DeltaProblem, xp: Any) -> None:
    """Raise unless the final state can be written into the caller's initial one."""
    if state is None:
        raise ValueError("overwrite_state is True, but initial_state is None; expected an array")
    if not (isinstance(state, np.ndarray) or is_on_gpu(state)):
        raise TypeError(
            f"initial_state is a {type(state).__name__}; overwrite_state needs an array"
        )
    if state.dtype != problem.dtype:
        raise TypeError(
            f"initial_state has dtype {state.dtype}; overwrite_state needs the result's, "
            f"{problem.dtype}"
        )
    if not (is_on_gpu(state) or state.flags.writeable):
        raise ValueError("initial_state is read-only; overwrite_state needs a writable array")
    state = problem.initial_state
    others: Sequence[Any] = _token_arrays(problem)
    if xp is not np:  # only arrays in the same place can overlap
        layout = layout_of if is_on_gpu(state) else np.asarray
        others = [
            layout(x) if x is not None and is_on_gpu(x) == is_on_gpu(state) else None
            for x in others
        ]
        state = layout(state)
    check_no_overlap(state, others)


def check_no_overlap(
    state: Array, others: Sequence[Array | None], names: Sequence[str] = TOKEN_ARRAYS
) -> None:
    """Raise if writing an entry of the state would change another, or one of the `others`."""
    if overlaps_itself(state):
        raise ValueError(
            "initial_state overlaps itself, as a broadcast view does; overwrite_state needs a copy "
            "of it"
        )
    if (position := first_overlapping(state, others)) is not None:
        raise ValueError(
            f"initial_state shares memory with {names[position]}; overwrite_state needs a "
            "copy of it"
        )
