"""Checks of attention's arguments, which turn them into a problem."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.arguments import check_choice, check_flags, check_room, finite_scalar, result_dtype
from .._core.arrays import namespace, to_host
from .._core.problems import ONLY_ENTRY, Array, AttentionProblem
from ._attention_shapes import aligned, no_values
from ._checks import (
    as_placed_reals,
    check_score,
    extremes,
    greatest_size,
    tolerance,
    widened,
    without_bfloat16,
    without_faults,
)


class Given(NamedTuple):
    """The arguments, checked but for their values. The arrays have their own leading axes."""

    q: Array
    k: Array
    v: Array
    bias: Array | None
    mask: Array | None
    batch: tuple[int, ...]
    #: The shape of `lse`. It is (*batch, n), but for grouped heads, which it has on one axis.
    rows: tuple[int, ...]
    is_column: bool
    scale: float
    diagonal: int
    eps: float
    dtype: np.dtype[Any]

    @classmethod
    def of(
        cls,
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
    ) -> "Given":
        """With no `v`, the values have no columns."""
        check_choice("method", method, ("auto", "prefix", "halfspace", "dense"))
        q, k = as_placed_reals("q", q), as_placed_reals("k", k)
        v = no_values(k) if v is None else as_placed_reals("v", v)
        bias = None if bias is None else as_placed_reals("bias", bias)
        mask = None if mask is None else as_placed_reals("mask", mask)
        is_column, dtype = v.ndim == 1, result_dtype((q, k, v))
        q, k, v, bias, mask, batch, rows = aligned(q, k, v, bias, mask, enable_gqa)
        (n, d), (m, dv) = q.shape[-2:], v.shape[-2:]
        scale = max(d, 1) ** -0.5 if scale is None else finite_scalar("scale", scale)
        eps, diagonal = tolerance(eps, dtype), diagonal_of(causal, n, m)
        check_room("the output", (*rows, dv), dtype)
        given = cls(q, k, v, bias, mask, batch, rows, is_column, scale, diagonal, eps, dtype)
        if method == "prefix" and bias is not None:
            terms = given.terms()
            if np.any((terms != 0) & (terms > -np.inf)):
                raise ValueError(
                    "method is 'prefix', but bias has finite entries; use 'halfspace' or 'auto'"
                )
        return given

    def terms(self) -> NDArray[np.float64]:
        """The bias, with -inf for masked keys."""
        xp = namespace()
        if self.bias is None:
            terms: Array = xp.zeros(self.k.shape[-2])
        else:
            with np.errstate(under="ignore"):
                terms = xp.ascontiguousarray(without_bfloat16(self.bias), np.float64)
        if self.mask is not None:
            terms = xp.ascontiguousarray(np.where(self.mask, terms, -np.inf))
        return terms

    def problem(self) -> AttentionProblem:
        q, k, v, terms, batch = self.q, self.k, self.v, self.terms(), self.batch
        rest = self.scale, self.diagonal, self.eps, self.dtype
        if not batch:
            return AttentionProblem(q[None], k[None], v[None], terms[None], ONLY_ENTRY, *rest)
        (n, d), (m, dv) = q.shape[-2:], v.shape[-2:]
        which, counts = _which(batch, q.shape[:-2], k.shape[:-2], v.shape[:-2], terms.shape[:-1])
        q, k = q.reshape(counts[0], n, d), k.reshape(counts[1], m, d)
        v, terms = v.reshape(counts[2], m, dv), terms.reshape(counts[3], m)
        return AttentionProblem(q, k, v, terms, which, *rest)


@functools.lru_cache(maxsize=4)
def _which(batch: tuple[int, ...], *leading: tuple[int, ...]) -> tuple[Array, list[int]]:
    """`AttentionProblem.which` for arrays with these leading axes, and their numbers of entries."""
    which, counts = np.empty((*batch, 4), np.intp), [math.prod(shape) for shape in leading]
    for column, (shape, count) in enumerate(zip(leading, counts, strict=True)):
        which[..., column] = np.arange(count).reshape(shape)
    return which.reshape(-1, 4), counts


class Faults(NamedTuple):
    """What the values' checks mean for the results."""

    largest_value: float
    #: The queries (..., n) and the batch entries (..., 1) whose results are NaN, if any.
    bad_queries: Array | None
    spoilt: Array | None


def checked(given: Given, check_values: bool) -> tuple[AttentionProblem, Faults]:
    """A problem with only finite values."""
    q, k, v = (widened(without_bfloat16(x)) for x in (given.q, given.k, given.v))
    terms = given.terms()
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
