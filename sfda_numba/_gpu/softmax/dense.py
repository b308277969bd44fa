"""The dense method: every pair, with the precision of scores chosen for each block of queries."""

import cupy
import numpy as np

from ..._arrays import to_device, to_host
from ..._cuda.softmax.cells import Boxes
from ..._problems import Array
from . import pairs
from .lists import Lists, offsets_of
from .sums import Sum

# So few queries have a greatest norm well below that of a long sequence's.
_BLOCK = 256


def solve(total: Sum, queries: Lists, keys: Lists, diagonals: Array) -> None:
    """Each list's i-th query sees its keys up to i + diagonal. They may include masked ones."""
    sees_all = bool((diagonals >= keys.counts - 1).all())
    _, distinct, which = np.unique(keys.starts, return_index=True, return_inverse=True)
    blocks = _in_blocks(queries, keys[distinct], which, diagonals)
    queries, keys, which, diagonals = blocks
    if total.budget.dtype != np.float32:
        return pairs.solve_blocks(total, blocks, None)

    query_norms, key_norms, tops, spreads = _measure(total, queries, keys)
    with np.errstate(all="ignore"):
        product = query_norms * key_norms[which]
        halves = np.minimum(1 / key_norms, 1e300)
    are_single = pairs.is_single(total, product, spreads[which], keys.counts[which], sees_all)

    for some, is_local in (are_single, True), (~are_single, False):
        if some.any():
            boxes = _around_the_origin(halves, tops, total.planner.d) if is_local else None
            part = pairs.Blocks(queries[some], keys, which[some], diagonals[some])
            pairs.solve_blocks(total, part, boxes)
    return None


def _in_blocks(queries: Lists, keys: Lists, which: Array, diagonals: Array) -> pairs.Blocks:
    """Those that see no key are left out."""
    counts = -(-queries.counts // _BLOCK)
    owners = np.repeat(np.arange(len(queries)), counts)
    firsts = _BLOCK * (np.arange(len(owners)) - offsets_of(counts)[owners])
    sizes = np.minimum(queries.counts[owners] - firsts, _BLOCK)
    diagonals = diagonals[owners] + firsts
    blocks = Lists(queries.rows, queries.starts[owners] + firsts, sizes)
    sees = sizes + diagonals > 0
    return pairs.Blocks(blocks[sees], keys, which[owners][sees], diagonals[sees])


def _measure(total: Sum, queries: Lists, keys: Lists) -> tuple[Array, Array, Array, Array]:
    """Each list's greatest norm, and the top and the range of its unmasked bias. This waits."""
    bias = total.points.keys[:, -1]
    sizes = cupy.stack([_squares(total.points.keys), bias], axis=1)
    found = [
        queries.extents(_squares(total.points.queries)[:, None]),
        keys.extents(sizes, bias[keys.entries()[1]] > -np.inf),
    ]
    summary = to_host(cupy.concatenate([x.reshape(-1) for x in found]))
    summary[summary == -np.inf] = 0  # for a list whose keys are all masked
    _, query_squares = summary[: found[0].size].reshape(-1, 2).T
    _, depths, key_squares, tops = summary[found[0].size :].reshape(-1, 4).T
    with np.errstate(over="ignore"):
        return np.sqrt(query_squares), np.sqrt(key_squares), tops, tops + depths


def _squares(rows: Array) -> Array:
    return cupy.square(rows[:, :-1]).sum(axis=1)


def _around_the_origin(halves: Array, biases: Array, d: int) -> Boxes:
    """Boxes in which local scores are the plain ones, less these biases."""
    references = np.zeros((len(biases), d + 1))
    references[:, d] = biases
    return Boxes(to_device(np.tile(halves[:, None, None], (1, 2, d))), to_device(references))
