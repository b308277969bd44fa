"""Spreading, transforming and reading the grids of many cells at once."""

from typing import NamedTuple

import cupy
import numpy as np

from ..._core.arrays import to_host
from ..._core.problems import Array
from ..._cuda.jit import WARP
from ..._cuda.softmax import splines, transform
from ..._cuda.softmax.cells import Boxes, Scores
from ..._cuda.softmax.results import Failures
from ..._cuda.softmax.splines import SLOTS, Lattices
from ..._cuda.softmax.transform import Matrices
from ...softmax._planning.grids import density
from ...softmax._planning.splines import pieces_and_derivatives
from ..arrays import to_device
from .context import BatchContext
from .lists import Lists, offsets_of, upload


class GridBatch(NamedTuple):
    #: (nodes, channels): all of them, end to end.
    entries: Array
    #: (cells, d), on the host: the nodes along each axis, in their order in memory.
    shapes: Array


def lattices(order: int, centres: Array, halves: Array, intervals: Array) -> tuple[Lattices, Array]:
    """Grids with `intervals` steps across these boxes, and their shapes. All are (cells, d)."""
    shapes = intervals + order - 1
    # The products of all the axes after each slot are the strides. That of all is the grid's size.
    padded = np.pad(shapes, [(0, 0), (SLOTS - shapes.shape[1], 1)], constant_values=1)
    sizes = np.ascontiguousarray(padded[:, ::-1].cumprod(axis=1)[:, ::-1])
    sizes[:, 0] = offsets_of(sizes[:, 0])[:-1]
    middles, densities, steps = upload(centres, density(halves, intervals), intervals)
    table, pieces = to_device(sizes), to_device(pieces_and_derivatives(order))
    return Lattices(middles, densities, steps, table[:, 1:], table[:, 0], pieces), shapes


def _sorted(lists: Lists, points: Array, nodes: Lattices) -> Lists:
    """Sort by each stencil's first node. The grids are disjoint, so the lists don't mix."""
    corners, rows = cupy.empty(lists.total, np.int32), cupy.empty(lists.total, int)
    lists.launch(splines.locate)(points, nodes, corners, rows)
    return Lists.end_to_end(rows[corners.argsort()], lists.counts)


def spread(
    context: BatchContext, keys: Lists, boxes: Boxes, scores: Scores, nodes: Lattices, shapes: Array
) -> GridBatch:
    """The moments of the keys, weighted by their leads under these scores."""
    points, shared = context.points, splines.shared_bytes(nodes.pieces.shape[1])
    entries = cupy.zeros((int(shapes.prod(axis=1).sum()), context.planner.channels))
    launch = _sorted(keys, points.keys, nodes).launch(splines.spread, WARP, shared)
    launch(points.keys, points.values, boxes, scores, nodes, entries)
    return GridBatch(entries, shapes)


def contract(grids: GridBatch, matrices: Matrices, new_sizes: Array) -> GridBatch:
    """Replace each grid's first axis with a last one of `new_sizes` nodes."""
    shapes = np.column_stack([grids.shapes[:, 1:], new_sizes])
    sources = Lists.end_to_end(None, grids.shapes.prod(axis=1))
    targets = Lists(sources.rows, sources.starts, shapes.prod(axis=1))
    entries = cupy.empty((targets.total, grids.entries.shape[1]))
    targets.launch(transform.contract, WARP)(matrices, grids.entries, entries)
    return GridBatch(entries, shapes)


def interpolate(
    context: BatchContext, queries: Lists, nodes: Lattices, grids: GridBatch
) -> tuple[Lists, Array]:
    """The queries sorted by stencil, and their interpolated totals in that order."""
    queries = _sorted(queries, context.points.queries, nodes)
    reads = 1 + context.planner.d * context.has_cotangents
    totals = cupy.empty((queries.total, reads, context.planner.channels))
    launch = queries.launch(splines.interpolate, WARP, splines.shared_bytes(nodes.pieces.shape[1]))
    launch(context.points.queries, nodes, grids.entries, totals)
    return queries, totals


def no_failures(queries: Lists) -> Failures:
    return Failures(cupy.empty(queries.total, bool), cupy.zeros(len(queries), int))


def failed(queries: Lists, failures: Failures) -> Lists:
    """The queries of each list that failed. This waits for the device."""
    return queries.flagged(failures.flags, to_host(failures.counts))
