"""A block of a Gauss transform by its pairs within reach, which two k-d trees find.

Exactly those pairs are summed, whatever the trees, so the block's transpose has the same entries.
"""

from typing import NamedTuple

import numpy as np

from ..._core.problems import Array
from ...softmax._planning.gauss_blocks import Block, Side
from ..primitives.elementary import exp
from ..runtime.fork_join import ForkJoinPool, pieces
from ..runtime.jit import inline, kernel
from ..runtime.scratch import aligned
from ..simd import View, any_lane, fma, span, where, zeros

# The points in a leaf. A leaf of queries is held in registers.
_LEAF = 16
# Against this few others, trying every pair is quicker than sorting a side into a tree.
_FEW = 256
# A task should take about this long, going by the plan's estimate. As that may be low, it also
# tries no more than this many pairs.
_TASK_SECONDS, _TASK_PAIRS = 4e-3, 2**29


class Tree(NamedTuple):
    """A complete binary tree, in which node i has the children 2i and 2i + 1, and 1 is the root."""

    #: (d, a multiple of `_LEAF`), in the order of the leaves. NaN pads the last of them.
    coordinates: View
    rows: View
    #: (nodes, 2, d): the least and the greatest coordinates. An empty node has inf and -inf.
    boxes: View

    @property
    def size(self) -> int:
        return len(self.rows)

    @classmethod
    def of(cls, side: Side, is_sorted: bool) -> "Tree":
        d, used = len(side.coordinates), -(-side.size // _LEAF)
        depth = (used - 1).bit_length()
        x, ranking = np.full((d, _LEAF << depth), np.nan), np.arange(_LEAF << depth)
        x[:, : side.size] = side.coordinates
        for level in range(depth * is_sorted):
            # Halve each node on its longest axis. NaN sorts last, so the padding stays at the end.
            size = _LEAF << depth - level
            nodes = np.arange(-(-side.size // size))
            cells = x[:, : len(nodes) * size].reshape(d, -1, size)
            axes = (np.fmax.reduce(cells, 2) - np.fmin.reduce(cells, 2)).argmax(0)
            halves = cells[axes, nodes].argpartition(size // 2)
            halves[-1] = cells[axes[-1], -1].argsort()
            moves = (halves + size * nodes[:, None]).ravel()
            x[:, : len(moves)], ranking[: len(moves)] = x.take(moves, 1), ranking.take(moves)

        boxes, leaves = np.empty((2 << depth, 2, d)), x.reshape(d, -1, _LEAF)
        for end, (extreme, empty) in enumerate([(np.fmin, np.inf), (np.fmax, -np.inf)]):
            boxes[1 << depth :, end] = extreme.reduce(leaves, 2, initial=empty).T
            for first in (1 << level for level in reversed(range(depth))):
                children = boxes[2 * first : 4 * first, end]
                boxes[first : 2 * first, end] = extreme(children[::2], children[1::2])
        return cls(x[:, : used * _LEAF].copy(), side.rows.take(ranking[: side.size]), boxes)


class PairBlock(NamedTuple):
    queries: Tree
    points: Tree
    #: The reciprocal of each axis's bandwidth.
    scales: Array
    reach: float
    seconds: float

    @classmethod
    def of(cls, block: Block, widths: Array, reach: float) -> "PairBlock":
        queries = Tree.of(block.queries, block.points.size > _FEW)
        is_square = block.points is block.queries
        points = queries if is_square else Tree.of(block.points, block.queries.size > _FEW)
        return cls(queries, points, 1 / widths, reach, block.seconds)

    def add(self, weights: Array, sums: Array, pool: ForkJoinPool) -> None:
        """Add the block's product with each row of `weights` to that row of `sums`."""
        queries, points = self.queries, self.points
        ordered = np.zeros((len(weights), points.coordinates.shape[1]))
        ordered[:, : points.size] = weights.take(points.rows, 1)

        def add(leaves: slice) -> None:
            work = aligned(np.float64, _LEAF, _LEAF), aligned(np.float64, 2, len(weights), _LEAF)
            metric = self.scales, self.reach**2
            _add_near(queries, leaves.start, leaves.stop, points, ordered, *metric, *work, sums)
            pool.advance(
                len(weights) * len(queries.rows[_LEAF * leaves.start : _LEAF * leaves.stop])
            )

        count = queries.coordinates.shape[1] // _LEAF
        size = min(int(count * _TASK_SECONDS / self.seconds), _TASK_PAIRS // (_LEAF * points.size))
        pool.map(add, pieces(count, size))


@kernel(key=lambda *_: None)
def _add_near(
    queries: Tree,
    start: int,
    stop: int,
    points: Tree,
    weights: View,
    scales: View,
    limit: float,
    kernels: View,
    totals: View,
    sums: View,
) -> None:
    """For these leaves of queries, add the terms whose squared distance is under `limit`."""
    lanes, first_leaf = span(0, _LEAF), points.boxes.shape[0] // 2
    for leaf in range(start, stop):
        box = queries.boxes[queries.boxes.shape[0] // 2 + leaf]
        own = queries.coordinates[:, _LEAF * leaf : _LEAF * (leaf + 1)]
        for column in range(weights.shape[0]):
            totals[0, column, lanes] = totals[1, column, lanes] = zeros(totals, lanes)
        node = 1
        while node:  # depth first, with no stack
            if _squared_gap(box, points.boxes[node], scales) < 1.001 * limit:  # despite rounding
                if node < first_leaf:
                    node *= 2
                    continue
                first = _LEAF * (node - first_leaf)
                others = points.coordinates[:, first : first + _LEAF]
                if _fill_kernels(own, others, scales, limit, kernels):
                    _accumulate(kernels, weights[:, first : first + _LEAF], totals)
            while node % 2:
                node //= 2
            node += node > 0
        rows = queries.rows[_LEAF * leaf : _LEAF * (leaf + 1)]
        for column in range(weights.shape[0]):
            for i in range(rows.shape[0]):
                sums[column, rows[i]] += totals[0, column, i]


@inline
def _squared_gap(box: View, other: View, scales: View) -> float:
    total = 0.0
    for axis in range(scales.shape[0]):
        gap = max(box[0, axis] - other[1, axis], other[0, axis] - box[1, axis], 0.0) * scales[axis]
        total += gap * gap
    return total


@inline
def _fill_kernels(queries: View, points: View, scales: View, limit: float, kernels: View) -> bool:
    """Fill in the Gaussians of two leaves, a row for each point. Return whether any isn't zero."""
    lanes, has_any = span(0, _LEAF), False
    for j in range(_LEAF):
        squares = zeros(kernels, lanes)
        for axis in range(scales.shape[0]):
            gaps = (queries[axis, lanes] - points[axis, j]) * scales[axis]
            squares = fma(gaps, gaps, squares)
        if any_lane(squares < limit):
            kernels[j, lanes], has_any = where(squares < limit, exp(-0.5 * squares), 0.0), True
        else:
            kernels[j, lanes] = zeros(kernels, lanes)
    return has_any


@inline
def _accumulate(kernels: View, weights: View, totals: View) -> None:
    """Add a leaf's terms to `totals[0]` by Kahan summation, whose corrections are `totals[1]`."""
    lanes = span(0, _LEAF)
    for column in range(weights.shape[0]):
        before, terms = totals[0, column, lanes], totals[1, column, lanes]
        for j in range(_LEAF):
            terms = fma(weights[column, j], kernels[j, lanes], terms)
        totals[0, column, lanes] = after = before + terms
        totals[1, column, lanes] = terms - (after - before)
