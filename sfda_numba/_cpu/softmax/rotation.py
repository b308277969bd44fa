"""Rotating a cell onto its principal axes, where its boxes are far larger than its points.

Pruning and grids both see only the boxes. If keys lie on a tilted line and queries on its normal,
all scores tie, and no box ever shows that. Any thin slice of a curved surface is much the same.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._core.blas import serial_blas_for
from ..._core.problems import Array
from ...softmax._planning.cells import TAIL_SHARE
from ...softmax._planning.splines import AXES
from .boxes import HALF
from .cells import Cell
from .context import Frame, TreeContext

_SAMPLE = 128
# The nodes that a grid has on every axis, as a coupling.
_MARGIN = 8
# A rotation must shrink the grids by the first factor. By the second, it is worth trying even if
# few keys matter at the cell's centre, which may be far from every query, or in two dimensions,
# where grids are small.
_GAIN, _DECISIVE_GAIN = 2, 30
# A bound on what a rotation rounds off a score, relative to the product of two norms.
_ROUNDING = 2.0**-48
# A rotation rounds like the product of two norms, and a plain score like its terms. The first may
# be this many times the second, as it is for a slight tilt, but not for axes in unlike units.
_NORMS_OVER_TERMS = 2**10
# Beyond this, products of coordinates could overflow.
_GREATEST = 1e150


class Rotation(NamedTuple):
    frame: Frame
    #: The cell's `tail`, less any rounding that is charged to it.
    tail: float


@np.errstate(all="ignore")
def choose(cell: Cell, context: TreeContext, is_crowded: bool) -> Rotation | None:
    """The better of the keys' and the queries' principal axes, if it gains enough."""
    scores, given, tail = context.scores, context.frame, cell.pruned.tail
    d, (n, m) = len(scores.gain), (len(cell.queries), cell.pruned.kept)
    if not 2 <= d <= AXES or (scores.skips_own and context.has_cotangents):
        return None
    queries, keys = cell.queries[:: -(-n // _SAMPLE)], cell.keys.T[:: -(-m // _SAMPLE)]
    origin = given.queries[int(queries[0, -1])].astype(float) * scores.is_gaussian
    plain = given._replace(origin=origin, matrix=np.diag(given.stretch))
    x, y = plain.coordinates(queries, keys)
    if not (given.stretch.min() > 0 and max(abs(x).max(), abs(y).max()) < _GREATEST):
        return None

    def nodes(x: Array, y: Array, gain: Array | float) -> float:
        return float(np.prod(gain * np.ptp(x, axis=0) * np.ptp(y, axis=0) / 4 + _MARGIN))

    gain = 1.0 if scores.is_gaussian else scores.gain[0]
    options = [np.linalg.svd(z - z.mean(axis=0), full_matrices=False)[2].T for z in (x, y)]
    sizes = [nodes(x @ axes, y @ axes, gain) if axes.shape[1] == d else np.inf for axes in options]
    shrinkage = nodes(queries[:, :d], keys[:, :d], scores.gain) / min(sizes)
    if not shrinkage >= (_GAIN if is_crowded and d > 2 else _DECISIVE_GAIN):
        return None

    frame = plain._replace(matrix=plain.matrix @ options[np.argmin(sizes)])
    if scores.is_gaussian:
        size = 4 * scores.gain @ cell.box[HALF, :d] ** 2
    else:
        size = gain * d * abs(cell.queries[:, :d]).max() * abs(cell.keys[:d]).max()
    if _ROUNDING * size <= TAIL_SHARE * tail:
        return Rotation(frame, tail - _ROUNDING * size)
    # The rounding must then be within float64's own, which for a Gaussian goes with the distance.
    if scores.is_gaussian:
        squares = (plain.coordinates(queries, cell.keys.T)[1] ** 2).sum(axis=1)
        is_within = 4 * size <= squares.min()
    else:
        terms = gain * abs(x).max(axis=0) @ abs(y).max(axis=0)
        is_within = size < min(_NORMS_OVER_TERMS * terms, _GREATEST)
        is_within &= abs(cell.keys[:d]).max() < _GREATEST
    return Rotation(frame, tail) if is_within and shrinkage >= _DECISIVE_GAIN else None


def solve(
    cell: Cell,
    frame: Frame,
    context: TreeContext,
    descend: Callable[[TreeContext, Array, Array], None],
) -> None:
    """Write the results of the cell's queries. `descend` does so for any queries and keys."""
    scores, (output, _, cotangents) = context.scores, context.results
    d, queries, keys = len(scores.gain), cell.queries, cell.keys.copy()
    queries[:, :d], keys.T[:, :d] = frame.coordinates(queries, keys.T)
    scores = scores._replace(gain=np.ones(d)) if scores.is_gaussian else scores
    descend(context._replace(frame=frame, scores=scores), queries, keys)
    if not context.has_cotangents:
        return
    # The means of k and of t·k go back to the cell's own frame.
    ids, dv, own = queries[:, -1].astype(np.intp), cotangents.shape[1], context.frame
    back, shift = (
        np.linalg.solve(frame.matrix, own.matrix),
        (frame.origin - own.origin) @ own.matrix,
    )
    means, k_mean, tk_mean = np.split(output[ids], [dv, dv + d], axis=1)
    t_mean = (cotangents[ids] * means).sum(axis=1, keepdims=True)
    with serial_blas_for(k_mean.size):
        output[ids, dv:] = np.hstack([k_mean @ back + shift, tk_mean @ back + t_mean * shift])
