"""A problem in the form that the kernels take."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import cupy
import numpy as np

from ..._core.arrays import is_on_gpu
from ..._core.problems import Array, DeltaProblem
from ..._cuda.delta.mode import Mode, Turn
from ..._cuda.delta.sequences import Sequences, clear_padding, secure_bounds
from ..._cuda.delta.tokens import Tokens
from ..._cuda.jit import card
from ..._cuda.views import Packed, is_packed
from ..arrays import converted, to_device, xp
from .frame import Frame

_HALF = "eE"
_BOUNDS_THREADS = 256


def readable(x: Array, dtype: np.dtype[Any]) -> Array:
    """On the GPU in this dtype's precision, unless it is there in half. A real array stays real."""
    if x.dtype.char in _HALF and is_on_gpu(x):
        return x
    return converted(x, dtype if x.dtype.kind == "c" else np.dtype(dtype.char.lower()))


@functools.cache
def absent(ndim: int, dtype: type) -> Array:
    """For a kernel's argument that it won't read. With no memory, one serves every device."""
    return cupy.empty((0,) * ndim, dtype)


def in_packets(*arrays: Array) -> list[Any]:
    """The arrays as `Packed` if they all are. Marking each on its own would compile far more."""
    return list(map(Packed, arrays)) if all(map(is_packed, arrays)) else list(arrays)


def packed_like(model: Any, *arrays: Array) -> list[Any]:
    """The arrays `in_packets`, if the model is. They have no effect on how it is read."""
    return in_packets(*arrays) if type(model) is Packed else list(arrays)


class Operands(NamedTuple):
    mode: Mode
    sequences: Sequences
    #: As given, and in the frame. They are the same if there is no control.
    given: Tokens
    tokens: Tokens
    v: Array
    frame: Frame | None
    #: The length of the longest sequence, or a bound on it.
    longest: int

    @classmethod
    def of(
        cls, problem: DeltaProblem, frame_shift: int | None = None, output: Array | None = None
    ) -> "Operands":
        """Any padding in the `output` is zeroed on the way."""
        dtype = problem.dtype
        q, k, v = (readable(x, dtype) for x in problem[:3])
        precision = "single" if dtype.char in "fF" else "double"
        if precision == "single" and all(x.dtype.char in _HALF for x in (q, k, v)):
            precision = "half"
        turn = Turn((problem.phase is not None) + 2 * (problem.rotation is not None))
        mode = Mode(precision, dtype.kind == "c", turn=turn)

        with np.errstate(over="ignore"):
            scale: Any = problem.scale if precision == "double" else np.float32(problem.scale)
        given = Tokens(
            q,
            k,
            k[..., :0] if problem.erase is None else readable(problem.erase, dtype),
            readable(problem.log_decay, dtype),
            readable(problem.beta[..., None], dtype),
            scale,
            problem.normalize,
        )
        sequences = _sequences(problem, output)
        frame = Frame.of(problem, mode, sequences, frame_shift)
        tokens = frame.enter(given, dtype) if frame else given
        if mode.is_half:
            has_head_decay, may_erase = not tokens.log_decay.strides[3], problem.erase is not None
            mode = mode._replace(has_head_decay=has_head_decay, may_erase=may_erase)
        return cls(mode, sequences, given, tokens, v, frame, problem.longest)

    def with_others(self, *arrays: Array) -> list[Any]:
        """The tokens and these arrays, `in_packets`. A decay for each head never is."""
        tokens = self.tokens
        q, k, erase, *others = in_packets(tokens.q, tokens.k, tokens.erase, *arrays)
        (log_decay,) = packed_like(q, tokens.log_decay)
        return [tokens._replace(q=q, k=k, erase=erase, log_decay=log_decay), *others]


def _may_have_padding(problem: DeltaProblem) -> bool:
    """If the host knows the bounds, it has cut the padding off."""
    return problem.allows_padding and is_on_gpu(problem.bounds)


def _as_rows(x: Array) -> Array:
    """A contiguous (1, T, heads, ·) as (T, ·), in one dtype so that one kernel serves."""
    return x.reshape(x.shape[1], -1).view(np.uint16) if x.size else absent(2, np.uint16)


def _grid_over(rows: Array) -> tuple[int, int]:
    return min(max(len(rows), 1), card().multiprocessors), _BOUNDS_THREADS


def zero_padding(problem: DeltaProblem, sequences: Sequences, arrays: Iterable[Array]) -> None:
    """Zero the tokens that come after the last sequence."""
    if _may_have_padding(problem):
        for rows in (_as_rows(x) for x in arrays if x.size):
            clear_padding[_grid_over(rows)](sequences, rows)


def _sequences(problem: DeltaProblem, output: Array | None) -> Sequences:
    number, (batch, length, _) = problem.state_shape[0], problem.beta.shape
    given = problem.bounds
    if number == batch and isinstance(given, np.ndarray):
        return Sequences(absent(1, np.int64), number, length)
    bounds = xp.empty(number + 2, np.int64)
    least_end, rows = length, absent(2, np.uint16)
    if _may_have_padding(problem):
        least_end, rows = 0, rows if output is None else _as_rows(output)
    secure_bounds[_grid_over(rows)](to_device(given), least_end, length, bounds, rows)
    return Sequences(bounds, number, length)
