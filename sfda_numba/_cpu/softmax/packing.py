"""The caller's arrays in the layout that cells take; see `boxes`."""

import math
from typing import NamedTuple

import numpy as np

from ..._core.problems import Array
from ...softmax._planning.costs import CHANNELS, channels_for
from ...softmax._problem import SoftmaxProblem
from ..primitives.packing import gather, readable
from ..runtime.fork_join import ForkJoinPool, pieces
from ..runtime.jit import kernel
from ..runtime.scratch import padded
from ..simd import AnyView, View, maximum, spans
from .boxes import ROW

# The rows that are copied and finished together, while they are in the cache.
_BLOCK = 128
# Copying this many queries, or this many keys, outweighs the start of a task.
_TASK_ROWS, _TASK_KEYS = 2**16, 2**12


class PreparedKeys(NamedTuple):
    """The keys and values of one batch entry."""

    #: (d + 2, ·): a column for each unmasked key.
    keys: Array
    #: (m, channels): the values by key id, each column scaled to near 1, then a channel of ones.
    #: If totals aren't needed, that is there only if the padding has room for it.
    values: Array
    #: (dv,): the power of two that each column of values was divided by, or None if all are 1.
    units: Array | None

    @classmethod
    def of(cls, problem: SoftmaxProblem, pool: ForkJoinPool) -> "PreparedKeys":
        _, k, v, bias = problem.entry(0)
        moments, dv = problem.gradient_moments, v.shape[1]
        channels = (
            padded(dv, CHANNELS) if moments and not moments.needs_totals else channels_for(dv)
        )
        if len(k) < _TASK_KEYS:
            return cls(_key_columns(k, bias), *_value_rows(v, bias, channels))
        values, keys = pool.together(
            lambda: _value_rows(v, bias, channels), lambda: _key_columns(k, bias)
        )
        return cls(keys, *values)


def query_rows(q: Array, pool: ForkJoinPool) -> Array:
    q, rows = readable(q, np.float64), np.empty((len(q), padded(q.shape[1] + 1, ROW)))
    pool.map(lambda x: _copy_with_ids(q[x], x.start, rows[x]), pieces(len(q), _TASK_ROWS))
    return rows


def _key_columns(k: Array, bias: Array) -> Array:
    """The unmasked keys."""
    m, d = k.shape
    columns = np.empty((d + 2, m))
    columns[:d], columns[d], columns[d + 1] = k.T, bias, np.arange(m)
    return columns if bias.min(initial=0) > -np.inf else columns.compress(bias > -np.inf, axis=1)


def _value_rows(v: Array, bias: Array, channels: int) -> tuple[Array, Array | None]:
    """The `values` and `units` of `PreparedKeys`."""
    m, dv = v.shape
    rows = np.empty((m, channels))
    sizes = np.zeros(rows.shape[1])
    _copy_with_ones(readable(v, np.float64), bias, rows, sizes)
    exponents = np.frexp(sizes)[1].clip(-1020, 1020)
    exponents[abs(exponents) < 12] = 0  # near enough to save a pass
    if not exponents.any():
        return rows, None
    rows *= 2.0**-exponents
    return rows, 2.0 ** exponents[:dv]


@kernel(key=lambda *_: None)
def _copy_with_ids(q: AnyView, first_id: int, rows: View) -> None:
    n, width = rows.shape
    for first in range(0, n, _BLOCK):
        gather(q[first : first + _BLOCK], rows[first:])
        for i in range(first, min(first + _BLOCK, n)):
            rows[i, width - 1] = first_id + i


@kernel(key=lambda *_: None)
def _copy_with_ones(v: AnyView, bias: View, rows: View, sizes: View) -> None:
    """Also clear the rows of masked keys, and find each column's greatest size."""
    m, dv = v.shape
    for first in range(0, m, _BLOCK):
        block = range(first, min(first + _BLOCK, m))
        gather(v[first : first + _BLOCK], rows[first:])
        for c in spans(rows.shape[1], CHANNELS):
            largest = sizes[c]
            for j in block:
                if bias[j] == -math.inf:
                    rows[j, c] = 0.0
                largest = maximum(abs(rows[j, c]), largest)
            sizes[c] = largest
        if dv < rows.shape[1]:
            for j in block:
                rows[j, dv] = bias[j] > -math.inf
