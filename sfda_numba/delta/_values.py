"""Checks of the values in delta attention's arrays.

Backends turn a bad value into NaN, so most calls never need to read their inputs a second time.
"""

import itertools
from typing import Any

import numpy as np

from .._core.arrays import is_on_gpu, to_host, without_bfloat16
from .._core.problems import LARGEST_ANGLE, LARGEST_LOG_DECAY, Array, DeltaProblem, DeltaResult
from ._shapes import TOKEN_ARRAYS, longest_of


def with_safe_bounds(problem: DeltaProblem, check_values: bool) -> DeltaProblem:
    """Check the bounds of packed sequences, or if unchecked, make bad ones give NaN.

    Any padding is cut off. Bounds on the GPU that mustn't be waited for are left to the backend.
    """
    bounds, length = problem.bounds, problem.v.shape[1]
    if is_on_gpu(bounds):
        if not check_values and len(bounds) > 1:
            return problem
        bounds = to_host(bounds).astype(np.int64)
        problem = problem._replace(bounds=bounds, longest=longest_of(bounds, length))
    falls = np.flatnonzero(bounds[1:] < bounds[:-1])
    if bounds[0] == 0 and not len(falls):
        if bounds[-1] == length:
            return problem
        if bounds[-1] < length and problem.allows_padding:
            arrays = {name: getattr(problem, name) for name in TOKEN_ARRAYS}
            cut: Any = {name: x if x is None else x[:, : bounds[-1]] for name, x in arrays.items()}
            return problem._replace(**cut)
    if not check_values and len(bounds) > 1:
        return problem._replace(
            bounds=np.arange(len(bounds), dtype=np.int64) * length // (len(bounds) - 1),
            longest=length,
            beta=np.broadcast_to(np.nan, problem.beta.shape),
        )
    if len(falls):
        before, after = bounds[falls[0] : falls[0] + 2]
        raise ValueError(f"cu_seqlens falls from {before} to {after}; expected running totals")
    raise ValueError(
        f"cu_seqlens runs from {bounds[0]} to {bounds[-1]}; expected 0 to T = {length}"
    )


def clear_padding(array: Array, problem: DeltaProblem) -> Array:
    """Zero a result's tokens that `with_safe_bounds` has cut off, and return the others."""
    length = problem.v.shape[1]
    if length == array.shape[1]:
        return array
    array[:, length:] = 0
    return array[:, :length]


def check_gates(problem: DeltaProblem) -> None:
    """Raise if a gate or control is out of range."""
    gate = without_bfloat16(to_host(problem.log_decay))
    # For a step of decoding, `argmax` is quicker than `max`. But it stops at a NaN, and may copy.
    is_good = gate.size and gate.flags.c_contiguous and gate.item(gate.argmax()) <= 0
    if not is_good and (largest := np.fmax.reduce(gate, axis=None, initial=0)) > LARGEST_LOG_DECAY:
        raise ValueError(
            f"log_decay has the positive entry {largest}; expected values in [-inf, 0]. "
            "Was a decay passed for its logarithm?"
        )
    for name, angles in ("phase", problem.phase), ("rotation", problem.rotation):
        if angles is not None:
            sizes = np.abs(to_host(angles), dtype=np.float64)
            if (largest := sizes.max(initial=0, where=sizes < np.inf)) > LARGEST_ANGLE:
                raise ValueError(
                    f"{name} has a step of {largest:g} radians; expected at most {LARGEST_ANGLE:g}"
                )
    if problem.permutation is not None:
        permutation, d = to_host(problem.permutation), problem.permutation.shape[3]
        is_bad = (np.sort(permutation) != np.arange(d)).any(axis=3)
        if is_bad.any():
            b, t, h = np.argwhere(is_bad)[0]
            raise ValueError(
                f"permutation is {permutation[b, t, h]} at batch {b}, token {t}, head {h}; "
                f"expected each of 0 to {d - 1} once"
            )


def check_overflow(problem: DeltaProblem, result: DeltaResult, proviso: str = "no erase") -> None:
    """Raise if a result isn't finite although all the inputs that it depends on are.

    The `proviso` ends the message: it is what stability needs beside the condition on beta.
    """
    narrow = result.output.dtype
    problem, result = DeltaProblem(*map(to_host, problem)), DeltaResult(*map(to_host, result))
    heads = problem.v.shape[2]

    def non_finite(array: Array) -> Array:
        """Flags of shape (B · T, HV)."""
        found = ~np.isfinite(array).all(axis=3)
        return found.reshape(-1, found.shape[2]).repeat(heads // found.shape[2], axis=1)

    carried = problem.k, problem.v, problem.phase, problem.rotation, problem.erase
    inherited = np.logical_or.reduce([non_finite(x) for x in carried if x is not None])
    inherited |= non_finite(problem.beta[..., None])
    inherited |= np.isnan(problem.log_decay).any(axis=3).reshape(-1, heads)
    unexplained = non_finite(result.output) & ~non_finite(problem.q)

    was_non_finite: Any = result.was_non_finite
    if was_non_finite is None:
        was_non_finite = np.zeros(problem.state_shape[:2], bool)
        if problem.initial_state is not None:
            was_non_finite = ~np.isfinite(problem.initial_state).all(axis=(2, 3))
    ends_non_finite: Any = ~np.isfinite(result.state).all(axis=(2, 3))

    for n, (start, stop) in enumerate(itertools.pairwise(problem.bounds)):
        # Row t tells whether all is finite before token t; the last row stands for the state.
        clean = ~np.logical_or.accumulate(np.vstack([was_non_finite[n], inherited[start:stop]]))
        overflows = np.vstack([unexplained[start:stop] & clean[1:], ends_non_finite[n] & clean[-1]])
        if overflows.any():
            t, h = np.argwhere(overflows)[0]
            if narrow.itemsize == 2 and not ends_non_finite[n, h]:
                raise OverflowError(
                    f"the output overflows {narrow} at token {t} of sequence {n}, head {h}; pass "
                    "the inputs in a wider dtype"
                )
            dtype = narrow if narrow == np.float16 and t < stop - start else problem.dtype
            raise OverflowError(
                f"finite inputs overflowed {dtype} within {min(t + 1, stop - start)} "
                f"tokens of sequence {n}, head {h}. The recurrence is stable only if "
                f"0 ≤ beta·|k|² ≤ 2, as it is with normalize=True and beta in [0, 2], and {proviso}"
            )
