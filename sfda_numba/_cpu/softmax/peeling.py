"""Outlier peeling: moments for the bulk of a cell, when a few points would set its grids' size.

The outliers are left to the tree. A grid grows with the product of the two boxes on every axis, so
in three or four dimensions, peeling off a thin shell saves a great deal.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._core.blas import serial_blas
from ..._core.problems import Array
from ...softmax._planning.cells import LEAF
from ...softmax._planning.splines import AXES
from .boxes import HALF, KEY_HALF, Scores
from .cells import Cell
from .context import TreeContext
from .moments import couplings

# The estimates are rough, so peeling must promise to take less than this fraction of the time.
_REQUIRED_RATIO = 0.8
_SAMPLE, _KEY_SAMPLE = 1024, 512
# The numbers of sampled keys that may be peeled from each end of each axis.
_KEY_CUTS = 0, 1, 4
# The queries that may be kept are those within each of these couplings of a centre, on every axis.
_QUERY_COUPLINGS = 13, 18, 25, 35, 48, 64
# Many keys share what a leaf may drop, so the logarithm of its cut is lower by about this much.
_SLACK = 3
# Unless some query needs most keys, or this multiple of what most need, plain splits do as well.
_UNEVEN = 4
# Where scores vary more than this, too few inliers would fit on a grid to matter.
_GREATEST_COUPLING = 1500
# What it takes to partition a point and visit it again, and to merge one entry of the results.
_PARTITION_SECONDS, _MERGE_SECONDS = 5e-8, 3e-8


class Inliers(NamedTuple):
    #: (2, d): the least and the greatest coordinates inside.
    query_limits: Array
    key_limits: Array


@np.errstate(over="ignore", invalid="ignore")
def choose(cell: Cell, context: TreeContext, seconds: float) -> Inliers | None:
    """The best inliers, if they clearly beat both these seconds and a sample's estimate."""
    scores, planner = context.scores._replace(diagonal=math.inf), context.planner
    gain, n, m = scores.gain, len(cell.queries), cell.pruned.kept
    if min(n, m) < 4 * _SAMPLE or not 3 <= (d := len(gain)) <= AXES or scores.skips_own:
        return None
    if sum(couplings(cell, scores)) > _GREATEST_COUPLING:
        return None
    queries, keys = cell.queries[:: n // _SAMPLE].copy(), _sample_keys(cell.keys)
    queries[:, -1] = near = _near(queries[:, :d], keys, scores, cell.pruned.tail, n)
    if not near.max() > min(m / 2, _UNEVEN * np.median(near)):
        return None
    each = n / len(queries)

    def unpeeled(some: Array) -> float:
        part = Cell.around(some, keys, scores, cell.pruned.tail)
        by_grids = planner.by_parts(each * len(some), part.keys[-1].sum(), couplings(part, scores))
        return min(by_grids, each * planner.leaf_seconds(some[:, -1]).sum())

    key_options = [(np.outer([-np.inf, np.inf], np.ones(d)), cell.box[KEY_HALF, :d], 0.0)]
    even = cell.keys[:d, :: m // (4 * _SAMPLE)].T
    for limits in np.sort(even, axis=0)[[[cut, -1 - cut] for cut in _KEY_CUTS]]:
        outliers = m * (1 - _is_inside(even, limits).mean() + 2 * d / len(even))
        key_options.append((limits, np.ptp(limits / 2, axis=0), outliers))

    best, seconds = None, _REQUIRED_RATIO * min(seconds, unpeeled(queries))
    centre = np.average(queries[:, :d], axis=0, weights=near)
    if not scores.is_gaussian:  # the sample is noisy, and at the origin all keys tie
        centre[abs(centre) < np.ptp(queries[:, :d], axis=0) / 8] = 0
    slopes = np.maximum(gain * cell.box[KEY_HALF, :d], 1e-300)
    for coupling in _QUERY_COUPLINGS:
        query_limits = centre + np.outer([-coupling, coupling], 1 / slopes)
        inner, slabs = _slabs(queries, query_limits)
        count, half = each * len(inner), np.minimum(coupling / slopes, cell.box[HALF, :d])
        outside = _PARTITION_SECONDS * (n + m) + sum(map(unpeeled, slabs))
        for key_limits, key_half, outliers in key_options:
            if grids := planner.grids((gain * half * key_half).tolist(), count, m):
                merging = _MERGE_SECONDS * context.results.output.shape[1] if outliers else 0
                by_outliers = count * (outliers * planner.pair_seconds + merging)
                if (total := grids.seconds(count + m) + by_outliers + outside) < seconds:
                    best, seconds = Inliers(query_limits, key_limits), total
    return best


def _sample_keys(keys: Array) -> Array:
    """The outermost keys, which decide what is pruned, and an even sample of the others.

    In place of its id, each has the number of keys that it stands for. That is in its bias too.
    """
    d, step = len(keys) - 2, keys.shape[1] // _KEY_SAMPLE
    few, norms = keys[:d, ::step], np.zeros(keys.shape[1])
    for row, low, high in zip(keys, *np.quantile(few, [0.25, 0.75], axis=1), strict=False):
        norms += np.square((row - (low + high) / 2) / (high - low or 1))
    is_outer = norms > np.partition(norms, -_KEY_SAMPLE)[-_KEY_SAMPLE]
    outer, inner = keys.compress(is_outer, axis=1), keys[:, ::step].compress(~is_outer[::step], 1)
    outer[-1], inner[-1] = 1, step
    inner[d] += math.log(step)
    return np.hstack([outer, inner])


def _near(queries: Array, keys: Array, scores: Scores, tail: float, n: int) -> Array:
    """From `_sample_keys`, about how many keys the leaf of each query would keep."""
    d, counts = queries.shape[1], keys[-1]
    half = np.ptp(np.quantile(queries, [0.25, 0.75], axis=0), axis=0) * (LEAF / n) ** (1 / d)
    gaps, terms = keys[:d].T - keys[:d, 0], keys[d]
    if scores.is_gaussian:
        queries, terms = queries - keys[:d, 0], terms - (scores.gain * gaps**2).sum(axis=1) / 2
    with serial_blas():
        logs = queries @ (scores.gain * gaps).T + terms
    best = logs.argmax(axis=1)
    logs -= logs[range(len(best)), best, None]
    for row in (gaps * scores.gain * half).T:  # as in `pruning`
        logs += abs(row - row[best, None])
    return np.asarray(np.einsum("ij,j->i", logs >= math.log(tail) - _SLACK, counts))


def _slabs(queries: Array, limits: Array) -> tuple[Array, list[Array]]:
    """The queries inside the limits, and the others in slabs. None of those is empty.

    A slab's box leaves out the middle of the cell, where every key would matter.
    """
    slabs = []
    for axis, (low, high) in enumerate(limits.T):
        for is_beyond, limit in (np.less, low), (np.greater, high):
            if (
                0
                < np.count_nonzero(is_outside := is_beyond(queries[:, axis], limit))
                < len(queries)
            ):
                slabs.append(queries.compress(is_outside, axis=0))
                queries = queries.compress(~is_outside, axis=0)
    return queries, slabs


def _is_inside(points: Array, limits: Array) -> Array:
    ranges = zip(points.T, *limits, strict=False)
    return np.logical_and.reduce([(low <= x) & (x <= high) for x, low, high in ranges])


def solve(
    cell: Cell,
    inliers: Inliers,
    context: TreeContext,
    descend: Callable[[TreeContext, Array, Array], None],
) -> None:
    """Write the results of the cell's queries. `descend` does so for any queries and keys."""
    queries, slabs = _slabs(cell.queries, inliers.query_limits)

    def solve_inner() -> None:
        part, is_inner = context, _is_inside(cell.keys.T, inliers.key_limits)
        if is_inner.all():
            return descend(part, queries, cell.keys)
        if not len(part.results.lse):
            lse = np.empty(len(part.results.output))
            part = part._replace(results=part.results._replace(lse=lse))
        descend(part, queries.copy(), cell.keys.compress(is_inner, axis=1))
        with part.merging(queries):
            return descend(part, queries, cell.keys.compress(~is_inner, axis=1))

    def solve_part(part: Array) -> None:
        return solve_inner() if part is queries else descend(context, part, cell.keys)

    context.pool.map(solve_part, [queries, *slabs], context.splitters_for(cell.keys))
