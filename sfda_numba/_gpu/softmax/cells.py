"""Pruning the keys of many cells at once, and bringing a summary of each to the host."""

import itertools
from typing import Any, NamedTuple

import cupy
import numpy as np

from ..._core.arrays import to_host
from ..._core.problems import Array
from ..._cuda.jit import WARP
from ..._cuda.softmax import pruning
from ..._cuda.softmax.cells import Boxes
from ..._cuda.softmax.pruning import Maxima, PruningLimits, Totals
from ...softmax._planning.cells import BISECTIONS, MARGIN, ROUNDING, TAIL_SHARE
from ..arrays import to_device
from .context import BatchContext
from .lists import Lists

# A distant reference rounds away the gaps among the best keys, so the argmax is repeated.
_ARGMAX_ROUNDS = 2
# A reference that trails the best key by more than this makes local scores inaccurate.
_GREATEST_LEAD = 0.01


class Cells(NamedTuple):
    """Pruned cells. Each field has an entry for each cell, and all arrays are on the host."""

    queries: Lists
    #: The keys that pruning kept.
    keys: Lists
    #: The fraction of each row's weight that is still free to drop.
    tails: Array
    extents: Array
    key_extents: Array
    references: Array
    #: Whether local scores are near 0 for the best key.
    has_good_reference: Array
    #: These are as in `Maxima` and `Totals`.
    spread: Array
    variation: Array
    near: Array
    axis: Array
    below: Array

    def select(self, which: Any) -> "Cells":
        return Cells._make(field[which] for field in self)

    def boxes(self) -> Boxes:
        return Boxes(to_device(self.extents), to_device(self.references))


def centres_and_halves(extents: Array) -> tuple[Array, Array]:
    low, high = -extents[:, 0], extents[:, 1]
    centres = 0.5 * low + 0.5 * high
    return centres, np.maximum(high - centres, centres - low)


def bound_and_prune(
    context: BatchContext, queries: Lists, keys: Lists, tails: Array, splits_by_rank: bool
) -> tuple[Cells, Array]:
    """The cells, and a flag for each query in the lower half of its cell. This waits once."""
    count, d, points, scores = len(queries), context.planner.d, context.points, context.scores
    summary = cupy.full(count * (len(Totals._fields) + len(Maxima._fields) + 5 * d + 1), -np.inf)
    summary[: count * len(Totals._fields)] = 0
    totals, maxima, boxes, key_extents = _parts(summary, count, d)

    queries.extents(points.queries, into=boxes.extents)
    argmaxes = cupy.full((_ARGMAX_ROUNDS + 1, count), -np.inf)
    for before, after in itertools.pairwise(argmaxes):
        keys.launch(pruning.find_reference)(points.keys, boxes.extents, scores, before, after)

    limits, bins = PruningLimits(to_device(TAIL_SHARE * tails), ROUNDING, MARGIN), 2**BISECTIONS
    bounds, histograms = cupy.empty((2, keys.total)), cupy.zeros((count, bins))
    is_kept, is_below = cupy.empty(keys.total, bool), cupy.empty(queries.total, bool)
    keys.launch(pruning.bound)(
        points.keys, scores, limits, argmaxes[-1], boxes, bounds, maxima, totals
    )
    sums = scores.skips_own, limits, bounds, maxima, totals, histograms
    keys.launch(pruning.fill_histograms, shared=8 * bins * WARP)(*sums)
    keys.launch(pruning.keep)(*sums, is_kept)
    keys.extents(points.keys, is_kept, into=key_extents)
    queries.launch(pruning.bisect)(
        points.queries, scores.gain, boxes.extents, key_extents, splits_by_rank, totals, is_below
    )

    totals, maxima, boxes, key_extents = _parts(to_host(summary), count, d)
    cells = Cells(
        queries=queries,
        keys=keys.flagged(is_kept, totals.kept.astype(int)),
        tails=tails * (1 - TAIL_SHARE * totals.spent),
        extents=boxes.extents,
        key_extents=key_extents,
        references=boxes.references,
        has_good_reference=maxima.max_lead <= _GREATEST_LEAD,
        spread=maxima.spread,
        variation=maxima.variation,
        near=totals.near.astype(int),
        axis=totals.axis.astype(int),
        below=totals.below.astype(int),
    )
    return cells, is_below


def _parts(summary: Array, count: int, d: int) -> tuple[Totals, Maxima, Boxes, Array]:
    """Views of a summary, on the device or the host. The last is the kept keys' extents."""
    ends = count * np.cumsum([len(Totals._fields), len(Maxima._fields), 4 * d])
    totals, maxima, extents, references = np.split(summary, ends.tolist())
    query_extents, key_extents = extents.reshape(2, count, 2, d)
    boxes = Boxes(query_extents, references.reshape(count, d + 1))
    return (
        Totals(*totals.reshape(-1, count)),
        Maxima(*maxima.reshape(-1, count)),
        boxes,
        key_extents,
    )
