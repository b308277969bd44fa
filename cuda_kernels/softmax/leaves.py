"""Summing the tree's cells pair by pair. Float32 scores are relative to a cell's box."""

from typing import Any, NamedTuple

from numba import cuda

from ..control import rolled
from ..jit import WARP, device, kernel
from ..views import PACKET, View
from . import online_softmax
from .cells import Scores, score_of
from .jobs import RESIDENT, Jobs, lane, own_job, search
from .online_softmax import FEW_RESIDENT, LOWEST, MOST_PACKETS, Operands, Scaling, Task
from .results import Points, Results


class Parts(NamedTuple):
    """How each cell's keys are split. There is a job for each part and each warp of queries."""

    count: View
    #: How many jobs come before the cell's own.
    firsts: View


@device
def _assign(queries: Jobs, keys: Jobs, parts: Parts, skips_own: bool, size: int) -> Task:
    cell = search(parts.firsts, cuda.blockIdx.x)
    count, offset = parts.count[cell], keys.offsets[cell]
    m = keys.offsets[cell + 1] - offset
    warp, part = divmod(cuda.blockIdx.x - parts.firsts[cell], count)
    i = min(warp * WARP + lane(), queries.offsets[cell + 1] - queries.offsets[cell] - 1)

    skip_start, skip_stop = m, m
    if skips_own:  # the rows of a list ascend
        rows = keys.rows[keys.starts[cell] : keys.starts[cell] + m]
        own = queries.rows[queries.starts[cell] + i]
        skip_start = search(rows, own)
        skip_stop = skip_start + (rows[skip_start] == own)

    tiles = (m + size - 1) // size
    first, last = tiles * part // count * size, min(tiles * (part + 1) // count * size, m)
    entry = queries.offsets[cell] + i
    return Task(entry, offset + first, offset + last, offset + skip_start, offset + skip_stop)


@kernel(WARP, FEW_RESIDENT)
def accumulate(
    variant: Any,
    queries: Jobs,
    keys: Jobs,
    parts: Parts,
    operands: Operands,
    scores: Scores,
    partials: View,
) -> None:
    """`partials` is (jobs, channels, WARP)."""
    task = _assign(queries, keys, parts, scores.skips_own, variant.keys)
    partial, unscaled = partials[cuda.blockIdx.x].T[lane()], Scaling(operands.values[0], 1.0)
    for start in rolled(0, partial.shape[0] // PACKET, MOST_PACKETS):
        sums = online_softmax.start_pass(partial, start)
        row_max = 0.0 if variant.is_single else LOWEST
        row_max = online_softmax.add_keys(
            variant, operands, scores.gain, unscaled, task, start, sums, row_max
        )
        online_softmax.finish_pass(partial, start, sums, row_max)


@kernel(WARP, RESIDENT // 2)
def merge_parts(
    jobs: Jobs,
    parts: Parts,
    partials: View,
    points: Points,
    references: View,
    scores: Scores,
    results: Results,
) -> None:
    """Write each query's means and `lse`. Local scores have `references`, as in `Boxes`."""
    job, d, dv = own_job(jobs), scores.gain.shape[0], points.cotangents.shape[1]
    if job.first + lane() >= job.last:
        return
    row, count = job.rows[job.first + lane()], parts.count[job.cell]
    first = parts.firsts[job.cell] + job.first // WARP * count
    own = partials[first : first + count].T[lane()].T
    inverse, lse = online_softmax.normalize(own, dv)
    for column in rolled(results.output.shape[1]):
        results.output[row, column] = online_softmax.mean(own, inverse, column, dv, d)
    if references.shape[0]:
        reference = references[job.cell]
        lse += score_of(points.queries[row], reference, scores) + reference[d]
    results.lse[row] = lse
