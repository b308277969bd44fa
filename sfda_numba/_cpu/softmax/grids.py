"""Spreading points on a grid and reading it back, on several threads."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._core.problems import Array
from ...softmax._planning.grids import density
from ...softmax._planning.splines import AXES, pieces_and_derivatives
from ..runtime.arguments import Constant
from ..runtime.fork_join import ForkJoinPool, pieces
from ..runtime.scratch import aligned
from . import splines
from .boxes import Scores
from .costs import COSTS
from .splines import Lattice, Stencils

#: A kernel call should take about this long: far above its overhead, far below a second.
TASK_SECONDS = 4e-3
# On a grid beyond this size, the points are sorted first.
_CACHED_BYTES = 192 * 1024
# They are sorted into cubic bins of about this many points, whose stencils then overlap.
_BIN_POINTS = 8
# Threads spread on copies of a small grid, and on slabs of a large one.
_MOST_COPIES = 8
_MOST_COPIED_BYTES = 48 * 2**20
_LEAST_SLABS = 8


def lattice(order: int, centre: Array, half: Array, intervals: Sequence[int]) -> Lattice:
    """A grid with `intervals` steps across a box."""
    d = len(intervals)
    steps = np.array(intervals, float)
    strides = strides_of(steps + order - 1)
    return Lattice(
        centre[:d], density(half[:d], steps), steps, strides, pieces_and_derivatives(order)
    )


def strides_of(sizes: Array) -> Array:
    """`Lattice.strides` for a grid of this shape."""
    strides = np.zeros(AXES, np.intp)
    strides[-len(sizes) :] = [sizes[axis + 1 :].prod() for axis in range(len(sizes))]
    return strides


def shape(nodes: Lattice) -> list[int]:
    return [int(n) + nodes.pieces.shape[1] - 1 for n in nodes.intervals]


def _sorted(points: Array, nodes: Lattice) -> tuple[Array, Array]:
    side = (_BIN_POINTS * nodes.intervals.prod() / len(points)) ** (1 / len(nodes.intervals))
    return sort_by_bins(points, nodes, max(1, side))


def sort_by_bins(points: Array, nodes: Lattice, side: float) -> tuple[Array, Array]:
    """The order of the rows by cubes of `side` steps, and where each cube's rows end."""
    steps = nodes.intervals
    counts = np.ceil(steps / side)
    # With one node to a stencil, a lattice's nodes are its steps.
    bins = Lattice(
        nodes.centre, nodes.density * counts / steps, counts, strides_of(counts), nodes.pieces
    )
    corners, order = np.empty(len(points), np.int32), np.empty(len(points), np.intp)
    ends = np.zeros(counts.astype(int), np.intp)
    splines.sort_by_node(points, bins, ends.reshape(-1), corners, order)
    return order, ends


def sort_queries(queries: Array, nodes: Lattice, channels: int) -> None:
    """Reorder the queries for `interpolate`, if the grid is too large for the cache."""
    if 8 * math.prod(shape(nodes)) * channels > _CACHED_BYTES:
        queries[:] = queries.take(_sorted(queries, nodes)[0], axis=0)


def spread(
    keys: Array,
    values: Array,
    box: Array,
    bias: float,
    scores: Scores,
    nodes: Lattice,
    pool: ForkJoinPool,
) -> Array:
    """The moments of the keys; see `splines.spread`. Their sums don't depend on the workers."""
    order, sizes, channels, m = nodes.pieces.shape[1], shape(nodes), values.shape[1], keys.shape[1]
    count, seconds = math.prod(sizes), COSTS.point_seconds(order, len(sizes), channels)

    def add(part: slice, grid: Array) -> Array:
        stencils, own = Stencils.allocate(order), keys[:, part]
        for some in pieces(own.shape[1], int(16 * TASK_SECONDS / seconds)):
            pool.check()
            splines.spread(
                Constant(order), own[:, some], values, box, bias, scores, nodes, stencils, grid
            )
        return grid

    if 8 * count * channels > _CACHED_BYTES:
        ranking, ends = _sorted(keys.T, nodes)
        keys = keys.take(ranking, axis=1)
        if sizes[0] >= _LEAST_SLABS * order or 8 * count * channels > _MOST_COPIED_BYTES:
            # A stencil reaches only into the next slab, so alternate slabs can run in parallel.
            steps = max(order + 1, sizes[0] // (4 * _LEAST_SLABS))
            thickness = math.ceil(steps * len(ends) / nodes.intervals[0])
            layer_ends = ends.reshape(len(ends), -1)[:, -1]
            cuts = [0, *layer_ends[thickness - 1 :: thickness].tolist(), m]
            slabs = [slice(*bounds) for bounds in itertools.pairwise(cuts)]
            grid = aligned(np.float64, count, channels)
            for half in slabs[::2], slabs[1::2]:
                pool.map(lambda slab: add(slab, grid), half)
            return grid

    share = max(-(-m // _MOST_COPIES), int(max(TASK_SECONDS, 2e-8 * count * channels) / seconds))
    grid, *others = pool.map(
        lambda part: add(part, aligned(np.float64, count, channels)), pieces(m, share)
    )
    while others:
        grid += others.pop()
    return grid


def interpolate(
    queries: Array,
    grid: Array,
    nodes: Lattice,
    has_cotangents: bool,
    finish: Callable[[Array, Array], Any],
    pool: ForkJoinPool,
) -> list[Any]:
    """Read the grid at the queries, and call `finish` on each batch of them and their totals."""
    order, channels = nodes.pieces.shape[1], grid.shape[1]
    reads = 1 + len(nodes.centre) * has_cotangents

    def read(part: slice) -> Any:
        own = queries[part]
        totals = np.empty((len(own), reads, channels))
        splines.interpolate(Constant(order), own, grid, nodes, Stencils.allocate(order), totals)
        return finish(own, totals)

    size = int(TASK_SECONDS / COSTS.point_seconds(order, len(nodes.centre), reads * channels))
    return pool.map(read, pieces(len(queries), min(size, 2**15)))
