"""Combining softmax results over disjoint sets of keys."""

import functools
from collections.abc import Sequence

import numpy as np

from .._core.arrays import is_on_gpu, namespace
from .._core.problems import Array

#: Shares can add up to just over 1, so a mean of finite outputs is held to this.
LARGEST = float(np.finfo(float).max)


def merge(outputs: Sequence[Array], lses: Sequence[Array]) -> tuple[Array, Array]:
    """Merge outputs (..., dv) by their float64 `lse` (...). A part with no key has no effect."""
    top = functools.reduce(np.maximum, lses)
    base = np.where(top > -np.inf, top, 0)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore", under="ignore"):
        weights = [np.exp(lse - base) for lse in lses]
        total = np.maximum(functools.reduce(np.add, weights), 1)
        merged = namespace(top).zeros(outputs[0].shape)
        is_finite = namespace(top).ones(merged.shape, bool)
        for weight, output in zip(weights, outputs, strict=True):
            part = output * (weight / total)[..., None]
            if is_on_gpu(part):  # indexing by a mask would wait for the device
                np.copyto(part, 0, where=(weight == 0)[..., None])
            else:
                part[weight == 0] = 0
            merged += part
            is_finite &= np.isfinite(part)
        return np.where(is_finite, merged.clip(-LARGEST, LARGEST), merged), top + np.log(total)
