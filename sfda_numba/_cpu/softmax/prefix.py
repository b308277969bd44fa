"""The prefix method, for scores q·k on a line.

The keys that matter to a positive query are the greatest ones, and the larger the query, the fewer
they are. So the queries are grouped by size, the keys are sorted, and each group sums one prefix.
"""

import math

import numpy as np

from ..._problems import Array
from . import moments
from .cells import Cell
from .sums import Sum

# The queries of a group are within this many powers of two, which keeps its grids under 100 steps.
_OCTAVES = 3


def solve(total: Sum, queries: Array, keys: Array) -> None:
    """Write the results of these queries. No key has a bias."""
    q, k = queries[:, 0], keys[0]
    # Half of the tail goes on the cut: no key beyond it has more than 1/m of that weight.
    tail = total.budget.tail / 2
    window = math.log(len(k) / tail)
    with np.errstate(all="ignore"):
        # In these units, the cut of a query of size s is at a distance of (range of keys) / s.
        width = k.max() / 2 - k.min() / 2
        size = abs(q) * total.scores.gain[0] * (width / window * 2)
        groups = (np.frexp(np.clip(size, 0.5, 2.0**1000))[1] + _OCTAVES - 1) // _OCTAVES
    groups = np.where(q < 0, -groups, groups).astype(np.int16)
    order = groups.argsort(kind="stable")
    queries, groups = queries.take(order, axis=0), groups[order]
    labels = np.arange(groups[0], groups[-1] + 1)
    bounds = groups.searchsorted([*labels, labels[-1] + 1])

    def sort_from(sign: int) -> tuple[Array, Array]:
        """The keys, those that the most groups need first, and minus that number for each."""
        distance = ((sign * k).max() / 2 - sign * k / 2) / width
        exponent = np.frexp(np.maximum(distance, 2.0**-1010))[1]
        needs = (-(np.maximum(-exponent + 1, 0) // _OCTAVES) - 1).astype(np.int16)
        order = needs.argsort(kind="stable")
        return keys.take(order, axis=1), needs[order]

    # Groups 0 and ±1 need every key.
    signs = [sign for sign in (1, -1) if (sign * labels).max() > 1]
    ranked = dict(zip(signs, total.team.map(sort_from, signs), strict=True))

    def finish(number: int) -> None:
        own, label = queries[bounds[number] : bounds[number + 1]], int(labels[number])
        prefix = keys
        if abs(label) > 1:
            ordered, needs = ranked[1 if label > 0 else -1]
            prefix = ordered[:, : needs.searchsorted(-abs(label), side="right")]
        cell = Cell.around(own, prefix, total.scores, tail)
        n, m = len(own), cell.trimmed.kept
        coupling = moments.couplings(cell, total.scores)
        chosen = moments.cheapest(coupling, n + m, total.values.shape[1], total.spline_error)
        if chosen and chosen.seconds(n + m) < n * m * total.pair_seconds:
            total.by_moments(cell, chosen)
        else:
            total.by_pairs(own, cell.keys, cell.trimmed.tail)

    total.team.map(finish, np.flatnonzero(np.diff(bounds)).tolist())
