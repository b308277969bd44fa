"""Softmax attention and Gaussian kernels in double precision, a block of queries at a time."""

from collections.abc import Callable

import numpy as np

from .._core.backend import Execution
from .._core.blas import serial_blas
from .._core.problems import Array
from ..softmax._problem import Results, SoftmaxProblem
from .progress import counted

# The most scores held at once.
_BLOCK = 2**20


def softmax_sum(
    scores: Array, keys: Array, values: Array, cotangents: Array | None
) -> tuple[Array, Array]:
    """Each row's weighted means, and the logarithm of its sum of exponentials."""
    top = scores.max(axis=1)
    has_key = top > -np.inf
    weights = np.exp(scores - np.where(has_key, top, 0)[:, None])
    total = np.where(has_key, weights.sum(axis=1), 1)
    weights /= total[:, None]
    means = weights @ values
    if cotangents is not None:
        means = np.hstack([means, weights @ keys, (weights * (cotangents @ values.T)) @ keys])
    return means, top + np.log(total)


@serial_blas()
def _in_blocks(
    score: Callable[[Array], Array],
    n: int,
    keys: Array,
    values: Array,
    cotangents: Array | None,
    progress: bool,
) -> tuple[Array, Array]:
    size = max(1, _BLOCK // len(values))
    starts = counted(range(0, n, size), "block", progress)
    values = values.astype(float)
    with np.errstate(over="ignore", under="ignore"):
        blocks = [
            softmax_sum(score(rows), keys, values, None if cotangents is None else cotangents[rows])
            for rows in (np.arange(i, min(i + size, n)) for i in starts)
        ]
    outputs, lses = zip(*blocks, strict=True)
    return np.concatenate(outputs), np.concatenate(lses)


def attend(problem: SoftmaxProblem, method: str, wants_lse: bool, how: Execution) -> Results:
    """``softmax(scores) v`` and `lse`, for each batch entry."""
    (scale, gain), moments = problem.score, problem.gradient_moments

    def entry(number: int) -> Results:
        q, k, v, bias = (x.astype(float) for x in problem.entry(number))

        def score(rows: Array) -> Array:
            if gain is None:
                scores = scale * (q[rows] @ k.T) + bias
            else:  # from differences, since products would cancel
                scores = np.tile(bias, (len(rows), 1))
                for axis, factor in enumerate(gain):
                    scores -= factor / 2 * (q[rows, axis, None] - k[:, axis]) ** 2
            if problem.skips_own:
                scores[np.arange(len(rows)), rows] = -np.inf
            return np.where(np.arange(len(k)) <= rows[:, None] + problem.diagonal, scores, -np.inf)

        cotangents = moments.cotangents[number] if moments else None
        return _in_blocks(score, len(q), k, v, cotangents, how.progress)

    outputs, lses = zip(*map(entry, range(len(problem.which))), strict=True)
    return np.stack(outputs), np.stack(lses)
