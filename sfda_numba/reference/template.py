"""The unrestricted template in double precision: S ← (I − β k k*) A[symbol] S + β k v*."""

import numpy as np

from .._core.backend import Execution
from .._core.blas import serial_blas
from .._core.problems import Array, DeltaProblem
from .delta import chunks_of, star, token_at
from .progress import counted


@serial_blas()
def solve(
    problem: DeltaProblem,
    matrices: Array,
    symbols: Array,
    output: Array,
    state: Array,
    history: Array,
    how: Execution,
) -> None:
    """Advance `state`, and fill in `output`, and `history` unless it is empty."""
    with np.errstate(all="ignore"):
        for n, b, times in counted(chunks_of(problem), "chunk", how.progress):
            for t in times:
                token = token_at(problem, b, t)  # which has no control of its own
                state[n] = token.apply(matrices[symbols[b, t]] @ state[n])
                output[b, t] = problem.scale * (star(state[n]) @ token.q)[..., 0]
                if history.size:
                    history[b, t] = state[n]
