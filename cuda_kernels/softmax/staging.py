"""The dense method's first launch: it reads the caller's arrays, stages them and measures them.

Only this kernel sees their dtypes, strides and batch axes. Batch entries that share their keys,
values, bias and mask share one *set* of staged keys. A warp takes a warp of queries, or a *chunk*
of a set. Nothing has been zeroed before it runs, so each chunk gets a summary of its own.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from ..control import rolled, split
from ..jit import WARP, device, kernel
from ..views import PACKET, View
from .jobs import RESIDENT, lane
from .online_softmax import Operands
from .primitives import LOG2_E, set_packet, unravel, warp_max

#: A summary has these maxima over the unmasked keys: |coordinate|, which is inf if any input isn't
#: finite; the squared norm; the bias; the negated bias; and from `COLUMNS` on, each |value column|.
MAX_ABS, MAX_SQUARE, MAX_BIAS, MAX_NEGATED_BIAS, COLUMNS = range(5)


class Inputs(NamedTuple):
    """Their leading axes are those of the batch or of the sets. An absent one has no columns."""

    q: View
    k: View
    v: View
    bias: View
    mask: View
    cotangents: View


class Layout(NamedTuple):
    n: int
    m: int
    #: Warps of queries in a batch entry.
    warps: int
    #: The chunks of a set, and the keys of a chunk.
    chunks: int
    chunk_keys: int


class Workspace(NamedTuple):
    """What the first launch leaves for the second."""

    #: For double scores. The queries have the scale.
    operands: Operands
    #: For single scores, unless they have no packets. Biases are less their chunk's greatest.
    single_queries: View
    single_keys: View
    #: (queries, 2): each one's `MAX_ABS`, and the `MAX_SQUARE` of its product with the scale.
    query_sizes: View
    #: (sets, chunks + 1, ·). The last is left for that of the whole set.
    summaries: View
    #: (warps of queries, 2): each one's set, and how many of its jobs have finished.
    tickets: View
    #: (1,): set if an input may be invalid, so that the host has to search for it.
    error_flag: View


@device
def _entry(row: View, column: int, factor: float, last: float) -> float:
    """An entry of ``[*factor * row, last, 0, 0, ...]``. A factor of 0 clears even NaN."""
    if column < row.shape[0]:
        return factor * float(np.float64(row[column])) if factor else 0.0
    return last if column == row.shape[0] else 0.0


@device
def _packet(row: View, number: int, factor: float, last: float) -> Any:
    first = number * PACKET
    return (
        _entry(row, first, factor, last),
        _entry(row, first + 1, factor, last),
        _entry(row, first + 2, factor, last),
        _entry(row, first + 3, factor, last),
    )


@device
def _copy(row: View, factor: float, last: float, target: View, entry: int) -> None:
    for number in rolled(target.shape[0]):
        set_packet(target[number, entry], 0, _packet(row, number, factor, last))


@device
def _max_abs(size: float, x: float) -> float:
    """``max(size, abs(x))``, with NaN counted as inf."""
    return max(size, abs(x)) if abs(x) < math.inf else math.inf


@device
def _measure(row: View, factor: float) -> tuple[float, float]:
    """The row's greatest absolute entry, and the squared norm of ``factor * row``."""
    size, square = 0.0, 0.0
    for column in rolled(row.shape[0]):
        x = np.float64(row[column])
        size, square = _max_abs(size, x), square + (factor * x) * (factor * x)
    return size, square


@device
def _masked_bias(bias: View, mask: View, j: int) -> float:
    if mask.shape[0] and not mask[j]:
        return -math.inf
    return float(np.float64(bias[j])) if bias.shape[0] else 0.0


@device
def _stage_query(query: View, cotangent: View, scale: float, work: Workspace, entry: int) -> None:
    work.query_sizes[entry, MAX_ABS], work.query_sizes[entry, MAX_SQUARE] = _measure(query, scale)
    _copy(query, scale, 1.0, work.operands.queries, entry)
    _copy(query, LOG2_E * scale, 1.0, work.single_queries, entry)
    _copy(cotangent, 1.0, 0.0, work.operands.cotangents, entry)


@device
def _stage_values(v: View, bias: View, mask: View, target: View, sizes: View) -> float:
    """Find each column's size, and return the greatest."""
    greatest = 0.0
    for number in rolled(target.shape[0]):
        s = 0.0, 0.0, 0.0, 0.0
        for j in rolled(lane(), v.shape[0], WARP):
            x = _packet(v[j], number, 1.0 if _masked_bias(bias, mask, j) > -math.inf else 0.0, 1.0)
            set_packet(target[number, j], 0, x)
            a, b, c, d = s
            s = _max_abs(a, x[0]), _max_abs(b, x[1]), _max_abs(c, x[2]), _max_abs(d, x[3])
        s = warp_max(s[0]), warp_max(s[1]), warp_max(s[2]), warp_max(s[3])
        if lane() == 0:
            set_packet(sizes, number, s)
        greatest = max(greatest, s[0], s[1], s[2], s[3])
    return greatest


@device
def _stage_chunk(
    k: View, v: View, bias: View, mask: View, work: Workspace, first: int, summary: View
) -> None:
    """Stage these rows as the entries from `first` on, and write their summary."""
    size, square, max_bias, negated = 0.0, 0.0, -math.inf, -math.inf
    for j in rolled(lane(), k.shape[0], WARP):
        term = _masked_bias(bias, mask, j)
        if term != -math.inf:
            own_size, own_square = _measure(k[j], 1.0)
            size = max(size, own_size) if term < math.inf else math.inf
            square = max(square, own_square)
            max_bias, negated = max(max_bias, term), max(negated, -term)
    size, square = warp_max(size), warp_max(square)
    max_bias, negated = warp_max(max_bias), warp_max(negated)

    for j in rolled(lane(), k.shape[0], WARP):
        term = _masked_bias(bias, mask, j)
        factor, lead = (1.0, LOG2_E * (term - max_bias)) if term > -math.inf else (0.0, term)
        _copy(k[j], factor, term, work.operands.keys, first + j)
        _copy(k[j], factor, lead, work.single_keys, first + j)
        _copy(k[j], factor, 0.0, work.operands.coordinates, first + j)
    if _stage_values(v, bias, mask, work.operands.values[:, first:], summary[COLUMNS:]) == math.inf:
        size = math.inf
    if lane() == 0:
        set_packet(summary, 0, (size, square, max_bias, negated))


@kernel(WARP, RESIDENT // 2)
def stage_inputs(
    inputs: Inputs, batch: Any, sets: Any, scale: float, layout: Layout, work: Workspace
) -> None:
    """`batch` and `sets` are the shapes of the leading axes. The first blocks take the keys."""
    warp = cuda.blockIdx.x - work.summaries.shape[0] * layout.chunks
    if warp < 0:
        number, chunk = split(cuda.blockIdx.x, layout.chunks)
        index, first = unravel(number, sets), chunk * layout.chunk_keys
        last = first + layout.chunk_keys
        _stage_chunk(
            inputs.k[index][first:last], inputs.v[index][first:last],
            inputs.bias[index][first:last], inputs.mask[index][first:last],
            work, number * layout.m + first, work.summaries[number, chunk],
        )  # fmt: skip
        return
    entry, place = split(warp, layout.warps)
    index, i = unravel(entry, batch), place * WARP + lane()
    if i < layout.n:
        row = entry * layout.n + i
        _stage_query(inputs.q[index][i], inputs.cotangents[index][i], scale, work, row)
    if lane() == 0:
        number = 0
        for axis in range(len(sets)):
            number = number * sets[axis] + min(index[axis], sets[axis] - 1)
        work.tickets[warp, 0], work.tickets[warp, 1] = number, 0
        if warp == 0:
            work.error_flag[0] = False
