"""What a worker does with one block of delta attention. No task writes to its inputs."""

from typing import Any

import numpy as np

from .._core.blas import serial_blas
from .._core.problems import Array
from ..delta import chunk_summary, sfda
from ._graph import located


def summarise(origin: str, first: int, **arguments: Any) -> tuple[Array, Array]:
    """The transition and the writes of a block's tokens from `first` on, in double precision.

    In single precision their errors would add up along the chain, and a weak decay would be lost.
    """
    for name, x in arguments.items():
        if np.ndim(x) and x.shape[1] > 1:
            arguments[name] = x[:, first:]
    k, log_decay = arguments.pop("k"), arguments.pop("log_decay", None)
    double = k.astype(np.promote_types(k.dtype, float), copy=False)
    with located(origin):
        summary = chunk_summary(double, log_decay=log_decay, **arguments)
    with np.errstate(all="ignore"), serial_blas():
        return summary.transition.dense(), summary.writes


@np.errstate(all="ignore")
def carry(summary: tuple[Array, Array], start: Array, origin: str, checks: bool) -> Array:
    """The state that a block hands on. Its sequences are the last of those in `start`."""
    transition, writes = summary
    start = start[len(start) - len(writes) :]
    with serial_blas():
        state: Array = transition @ start + writes

    def finite_heads(x: Array) -> Any:
        return np.isfinite(x).all(axis=(2, 3))

    if checks and not np.isfinite(state).all():
        is_clean = finite_heads(transition) & finite_heads(writes) & finite_heads(start)
        if (is_clean & ~finite_heads(state)).any():
            raise OverflowError(
                f"finite inputs overflowed the state in the block that starts at {origin}; "
                "expected 0 ≤ beta·|k|² ≤ 2, as with normalize=True and beta in [0, 2]"
            )
    return state


def run_block(
    starts: list[Array], origin: str, is_open: bool, **arguments: Any
) -> tuple[Array, Array]:
    """A block's output, and the final states of the sequences that end in it."""
    arguments.setdefault("log_decay", None)
    with located(origin):
        output, state = sfda(**arguments, initial_state=np.concatenate(starts))
    return output, state[:-1] if is_open else state
