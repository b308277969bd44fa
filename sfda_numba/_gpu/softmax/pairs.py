"""Summing cells pair by pair: staging their operands, and cutting the work to fill the card."""

import cupy
import numpy as np

from ..._core.problems import Array
from ..._cuda.jit import WARP, Static, card
from ..._cuda.softmax import leaves, operands
from ..._cuda.softmax.cells import Boxes
from ..._cuda.softmax.jobs import RESIDENT
from ..._cuda.softmax.leaves import Parts
from ..._cuda.softmax.online_softmax import Operands, Variant, shared_bytes
from ..._cuda.views import PACKET
from ...softmax._budget import Budget, SingleScores, allows_single, relevant_bias
from ..arrays import xp
from .cells import Cells
from .context import BatchContext
from .lists import Lists, offsets_of, upload

#: One thread merges all the parts of a query, so they must be few.
MOST_PARTS = 256
# A part of the keys should outweigh its job's start and finish.
_FEWEST_KEYS = 512


def single_rates(budget: Budget, d: int) -> SingleScores:
    """The terms of a score, the bias last, are summed in one run."""
    return budget.single_scores(d + 1, run=d + 1)


def part_keys(visits: int) -> int:
    """The keys in a part that fills the card, given the keys of all the warps of queries."""
    return max(visits // (2 * RESIDENT * card().multiprocessors), _FEWEST_KEYS)


def packets_for(entries: int, columns: int, dtype: object) -> Array:
    """Allocate one of the `Operands`."""
    return xp.empty((-(-columns // PACKET), entries, PACKET), dtype)


def solve(context: BatchContext, cells: Cells) -> None:
    """Write the results of these cells' queries."""
    rates, sees_all = single_rates(context.budget, context.planner.d), not context.scores.skips_own
    with np.errstate(invalid="ignore", over="ignore"):
        bias = relevant_bias(cells.spread, cells.variation, cells.keys.counts, sees_all)
        are_single = allows_single(rates, cells.variation, bias) & cells.has_good_reference
    for which, is_local in (are_single, True), (~are_single, False):
        if which.any():
            some = cells.select(which)
            _solve_alike(context, some.queries, some.keys, some.boxes() if is_local else None)


def _solve_alike(context: BatchContext, queries: Lists, keys: Lists, boxes: Boxes | None) -> None:
    """With the cells' boxes, scores are single and local. Otherwise they are double."""
    (parts, jobs), staged = _cut(queries, keys), _stage(context, queries, keys, boxes)
    packets = len(staged.values) + 2 * len(staged.coordinates)
    partials = cupy.empty((jobs, packets * PACKET + 1, WARP))
    variant = Static(
        Variant(bool(boxes), context.scores.is_gaussian and not boxes, context.has_cotangents)
    )
    leaves.accumulate[jobs, WARP, shared_bytes(packets)](
        variant, queries.jobs(WARP)[1], keys.jobs()[1], parts, staged, context.scores, partials
    )
    references = boxes.references if boxes else cupy.empty((0, 0))
    queries.launch(leaves.merge_parts, WARP)(
        parts, partials, context.points, references, context.scores, context.results
    )
    context.advance(queries.total)


def _cut(queries: Lists, keys: Lists) -> tuple[Parts, int]:
    """Parts of about one length, and the number of jobs."""
    warps, m = -(-queries.counts // WARP), keys.counts
    counts = (-(-m // part_keys(int(warps @ m)))).clip(1, MOST_PARTS)
    firsts = offsets_of(warps * counts)
    return Parts(*upload(counts, firsts[:-1])), int(firsts[-1])


def _stage(context: BatchContext, queries: Lists, keys: Lists, boxes: Boxes | None) -> Operands:
    points, real = context.points, context.budget.dtype

    def gathered(lists: Lists, source: Array, dtype: object, is_wanted: bool = True) -> Array:
        target = packets_for(lists.total, source.shape[1] * is_wanted, dtype)
        if target.size:
            lists.launch(operands.gather)(source, target)
        return target

    if boxes:
        terms = points.keys.shape[1]
        left, right = (packets_for(x.total, terms, np.float32) for x in (queries, keys))
        queries.launch(operands.localize_queries, WARP)(points.queries, boxes, left)
        keys.launch(operands.localize_keys)(points.keys, boxes, context.scores, right)
    else:
        left, right = gathered(queries, points.queries, float), gathered(keys, points.keys, float)
    return Operands(
        left,
        right,
        gathered(keys, points.values, real),
        gathered(queries, points.cotangents, real, context.has_cotangents),
        gathered(keys, points.keys[:, :-1], real, context.has_cotangents),
    )
