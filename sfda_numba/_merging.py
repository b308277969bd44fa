"""Combining softmax results over disjoint sets of keys."""

from collections.abc import Sequence

import numpy as np

from ._problems import Array


def merge(outputs: Sequence[Array], lses: Sequence[Array]) -> tuple[Array, Array]:
    """Merge outputs (..., dv) by their float64 `lse` (...). A part with no key has no effect."""
    top = np.maximum.reduce(lses)
    base = np.where(top > -np.inf, top, 0)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore", under="ignore"):
        weights = [np.exp(lse - base) for lse in lses]
        total = np.add.reduce(weights)
        shares = [(weight / np.maximum(total, 1))[..., None] for weight in weights]
        parts = (np.where(s == 0, 0, s * x) for s, x in zip(shares, outputs, strict=True))
        return np.asarray(sum(parts)), top + np.log(np.maximum(total, 1))
