"""The halfspace method: split the queries like a k-d tree, a whole level at a time."""

from typing import NamedTuple

import numpy as np

from ..._core.problems import Array
from ...softmax._planning.cells import DEEP, pairs_spared
from ...softmax._planning.grids import GridPlan
from ...softmax._planning.report import Kind, Plan
from . import costs, moments, pairs
from .cells import Cells, bound_and_prune
from .context import BatchContext
from .lists import Lists, offsets_of

# What a key of a cell takes in lists, bounds and flags, beside its staged row and values.
_ENTRY_BYTES = 48


class _Level(NamedTuple):
    queries: Lists
    keys: Lists
    #: The fraction of each row's weight that is still free to drop.
    tails: Array
    depth: int

    def select(self, which: slice | Array) -> "_Level":
        return _Level(self.queries[which], self.keys[which], self.tails[which], self.depth)


def solve(context: BatchContext, queries: Lists, keys: Lists, tail: float) -> None:
    """Write the results of each list of queries, over its keys. No key is masked."""
    roots = _Level(queries, keys, np.full(len(queries), tail), 0)
    pending = [roots.select((queries.counts > 0) & (keys.counts > 0))]
    entry_bytes = _ENTRY_BYTES + 8 * (2 * context.planner.d + context.planner.channels)
    while pending:
        level = pending.pop()
        count = len(level.queries)
        if count > 1 and level.keys.total * entry_bytes > costs.BATCH_BYTES:
            pending += map(level.select, (slice(count // 2, None), slice(count // 2)))
        elif count:
            pending += _visit(context, level)


def _visit(context: BatchContext, level: _Level) -> list[_Level]:
    """Finish the cells that gain nothing by a split, and return the halves of the others."""
    cells, is_below = bound_and_prune(
        context, level.queries, level.keys, level.tails, level.depth >= DEEP
    )
    chosen, is_split = _plan(context, cells)
    if context.plan:
        _record(context.plan, cells, chosen, is_split)
    is_summed = ~is_split
    if chosen:
        is_summed[list(chosen)] = False
        moments.solve(context, cells.select(list(chosen)), list(chosen.values()))
    pairs.solve(context, cells.select(is_summed))
    if not is_split.any():
        return []
    parents = np.flatnonzero(is_split).repeat(2)
    halves = _halves(cells, is_below)[is_split.repeat(2)]
    return [_Level(halves, cells.keys[parents], cells.tails[parents], level.depth + 1)]


def _plan(context: BatchContext, cells: Cells) -> tuple[dict[int, GridPlan], Array]:
    """The grids of the cells that go through moments, and which of the others are split."""
    planner, n, m = context.planner, cells.queries.counts, cells.keys.counts
    is_leaf, chosen = planner.is_leaf(n, m), {}
    candidates = np.flatnonzero(~is_leaf & cells.has_good_reference)
    facts = n, m, cells.near, moments.couplings(context, cells), cells.axis
    for cell, *own in zip(
        candidates.tolist(), *(x[candidates].tolist() for x in facts), strict=True
    ):
        if grids := planner.estimate(*own).best_grids:
            chosen[cell] = grids

    is_split = ~is_leaf
    is_split[list(chosen)] = False
    spared = pairs_spared(n, m, cells.near, planner.costs.pairs_per_visit)
    gains = is_leaf & (spared > 0) & (n > 1)
    # Leaves are split if there is another level anyway, or if their gains pay for one.
    if is_split.any() or spared[gains].sum() * planner.pair_seconds > costs.LEVEL_SECONDS:
        is_split |= gains
    return chosen, is_split


def _record(plan: Plan, cells: Cells, chosen: dict[int, GridPlan], is_split: Array) -> None:
    plan.levels.append(len(is_split))
    for cell, n in enumerate(cells.queries.counts):
        kind: Kind = "moments" if cell in chosen else "split" if is_split[cell] else "pairs"
        plan.add_cell(kind, n)


def _halves(cells: Cells, is_below: Array) -> Lists:
    """Two lists for each cell. If all its queries are on one side, they are cut in the middle."""
    queries, n, below = cells.queries, cells.queries.counts, cells.below
    lows = offsets_of(below)
    highs = lows[-1] + offsets_of(n - below)[:-1]
    is_proper = (below > 0) & (below < n)
    firsts, cuts = np.where(below > 0, lows[:-1], highs), np.where(is_proper, below, n // 2)
    starts = np.column_stack([firsts, np.where(is_proper, highs, firsts + cuts)])
    counts = np.column_stack([cuts, n - cuts])
    return Lists(queries.partitioned(is_below, queries.total), starts.ravel(), counts.ravel())
