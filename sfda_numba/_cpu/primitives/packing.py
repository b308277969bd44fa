"""Packing, as in BLAS: copying blocks between the caller's arrays and aligned scratch space.

Strides, dtypes and ragged edges are dealt with here, so that the arithmetic sees none of them.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..runtime.jit import complex_step, inline, single_step, step
from ..runtime.machine import VECTOR_BYTES
from ..simd import (
    BFLOAT16,
    FLOAT16,
    Tile,
    View,
    any_lane,
    astype,
    clip,
    has_step,
    holds,
    lanes,
    parts,
    span,
    spans,
    transposed_tile,
    typed,
    zeros,
)

_READABLE = frozenset(map(np.dtype, "fdFD"))
_READABLE_OR_HALF = _READABLE | {half.numpy_dtype for half in (BFLOAT16, FLOAT16)}
#: The lanes of a strip: two vectors of float32. A kernel gives each lane a query or a sequence.
STRIP = 2 * VECTOR_BYTES // 4


def readable(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """The array as `gather` can take it. It is converted to `dtype` only if it has to be."""
    return array if array.dtype in _READABLE else converted(array, dtype)


def readable_or_half(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """Likewise for `gather_any`."""
    return array if array.dtype in _READABLE_OR_HALF else converted(array, dtype)


def converted(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """``array.astype(dtype)``, except that broadcast axes stay broadcast."""
    core = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    with np.errstate(over="ignore", under="ignore"):
        return np.broadcast_to(core.astype(dtype), array.shape)


@inline
def not_finite(x: Tile) -> Tile:
    """Which real components of `x` are infinite or NaN."""
    return parts(x - x) != 0.0


@step
def copy(source: View, target: View) -> None:
    """Copy a matrix to the first rows of `target`, dropping columns or adding zeros to fit."""
    count, have = source.shape
    want, width = target.shape[1], lanes(target, 1)
    whole = min(have, want) // width * width
    is_contiguous = has_step(source, 1)

    if whole and (is_contiguous or has_step(source, 0)):
        for row in range(count):
            if is_contiguous:
                for c in spans(whole, width):
                    target[row, c] = source[row, c]
            else:
                for c in spans(whole, width):
                    target[row, c] = source[row, 0]
    else:
        whole = 0

    for start in range(whole, want, width):
        c = span(start, width)
        if c.stop <= want and (is_contiguous or have == 1):
            for row in range(count):
                target[row, c] = source[row, clip(c, have)]
        else:
            for column in range(start, min(c.stop, want)):
                for row in range(count):
                    target[row, column] = source[row, column] if column < have else 0


@inline
def clear(matrix: View) -> None:
    copy(matrix[:, :0], matrix)


@complex_step
def _gather_complex(target: View, source: View) -> None:
    if holds(source, np.complex64):
        copy(typed(source, np.complex64), target)
    else:
        copy(typed(source, np.complex128), target)


@step
def gather(source: View, target: View) -> None:
    """`copy` from a matrix that was made `readable`."""
    if holds(source, np.float32):
        copy(typed(source, np.float32), target)
    elif holds(source, np.float64):
        copy(typed(source, np.float64), target)
    else:
        _gather_complex(target, source)


@inline
def is_half(view: View) -> bool:
    return holds(view, BFLOAT16) or holds(view, FLOAT16)


@step
def gather_any(source: View, target: View) -> None:
    """`gather` that also reads half precision, for the kernels that gain by it."""
    if holds(source, np.float32):  # the usual case, with one call fewer
        copy(typed(source, np.float32), target)
    elif holds(source, BFLOAT16):
        copy(typed(source, BFLOAT16), target)
    elif holds(source, FLOAT16):
        copy(typed(source, FLOAT16), target)
    else:
        gather(source, target)


@single_step
def _scatter_half(source: View, target: View) -> None:
    if holds(target, BFLOAT16):
        copy(source, typed(target, BFLOAT16))
    else:
        copy(source, typed(target, FLOAT16))


@inline
def scatter_any(source: View, target: View) -> None:
    """`copy` to an `AnyView` with contiguous rows: of the same dtype, or half from float32."""
    if is_half(target):
        _scatter_half(source, target)
    else:
        copy(source, typed(target, source))


@step
def _transpose(source: View, target: View) -> None:
    """``target = source.T``, for the entries that the real `source` has."""
    (count, size), side = source.shape, lanes(target, 1)
    rows, columns = count // side * side, size // side * side if has_step(source, 1) else 0
    for r in spans(rows, side):
        for c in spans(columns, side):
            target[c, r] = transposed_tile(astype(source[r, c], target))
    for i in range(rows, count):
        for column in range(columns):
            target[column, i] = source[i, column]
    for column in range(columns, size):
        for i in range(count):
            target[column, i] = source[i, column]


@step
def gather_transposed(source: View, target: View) -> None:
    """``target = source.T`` for a real `readable` matrix, padded with zeros to whole strips."""
    count = source.shape[0]
    for column in range(source.shape[1] if count % STRIP else 0):
        target[column, span((count - 1) // STRIP * STRIP, STRIP)] = 0.0
    if holds(source, np.float32):
        _transpose(typed(source, np.float32), target)
    else:
        _transpose(typed(source, np.float64), target)


@step
def scatter(source: View, target: View) -> None:
    """`copy` to a real `AnyView` whose rows are contiguous."""
    if holds(target, np.float32):
        copy(source, typed(target, np.float32))
    else:
        copy(source, typed(target, np.float64))


@step
def scatter_transposed(source: View, target: View) -> None:
    """``target = source.T`` for a real `AnyView`, ignoring the padding of `source`."""
    source = source[: target.shape[1], : target.shape[0]]
    if holds(target, np.float32):
        _transpose(source, typed(target, np.float32))
    else:
        _transpose(source, typed(target, np.float64))


@step
def is_finite(matrix: View) -> bool:
    """Whether every entry is finite."""
    count, size = matrix.shape
    width = lanes(matrix, 1)
    whole = size // width * width
    is_bad = not_finite(zeros(matrix, span(0, width)))
    for row in range(count if whole else 0):
        for c in spans(whole, width):
            is_bad |= not_finite(matrix[row, c])
    for row in range(count if whole < size else 0):
        is_bad |= not_finite(matrix[row, clip(span(whole, width), size)])
    return not any_lane(is_bad)
