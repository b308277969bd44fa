"""`GradientMoments` as the means of ordinary value columns.

After a change of basis the kernels no longer see the keys as they were given, so they can't form
those means themselves.
"""

from collections.abc import Callable

import numpy as np

from ..._core.arrays import namespace
from ..._core.problems import Array
from .._budget import Budget
from .._problem import SoftmaxProblem
from .cells import Planner
from .costs import CHANNELS, Costs

# Columns in one call: enough to share its pruning, and few enough to keep its arrays small.
_COLUMNS = 64
# Forming a column and taking it apart is this share of `Costs.column`. The rest is its stencils'.
_FORMING = 0.4
# Cells overlap, so a point is spread or read about this many times.
_VISITS = 1.5
# The dense backward kernel takes this many forward passes, given that it uses threads better.
_BACKWARD_PASSES = 2.2


def beats_pairs(n: int, d: int, m: int, dv: int, budget: Budget, costs: Costs) -> bool:
    by_columns = (n + m) * (d + 1) * (dv + 1) * costs.column
    return by_columns < n * m * costs.pair_seconds(d, dv + 2 * d, budget)


def beats_backward_kernel(problem: SoftmaxProblem, rank: int, budget: Budget, costs: Costs) -> bool:
    """Whether two sums of columns, at this rank, are faster than the dense method's gradients."""
    _, n, m, d, dv = problem.shape
    order, _ = Planner.of(problem._replace(q=problem.q[..., :rank]), budget, costs).steps[0]
    stencils = costs.point_seconds(order, rank, CHANNELS) - costs.point_seconds(order, rank, 0)
    column = _FORMING * costs.column + _VISITS * stencils / CHANNELS
    by_columns = (n + m) * (d + 1) * (2 * dv + 3) * column
    return by_columns < _BACKWARD_PASSES * n * m * costs.pair_seconds(d, dv, budget)


def gradient_moments(
    average: Callable[[Array], tuple[Array, Array]], k: Array, v: Array, cotangents: Array
) -> tuple[Array, Array]:
    """The output with its moments, and `lse`. `average` gives the means and `lse` of any values."""
    (m, d), (n, dv), xp = k.shape, cotangents.shape, namespace(k)
    output, lse = xp.empty((n, dv + 2 * d)), xp.empty(n)
    means, centres, tk_mean = np.split(output, [dv, dv + d], axis=1)
    values = np.column_stack([v, xp.ones(m)])
    calls = -(-d // max(_COLUMNS // (dv + 1) - 1, 1))
    for number in range(calls):
        axes = slice(d * number // calls, d * (number + 1) // calls)
        factors = np.column_stack([k[:, axes], xp.ones(m)])
        products, lse = average(np.einsum("ja,jc->jac", factors, values).reshape(m, -1))
        products = products.reshape(n, -1, dv + 1)
        if number == 0:
            means[:] = products[:, -1, :dv]
        centres[:, axes] = centre = products[:, :-1, dv]
        # Each call has errors of its own, so its covariances are taken about its own means.
        shift = means - products[:, -1, :dv]
        moments = products[:, :-1, :dv] + centre[:, :, None] * shift[:, None]
        tk_mean[:, axes] = np.einsum("iac,ic->ia", moments, cotangents)
    return output, lse
