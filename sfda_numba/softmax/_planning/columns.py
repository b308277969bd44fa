"""`GradientMoments` as the means of ordinary value columns.

After a change of basis the kernels no longer see the keys as they were given, so they can't form
those means themselves.
"""

from collections.abc import Callable

import numpy as np

from ..._core.arrays import namespace
from ..._core.problems import Array
from .._budget import Budget
from .costs import Costs

# Columns in one call: enough to share its pruning, and few enough to keep its arrays small.
_COLUMNS = 64


def beats_pairs(n: int, d: int, m: int, dv: int, budget: Budget, costs: Costs) -> bool:
    by_columns = (n + m) * (d + 1) * (dv + 1) * costs.column
    return by_columns < n * m * costs.pair_seconds(d, dv + 2 * d, budget)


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
