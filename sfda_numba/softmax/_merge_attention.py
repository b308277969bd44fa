"""Merging the results of attention."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._backends import execution
from .._core.arguments import Backend, check_allocatable, result_dtype
from .._core.arrays import recast, without_bfloat16
from .._gpu.placement import placed
from ._arguments import as_reals


@placed(unmoved=("outputs", "lses"))
def merge_attention(
    outputs: Iterable[ArrayLike],
    lses: Iterable[ArrayLike],
    *,
    backend: Backend = "auto",
    workers: int = -1,
    progress: bool = False,
    check_values: bool = True,
) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """Combine the results of attention over disjoint sets of keys.

    Parameters
    ----------
    outputs : sequence of array_like, each of shape (..., n, dv) or (..., n)
    lses : sequence of array_like, each of shape (..., n)
        The results of `attention` with ``return_lse=True``, for the same queries.
    backend, workers, progress : optional
        As in `attention`. Merging is too quick for a progress bar.
    check_values : bool, optional
        If False, an `lse` of ``+inf`` gives NaN instead of an error.

    Returns
    -------
    output, lse : ndarray
        The results over all the keys.

    Examples
    --------
    >>> from sfda_numba import attention, merge_attention
    >>> halves = [attention([0], k, v, return_lse=True) for k, v in [([1], [3]), ([1, 2], [6, 9])]]
    >>> merge_attention(*zip(*halves))[0].round(6)
    array([6.])
    """
    how = execution(backend, workers, progress, check_values)
    if not (np.iterable(outputs) and np.iterable(lses)):
        kinds = type(outputs).__name__, type(lses).__name__
        raise TypeError(f"outputs and lses have the types {kinds}; expected sequences of arrays")
    xp = how.backend.xp
    parts = [without_bfloat16(as_reals("outputs", x, xp)) for x in outputs]
    logs = [without_bfloat16(as_reals("lses", x, xp)) for x in lses]
    if not parts or len(parts) != len(logs):
        raise ValueError(
            f"there are {len(parts)} outputs and {len(logs)} lses; expected as many, at least one"
        )
    shape, rows = parts[0].shape, logs[0].shape
    shapes = {x.shape for x in parts}, {x.shape for x in logs}
    if rows not in (shape, shape[:-1]) or shapes != ({shape}, {rows}):
        raise ValueError(
            f"outputs have shapes {[x.shape for x in parts]} and lses {[x.shape for x in logs]}; "
            "expected all to be (..., n, dv) and (..., n)"
        )
    dtype = result_dtype(tuple(parts))
    check_allocatable("the output", shape, dtype, xp)
    if rows == shape:
        parts = [x[..., None] for x in parts]
    output, lse = how.backend.merge(parts, logs, dtype, how.workers)
    if check_values and np.isnan(lse).any() and any((x == np.inf).any() for x in logs):
        raise ValueError("lses has an entry of +inf; expected finite values or -inf")
    return recast(output.reshape(shape), dtype), lse
