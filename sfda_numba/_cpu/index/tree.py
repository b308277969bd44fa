"""A k-d tree over some keys, as flat arrays, with moments in its larger nodes."""

import math
from typing import NamedTuple

import numpy as np

from ..._core.problems import Array
from ..primitives.elementary import exp
from ..primitives.packing import gather
from ..runtime.fork_join import ForkJoinPool, pieces
from ..runtime.jit import REAL_DTYPES, inline, kernel, step
from ..runtime.scratch import reused
from ..simd import (
    AnyView,
    View,
    clip,
    lane_sum,
    lanes,
    maximum,
    minimum,
    positions,
    prefetch,
    span,
    spans,
    where,
    zeros,
)
from ..softmax.boxes import ROW
from ..softmax.packing import query_rows
from . import moments
from .moments import HIGH, KEYS, LOW, Basis

#: The columns of `Tree.links`.
START, STOP, CHILD, SLOT = range(4)
#: The columns of `Tree.weights`.
BIAS, MASS = range(2)
#: No tree is deeper, since a child has at most three quarters of its parent's keys.
DEPTH = 128
#: A vector of this many keys may overhang the last one.
OVERHANG = 8

# A node has moments if it has this many keys for each term. Fewer are as quick to sum one by one.
_KEYS_PER_TERM = 0.75
# One task computes about this many products of a key, a term and a channel.
_TASK_PRODUCTS = 2**26
# One task puts this many keys in order.
_TASK_KEYS = 2**16
# Rows are fetched this far ahead, as a tree's order visits them at random.
_LOOKAHEAD = 16


class Tree(NamedTuple):
    """Node 0 is the root, if there is any. Children come after their parent."""

    #: (nodes, 4): a node's range of keys; the first of its two children, or 0; and its row of
    #: `moments`, or -1.
    links: View
    #: (nodes, 2, ·): the least box around its keys.
    boxes: View
    #: (nodes, 2): its greatest bias, and the sum of its keys' weights, ``exp(bias − greatest)``.
    weights: View
    #: (·, 1 + dv, terms), with those weights.
    moments: View
    #: (d + dv, m + OVERHANG): a column for each key, with its coordinates and then its values.
    keys: AnyView
    #: (m + OVERHANG,), or empty if all are zero.
    bias: View


#: The tree with no keys.
EMPTY = Tree(np.empty((0, 4), np.intp), *(np.empty((0,) * ndim) for ndim in (3, 2, 3, 2, 1)))


def build(k: Array, v: Array, bias: Array, units: Array, basis: Basis, pool: ForkJoinPool) -> Tree:
    """The tree of the keys that aren't masked. Its boxes tend to be cubes in these `units`."""
    rows = query_rows(k, pool)
    if bias.min() == -math.inf and not len(rows := rows[bias > -math.inf]):
        return EMPTY
    (m, width), d, dv = rows.shape, k.shape[1], v.shape[1]
    capacity = 2 * (m // (KEYS // 4)) + 1
    links, boxes = np.empty((capacity, 4), np.intp), np.empty((capacity, 2, width))
    nodes = _split(rows, units, links, boxes, np.empty(DEPTH, np.intp))
    links, boxes = links[:nodes].copy(), boxes[:nodes].copy()

    keys = np.zeros((d + dv, m + OVERHANG), k.dtype)
    ordered_bias = np.zeros(m + OVERHANG if bias.any() else 0)
    parts = pieces(m, _TASK_KEYS)
    pool.map(lambda x: _arrange(rows[x], v, bias, keys[:, x], ordered_bias[x]), parts)
    return with_moments(links, boxes, keys, ordered_bias, d, basis, pool)


def with_moments(
    links: Array, boxes: Array, keys: Array, bias: Array, d: int, basis: Basis, pool: ForkJoinPool
) -> Tree:
    """The tree with this shape. It fills in the column `SLOT`."""
    counts, channels = links[:, STOP] - links[:, START], 1 + len(keys) - d
    least = max(_KEYS_PER_TERM * basis.terms, 2 * KEYS) if basis.terms else math.inf
    (large,) = np.nonzero(counts >= least)
    links[:, SLOT], links[large, SLOT] = -1, np.arange(len(large))
    sums = np.zeros((len(large), channels, basis.terms))
    tree = Tree(links, boxes, np.empty((len(links), 2)), sums, keys, bias)
    _weigh(tree)
    if len(large):
        spec = moments.scratch, d, channels - 1, len(basis.points), basis.terms
        size = int(_TASK_PRODUCTS / (least * basis.terms * channels))
        pool.map(lambda x: _add_keys(tree, large[x], basis, reused(spec)), pieces(len(large), size))
        for part in reversed(pieces(len(large), size)):
            _add_children(tree, large[part], basis, reused(spec))
    return tree


@kernel()
def _split(rows: View, units: View, links: View, boxes: View, stack: View) -> int:
    """Reorder the rows into leaves of at most `KEYS`, and return the number of nodes."""
    links[0, START], links[0, STOP], stack[0] = 0, rows.shape[0], 0
    nodes = pending = 1
    while pending:
        pending -= 1
        node = stack[pending]
        start, stop, box = links[node, START], links[node, STOP], boxes[node]
        _bound(rows[start:stop], box)
        links[node, CHILD] = nodes if stop - start > KEYS else 0
        if links[node, CHILD]:
            axis = _widest_axis(box, units)
            cut = start + _cut(rows[start:stop], axis, (box[LOW, axis] + box[HIGH, axis]) / 2)
            links[nodes, START], links[nodes, STOP] = start, cut
            links[nodes + 1, START], links[nodes + 1, STOP] = cut, stop
            stack[pending], stack[pending + 1] = nodes + 1, nodes
            nodes, pending = nodes + 2, pending + 2
    return nodes


@inline
def _bound(rows: View, box: View) -> None:
    for c in spans(rows.shape[1], ROW):
        low = high = rows[0, c]
        for j in range(1, rows.shape[0]):
            low, high = minimum(rows[j, c], low), maximum(rows[j, c], high)
        box[LOW, c], box[HIGH, c] = low, high


@inline
def _widest_axis(box: View, units: View) -> int:
    best, widest = 0, 0.0
    for axis in range(units.shape[0]):
        width = (box[HIGH, axis] - box[LOW, axis]) / units[axis]
        if width > widest:
            best, widest = axis, width
    return best


@inline
def _cut(rows: View, axis: int, pivot: float) -> int:
    """Quickselect from this first pivot, which stops once each side has a quarter of the rows."""
    count = rows.shape[0]
    first, last, least, state = 0, count, (count + 3) // 4, count
    while True:
        below = first + _partition(rows[first:last], axis, pivot, False)
        if below > count - least:
            last = below
        elif below >= least:
            return below
        else:
            first = below + _partition(rows[below:last], axis, pivot, True)
            if first >= least:  # the cut falls among keys that tie
                return int(min(first, count // 2))
        state = state * 48271 % (2**31 - 1)  # Lehmer's generator
        pivot = rows[first + state % (last - first), axis]


@step
def _partition(rows: View, axis: int, pivot: float, takes_ties: bool) -> int:
    """Move the rows below the pivot to the front, with no branch on them, and count them."""
    count = 0
    for j in range(rows.shape[0]):
        is_below = (rows[j, axis] < pivot) | (takes_ties & (rows[j, axis] == pivot))
        for c in spans(rows.shape[1], ROW):
            rows[j, c], rows[count, c] = rows[count, c], rows[j, c]
        count += is_below
    return count


@kernel(key=lambda rows, v, *_: v.dtype, variants=REAL_DTYPES)
def _arrange(rows: View, v: View, bias: View, keys: View, ordered_bias: View) -> None:
    """Fill in the keys' columns in the order of `rows`, each of which ends with its key's id."""
    (m, width), dv = rows.shape, v.shape[1]
    d = keys.shape[0] - dv
    for j in range(m):
        prefetch(v[int(rows[min(j + _LOOKAHEAD, m - 1), width - 1])])
        key = int(rows[j, width - 1])
        for axis in range(d):
            keys[axis, j] = rows[j, axis]
        for column in range(dv):
            keys[d + column, j] = v[key, column]
        if ordered_bias.shape[0]:
            ordered_bias[j] = bias[key]


@inline
def weigh_keys(bias: View) -> tuple[float, float]:
    """The greatest of these biases, and the sum of the weights if that one's is 1."""
    count, greatest, mass = bias.shape[0], -math.inf, zeros(bias, span(0, lanes(bias, 1)))
    for j in range(count):
        greatest = max(greatest, bias[j])
    for c in spans(count if greatest > -math.inf else 0, lanes(bias, 1)):
        mass += where(positions(c) < count, exp(bias[clip(c, count)] - greatest), 0.0)
    return greatest, lane_sum(mass)


@inline
def joint_weight(bias: float, mass: float, other: View) -> tuple[float, float]:
    """`weigh_keys` of a union, given that of one part and the `weights` of a node."""
    greatest = max(bias, other[BIAS])
    mass = mass * math.exp(bias - greatest) + other[MASS] * math.exp(other[BIAS] - greatest)
    return greatest, mass


@kernel()
def _weigh(tree: Tree) -> None:
    for node in range(tree.links.shape[0] - 1, -1, -1):
        link, own = tree.links[node], tree.weights[node]
        if not tree.bias.shape[0]:
            own[BIAS], own[MASS] = 0.0, link[STOP] - link[START]
        elif link[CHILD]:
            left, right = tree.weights[link[CHILD]], tree.weights[link[CHILD] + 1]
            own[BIAS], own[MASS] = joint_weight(left[BIAS], left[MASS], right)
        else:
            own[BIAS], own[MASS] = weigh_keys(tree.bias[link[START] : link[STOP]])


@kernel()
def _add_keys(tree: Tree, nodes: View, basis: Basis, work: moments.Workspace) -> None:
    """Add to these nodes' moments the keys that are in no child's."""
    for i in range(nodes.shape[0]):
        link, greatest = tree.links[nodes[i]], tree.weights[nodes[i], BIAS]
        start, stop, child = link[START], link[STOP], link[CHILD]
        if child and tree.links[child, SLOT] >= 0:
            start = tree.links[child, STOP]
        if child and tree.links[child + 1, SLOT] >= 0:
            stop = tree.links[child, STOP]
        for first in range(start, stop, KEYS):
            count = min(KEYS, stop - first)
            gather(tree.keys[:, first : first + count], work.keys)
            for c in spans(KEYS, OVERHANG):
                weights = zeros(work.keys, c) + 1.0
                if tree.bias.shape[0] and c.start < count:
                    weights = exp(tree.bias[first:][c] - greatest)
                work.weighted[0, c] = where(positions(c) < count, weights, 0.0)
            moments.add_keys(count, tree.boxes[nodes[i]], basis, work, tree.moments[link[SLOT]])


@kernel()
def _add_children(tree: Tree, nodes: View, basis: Basis, work: moments.Workspace) -> None:
    """Add to these nodes' moments those of their children, last node first."""
    for i in range(nodes.shape[0] - 1, -1, -1):
        node, first = nodes[i], tree.links[nodes[i], CHILD]
        box, own = tree.boxes[node], tree.moments[tree.links[node, SLOT]]
        for child in range(first, first + 2 if first else 0):
            slot = tree.links[child, SLOT]
            if slot >= 0:
                weight = math.exp(tree.weights[child, BIAS] - tree.weights[node, BIAS])
                inner = tree.boxes[child]
                moments.add_child(tree.moments[slot], inner, weight, box, basis, work, own)
