"""Removing offsets that change no probability, but would add rounding error to the gradients."""

import numpy as np

from ..._core.arrays import is_on_gpu, namespace
from ..._core.problems import Array


def offset_of(points: Array, is_kept: Array) -> Array | None:
    """One kept point, on the axes where all lie far from zero. Subtracting it is exact."""
    if not points.size:
        return None
    first = np.take_along_axis(points, is_kept.argmax(axis=-1)[..., None, None], axis=-2)
    is_far = namespace(points).ones(first.shape, bool)
    for rows in slice(64), slice(None):  # a few points usually settle it
        gaps = abs(points[..., rows, :] - first.astype(float)) * is_kept[..., rows, None]
        is_far &= gaps.max(axis=-2, keepdims=True) < abs(first.astype(float)) / 4
        if not is_far.any():
            return None
    return np.where(is_far, first, 0)


def centred(points: Array, is_kept: Array) -> Array:
    """The points less their `offset_of`."""
    offset = offset_of(points, is_kept)
    if offset is None:
        return points
    gaps: Array = points - offset.astype(points.dtype if points.dtype.kind == "f" else float)
    return gaps


def with_bounded_rises(bias: Array, limit: float) -> Array:
    """A causal bias near zero, with each rise of its running maximum cut to the `limit`.

    A rise of `limit` already hides all earlier keys, and more would round away some rows' `lse`.
    """
    level = _running_maximum(bias)
    rises = np.nan_to_num(np.diff(level, axis=1, prepend=-np.inf)).clip(None, limit)
    lowered = rises.cumsum(axis=1)
    return np.where(bias > -np.inf, bias - level + (lowered - lowered[:, -1:]), -np.inf)


def _running_maximum(rows: Array) -> Array:
    if not is_on_gpu(rows):
        return np.maximum.accumulate(rows, axis=1)
    # CuPy's only scans are sums and products.
    for shift in (2**x for x in range((rows.shape[1] - 1).bit_length())):
        rows = np.hstack([rows[:, :shift], np.maximum(rows[:, shift:], rows[:, :-shift])])
    return rows
