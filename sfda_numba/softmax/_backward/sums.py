"""The two sums that give the gradient moments.

With p the probabilities, g and l the cotangents of the output o and of `lse`, and δ = g·o − l, the
gradient of a score is p_ij (g_i·v_j − δ_i). The first pass sums that over the keys: it is the sum
itself, with gradient moments for the cotangents g. The second sums it over the queries: it is the
transposed sum, with gradient moments for the cotangents (v, −1). There, a query whose cotangents
have the size s becomes a key with the values (g, δ)/s and the bias log s − lse, so its weight is in
proportion to what it can add to a gradient.

A density has no values, so its moments are few enough to be the values of two ordinary sums.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from ..._core.arrays import is_on_gpu, namespace
from ..._core.backend import Execution
from ..._core.blas import serial_blas_for
from ..._core.problems import Array
from .._budget import USUAL_TAIL_REACH, eps_at_reach
from .._forward import solve
from .._planning.costs import channels_for
from .._planning.splines import AXES
from .._problem import KERNEL, GradientMoments, GradientRequest, Results, SoftmaxProblem
from .._validation import Sizes, either, extremes, greatest_size, size_of
from .blocks import by_rows
from .scores import Moments, ScoreFormulas

# Cotangents within this factor of the greatest get equal weights in the transposed sum, since the
# convolution is fastest for even weights. That sum's error is magnified by up to this factor.
_EQUAL_WEIGHT_RANGE = 16
# Cotangents this far below the greatest count as zero.
_NEGLIGIBLE = 2.0**-1000
# A query is isolated if its weight in the transposed sum is this many times that sum's mean. They
# are deferred if they are at most this share of at least this many queries.
_ISOLATED, _ISOLATED_SHARE, _FEWEST_QUERIES = 4, 1 / 64, 2**12

#: The moments, and any queries (batch, n) that they leave out.
PartialMoments: TypeAlias = tuple[Moments, Array | None]


def times_exp(x: Array, exponent: Array | float) -> Array:
    """``x * exp(exponent)``, which overflows only if the product does."""
    product: Array = np.copysign(np.exp(exponent + np.log(abs(x))), x)
    return product


class Sums(NamedTuple):
    """A problem about its origin, and what both passes over it share."""

    problem: SoftmaxProblem
    request: GradientRequest
    score: ScoreFormulas
    sizes: Sizes
    #: As in `GradientMoments`.
    reach: float
    #: (batch, 1): what has been subtracted from the bias.
    max_bias: Array
    #: Whether isolated queries may be deferred. Those of a cell would all be summed by pairs.
    may_isolate: bool
    method: str
    how: Execution

    def with_values(self) -> PartialMoments:
        """The moments of any problem."""
        problem, request, workers = self.problem, self.request, self.how.workers
        (_, _, _, d, dv), found = problem.shape, Moments.zeros(problem)
        g, d_lse, row_sizes, unit, imbalance = _normalized(request, self.sizes.v or 1.0, workers)
        # Moments also tell the budget of a long reach, and `coarse_rows` of the mean of the keys.
        if request.wants("q") or problem.score.is_gaussian or self.reach > USUAL_TAIL_REACH:
            problem = problem._replace(gradient_moments=GradientMoments(g, self.reach))
        means, lse = solve(problem, self.method, True, self.how)
        is_transposed = request.wants("k", "v", "bias", "weights", *KERNEL)
        mean_key = means[..., dv : dv + d]
        row_sizes, bias, is_deferred = self._shares(row_sizes, lse, mean_key, is_transposed)

        def of_queries(means: Array, g: Array, d_lse: Array, sizes: Array) -> list[Array]:
            output, mean_key, weighted_key = np.split(means, [dv, dv + d], axis=-1)
            delta, sizes = (_dot(g, output) - d_lse)[..., None], sizes * unit
            of_keys = (weighted_key - delta * mean_key) * sizes[..., None]
            return [d_lse * sizes, of_keys, np.concatenate([g, delta], axis=-1)]

        d_lse, of_keys, values = by_rows(of_queries, [means, g, d_lse, row_sizes], workers)
        found = found._replace(lse=d_lse, of_keys=of_keys if of_keys.size else found.of_keys)
        if is_transposed:
            found = self._over_queries(found, values, bias, unit, self.reach * imbalance)
        return found, is_deferred

    def _over_queries(
        self, found: Moments, values: Array, bias: Array, unit: float, reach: float
    ) -> Moments:
        problem, (batch, _, m, d, dv) = self.problem, self.problem.shape
        if self.request.wanted <= {"q", "v"} and reach <= USUAL_TAIL_REACH:  # these need no δ
            means, lse = self._transposed(problem, values[..., :dv], bias, None)
            return found._replace(v=self._shared(means, unit * np.exp(lse + problem.bias)))
        cotangents, moments = namespace(bias).empty((batch, m, dv + 1)), None
        cotangents[..., :dv], cotangents[..., dv] = problem.v, -1
        if self.request.wants("k", *KERNEL) or reach > USUAL_TAIL_REACH:
            # The convolution's certificate and a causal sum's parts need the true totals.
            needs_totals = problem.score.is_gaussian or problem.is_causal
            moments = GradientMoments(cotangents, reach, needs_totals)
        means, lse = self._transposed(problem, values, bias, moments)

        def of_keys(means: Array, lse: Array, bias: Array, cotangents: Array) -> list[Array]:
            total, shares = _dot(cotangents, means[..., : dv + 1]), unit * np.exp(lse + bias)
            of_queries, d_v = means[..., dv + 1 + d :], means[..., :dv]
            return [total, *(self._shared(x, shares) for x in (total, of_queries, d_v))]

        arrays = [means, lse, problem.bias, cotangents]
        total, d_bias, of_queries, d_v = by_rows(of_keys, arrays, self.how.workers)
        found = found._replace(bias=d_bias, of_queries=of_queries if moments else found.of_queries)
        return self._with_weights(found._replace(v=d_v), total * unit, lse)

    def of_density(self) -> PartialMoments:
        """The moments of a Gaussian sum with no values. Those of the scores are then l_i p_ij."""
        problem, request, found = self.problem, self.request, Moments.zeros(self.problem)
        q, k, d = problem.q, problem.k, problem.q.shape[2]
        if not (is_kept := problem.bias > -np.inf).all():
            k = np.where(is_kept[..., None], k, 0)
        is_transposed = request.wants("k", "bias", "weights")
        squares = self._squares(k, is_transposed)
        cancels = squares is None and request.wants(*KERNEL)
        is_transposed |= cancels

        def tightened(bias: Array) -> SoftmaxProblem:
            """Unless the kernel's gradient cancels, only distant keys magnify their errors."""
            if cancels:
                return problem
            reach, top = max(self.sizes.q, self.sizes.k), bias.max()
            rise = float(top - np.where(bias > -np.inf, bias, top).min())
            distance = math.sqrt(2 * rise) if 2 * rise < reach**2 else reach
            return problem._replace(eps=eps_at_reach(self.score.eps, reach, distance))

        values = k if squares is None else np.concatenate([k, squares], axis=-1)
        first = tightened(problem.bias)._replace(v=values)
        means, lse = solve(first, self.method, True, self.how)
        d_lse = request.d_lse.astype(float)
        unit = greatest_size(d_lse) or 1.0
        sizes, bias, is_deferred = self._shares(
            abs(d_lse) / unit, lse, means[..., :d], is_transposed
        )
        d_lse *= sizes > 0
        found = found._replace(lse=d_lse, of_keys=d_lse[..., None] * means[..., :d])
        if squares is not None:
            found = found._replace(spread=self._spread(found, means[0, :, d:]))
        if not is_transposed:
            return found, is_deferred

        ((least, most),) = extremes(d_lse)
        if is_mixed := least < 0 < most:
            signs = np.sign(d_lse)[..., None]
            q = np.concatenate([q * signs, signs], axis=-1)
        means, lse = self._transposed(tightened(bias), q, bias, None)
        unit = -unit if least < 0 and not is_mixed else unit
        total = means[..., d] if is_mixed else np.ones_like(lse)
        shares = unit * np.exp(lse + problem.bias)
        d_bias, of_queries = (self._shared(x, shares) for x in (total, means[..., :d]))
        found = found._replace(bias=d_bias, of_queries=of_queries)
        return self._with_weights(found, total * unit, lse), is_deferred

    def _squares(self, k: Array, is_transposed: bool) -> Array | None:
        """The products of coordinates whose means give the kernel's gradient, if that is cheapest.

        They cost nothing if they fit in the padding, and otherwise have to spare the second pass.
        """
        d, wants = k.shape[2], self.request.wants
        count = d * d if wants("spread") else d if wants("diagonal") else 1
        is_free = channels_for(d + count) == channels_for(d)
        if not wants(*KERNEL) or not (is_free or (count <= 3 * d and not is_transposed)):
            return None
        z: Array = k * self.score.units
        if wants("spread"):
            return (z[..., None] * z[..., None, :]).reshape(1, -1, count)
        return z * z if wants("diagonal") else _dot(z, z)[..., None]

    def _spread(self, found: Moments, mean_squares: Array) -> Array:
        """The sum of l_i p_ij z zᵀ, from the means of the `_squares`. Only their part is right."""
        (q,), (d_lse,), (of_keys,) = self.problem.q, found.lse, found.of_keys
        d, units, xp = q.shape[1], self.score.units, namespace(q)
        with serial_blas_for(mean_squares.size + q.size):
            squares = d_lse @ mean_squares
            cross = (q * units).T @ ((d_lse[:, None] * q - 2 * of_keys) * units)
        if self.request.wants("spread"):
            squares = squares.reshape(d, d)
        else:
            squares = xp.eye(d) * (squares if self.request.wants("diagonal") else squares / d)
        spread: Array = squares + (cross + cross.T) / 2
        return spread[None]

    def _shares(
        self, sizes: Array, lse: Array, mean_key: Array, is_transposed: bool
    ) -> tuple[Array, Array, Array | None]:
        """The rows' sizes, or zero if they add nothing; their transposed bias; any deferred."""
        problem, contributes = self.problem, (lse > -np.inf) & (sizes >= _NEGLIGIBLE)
        if not contributes.all():
            lse, sizes = np.where(contributes, lse, 0), sizes * contributes
        bias = np.log(sizes) - lse
        is_deferred = self.score.coarse_rows(problem, self.sizes, lse, mean_key)
        if is_transposed and self.may_isolate and problem.score.is_gaussian:
            is_deferred = either(is_deferred, _isolated_rows(problem, sizes, bias))
        if is_deferred is not None:
            sizes, bias = sizes * ~is_deferred, np.where(is_deferred, -np.inf, bias)
        return sizes, bias, is_deferred

    def _transposed(
        self, problem: SoftmaxProblem, values: Array, bias: Array, moments: GradientMoments | None
    ) -> Results:
        """The sum over the queries, which have these values and this bias, for each key."""
        _, n, m, _, _ = problem.shape
        # Transposing makes a causal mask upper triangular, and reversing both sides undoes that.
        order = np.s_[:, :: -1 if problem.is_causal else 1]
        transposed = problem._replace(
            q=problem.k[order],
            k=problem.q[order],
            v=values[order],
            bias=namespace(bias).ascontiguousarray(bias[order]),
            diagonal=n - m + problem.diagonal,
            gradient_moments=moments and moments.select(order),
        )
        method = "halfspace" if self.method == "prefix" else self.method
        means, lse = solve(transposed, method, True, self.how)
        return means[order], lse[order]

    def _shared(self, means: Array, shares: Array) -> Array:
        """Each key's means times its share. A point of weight zero may hold anything."""
        shares = shares if means.ndim == shares.ndim else shares[..., None]
        sums: Array = means * shares
        return np.where(shares, sums, 0) if self.request.wants("weights") else sums

    def _with_weights(self, found: Moments, total: Array, lse: Array) -> Moments:
        if not self.request.wants("weights"):
            return found
        return found._replace(weights=times_exp(total, lse - self.max_bias))


def _dot(x: Array, y: Array) -> Array:
    product: Array = np.einsum("...c,...c->...", x, y)
    return product


def _isolated_rows(problem: SoftmaxProblem, sizes: Array, bias: Array) -> Array | None:
    """The few queries that are far from all the points, if they are better summed by pairs.

    Each would be a peak of the transposed sum, and the convolution's error is a share of the
    highest peak, so that one could cost all the keys their certificates. The GPU would wait longer
    for the host than its tree takes.
    """
    if is_on_gpu(bias) or bias.size < _FEWEST_QUERIES or problem.q.shape[2] > AXES:
        return None
    is_isolated: Array = bias > np.log(_ISOLATED * sizes.sum() / np.exp(problem.bias).sum())
    return is_isolated if 0 < is_isolated.sum() <= _ISOLATED_SHARE * bias.size else None


def _normalized(
    request: GradientRequest, value_size: float, workers: int
) -> tuple[Array, Array, Array, float, float]:
    """Scale each row's cotangents, so that their products with values fit single precision.

    It returns both cotangents; each row's size, in a unit that is a power of two; that unit; and
    the factor by which the cotangents of `lse` outweigh the output's, which alone reach the values.
    """
    g_size, lse_size = map(size_of, extremes(request.d_output, request.d_lse))
    largest = min(max(g_size * value_size, lse_size, 2.0**-1000), 2.0**1000)
    unit = 2.0 ** math.frexp(largest / _EQUAL_WEIGHT_RANGE)[1]

    def scaled(g: Array, d_lse: Array) -> list[Array]:
        g, d_lse = (np.divide(x, unit, dtype=float) for x in (g, d_lse))
        sizes = np.minimum(abs(d_lse) + np.einsum("...c->...", abs(g)) * value_size, 1)
        divisors = np.maximum(sizes, _NEGLIGIBLE)
        return [g / divisors[..., None], d_lse / divisors, sizes]

    g, d_lse, sizes = by_rows(scaled, [request.d_output, request.d_lse], workers)
    imbalance = min(largest / g_size / value_size, 1e100) if g_size else 1
    return namespace(g).ascontiguousarray(g), d_lse, sizes, unit, imbalance
