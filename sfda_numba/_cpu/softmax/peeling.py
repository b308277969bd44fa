"""Outlier peeling: moments for the bulk of a cell, when a few points would set its grids' size.

The outliers are left to the tree. A grid grows with the product of the two boxes on every axis, so
in three or four dimensions, peeling off a thin shell saves a great deal.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._core.problems import Array
from ...softmax._planning.splines import AXES
from . import moments
from .cells import Cell
from .context import TreeContext
from .merging import merge

#: The estimates are rough, so peeling must promise to take less than this fraction of the time.
REQUIRED_RATIO = 0.7

_SAMPLE = 4096
_PIVOTS = 48
# The numbers of sampled points that may be peeled from each end of each axis.
_KEY_CUTS = [0, 1, 4, 16]
_QUERY_CUTS = [1, 8, 64, 256, 768]
# Where scores vary more than this, too few inliers would fit on a grid to matter.
_GREATEST_COUPLING = 1000
# What it takes to partition the points, visit them again and merge, for each point and column.
_PARTITION_SECONDS = 3e-8
# The typical number of queries in a leaf.
_LEAF = 200


class Inliers(NamedTuple):
    #: (2, d): the least and the greatest coordinates inside.
    query_limits: Array
    key_limits: Array
    #: A rough time for the whole cell.
    seconds: float


def estimate(cell: Cell, context: TreeContext) -> tuple[float, Inliers | None] | None:
    """From samples, the time to prune and sum pairs, and any inliers that clearly beat it."""
    gain, (n, m) = context.scores.gain, (len(cell.queries), cell.pruned.kept)
    d, all_pairs = len(gain), n * m * context.planner.pair_seconds
    if min(n, m) < _SAMPLE or not 3 <= d <= AXES or context.scores.skips_own:
        return None
    if sum(moments.couplings(cell, context.scores)) > _GREATEST_COUPLING:
        return None
    queries, keys = cell.queries[:: n // _SAMPLE, :d], cell.keys[:, :: m // _SAMPLE].copy()
    pivots = queries[:: len(queries) // _PIVOTS]
    by_pairs = all_pairs * _kept_shares(pivots, queries, keys, cell, context) / len(pivots)

    key_options = [(x, 1 - _is_inside(keys.T, x).mean()) for x in _limits(keys[:d].T, _KEY_CUTS)]
    best = None
    for query_limits in _limits(queries, _QUERY_CUTS):
        share = _is_inside(queries, query_limits).mean()
        outside = by_pairs[~_is_inside(pivots, query_limits)].sum()
        for key_limits, outliers in key_options:
            coupling = gain * np.ptp(query_limits / 2, axis=0) * np.ptp(key_limits / 2, axis=0)
            points = share * n + m
            grids = context.planner.grids(coupling, points)
            partitioning = _PARTITION_SECONDS * (n + m) * (context.results.output.shape[1] + 2)
            by_outliers = share * outliers * all_pairs + outside + partitioning
            seconds = grids.seconds(points) + by_outliers if grids else np.inf
            if seconds < (best.seconds if best else REQUIRED_RATIO * by_pairs.sum()):
                best = Inliers(query_limits, key_limits, seconds)
    return by_pairs.sum(), best


def _kept_shares(
    pivots: Array, queries: Array, keys: Array, cell: Cell, context: TreeContext
) -> Array:
    """The share of the keys that a leaf around each pivot would keep. All three are samples."""
    d, neighbours = queries.shape[1], math.ceil(_LEAF * len(queries) / len(cell.queries))
    distances = np.maximum.reduce(
        [abs(x - y[:, None]) for x, y in zip(queries.T, pivots.T, strict=True)]
    )
    radii = np.partition(distances, neighbours, axis=1)[:, neighbours, None]
    leaves = np.zeros((len(pivots), 2, cell.queries.shape[1]))
    leaves[:, 0, :d], leaves[:, 1, :d] = pivots - radii, pivots + radii
    leaves[..., :d] = leaves[..., :d].clip(queries.min(axis=0), queries.max(axis=0))
    kept = [Cell.around(x, keys, context.scores, cell.pruned.tail).pruned.kept for x in leaves]
    return np.array(kept) / keys.shape[1]


def _limits(sample: Array, cuts: list[int]) -> list[Array]:
    ordered = np.sort(sample, axis=0)
    return [ordered[[cut, -1 - cut]] for cut in cuts]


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
    inner_queries = _is_inside(cell.queries, inliers.query_limits)
    inner_keys = _is_inside(cell.keys.T, inliers.key_limits)
    queries, outliers = cell.queries[inner_queries], cell.keys.compress(~inner_keys, axis=1)
    descend(context, cell.queries[~inner_queries], cell.keys)

    output, lse, _ = context.results
    if not len(lse):
        lse = np.empty(len(output))
    part = context._replace(results=context.results._replace(lse=lse))
    ids = queries[:, -1].astype(np.intp)
    descend(part, queries, cell.keys.compress(inner_keys, axis=1))
    if outliers.size:
        inner_output, inner_lse = output.take(ids, axis=0), lse[ids]
        descend(part, queries, outliers)
        output[ids], lse[ids] = merge(
            [inner_output, output.take(ids, axis=0)], [inner_lse, lse[ids]], output.dtype, 1
        )
