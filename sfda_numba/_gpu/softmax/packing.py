"""The caller's arrays in the layout that the tree's kernels take; see `Points`."""

from typing import NamedTuple

import cupy
import numpy as np

from ..._core.arrays import to_host
from ..._core.problems import Array
from ...softmax._planning.costs import channels_for
from ...softmax._problem import SoftmaxProblem
from ..arrays import to_device
from .lists import Lists


class PreparedKeys(NamedTuple):
    """The distinct sets of keys, end to end. Entries share one if they share k, v and the bias."""

    keys: Array
    values: Array
    #: (batch,), on the host: each entry's set.
    sets: Array
    #: (batch, 1, dv): the power of two that each column of its values was divided by.
    units: Array

    @classmethod
    def of(cls, problem: SoftmaxProblem) -> "PreparedKeys":
        distinct, sets = np.unique(problem.which[:, 1:], axis=0, return_inverse=True)
        k, v, bias = map(chosen, (problem.k, problem.v, problem.bias), distinct.T)
        keys, is_kept, sets = _rows(k, bias), bias > -np.inf, sets.reshape(-1)
        cupy.copyto(keys[..., :-1], 0, where=~is_kept[..., None])
        values, units = _scaled_values(v, is_kept)
        return cls(end_to_end(keys), end_to_end(values), sets, chosen(units, sets))

    def unmasked(self, starts: Array, counts: Array) -> Lists:
        """The keys in these ranges, less the masked ones."""
        rows = cupy.flatnonzero(self.keys[:, -1] > -np.inf)
        if len(rows) < len(self.keys):
            bounds = cupy.searchsorted(rows, to_device(np.concatenate([starts, starts + counts])))
            starts, stops = to_host(bounds).reshape(2, -1)
            counts = stops - starts
        return Lists(rows, starts, counts)


def query_rows(problem: SoftmaxProblem) -> Array:
    """The queries of all entries, end to end. A dot product's scale is multiplied in."""
    rows = _rows(chosen(problem.q, problem.which[:, 0]), 1)
    if not problem.score.is_gaussian:
        rows[..., :-1] *= problem.score.scale
    return end_to_end(rows)


def chosen(matrices: Array, which: Array) -> Array:
    """``matrices[which]``, with no needless copy."""
    if np.array_equal(which, np.arange(len(matrices))):
        return matrices
    return matrices[to_device(which)]


def end_to_end(matrices: Array) -> Array:
    return matrices.reshape(matrices.shape[0] * matrices.shape[1], matrices.shape[2])


def _rows(coordinates: Array, last: Array | float) -> Array:
    """In float64, with one more column."""
    rows = cupy.empty((*coordinates.shape[:2], coordinates.shape[2] + 1))
    rows[..., :-1], rows[..., -1] = coordinates, last
    return rows


def _scaled_values(v: Array, is_kept: Array) -> tuple[Array, Array]:
    """`Points.values` for each set, with each column brought near 1, and their units."""
    sets, m, dv = v.shape
    values = cupy.zeros((sets, m, channels_for(dv)))
    values[..., :dv], values[..., dv] = v, 1
    cupy.copyto(values, 0, where=~is_kept[..., None])
    lists = Lists.end_to_end(cupy.arange(sets * m), np.full(sets, m))
    sizes = lists.extents(end_to_end(values)[:, :dv]).max(axis=1, keepdims=True)
    units = cupy.ldexp(cupy.ones_like(sizes), cupy.frexp(sizes)[1].clip(-1020, 1020))
    values[..., :dv] /= units
    return values, units
