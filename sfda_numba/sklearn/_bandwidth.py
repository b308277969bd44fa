"""Bandwidths that are given, or that follow a rule of thumb."""

from typing import Any

import numpy as np

from .._core.problems import Array
from .._gaussian_sum import shares
from ..softmax._budget import DEFAULT_EPS
from ..softmax._covariance import cholesky_factor
from ..softmax._gaussian_arguments import bandwidths


def kernel_factor(bandwidth: Any, points: Array) -> Array:
    """The Cholesky factor of the kernel's covariance, or just its diagonal if it has no more."""
    if np.ndim(bandwidth) != 2:
        return bandwidths(bandwidth, points.shape[1])
    try:
        return cholesky_factor(bandwidth, points, np.zeros(len(points)), DEFAULT_EPS[8])
    except ValueError as error:
        raise ValueError(f"bandwidth has two axes, so it is a covariance, and {error}") from None


def as_given(bandwidth: Any, points: Array) -> float | Array:
    """A checked copy."""
    kernel_factor(bandwidth, points)
    return np.array(bandwidth, float) if np.ndim(bandwidth) else float(bandwidth)


def is_correlated(factor: Array) -> Array:
    """Whether each axis of the kernel is correlated with another."""
    if factor.ndim == 1:
        return np.zeros(len(factor), bool)
    return np.asarray(np.count_nonzero(factor, axis=0) + np.count_nonzero(factor, axis=1) > 2)


def deviations(factor: Array) -> Array:
    """The kernel's standard deviation on each axis."""
    return factor if factor.ndim == 1 else np.hypot.reduce(abs(factor), axis=1)


def spreads(points: Array, weights: Array | None, periods: Array) -> Array:
    """Each axis's standard deviation, as from ``np.cov``; if periodic, about the circular mean."""
    share, gaps = shares(weights, len(points)), np.subtract(points.T, points[0, :, None], order="C")
    for axis in np.flatnonzero(periods < np.inf):
        turns = np.exp(2j * np.pi * gaps[axis] / periods[axis])
        angles = np.angle(turns * np.exp(-1j * np.angle((share * turns).sum())))
        gaps[axis] = (angles - angles[0]) / (2 * np.pi) * periods[axis]
    # The squares mustn't overflow or underflow, and equal values must give exactly zero.
    sizes = abs(gaps).max(axis=1)
    gaps /= np.where(sizes > 0, sizes, 1)[:, None]
    gaps -= (gaps * share).sum(axis=1, keepdims=True)
    unbiased = max(1 - (share * share).sum(), np.finfo(float).eps)
    return np.asarray(sizes * np.sqrt((gaps * gaps * share).sum(axis=1) / unbiased))


def rule_factor(rule: str, weights: Array | None, n: int, d: int) -> float:
    """Scott's or Silverman's multiple of the spread, with Kish's effective size, as in SciPy."""
    size = 1 / np.square(shares(weights, n)).sum()
    return float((size * (d + 2) / 4 if rule == "silverman" else size) ** (-1 / (d + 4)))
