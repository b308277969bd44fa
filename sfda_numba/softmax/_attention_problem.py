"""Checks of attention's arguments, which turn them into a problem."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._core.arguments import check_choice, check_flags, check_room, finite_scalar, result_dtype
from .._core.arrays import to_host, widened, without_bfloat16
from .._core.inputs import SoftmaxInputs
from .._core.problems import Array
from ._attention_shapes import aligned, no_values
from ._checks import (
    as_reals,
    check_score,
    extremes,
    greatest_size,
    tolerance,
    without_faults,
)
from ._problem import SoftmaxProblem


def parse_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None,
    scale: float | None,
    bias: ArrayLike | None,
    mask: ArrayLike | None,
    causal: bool | str,
    eps: float | None,
    method: str,
    enable_gqa: bool,
    xp: Any,
) -> SoftmaxInputs:
    """With no `v`, the values have no columns."""
    check_choice("method", method, ("auto", "prefix", "halfspace", "dense"))
    q, k = as_reals("q", q, xp), as_reals("k", k, xp)
    v = no_values(k) if v is None else as_reals("v", v, xp)
    bias = None if bias is None else as_reals("bias", bias, xp)
    mask = None if mask is None else as_reals("mask", mask, xp)
    is_column, dtype = v.ndim == 1, result_dtype((q, k, v))
    q, k, v, bias, mask, batch, rows = aligned(q, k, v, bias, mask, enable_gqa)
    (n, d), (m, dv) = q.shape[-2:], v.shape[-2:]
    scale = max(d, 1) ** -0.5 if scale is None else finite_scalar("scale", scale)
    eps, diagonal = tolerance(eps, dtype), diagonal_of(causal, n, m)
    check_room("the output", (*rows, dv), dtype, xp)
    given = SoftmaxInputs(
        q, k, v, bias, mask, batch, rows, is_column, scale, diagonal, eps, dtype, method
    )
    if method == "prefix" and bias is not None:
        terms = given.masked_bias()
        if np.any((terms != 0) & (terms > -np.inf)):
            raise ValueError(
                "method is 'prefix', but bias has finite entries; use 'halfspace' or 'auto'"
            )
    return given


class Faults(NamedTuple):
    """What the values' checks mean for the results."""

    largest_value: float
    #: The queries (..., n) and the batch entries (..., 1) whose results are NaN, if any.
    bad_queries: Array | None
    spoilt: Array | None


def checked(given: SoftmaxInputs, check_values: bool) -> tuple[SoftmaxProblem, Faults]:
    """A problem with only finite values."""
    q, k, v = (widened(without_bfloat16(x)) for x in (given.q, given.k, given.v))
    terms = given.masked_bias()
    ends = extremes(q, k, v, terms)
    (q, bad_queries, q_size), (k, bad_keys, k_size), (v, bad_values, v_size) = map(
        without_faults, (q, k, v), ends
    )
    is_grouped = len(given.rows) == len(given.batch)
    spoilt, terms = _spoilt_entries(
        terms, ends[3][1], bad_keys, bad_values, check_values, is_grouped
    )
    factor = max(abs(given.scale), 1) * max(q_size, 1) * q.shape[-1]
    if factor * k_size > 1e200:  # perhaps only because of masked keys
        k = np.where(terms[..., None] > -np.inf, k, 0)
        k_size = greatest_size(k)
    check_score(factor * max(k_size, 1), "the product of those of scale, q and k that exceed 1")
    problem = given._replace(q=q, k=k, v=v, bias=terms, mask=None).problem()
    return problem, Faults(v_size, bad_queries, spoilt)


def diagonal_of(causal: Any, n: int, m: int) -> int:
    if isinstance(causal, str):
        check_choice("causal", causal, ("upper_left", "lower_right"))
        return 0 if causal == "upper_left" else m - n
    check_flags(causal=causal)
    if causal and n != m:
        raise ValueError(
            f"causal is True with {n} queries and {m} keys; expected 'upper_left', to align the "
            "first query with the first key, or 'lower_right', to align the last ones"
        )
    return 0 if causal else m


def _spoilt_entries(
    terms: Array,
    top: float,
    bad_keys: Array | None,
    bad_values: Array | None,
    check_values: bool,
    is_grouped: bool,
) -> tuple[Array | None, Array]:
    """Raise for a bad bias or a bad unmasked key, or else find its batch entries, as (..., 1).

    `top` is the greatest of the terms.
    """
    spoilt: Any = None
    if not top < np.inf:
        if check_values:
            raise ValueError("bias has an entry of NaN or +inf; expected finite values or -inf")
        spoilt = ~(terms < np.inf).all(axis=-1, keepdims=True)
        terms = np.where(terms < np.inf, terms, 0)
    for name, is_bad in ("k", bad_keys), ("v", bad_values):
        if is_bad is not None and (is_bad := is_bad & (terms > -np.inf)).any():
            if check_values:
                index = to_host(np.argwhere(is_bad)[0]).tolist()
                index = index[:-2] + index[-1:] if is_grouped else index
                raise ValueError(
                    f"{name} isn't finite at key {index}; expected it finite or masked"
                )
            found = is_bad.any(axis=-1, keepdims=True)
            spoilt = found if spoilt is None else spoilt | found
    return spoilt, terms
