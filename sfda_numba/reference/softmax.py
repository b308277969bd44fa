"""Softmax attention and Gaussian kernels in double precision, a block of queries at a time."""

from collections.abc import Callable

import numpy as np

from .._core.blas import serial_blas
from .._core.problems import Array, AttentionProblem, GaussianProblem
from .progress import counted

# The most scores held at once.
_BLOCK = 2**20


def softmax_sum(
    scores: Array, keys: Array, values: Array, probes: Array | None
) -> tuple[Array, Array]:
    """Each row's weighted means, and the logarithm of its sum of exponentials."""
    top = scores.max(axis=1)
    has_key = top > -np.inf
    weights = np.exp(scores - np.where(has_key, top, 0)[:, None])
    total = np.where(has_key, weights.sum(axis=1), 1)
    weights /= total[:, None]
    means = weights @ values
    if probes is not None:
        means = np.hstack([means, weights @ keys, (weights * (probes @ values.T)) @ keys])
    return means, top + np.log(total)


@serial_blas()
def _in_blocks(
    score: Callable[[Array], Array],
    n: int,
    keys: Array,
    values: Array,
    probes: Array | None,
    progress: bool,
) -> tuple[Array, Array]:
    size = max(1, _BLOCK // len(values))
    starts = counted(range(0, n, size), "block", progress)
    values = values.astype(float)
    with np.errstate(over="ignore", under="ignore"):
        blocks = [
            softmax_sum(score(rows), keys, values, None if probes is None else probes[rows])
            for rows in (np.arange(i, min(i + size, n)) for i in starts)
        ]
    outputs, lses = zip(*blocks, strict=True)
    return np.concatenate(outputs), np.concatenate(lses)


def attend(problem: AttentionProblem, progress: bool) -> tuple[Array, Array]:
    """``softmax(scale · q kᵀ + bias) v`` and `lse`, for each batch entry."""

    def entry(number: int) -> tuple[Array, Array]:
        q, k, v, bias = (x.astype(float) for x in problem.entry(number))

        def score(rows: Array) -> Array:
            is_seen = np.arange(len(k)) <= rows[:, None] + problem.diagonal
            return np.where(is_seen, problem.scale * (q[rows] @ k.T) + bias, -np.inf)

        probes = problem.probes.vectors[number] if problem.probes else None
        return _in_blocks(score, len(q), k, v, probes, progress)

    outputs, lses = zip(*map(entry, range(len(problem.which))), strict=True)
    return np.stack(outputs), np.stack(lses)


def gaussian(problem: GaussianProblem, progress: bool) -> tuple[Array, Array]:
    """The same with Gaussian scores, which are formed from differences."""
    queries, points = problem.queries.astype(float), problem.points.astype(float)

    def score(rows: Array) -> Array:
        scores = np.tile(problem.bias, (len(rows), 1))
        for axis, gain in enumerate(problem.gain):
            scores -= gain / 2 * (queries[rows, axis, None] - points[:, axis]) ** 2
        if problem.leave_one_out:
            scores[np.arange(len(rows)), rows] = -np.inf
        return scores

    probes = problem.probes.vectors if problem.probes else None
    return _in_blocks(score, len(queries), points, problem.values, probes, progress)
