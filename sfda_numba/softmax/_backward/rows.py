"""The backward pass of a softmax sum, for attention and the Gaussian functions on any backend.

Two more sums give the gradients wherever scores are moderate about one origin; see `two_pass`. The
other rows are cut into cells on the host. A compact cell gets two sums about an origin of its own,
and the rest are summed pair by pair, each row about its best key.
"""

from typing import Any, cast

import numpy as np

from ..._core.arrays import namespace, to_device, to_host
from ..._core.backend import Execution
from ..._core.problems import Array, BackwardProblem, SoftmaxGradients
from ..._cpu.softmax import add_gradients
from .._checks import extremes, without_faults
from . import two_pass


@np.errstate(all="ignore")
def gradients(
    problem: BackwardProblem, bad_queries: Array | None, method: str, how: Execution
) -> SoftmaxGradients:
    """A bad query gets NaN and touches no key. A cotangent that isn't finite touches them all."""
    cotangents = [problem.d_output, problem.d_lse[..., None]]
    if bad_queries is not None:
        cotangents = [np.where(bad_queries[..., None], 0, x) for x in cotangents]
    (g, bad_g, _), (d_lse, bad_lse, _) = map(without_faults, cotangents, extremes(*cotangents))
    problem = problem._replace(d_output=g, d_lse=d_lse[..., 0])

    if problem.d_lse.size and problem.bias.size:
        found, is_left = two_pass.within_reach(problem, method, how)
    else:
        found, is_left = SoftmaxGradients.zeros(problem, namespace(problem.q)), None
    if is_left is not None:
        is_left = to_host(is_left)
        for entry in np.flatnonzero(is_left.any(axis=1)).tolist():
            arrays = (to_host(x[entry : entry + 1]) for x in problem[:6])
            alone = problem._replace(**dict(zip(problem._fields, arrays, strict=False)))
            rest = _by_cells(alone, np.flatnonzero(is_left[entry]), method, how)
            for whole, part in zip(found, rest, strict=True):
                whole[entry : entry + 1] += to_device(part, namespace(whole))

    for is_bad in bad_g, bad_lse:
        if is_bad is not None:
            found.q[is_bad] = np.nan
            for of_keys in found[2:]:
                of_keys[is_bad.any(axis=1)] = np.nan
    if bad_queries is not None:
        found.q[bad_queries] = np.nan
    return found


def _by_cells(
    problem: BackwardProblem, rows: Array, method: str, how: Execution
) -> SoftmaxGradients:
    """The gradients from these queries of a batch of one. Its arrays and these are on the host."""
    found = SoftmaxGradients.zeros(problem, np)
    cells = how.backend.add_pairwise_gradients(problem, rows, True, found, how)
    method = "halfspace" if method == "prefix" else method
    left = [_add_cell(problem, cell, found, method, how) for cell in cells]
    if len(rows := np.concatenate([rows[:0], *left])):
        how.backend.add_pairwise_gradients(problem, rows, False, found, how)
    return found


def _add_cell(
    problem: BackwardProblem,
    cell: tuple[Array, Array, Array],
    found: SoftmaxGradients,
    method: str,
    how: Execution,
) -> Array:
    """Add a cell's gradients by two sums, and return the queries that those leave."""
    queries, keys, origin = cell
    rows: Any = slice(None)
    columns, diagonal, size = rows, len(keys), 0
    if problem.skips_own or problem.is_causal:
        # Each query must face its own key, so both sides are padded to the union of their places.
        places = queries + (problem.diagonal if problem.is_causal else 0)
        union = np.union1d(places, keys)
        rows, columns, size = union.searchsorted(places), union.searchsorted(keys), len(union)
        diagonal = 0 if problem.is_causal else size

    def chosen(x: Array, ids: Array, places: Any, padding: Array | float) -> Array:
        x = x.take(ids, axis=1)
        if size:
            x, own = np.full((1, size, *x.shape[2:]), padding, float), x
            x[:, places] = own
        return cast(Array, to_device(x, how.backend.xp))

    local = problem._replace(
        q=chosen(problem.q, queries, rows, problem.q[0, queries[0]]),
        k=chosen(problem.k, keys, columns, origin),
        v=chosen(problem.v, keys, columns, 0),
        bias=chosen(problem.bias, keys, columns, -np.inf),
        d_output=chosen(problem.d_output, queries, rows, 0),
        d_lse=chosen(problem.d_lse, queries, rows, 0),
        diagonal=diagonal,
    )
    part, is_left = two_pass.about(local, to_device(origin, how.backend.xp), method, how)
    q, lse, *of_keys, spread, trace = map(to_host, part)
    own = q[:, rows], lse[:, rows], *(x[:, columns] for x in of_keys), spread, trace
    add_gradients(found, SoftmaxGradients(*own), queries, keys)
    return queries[:0] if is_left is None else cast(Array, queries[to_host(is_left)[0, rows]])
