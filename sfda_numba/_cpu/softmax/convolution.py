"""The Gauss transform by one convolution on a grid, for the rows where that is provably enough."""

import math

import numpy as np

from ..._core.problems import Array
from ...softmax._planning.basis import sample
from ...softmax._planning.convolution import is_worth_planning, plan
from ...softmax._planning.costs import CHANNELS
from ...softmax._planning.splines import AXES
from ..runtime.fork_join import ForkJoinPool, pieces
from ..runtime.jit import kernel
from ..runtime.scratch import aligned, padded
from ..simd import View, fma, lanes, span, spans, zeros
from . import boxes, cells, grids
from .boxes import Scores
from .context import TreeContext
from .results import Results, prefetch_row, write_means
from .splines import Lattice

# Columns of the grid that are convolved together.
_STRIP = 32
# Below the first of these couplings, one cell's grids serve a sphere better than a convolution.
# Above the second, no grid would fit, and the terms that cancel in a score could round it.
_LEAST_COUPLING, _GREATEST_COUPLING = 120, 10_000


def solve(context: TreeContext, queries: Array, keys: Array) -> Array:
    """Write the results that one grid gives within budget, and return the other queries."""
    gain, channels, pool = context.scores.gain, context.values.shape[1], context.pool
    (n, m), d = (len(queries), keys.shape[1]), len(gain)
    if not is_worth_planning(n, m, context.planner):
        return queries
    box = cells.enclose(queries, keys, d)
    centres = box[[boxes.CENTRE, boxes.KEY_CENTRE], :d]
    halves = box[[boxes.HALF, boxes.KEY_HALF], :d]
    limits = np.array([(centres - halves).min(axis=0), (centres + halves).max(axis=0)])
    budget, points = context.budget, (queries[:, :d], keys[:d].T)
    chosen = plan(limits, gain, n, m, context.has_cotangents, budget, context.planner, points)
    if chosen is None:
        return queries

    nodes = grids.lattice(chosen.order, chosen.centre, chosen.half, chosen.intervals)
    top, flat = float(keys[d].max()), Scores(np.zeros(d), is_gaussian=False, skips_own=False)
    grid, _ = pool.together(
        lambda: grids.spread(keys, context.values, box, top, flat, nodes, pool),
        lambda: grids.sort_queries(queries, nodes, channels),
    )
    convolve_axes(grid, nodes, chosen.taps, pool)

    least = chosen.least_density(float(grid[:, context.results.cotangents.shape[1]].max()))
    units = nodes.density / gain

    def write(own: Array, totals: Array) -> Array:
        has_failed = np.empty(len(own), bool)
        _write_rows(
            own, totals, context.values, context.own, units, top, least, context.results, has_failed
        )
        pool.advance(len(own) - has_failed.sum())
        return np.asarray(own[has_failed])

    failed = grids.interpolate(queries, grid, nodes, context.has_cotangents, write, pool)
    left = np.concatenate(failed)
    if context.plan:
        context.plan.add_cell("convolution", n - len(left))
    return left


def solve_on_spheres(context: TreeContext, queries: Array, keys: Array) -> Array:
    """`solve` for attention, if its queries have about one norm, and so have its keys.

    With q = λx, a score is ``λ (|x|² + |k|² − |x − k|²) / 2``: a Gaussian one, with even weights.
    The tree would spread each key anew for every cell near it. `queries` are in order of id.
    """
    scores, d = context.scores, len(context.scores.gain)
    if not 2 < d <= AXES or scores.diagonal < np.inf:
        return queries
    q_norms, k_norms = (np.linalg.norm(sample(x[:, :d], 64), axis=1) for x in (queries, keys.T))
    with np.errstate(all="ignore"):
        ratio, size = (
            q_norms.mean() / k_norms.mean(),
            scores.gain[0] * q_norms.mean() * k_norms.mean(),
        )
        spreads = [
            size**0.5 * np.ptp(q_norms) / q_norms.mean(),
            size * np.ptp(k_norms) / k_norms.mean(),
        ]
    if not (_LEAST_COUPLING < d * size < _GREATEST_COUPLING and np.max(spreads) < 1):
        return queries

    gain, centres, points = scores.gain * ratio, queries.copy(), keys.copy()
    centres[:, :d] /= ratio
    with np.errstate(over="ignore", invalid="ignore"):
        points[d] += gain[0] / 2 * np.einsum("ij,ij->j", keys[:d], keys[:d])
        row_terms = gain[0] / 2 * np.einsum("ij,ij->i", centres[:, :d], centres[:, :d])
    if not max(points[d].max(), row_terms.max()) < _GREATEST_COUPLING:
        return queries
    gaussian = context._replace(scores=scores._replace(gain=gain, is_gaussian=True))
    if (dv := context.results.cotangents.shape[1]) == context.values.shape[1]:
        # The certificate needs the totals, for which these values had no room.
        values = np.zeros((len(context.values), dv + CHANNELS))
        values[:, :dv], values[:, dv] = context.values, 1
        planner = context.planner._replace(channels=dv + CHANNELS)
        gaussian = gaussian._replace(values=values, planner=planner)
    is_left = np.zeros(len(queries), bool)
    is_left[solve(gaussian, centres, points)[:, -1].astype(np.intp)] = True
    if len(lse := context.results.lse):
        lse[~is_left] += row_terms[~is_left]
    return np.asarray(queries[is_left])


def convolve_axes(grid: Array, nodes: Lattice, taps: Array, pool: ForkJoinPool) -> None:
    """In place. The grid's last axis, of channels or of nodes, is a multiple of `CHANNELS` long."""

    def convolve(lines: Array) -> None:
        length = (lines.shape[1] + len(taps)) * min(_STRIP, lines.shape[2]) + 128
        _convolve(lines, taps, aligned(np.float64, 2, padded(length, _STRIP)))

    sizes = grids.shape(nodes)
    for axis, size in enumerate(sizes):
        lines = grid.reshape(math.prod(sizes[:axis]), size, -1)
        parts = [lines[some] for some in pieces(len(lines), 2**19 // lines[0].size)]
        if axis == 0:
            strips = pieces(-(-lines.shape[2] // _STRIP), 2**19 // (size * _STRIP))
            parts = [lines[:, :, _STRIP * some.start : _STRIP * some.stop] for some in strips]
        pool.map(convolve, parts)


@kernel(key=lambda *_: None)
def _convolve(lines: View, taps: View, work: View) -> None:
    """Convolve along the middle axis, in place. `work` starts as zeros."""
    count, size, inner = lines.shape
    width = min(_STRIP, inner)
    source, target, margin = work[0], work[1], taps.shape[0] // 2 * width
    for outer in range(count):
        for left in range(0, inner, width):
            # The strip's rows are laid end to end, so that any width fills the vectors.
            strip = lines[outer, :, left : left + width]
            if width == 1:
                for i in range(size):
                    source[margin + i] = strip[i, 0]
            else:
                for i in range(size):
                    for c in spans(strip.shape[1], CHANNELS):
                        source[span(margin + i * width + c.start, c)] = strip[i, c]
            for c in spans(size * width, lanes(work, 8)):
                total = zeros(work, c)
                for tap in range(taps.shape[0]):
                    total = fma(taps[tap], source[span(c.start + tap * width, c)], total)
                target[c] = total
            if width == 1:
                for i in range(size):
                    strip[i, 0] = target[i]
            else:
                for i in range(size):
                    for c in spans(strip.shape[1], CHANNELS):
                        strip[i, c] = target[span(i * width + c.start, c)]


@kernel(key=lambda *_: None)
def _write_rows(
    queries: View,
    totals: View,
    values: View,
    own: View,
    units: View,
    top: float,
    least: float,
    results: Results,
    has_failed: View,
) -> None:
    """Finish the rows whose density, without any key that they skip, is at least `least`."""
    dv = results.cotangents.shape[1]
    for i in range(queries.shape[0]):
        prefetch_row(results, queries, i)
        row, sums = int(queries[i, queries.shape[1] - 1]), totals[i]
        if own.shape[0]:
            weight = math.exp(own[row, 0] - top)
            for read in range(sums.shape[0]):
                offset = (own[row, read] - queries[i, read - 1]) / units[read - 1] if read else 1.0
                for c in spans(sums.shape[1], CHANNELS):
                    sums[read, c] -= weight * offset * values[row, c]
        has_failed[i] = sums[0, dv] < least
        if not has_failed[i]:
            write_means(sums, row, queries[i], units, results)
            if results.lse.shape[0]:
                results.lse[row] = top + math.log(sums[0, dv])
