"""Cells: boxes of queries, each with the keys that can matter to it."""

from typing import NamedTuple

import numpy as np

from ..._core.problems import Array
from ...softmax._planning.cells import TAIL_SHARE
from ..runtime.jit import kernel
from ..simd import View
from .boxes import Scores, enclose_keys, enclose_queries, partition, widest_axis
from .pruning import SLACK, Pruned, copy_kept, prune


@kernel(key=lambda *_: None)
def _bound_and_prune(
    queries: View, keys: View, seen: int, box: View, scores: Scores, tail: float, work: View
) -> tuple[int, int, int, float, float, float]:
    enclose_queries(queries, scores.gain.shape[0], box)
    pruned = prune(keys, seen, box, scores, tail, TAIL_SHARE, work, True)
    kept, near, near_seen, tail, bias, lead = pruned
    return kept, near, near_seen, tail, bias, lead


@kernel(key=lambda *_: None)
def gather(keys: View, work: View, target: View, box: View, scores: Scores) -> int:
    """Copy the keys that `work[1]` lists, enclose them, and return the `widest_axis`."""
    if target.shape[1] < keys.shape[1]:
        copy_kept(keys, work, target)
    enclose_keys(target, scores.gain.shape[0], box)
    return widest_axis(box, scores)


@kernel(key=lambda *_: None)
def _partition(queries: View, axis: int, pivot: float, spare: View) -> int:
    return partition(queries, axis, pivot, spare)


def split(queries: Array, axis: int, pivot: float) -> int:
    """`partition`, from Python."""
    return _partition(queries, axis, pivot, np.empty(queries.shape))


@kernel(key=lambda *_: None)
def _enclose(queries: View, keys: View, d: int, box: View) -> None:
    enclose_queries(queries, d, box)
    enclose_keys(keys, d, box)


def enclose(queries: Array, keys: Array, d: int) -> Array:
    """The box of these queries and keys, with the origin as its reference."""
    box = np.zeros((5, queries.shape[1]))
    _enclose(queries, keys, d, box)
    return box


class Cell(NamedTuple):
    """Queries, and their keys after pruning."""

    queries: Array
    keys: Array
    box: Array
    pruned: Pruned
    widest_axis: int

    @classmethod
    def around(cls, queries: Array, keys: Array, scores: Scores, tail: float) -> "Cell":
        seen = keys.shape[1]
        if scores.diagonal < np.inf:
            ends = np.array([queries[:, -1].min(), queries[:, -1].max()]) + scores.diagonal
            seen, by_last = keys[-1].searchsorted(ends, side="right").tolist()
            keys = keys[:, : max(by_last, 1)]
        box, work = np.empty((5, queries.shape[1])), np.empty((3, keys.shape[1] + SLACK))
        pruned = Pruned(*_bound_and_prune(queries, keys, seen, box, scores, tail, work))
        kept = keys if pruned.kept == keys.shape[1] else np.empty((len(keys), pruned.kept))
        return cls(queries, kept, box, pruned, gather(keys, work, kept, box, scores))
