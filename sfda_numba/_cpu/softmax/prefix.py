"""The prefix method, for scores on a line: each group of queries sums one prefix of the keys."""

import numpy as np

from ..._core.problems import Array
from ...softmax._planning import prefix as plan
from . import moments
from .cells import Cell
from .context import TreeContext


def solve(context: TreeContext, queries: Array, keys: Array) -> None:
    """Write the results of these queries. No key has a bias."""
    q, k = queries[:, 0], keys[0]
    half, tail = k.max() / 2 - k.min() / 2, (1 - plan.CUT) * context.budget.tail
    groups = plan.labels(q, context.scores.gain[0], half, len(k), context.budget.tail)
    order = groups.argsort(kind="stable")
    queries, groups = queries.take(order, axis=0), groups[order]
    labels = np.arange(groups[0], groups[-1] + 1)
    bounds = groups.searchsorted([*labels, labels[-1] + 1])

    def sort_from(sign: int) -> tuple[Array, Array]:
        """The keys, those that the most groups need first, and minus that number for each."""
        needs = plan.ranks(sign * k, (sign * k).max(), half)
        order = needs.argsort(kind="stable")
        return keys.take(order, axis=1), needs[order]

    signs = [sign for sign in (1, -1) if (sign * labels).max() > 1]
    ranked = dict(zip(signs, context.pool.map(sort_from, signs), strict=True))

    def finish(number: int) -> None:
        own, label = queries[bounds[number] : bounds[number + 1]], int(labels[number])
        prefix = keys
        if abs(label) > 1:
            ordered, needs = ranked[1 if label > 0 else -1]
            prefix = ordered[:, : needs.searchsorted(-abs(label), side="right")]
        cell = Cell.around(own, prefix, context.scores, tail)
        coupling = moments.couplings(cell, context.scores)
        if chosen := context.planner.grids_before_pairs(len(own), cell.pruned.kept, coupling):
            context.by_moments(cell, chosen)
        else:
            context.by_pairs(own, cell.keys, cell.pruned.tail)

    context.pool.map(finish, np.flatnonzero(np.diff(bounds)).tolist())
