"""The dense method's second launch: each warp of queries picks a precision, and sums its pairs.

The last of a warp's jobs to finish merges their partials, so no block waits for another.
"""

import math
from typing import Any, NamedTuple

from numba import cuda

from ..control import rolled, split
from ..jit import WARP, device, kernel
from ..views import PACKET, View, atomic_add
from . import online_softmax
from .jobs import lane
from .online_softmax import FEW_RESIDENT, LOWEST, MOST_PACKETS, Operands, Scaling, Task
from .primitives import binade, warp_max
from .staging import COLUMNS, MAX_ABS, MAX_BIAS, MAX_NEGATED_BIAS, MAX_SQUARE, Layout, Workspace

# If one factor of a float32 score has at most this squared norm, underflow in the other factor is
# smaller than the score's rounding.
_GREATEST_SQUARE = 1e36


class Problem(NamedTuple):
    d: int
    dv: int
    #: Query i sees the keys up to i + diagonal.
    diagonal: int
    #: Each warp of queries has `parts` jobs, and each of those up to `part_chunks` chunks.
    parts: int
    part_chunks: int


class Limits(NamedTuple):
    #: Scores may be float32 if ``product_rate * product + bias_rate * bias <= 1`` and
    #: ``product + bias <= single_score``; see `SingleScores`.
    product_rate: float
    bias_rate: float
    single_score: float
    #: A score is at most `gain` times the sizes of a query and a key. It must be below `score`.
    gain: float
    score: float
    #: The greatest power of two that values may be multiplied or divided by.
    scaling: float


class Buffers(NamedTuple):
    #: (sets, packets, PACKET): each set's `Scaling.columns`.
    scalings: View
    #: (jobs, channels, WARP)
    partials: View
    #: (queries, columns) and (queries,)
    output: View
    lse: View


@device
def _summarize(summaries: View, scaling: View, greatest: float) -> View:
    """Reduce the chunks' summaries to the set's. Its jobs race, but all write the same values."""
    chunks = summaries.shape[0] - 1
    for field in rolled(lane(), summaries.shape[1], WARP):
        most = -math.inf
        for chunk in range(chunks):
            most = max(most, summaries[chunk, field])
        summaries[chunks, field] = most
        if field >= COLUMNS:
            number, column = split(field - COLUMNS, PACKET)
            scaling[number, column] = 1 / binade(min(max(most, 1 / greatest), greatest))
    cuda.syncwarp()
    return summaries[chunks]


@device
def _allows_single(square: float, summary: View, m: int, sees_all: bool, limits: Limits) -> bool:
    """The budget's first test of single scores, for queries with up to this squared norm."""
    product = math.sqrt(square * summary[MAX_SQUARE])
    bias = summary[MAX_BIAS] + summary[MAX_NEGATED_BIAS]
    if sees_all:
        bias = min(bias, 2 * product + math.log(m + 1.0))
    return bool(
        max(square, summary[MAX_SQUARE]) <= _GREATEST_SQUARE
        and limits.product_rate * product + limits.bias_rate * bias <= 1
        and product + bias <= limits.single_score
    )


@device
def _sum_part(
    variant: Any,
    operands: Operands,
    scaling: View,
    task: Task,
    chunk_keys: int,
    biases: View,
    max_bias: float,
    partial: View,
) -> None:
    """`biases` has the greatest bias in each chunk, and `max_bias` the set's."""
    no_gain = biases[:0]  # only Gaussian scores read it
    for start in rolled(0, partial.shape[0] // PACKET, MOST_PACKETS):
        sums = online_softmax.start_pass(partial, start)
        unit = max_bias if variant.is_single else LOWEST
        for chunk in rolled(biases.shape[0]):
            first = task.first + chunk * chunk_keys
            if first < task.last and biases[chunk] > -math.inf:
                last = min(first + chunk_keys, task.last)
                some = Task(task.query, first, last, task.skip_start, task.skip_stop)
                factor = math.exp(biases[chunk] - max_bias) if variant.is_single else 1.0
                scaled = Scaling(scaling, factor)
                unit = online_softmax.add_keys(
                    variant, operands, no_gain, scaled, some, start, sums, unit
                )
        online_softmax.finish_pass(partial, start, sums, unit)


@device
def _is_last(ticket: View, parts: int) -> bool:
    """Whether all the other jobs have finished. This one can then read what they wrote."""
    cuda.syncwarp()
    cuda.threadfence()
    before = warp_max(float(atomic_add(ticket, 1, 1)) if lane() == 0 else 0.0)
    cuda.threadfence()
    cuda.syncwarp()
    return bool(before == parts - 1)


@device
def _write_means(partials: View, sizes: View, scaling: View, problem: Problem, row: View) -> float:
    """Write one row and return its `lse`. Clipping keeps rounding from overflowing a mean."""
    inverse, lse = online_softmax.normalize(partials, problem.dv)
    for column in rolled(row.shape[0]):
        mean = online_softmax.mean(partials, inverse, column, problem.dv, problem.d)
        if column < problem.dv:
            mean /= scaling[column // PACKET, column % PACKET]
            mean = min(max(mean, -sizes[column]), sizes[column])
        row[column] = mean
    return lse


@kernel(WARP, FEW_RESIDENT)
def attend_densely(
    fast: Any,
    precise: Any,
    problem: Problem,
    limits: Limits,
    layout: Layout,
    work: Workspace,
    buffers: Buffers,
) -> None:
    """`fast` and `precise` are the variants for single and double scores, or both the latter.

    A row is NaN if its query or its set isn't finite, or if its scores could pass the limit.
    """
    warp, part = split(cuda.blockIdx.x, problem.parts)
    entry, place = split(warp, layout.warps)
    i, number = min(place * WARP + lane(), layout.n - 1), work.tickets[warp, 0]
    row, summaries, scaling = entry * layout.n + i, work.summaries[number], buffers.scalings[number]
    summary = _summarize(summaries, scaling, limits.scaling)

    is_finite = work.query_sizes[row, MAX_ABS] < math.inf
    query_size = limits.gain * (max(work.query_sizes[row, MAX_ABS], 1.0) if is_finite else 1.0)
    is_valid = is_finite and query_size * max(summary[MAX_ABS], 1.0) < limits.score
    # The host limits the product of these two over the batch. To fail, one must exceed the root.
    if not max(query_size, summary[MAX_ABS]) < math.sqrt(limits.score):
        work.error_flag[0] = True

    offset, chunk = number * layout.m, part * problem.part_chunks
    stop = min(layout.m, (place + 1) * WARP + problem.diagonal)
    first, skip_start = offset + chunk * layout.chunk_keys, offset + i + problem.diagonal + 1
    task = Task(row, first, offset + stop, skip_start, offset + layout.m)
    biases = summaries[chunk : min(chunk + problem.part_chunks, layout.chunks)].T[MAX_BIAS]
    max_bias, partial = max(summary[MAX_BIAS], LOWEST), buffers.partials[cuda.blockIdx.x].T[lane()]
    square = warp_max(work.query_sizes[row, MAX_SQUARE] if is_valid else 0.0)
    sees_all, staged = problem.diagonal >= layout.m - 1, work.operands
    if fast.is_single and _allows_single(square, summary, layout.m, sees_all, limits):
        queries, keys = work.single_queries, work.single_keys
        single = Operands(queries, keys, staged.values, staged.cotangents, staged.coordinates)
        _sum_part(fast, single, scaling, task, layout.chunk_keys, biases, max_bias, partial)
    else:
        _sum_part(precise, staged, scaling, task, layout.chunk_keys, biases, max_bias, partial)

    if not _is_last(work.tickets[warp], problem.parts) or place * WARP + lane() >= layout.n:
        return
    if is_valid:
        own = buffers.partials[warp * problem.parts : (warp + 1) * problem.parts].T[lane()].T
        lse = _write_means(own, summary[COLUMNS:], scaling, problem, buffers.output[row])
    else:
        lse = math.nan
        for column in rolled(buffers.output.shape[1]):
            buffers.output[row, column] = math.nan
    buffers.lse[row] = lse
