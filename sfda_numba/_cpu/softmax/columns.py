"""The means that probes ask for, as plain value columns.

After a change of basis the kernels no longer see the keys as they were given, so they can't form
those means themselves.
"""

from collections.abc import Callable

import numpy as np

from ..._budget import Budget
from ..._problems import Array
from ..team import pieces
from . import dense

# Columns in one call: enough to share its trimming, and few enough to keep its arrays small.
_COLUMNS = 64
# A rough time for one column of one query or key.
_ENTRY_SECONDS = 5e-8


def beats_pairs(n: int, d: int, m: int, dv: int, budget: Budget) -> bool:
    by_columns = (n + m) * (d + 1) * (dv + 1) * _ENTRY_SECONDS
    return by_columns < n * m * dense.pair_seconds(d, dv + 2 * d, budget)


def probe(
    average: Callable[[Array], tuple[Array, Array]], k: Array, v: Array, probes: Array
) -> tuple[Array, Array]:
    """The output for these probes and `lse`, given a function that finds both for any values."""
    (m, d), (n, dv) = k.shape, probes.shape
    output, lse = np.empty((n, dv + 2 * d)), np.empty(n)
    means, centres, tilted = np.split(output, [dv, dv + d], axis=1)
    values = np.column_stack([v, np.ones(m)])
    for number, axes in enumerate(pieces(d, _COLUMNS // (dv + 1) - 1)):
        factors = np.column_stack([k[:, axes], np.ones(m)])
        products, lse = average(np.einsum("ja,jc->jac", factors, values).reshape(m, -1))
        products = products.reshape(n, -1, dv + 1)
        if number == 0:
            means[:] = products[:, -1, :dv]
        centres[:, axes] = centre = products[:, :-1, dv]
        # Each call has errors of its own, so its covariances are taken about its own means.
        shift = means - products[:, -1, :dv]
        moments = products[:, :-1, :dv] + centre[:, :, None] * shift[:, None]
        tilted[:, axes] = np.einsum("iac,ic->ia", moments, probes)
    return output, lse
