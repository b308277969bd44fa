"""Choosing the method, and cutting a problem into jobs. The cut doesn't affect the results."""

import functools
from typing import Any, NamedTuple

import numpy as np

from ..runtime.machine import VECTOR_BYTES
from ..runtime.threads import Load, useful_threads
from .workspace import CHUNK, Method, panel_width

# Below this length, copying the state to scratch space costs more than it saves.
_SHORTEST_COPIED = 6
# For a float64 state of up to this many vectors, the recurrence beats building a chunk's factors.
_TINY_STATE = 14
# Heads share a job until a token's keys make this many contiguous bytes, or until their states
# would crowd the second-level cache.
_RUN_BYTES = 2048
_STATE_BYTES = 256 * 1024
# Staging a token and building its factors costs as much as this many vectors of state columns.
_SETUP_VECTORS = 3
# A rough rate of vector multiply-adds per second, for deciding on threads.
_RATE = 4e9


class Plan(NamedTuple):
    method: Method
    #: A job is one sequence, `heads` value heads, and `columns` columns of their states.
    heads: int
    columns: int
    load: Load


@functools.lru_cache(maxsize=64)
def plan(
    state_shape: tuple[int, int, int, int],
    dtype: np.dtype[Any],
    tokens: int,
    longest: int,
    method: str,
    workers: int,
) -> Plan:
    """Plan for `tokens` tokens in all, of which the longest sequence has `longest`."""
    sequences, all_heads, d, dv = state_shape
    width, mean = panel_width(dtype), tokens / sequences
    panels = -(-dv // width)

    def jobs(heads: int, columns: int) -> int:
        return sequences * -(-all_heads // heads) * -(-dv // columns)

    def vectors(columns: int) -> float:
        return columns * dtype.itemsize / VECTOR_BYTES + _SETUP_VECTORS

    products = 6 if dtype.kind == "c" else 3
    seconds = (tokens + sequences) * all_heads * (d + 2 * CHUNK) * vectors(dv) * products / _RATE
    threads = useful_threads(workers, seconds)

    def duration(shape: tuple[int, int]) -> float:
        heads, columns = shape
        return max(-(-jobs(*shape) // threads) * mean, longest) * heads * vectors(columns)

    row_bytes = d * dtype.itemsize
    most = max(1, min(all_heads, _RUN_BYTES // row_bytes, _STATE_BYTES // (row_bytes * dv)))
    if longest < CHUNK:  # as in decoding: smaller jobs balance a thread that starts late
        most = max(1, min(most, _STATE_BYTES // 4 // (row_bytes * dv)))
    shapes = [(heads, panels * width) for heads in range(most, 0, -1)]
    # Columns are independent, but each part of a head repeats its setup.
    shapes += [(1, -(-panels // parts) * width) for parts in range(2, min(threads, panels) + 1)]
    shape = min(shapes, key=duration) if threads > 1 else shapes[0]
    load = Load(jobs(*shape), seconds, tokens * all_heads * dv)
    return Plan(_method(method, longest, d, dv, dtype), *shape, load)


def _method(asked: str, longest: int, d: int, dv: int, dtype: np.dtype[Any]) -> Method:
    if asked == "chunk":
        return Method.CHUNK
    if longest < _SHORTEST_COPIED:
        return Method.DIRECT
    vectors = -(-dv * np.promote_types(dtype, np.float64).itemsize // VECTOR_BYTES)
    return Method.RECURRENT if asked == "recurrent" or d * vectors <= _TINY_STATE else Method.CHUNK
