"""The prefix method, for scores on a line: each group of queries sums one prefix of the keys."""

import cupy
import numpy as np

from ..._core.arrays import to_host
from ...softmax._planning.prefix import CUT, LABELS, labels, ranks
from ..arrays import to_device
from . import costs, tree
from .context import BatchContext
from .lists import Lists

# What sorting takes for each key of each list.
_KEY_BYTES = 112


def solve(context: BatchContext, queries: Lists, keys: Lists, tail: float) -> None:
    """As `tree.solve`, for keys with no bias. A code holds a list's number, and a label or rank."""
    has_keys = keys.counts > 0
    if not has_keys.any():
        return
    queries, keys, points = queries[has_keys], keys[has_keys], context.points
    if len(keys) > 1 and keys.total * _KEY_BYTES > costs.BATCH_BYTES:
        for some in slice(len(keys) // 2), slice(len(keys) // 2, None):
            solve(context, queries[some], keys[some], tail)
        return
    # A row for each sign: the greatest of the keys times that sign.
    greatest = keys.extents(points.keys[:, :1])[..., 0].T
    half, m = greatest[0] / 2 + greatest[1] / 2, to_device(keys.counts)

    lists, rows = queries.entries()
    own = labels(points.queries[rows, 0], 1.0, half[lists], m[lists], tail)
    codes = (2 * lists + 1) * LABELS + own
    groups, sizes = map(to_host, cupy.unique(codes, return_counts=True))
    grouped = Lists.end_to_end(rows[codes.argsort()], sizes)

    # The keys are sorted once for each sign, with those that the most groups need first.
    lists, rows = keys.entries()
    k = points.keys[rows, 0]
    needs = ranks(cupy.stack([-k, k]), greatest[:, lists], half[lists])
    codes = ((2 * lists + cupy.arange(2)[:, None] + 1) * LABELS + needs).reshape(-1)
    order = codes.argsort()

    owners, signed = groups // (2 * LABELS), groups % (2 * LABELS) - LABELS
    sides = 2 * owners + (signed >= 0)
    lasts = (sides + 1) * LABELS - np.maximum(abs(signed), 1)
    stops = to_host(cupy.searchsorted(codes[order], to_device(lasts), side="right"))
    starts = 2 * keys.offsets[owners] + (signed >= 0) * keys.counts[owners]
    prefixes = Lists(rows[order % keys.total], starts, stops - starts)
    tree.solve(context, grouped, prefixes, (1 - CUT) * tail)
