"""The gradients of a softmax sum, from two more such sums.

With p the probabilities, g and l the cotangents of the output o and of `lse`, and δ = g·o − l, the
gradient of a score is p_ij (g_i·v_j − δ_i). Its sums over the keys are means of the sum itself,
with g as its probes. Its sums over the queries are means of the transposed sum, where the keys ask,
the queries have the bias −lse and the values (g, δ), and the probes are (v, −1).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._arrays import namespace
from .._problems import Array
from ._checks import extremes, size_of, without_faults


class Side(NamedTuple):
    """For each query or each key, sums over its scores' gradients."""

    #: (..., 1): of those alone.
    total: Array
    #: (..., d): of those times the coordinates of the other side.
    moment: Array


class Sums(NamedTuple):
    queries: Side
    #: These two are yet to be multiplied by `unit` and by each key's total probability.
    keys: Side
    values: Array
    #: (..., m, 1): the logarithm of that probability, less the key's bias.
    log_share: Array
    unit: float

    def shares(self, bias: Array) -> Array:
        """Those two factors. The rounding of a huge bias mustn't make them overflow."""
        most = math.log(self.queries.total.shape[-2] + 1)
        shares: Array = np.exp(np.minimum(self.log_share + bias[..., None], most))
        return self.unit * shares


#: Takes probes. The transposed one first takes values and a bias.
Solver = Callable[..., tuple[Array, Array]]


def _over_keys(
    solve: Solver, g: Array, d_lse: Array, is_dropped: Array | None
) -> tuple[Side, Array, Array]:
    """The queries' side, and the values and the bias of the transposed sum."""
    means, lse = solve(g)
    dv = g.shape[-1]
    output, centre, tilted = np.split(means, [dv, (dv + means.shape[-1]) // 2], axis=-1)
    is_live = lse > -np.inf if is_dropped is None else (lse > -np.inf) & ~is_dropped
    total = np.where(is_live, d_lse, 0)[..., None]
    delta = np.einsum("...c,...c->...", g, output)[..., None] - total
    values = np.concatenate([g, delta], axis=-1)
    return Side(total, tilted - delta * centre), values, np.where(is_live, -lse, -np.inf)


def both_sides(
    solve: Solver,
    solve_transposed: Solver,
    v: Array,
    g: Array,
    d_lse: Array,
    bad_queries: Array | None,
) -> Sums:
    """A bad query gets NaN and touches no key. A cotangent that isn't finite touches them all."""
    xp, (*ends, v_ends) = namespace(), extremes(g, d_lse, v)
    (g, bad_g, size), (d_lse, bad_l, lse_size) = map(without_faults, (g, d_lse[..., None]), ends)
    # With products of probes and values near 1, nothing leaves the range of single precision.
    exponent = math.frexp(max(size * size_of(v_ends), lse_size))[1]
    unit = 2.0 ** max(-1000, min(exponent, 1000))
    g, d_lse = (np.divide(x, unit, dtype=float, out=xp.empty(x.shape)) for x in (g, d_lse[..., 0]))
    queries, values, bias = _over_keys(solve, g, d_lse, bad_queries)

    dv = g.shape[-1]
    probes = xp.empty((*v.shape[:-1], dv + 1))
    probes[..., :dv], probes[..., dv] = v, -1
    means, lse = solve_transposed(values, bias, probes)
    d = queries.moment.shape[-1]
    total = np.einsum("...c,...c->...", probes, means[..., : dv + 1])[..., None]
    log_share = lse[..., None]

    queries = Side(queries.total * unit, queries.moment * unit)
    for is_bad in bad_g, bad_l:
        if is_bad is not None:
            queries.moment[is_bad] = np.nan
            is_bad = is_bad if bad_queries is None else is_bad & ~bad_queries
            log_share[is_bad.any(axis=-1)] = np.nan
    if bad_queries is not None:
        queries.moment[bad_queries] = np.nan
    return Sums(queries, Side(total, means[..., dv + 1 + d :]), means[..., :dv], log_share, unit)


def offset_of(points: Array, is_kept: Array) -> Array | None:
    """One kept point, on the axes where all lie far from zero. Subtracting it is exact."""
    if not points.size:
        return None
    first = np.take_along_axis(points, is_kept.argmax(axis=-1)[..., None, None], axis=-2)
    is_far = namespace().ones(first.shape, bool)
    for rows in slice(64), slice(None):  # a few points usually settle it
        gaps = abs(points[..., rows, :] - first.astype(float)) * is_kept[..., rows, None]
        is_far &= gaps.max(axis=-2, keepdims=True) < abs(first.astype(float)) / 4
        if not is_far.any():
            return None
    return np.where(is_far, first, 0)


def centred(points: Array, is_kept: Array) -> tuple[Array, Array | None]:
    """The points less their `offset_of`, and that."""
    offset = offset_of(points, is_kept)
    if offset is None:
        return points, None
    return points - offset.astype(points.dtype if points.dtype.kind == "f" else float), offset
