"""The WY factors of a chunk in double precision, for all batch entries and heads at once."""

from typing import Any

import numpy as np

from .._core.backend import Execution
from .._core.blas import serial_blas
from .._core.problems import DeltaProblem, FactorArrays
from .delta import prefix_factors, token_at


def _as_one_entry(problem: DeltaProblem) -> DeltaProblem:
    """The same problem, with the batch entries as further heads."""
    batch, heads, d, dv = problem.state_shape
    arrays: dict[str, Any] = {
        name: x.swapaxes(0, 1).reshape(1, x.shape[1], batch * x.shape[2], *x.shape[3:])
        for name, x in zip(problem._fields[:9], problem, strict=False)
        if isinstance(x, np.ndarray)
    }
    return problem._replace(**arrays, state_shape=(1, batch * heads, d, dv))


@serial_blas()
def factorize(problem: DeltaProblem, result: FactorArrays, how: Execution) -> None:
    """Fill in the factors."""
    batch, heads, prefixes, d, length = result.Y.shape
    problem, count = _as_one_entry(problem), batch * heads
    decays, angles, sources, all_Y = (x.reshape(count, *x.shape[2:]) for x in result[:4])
    rows, order = np.arange(count)[:, None], np.tile(np.arange(d), (count, 1))
    with np.errstate(all="ignore"):
        tokens = [token_at(problem, 0, t) for t in range(length)]
        if problem.erase is None:  # the paper has beta on the write key
            tokens = [token._replace(k=token.erase, erase=token.k) for token in tokens]
        for t, (gamma, Y, M, W) in enumerate(prefix_factors(tokens, count, d)):
            if (permutation := tokens[t].permutation) is not None:
                order = order[rows, permutation[..., 0]]
            if (p := t - length + prefixes) < 0:
                continue
            entries = gamma[rows, np.arange(d), order]
            if problem.rotation is not None:
                entries = entries[:, ::2] + 1j * gamma.diagonal(-1, 1, 2)[:, ::2]
            decays[:, p] = abs(entries).repeat(d // entries.shape[1], axis=1)
            angles[:, p, : entries.shape[1]], sources[:, p] = np.angle(entries), order
            all_Y[:, p, :, : t + 1] = Y
            if t == length - 1:
                result.M[:], result.W[:] = M.reshape(result.M.shape), W.reshape(result.W.shape)
