"""Choosing how each query's gradients are found, and adding them up."""

from typing import Any, cast

import numpy as np

from ..._core.arrays import namespace, to_device, to_host
from ..._core.backend import Execution
from ..._core.problems import Array
from ..._cpu.softmax.backward import add_gradients
from .._problem import CompactCell, GradientRequest, SoftmaxGradients, SoftmaxProblem
from .._validation import Sanitized, extremes, zero_non_finite_rows
from . import two_pass


@np.errstate(all="ignore")
def gradients(sanitized: Sanitized, request: GradientRequest, how: Execution) -> SoftmaxGradients:
    """The gradients of each batch entry.

    An invalid query gets NaN and affects no key. A cotangent that isn't finite affects them all.
    """
    problem, invalid_rows = sanitized.inputs.problem().expanded(), sanitized.invalid_rows()
    cotangents = [request.d_output, request.d_lse[..., None]]
    if invalid_rows is not None:
        cotangents = [np.where(invalid_rows[..., None], 0, x) for x in cotangents]
    (d_output, bad_d_output, _), (d_lse, bad_d_lse, _) = map(
        zero_non_finite_rows, cotangents, extremes(*cotangents)
    )
    request = request._replace(d_output=d_output, d_lse=d_lse[..., 0])
    found = _finite_gradients(problem, request, sanitized.inputs.method, how)

    if invalid_rows is not None:
        found.q[invalid_rows] = np.nan
    for is_bad in bad_d_output, bad_d_lse:
        if is_bad is not None:
            found.q[is_bad] = np.nan
            for total in found.k, found.v, found.bias, found.weights, found.spread, found.trace:
                total[is_bad.any(axis=1)] = np.nan
    if (invalid_entries := sanitized.invalid_entries()) is not None:
        for gradient in found:
            gradient[invalid_entries] = np.nan
    return found


def _finite_gradients(
    problem: SoftmaxProblem, request: GradientRequest, method: str, how: Execution
) -> SoftmaxGradients:
    if not (request.d_lse.size and problem.bias.size):
        return SoftmaxGradients.zeros(problem, namespace(problem.q))
    found, is_deferred = two_pass.moderate_rows(problem, request, method, how)
    if is_deferred is None:
        return found
    is_deferred = to_host(is_deferred)
    for number in np.flatnonzero(is_deferred.any(axis=1)).tolist():
        entry, index = problem.with_entry(*map(to_host, problem.entry(number))), np.s_[number, None]
        d_output, d_lse = to_host(request.d_output[index]), to_host(request.d_lse[index])
        own = request._replace(d_output=d_output, d_lse=d_lse)
        rest = _by_cells(entry, own, np.flatnonzero(is_deferred[number]), method, how)
        for total, part in zip(found, rest, strict=True):
            total[number : number + 1] += to_device(part, namespace(total))
    return found


def _by_cells(
    problem: SoftmaxProblem, request: GradientRequest, rows: Array, method: str, how: Execution
) -> SoftmaxGradients:
    """The gradients from these queries of a batch of one. All arrays are on the host."""
    found = SoftmaxGradients.zeros(problem, np)
    cells = how.backend.add_pairwise_gradients(problem, request, rows, True, found, how)
    method = "halfspace" if method == "prefix" else method
    deferred = [_add_cell(problem, request, cell, found, method, how) for cell in cells]
    if len(rows := np.concatenate([rows[:0], *deferred])):
        how.backend.add_pairwise_gradients(problem, request, rows, False, found, how)
    return found


def _add_cell(
    problem: SoftmaxProblem,
    request: GradientRequest,
    cell: CompactCell,
    found: SoftmaxGradients,
    method: str,
    how: Execution,
) -> Array:
    """Add a cell's gradients by two passes, and return the queries that those defer."""
    queries, keys, origin = cell
    rows: Any = slice(None)
    columns, diagonal, size = rows, len(keys), 0
    if problem.skips_own or problem.is_causal:
        # The mask goes by position, so both sides are padded to the union of their positions.
        positions = queries + (problem.diagonal if problem.is_causal else 0)
        union = np.union1d(positions, keys)
        rows, columns, size = union.searchsorted(positions), union.searchsorted(keys), len(union)
        diagonal = 0 if problem.is_causal else size

    def gathered(x: Array, ids: Array, positions: Any, padding: Array | float) -> Array:
        x = x.take(ids, axis=1)
        if size:
            x, own = np.full((1, size, *x.shape[2:]), padding, float), x
            x[:, positions] = own
        return cast(Array, to_device(x, how.backend.xp))

    problem = problem._replace(
        q=gathered(problem.q, queries, rows, problem.q[0, queries[0]]),
        k=gathered(problem.k, keys, columns, origin),
        v=gathered(problem.v, keys, columns, 0),
        bias=gathered(problem.bias, keys, columns, -np.inf),
        diagonal=diagonal,
    )
    request = request._replace(
        d_output=gathered(request.d_output, queries, rows, 0),
        d_lse=gathered(request.d_lse, queries, rows, 0),
    )
    origin = to_device(origin, how.backend.xp)
    padded, is_deferred = two_pass.about_origin(problem, request, origin, method, how)
    q, lse, *of_keys, spread, trace = map(to_host, padded)
    part = q[:, rows], lse[:, rows], *(x[:, columns] for x in of_keys), spread, trace
    add_gradients(found, SoftmaxGradients(*part), queries, keys)
    if is_deferred is None:
        return queries[:0]
    return cast(Array, queries[to_host(is_deferred)[0, rows]])
