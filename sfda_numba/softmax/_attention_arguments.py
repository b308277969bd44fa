"""Parsing attention's arguments, and validating their values."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._core.arguments import (
    check_allocatable,
    check_choice,
    check_flags,
    finite_scalar,
    result_dtype,
)
from .._core.arrays import to_host
from ._arguments import as_reals, tolerance
from ._attention_shapes import aligned, no_values
from ._inputs import SoftmaxInputs
from ._problem import Score
from ._validation import Sanitized, check_score, greatest_size, sanitize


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
    v = None if v is None else as_reals("v", v, xp)
    value_shape, v = (None, no_values(k)) if v is None else (v.shape[1:][-1:], v)
    bias = None if bias is None else as_reals("bias", bias, xp)
    mask = None if mask is None else as_reals("mask", mask, xp)
    dtype = result_dtype((q, k, v))
    q, k, v, bias, mask, batch, rows = aligned(q, k, v, bias, mask, enable_gqa)
    (n, d), (m, dv) = q.shape[-2:], v.shape[-2:]
    scale = max(d, 1) ** -0.5 if scale is None else finite_scalar("scale", scale)
    eps, diagonal = tolerance(eps, dtype), diagonal_of(causal, n, m)
    check_allocatable("the output", (*rows, dv), dtype, xp)
    inputs = SoftmaxInputs(
        q, k, v, bias, mask, batch, rows, value_shape, Score(scale), diagonal, eps, dtype, method
    )
    if method == "prefix" and bias is not None:
        terms = inputs.masked_bias()
        if np.any((terms != 0) & (terms > -np.inf)):
            raise ValueError(
                "method is 'prefix', but bias has finite entries; use 'halfspace' or 'auto'"
            )
    return inputs


def validate_attention(inputs: SoftmaxInputs, check_values: bool) -> Sanitized:
    """The `Validate` of dot-product scores."""
    sanitized = sanitize(inputs)
    if check_values and sanitized.invalid_keys:
        raise ValueError(_describe(sanitized))
    inputs, (q_size, k_size, _) = sanitized.inputs, sanitized.sizes
    factor = max(abs(inputs.score.scale), 1) * max(q_size, 1) * inputs.q.shape[-1]
    if factor * k_size > 1e200:  # perhaps only because of masked keys
        k = np.where(inputs.masked_bias()[..., None] > -np.inf, inputs.k, 0)
        sanitized, k_size = sanitized._replace(inputs=inputs._replace(k=k)), greatest_size(k)
    check_score(factor * max(k_size, 1), "the product of those of scale, q and k that exceed 1")
    return sanitized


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


def _describe(sanitized: Sanitized) -> str:
    """The error message for the first invalid key."""
    if "bias" in sanitized.invalid_keys:
        return "bias has an entry of NaN or +inf; expected finite values or -inf"
    name = "k" if "k" in sanitized.invalid_keys else "v"
    index = to_host(np.argwhere(sanitized.invalid_keys[name])[0]).tolist()
    if len(sanitized.inputs.rows) == len(sanitized.inputs.batch):  # grouped heads took two axes
        index = index[:-2] + index[-1:]
    return f"{name} isn't finite at key {index}; expected it finite or masked"
