"""Summing cells pair by pair: staging their operands, and cutting the work to fill the card."""

from typing import NamedTuple

import cupy
import numpy as np

from ..._arrays import to_device
from ..._budget import allows_single, relevant_bias
from ..._cuda.jit import WARP, Static, card
from ..._cuda.softmax import operands, pairs
from ..._cuda.softmax.cells import Boxes
from ..._cuda.softmax.jobs import RESIDENT
from ..._cuda.softmax.pairs import MOST_PACKETS, TILE_BYTES, Operands, Parts, Variant
from ..._cuda.views import PACKET
from ..._problems import Array
from .lists import Lists, offsets_of, upload
from .sums import Sum
from .survey import Cells

# A part of a cell's keys should outweigh its job's start and finish.
_FEWEST_KEYS = 512
# One thread merges a query's parts.
_MOST_PARTS = 256


class Blocks(NamedTuple):
    """Lists of queries, each of which sees one list of keys. Several may share that."""

    queries: Lists
    keys: Lists
    which: Array
    #: A list's i-th query sees the keys up to i + diagonal.
    diagonals: Array


def is_single(total: Sum, product: Array, spread: Array, m: Array, sees_all: bool) -> Array:
    """Whether local scores may be single. Their terms, the bias last, are summed in one run."""
    terms = total.planner.d + 1
    rates = total.budget.single_scores(terms, run=terms)
    with np.errstate(invalid="ignore", over="ignore"):
        return allows_single(rates, product, relevant_bias(spread, product, m, sees_all))


def solve(total: Sum, cells: Cells) -> None:
    """Write the results of these cells' queries."""
    sees_all = not total.scores.skips_own
    are_single = is_single(total, cells.swing, cells.spread, cells.keys.counts, sees_all)
    are_single &= cells.is_anchored
    for which, is_local in (are_single, True), (~are_single, False):
        if which.any():
            some = cells.select(which)
            blocks = Blocks(some.queries, some.keys, np.arange(which.sum()), some.keys.counts)
            solve_blocks(total, blocks, some.boxes() if is_local else None)


def solve_blocks(total: Sum, blocks: Blocks, boxes: Boxes | None) -> None:
    """With a box for each list of keys, scores are single and local. Otherwise they are double."""
    queries, keys = blocks.queries, blocks.keys
    parts, jobs = _cut(blocks)
    staged = _stage(total, blocks, boxes, parts.which)
    valued, axes = len(staged.values), len(staged.coordinates)
    packets = valued + 2 * axes
    partials, tops = cupy.empty((jobs, packets * PACKET, WARP)), cupy.empty((jobs, WARP))
    shared = TILE_BYTES + 8 * min(packets, MOST_PACKETS) * PACKET * WARP
    variant = Static(Variant(bool(boxes), total.scores.is_gaussian and not boxes, total.is_probed))
    work = variant, queries.jobs(WARP)[1], keys.jobs()[1], parts, staged
    for start in range(0, packets, MOST_PACKETS):
        pairs.accumulate[jobs, WARP, shared](*work, total.scores, start, partials, tops)

    dv, moments = total.points.probes.shape[1], np.arange(total.planner.d * total.is_probed)
    channels = np.r_[:dv, valued * PACKET + moments, (valued + axes) * PACKET + moments, dv]
    queries.launch(pairs.merge_parts, WARP)(
        parts, partials, tops, to_device(channels), *total.results
    )
    if boxes:
        queries.launch(pairs.add_references, WARP)(
            total.points.queries, boxes, parts.which, total.scores, total.results.lse
        )
    total.advance(queries.total)


def _cut(blocks: Blocks) -> tuple[Parts, int]:
    """Parts of about one length, with enough of them to fill the card, and the number of jobs."""
    n = blocks.queries.counts
    warps, m = -(-n // WARP), np.minimum(blocks.keys.counts[blocks.which], n + blocks.diagonals)
    length = max(int(warps @ m) // (2 * RESIDENT * card().multiprocessors), _FEWEST_KEYS)
    counts = (-(-m // length)).clip(1, _MOST_PARTS)
    firsts = offsets_of(warps * counts)
    return Parts(*upload(blocks.which, m, counts, blocks.diagonals, firsts[:-1])), int(firsts[-1])


def _stage(total: Sum, blocks: Blocks, boxes: Boxes | None, which: Array) -> Operands:
    (queries, keys, _, _), points, real = blocks, total.points, total.budget.dtype

    def room(lists: Lists, columns: int, dtype: object) -> Array:
        return cupy.empty((-(-columns // PACKET), lists.total, PACKET), dtype)

    def gathered(lists: Lists, source: Array, dtype: object, is_wanted: bool = True) -> Array:
        target = room(lists, source.shape[1] * is_wanted, dtype)
        if target.size:
            lists.launch(operands.gather)(source, target)
        return target

    if boxes:
        left, right = (room(x, points.keys.shape[1], np.float32) for x in (queries, keys))
        queries.launch(operands.localize_queries, WARP)(points.queries, boxes, which, left)
        keys.launch(operands.localize_keys)(points.keys, boxes, total.scores, right)
    else:
        left, right = gathered(queries, points.queries, float), gathered(keys, points.keys, float)
    return Operands(
        left,
        right,
        gathered(keys, points.values, real),
        gathered(queries, points.probes, real, total.is_probed),
        gathered(keys, points.keys[:, :-1], real, total.is_probed),
    )
