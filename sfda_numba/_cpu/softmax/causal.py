"""The moment method under a causal mask, in chunks as for linear attention.

Keys are added to one grid in their order, a chunk at a time. A query reads the grid as it was
before its own chunk, and the tree sums the triangle that is left.
"""

from collections.abc import Callable

import numpy as np

from ..._core.problems import Array
from ...softmax._planning.grids import GridPlan
from .cells import Cell
from .context import TreeContext
from .moments import CellGrids


def solve(
    cell: Cell,
    chosen: GridPlan,
    context: TreeContext,
    descend: Callable[[TreeContext, Array, Array], None],
) -> None:
    """Write the results of the cell's queries, which all see its first key."""
    context.record("moments", len(cell.queries))
    queries, keys = cell.queries.take(cell.queries[:, -1].argsort(), axis=0), cell.keys
    seen = keys[-1].searchsorted(queries[:, -1] + context.scores.diagonal, side="right")
    key_cuts = np.linspace(seen[0], seen[-1], chosen.chunks + 1).astype(int)
    query_cuts = seen.searchsorted(key_cuts[1:-1])
    parts = zip(np.split(queries, query_cuts), key_cuts[:-1], key_cuts[1:], strict=True)
    chunks = [(own, start, stop) for own, start, stop in parts if len(own)]

    grids, added = CellGrids(cell, chosen, context.scores, context.pool), seen[0]
    grid = grids.spread(keys[:, :added], context.values)
    for own, start, _ in chunks:
        if added < start:
            grid += grids.spread(keys[:, added:start], context.values)
        grids.read(grid, own, context.results)
        added = start

    def add_triangle(chunk: tuple[Array, int, int]) -> None:
        own, start, stop = chunk
        with context.merging(own):
            descend(context, own, keys[:, start:stop])

    context.pool.map(add_triangle, [chunk for chunk in chunks if chunk[1] < chunk[2]])
