"""A batch of softmax sums in the form that the kernels take."""

from typing import NamedTuple

import cupy
import numpy as np

from ..._core.arrays import to_host
from ..._core.problems import Array, AttentionProblem, GaussianProblem
from ..._core.progress import Advance
from ..._cuda.softmax.cells import Scores
from ..._cuda.softmax.rows import Points, Results
from ...softmax._budget import Budget
from ...softmax._planning.cells import Planner
from ...softmax._planning.costs import CHANNELS
from ..arrays import to_device
from . import costs
from .lists import Lists


class Sum(NamedTuple):
    """What all the cells share. The batch's queries lie end to end, as do its sets of keys."""

    points: Points
    scores: Scores
    #: That of the scores, on the host.
    gain: Array
    budget: Budget
    planner: Planner
    results: Results
    #: Reports so many finished queries.
    advance: Advance

    @property
    def is_probed(self) -> bool:
        return len(self.points.probes) > 0

    def afresh(self) -> "Sum":
        """With results of its own."""
        return self._replace(results=_no_results(*self.results.output.shape))

    def unmasked(self, starts: Array, counts: Array) -> Lists:
        """The keys in these ranges, less the masked ones."""
        rows = cupy.flatnonzero(self.points.keys[:, -1] > -np.inf)
        if len(rows) < len(self.points.keys):
            bounds = cupy.searchsorted(rows, to_device(np.concatenate([starts, starts + counts])))
            starts, stops = to_host(bounds).reshape(2, -1)
            counts = stops - starts
        return Lists(rows, starts, counts)


class Packed(NamedTuple):
    total: Sum
    #: Each batch entry's set of keys.
    sets: Array
    #: (batch, 1, dv): the power of two that each column of values was divided by.
    units: Array

    def unpack(self, results: Results) -> tuple[Array, Array]:
        """The outputs (batch, n, ·) and `lse` (batch, n)."""
        (batch, _, dv), (rows, columns) = self.units.shape, results.output.shape
        output = results.output.reshape(batch, rows // batch, columns)
        output[..., :dv] *= self.units
        return output, results.lse.reshape(batch, -1)

    def insert(self, results: Results, rows: slice, output: Array, lse: Array) -> None:
        """Write some rows of every entry, given in the form that `unpack` returns."""
        (batch, _, dv), (count, columns) = self.units.shape, results.output.shape
        output[..., :dv] /= self.units
        results.output.reshape(batch, count // batch, columns)[:, rows] = output
        results.lse.reshape(batch, -1)[:, rows] = lse


def of_attention(problem: AttentionProblem, budget: Budget, advance: Advance) -> Packed:
    """The scale goes into the queries. Entries share their keys if they share values and bias."""
    distinct, sets = np.unique(problem.which[:, 1:], axis=0, return_inverse=True)
    queries = _rows(chosen(problem.q, problem.which[:, 0]), 1)
    queries[..., :-1] *= problem.scale
    k, v, bias = map(chosen, problem[1:4], distinct.T)
    scores = Scores(np.ones(k.shape[2]), is_gaussian=False, skips_own=False)
    probes = problem.probes.vectors if problem.probes else None
    return _pack(queries, (k, v, bias), sets.reshape(-1), probes, scores, budget, advance)


def of_gaussian(problem: GaussianProblem, budget: Budget, advance: Advance) -> Packed:
    scores = Scores(problem.gain, is_gaussian=True, skips_own=bool(problem.leave_one_out))
    probes = problem.probes.vectors[None] if problem.probes else None
    keys = problem.points[None], problem.values[None], problem.bias[None]
    queries = _rows(problem.queries[None], 1)
    return _pack(queries, keys, np.zeros(1, int), probes, scores, budget, advance)


def _pack(
    queries: Array,
    given: tuple[Array, Array, Array],
    sets: Array,
    probes: Array | None,
    scores: Scores,
    budget: Budget,
    advance: Advance,
) -> Packed:
    k, v, bias = given
    d, dv, is_kept = k.shape[2], v.shape[2], bias > -np.inf
    keys = _rows(k, bias)
    cupy.copyto(keys[..., :d], 0, where=~is_kept[..., None])
    values, units = _scaled_values(v, is_kept)
    units = chosen(units, sets)
    probes = cupy.empty((0, 0, dv)) if probes is None else cupy.ascontiguousarray(probes * units)
    points = Points(*map(_end_to_end, (queries, keys, values, probes)))

    is_probed = len(probes) > 0
    columns, error = dv + 2 * d * is_probed, budget.spline_error(scores.skips_own, is_probed)
    pair_seconds = costs.COSTS.pair_seconds(d, columns, budget)
    planner = Planner(d, values.shape[2], error, pair_seconds, costs.COSTS)
    on_device = scores._replace(gain=to_device(scores.gain))
    results = _no_results(len(points.queries), columns)
    return Packed(
        Sum(points, on_device, scores.gain, budget, planner, results, advance), sets, units
    )


def chosen(matrices: Array, which: Array) -> Array:
    if np.array_equal(which, np.arange(len(matrices))):
        return matrices
    return matrices[to_device(which)]


def _end_to_end(matrices: Array) -> Array:
    return matrices.reshape(matrices.shape[0] * matrices.shape[1], matrices.shape[2])


def _rows(coordinates: Array, last: Array | float) -> Array:
    """In float64, with one more column."""
    rows = cupy.empty((*coordinates.shape[:2], coordinates.shape[2] + 1))
    rows[..., :-1], rows[..., -1] = coordinates, last
    return rows


def _scaled_values(v: Array, is_kept: Array) -> tuple[Array, Array]:
    """`Points.values` for each set, with each column brought near 1, and their units."""
    sets, m, dv = v.shape
    values = cupy.zeros((sets, m, (dv // CHANNELS + 1) * CHANNELS))
    values[..., :dv], values[..., dv] = v, 1
    cupy.copyto(values, 0, where=~is_kept[..., None])
    lists = Lists.end_to_end(cupy.arange(sets * m), np.full(sets, m))
    sizes = lists.extents(_end_to_end(values)[:, :dv]).max(axis=1, keepdims=True)
    units = cupy.ldexp(cupy.ones_like(sizes), cupy.frexp(sizes)[1].clip(-1020, 1020))
    values[..., :dv] /= units
    return values, units


def _no_results(n: int, columns: int) -> Results:
    """Those of queries that have no key."""
    return Results(cupy.zeros((n, columns)), cupy.full(n, -np.inf))
