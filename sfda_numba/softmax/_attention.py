"""Softmax attention."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._arguments import (
    REAL,
    Backend,
    as_array,
    check_choice,
    check_flags,
    finite_scalar,
    result_dtype,
    uses_reference,
    worker_count,
)
from .._cpu import softmax as cpu
from .._merging import merge
from .._problems import Array, AttentionProblem
from ..reference import softmax as reference
from ._checks import as_matrices, check_score, greatest_size, rounded, tolerance, without_faults


@np.errstate(under="ignore")
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    scale: float | None = None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    causal: bool | Literal["upper_left", "lower_right"] = False,
    eps: float | None = None,
    return_lse: bool = False,
    method: Literal["auto", "prefix", "halfspace", "dense"] = "auto",
    backend: Backend = "auto",
    workers: int = -1,
    progress: bool = False,
    check_values: bool = True,
) -> Any:
    r"""Softmax attention at any temperature, with a guaranteed error.

    This computes :math:`\operatorname{softmax}(\text{scale} \cdot q k^T + \text{bias})\, v`. When
    the scores have rank 4 or less, it takes far less than quadratic time, at any `scale`.

    Parameters
    ----------
    q : array_like, shape (..., n, d)
    k : array_like, shape (..., m, d)
    v : array_like, shape (..., m, dv)
        Real queries, keys and values. Leading axes broadcast, and a 1-D array is a column.
    scale : float, optional
        The inverse temperature, of any sign. The default is ``d ** -0.5``.
    bias : array_like, shape (m,) or (..., m), optional
        A real term for each key. ``-inf`` masks the key. The second form has every batch axis,
        each of which may have size 1.
    mask : array_like of bool, shape (m,) or (..., m), optional
        True for the keys to keep. A masked key has no effect, whatever it holds.
    causal : bool or {'upper_left', 'lower_right'}, optional
        Let query ``i`` see only keys up to ``i``, or for 'lower_right' up to ``i + m - n``. True
        needs ``n == m``.
    eps : float, optional
        Each output is within ``eps * max(abs(v))`` of the exact one, taken over its own column, and
        `lse` is within `eps`. The default is 1e-5 in single precision and 1e-8 in double; the
        least is 3e-7 and 1e-12.
    return_lse : bool, optional
        Also return the logarithm of each row's sum of exponentials.
    method : {'auto', 'prefix', 'halfspace', 'dense'}, optional
        'prefix' sums over sorted keys; it needs scores of rank one and no finite bias. 'halfspace'
        drops the keys that can't matter to a box of queries, and sums the rest through moments.
        'dense' sums every pair. 'auto' picks by estimated cost.
    backend : {'auto', 'cpu', 'reference'}, optional
        'auto' is 'cpu', the compiled kernels. 'reference' is dense NumPy in double precision.
    workers : int, optional
        The most threads to use, as in `sfda`. Results don't depend on it.
    progress : bool, optional
        Show a progress bar on long calls.
    check_values : bool, optional
        If False, a bad key, value or bias gives NaN for its batch entry instead of an error.

    Returns
    -------
    output : ndarray, shape (..., n, dv), or (..., n) if `v` is 1-D
        In single precision if `q`, `k` and `v` are all single or half, and otherwise in double. A
        row with no key is zero, and the row of a query that isn't finite is NaN.
    lse : ndarray of float64, shape (..., n)
        Only if `return_lse` is True. It is ``-inf`` for a row with no key.

    See Also
    --------
    merge_attention, kernel_regression, kernel_log_density

    Notes
    -----
    The one error outside `eps` is float64's own rounding of the scores, which is about
    ``1e-16 * (abs(scale) * norm(q) * norm(k) + abs(bias))``.

    References
    ----------
    .. [1] S. Gupta, B. Huang, B. Saha, Y. Xu and C. Ye, "Subquadratic Algorithms and Hardness for
       Attention with Any Temperature", arXiv:2505.14840.

    Examples
    --------
    At a scale of 0 every key counts alike, and at a large one the best key wins.

    >>> from sfda_numba import attention
    >>> q, k, v = [1, -1], [0, 1, 2], [10, 20, 60]
    >>> attention(q, k, v, scale=0).round(6)
    array([30., 30.])
    >>> attention(q, k, v, scale=1e6).round(6)
    array([60., 10.])
    """
    check_choice("method", method, ("auto", "prefix", "halfspace", "dense"))
    check_flags(return_lse=return_lse, progress=progress, check_values=check_values)
    is_reference, workers = uses_reference(backend), worker_count(workers)
    v = as_array("v", v, REAL)
    is_column = v.ndim == 1
    q, k, v = as_matrices("q", q), as_matrices("k", k), as_matrices("v", v)
    batch = _batch_shape(q, k, v)
    (n, d), (m, dv) = q.shape[-2:], v.shape[-2:]
    dtype = result_dtype((q, k, v))
    scale = max(d, 1) ** -0.5 if scale is None else finite_scalar("scale", scale)
    eps, diagonal = tolerance(eps, dtype), _diagonal(causal, n, m)
    terms = _key_terms(bias, mask, batch, m)
    if method == "prefix" and np.any((terms != 0) & (terms > -np.inf)):
        raise ValueError(
            "method is 'prefix', but bias has finite entries; use 'halfspace' or 'auto'"
        )

    (q, bad_queries, q_size), (k, bad_keys, k_size) = without_faults(q), without_faults(k)
    v, bad_values, v_size = without_faults(v)
    spoilt, terms = _spoilt_entries(terms, bad_keys, bad_values, check_values)
    factor = max(abs(scale), 1) * max(q_size, 1) * d
    if factor * k_size > 1e200:  # perhaps only because of masked keys
        k = np.where(terms[..., None] > -np.inf, k, 0)
        k_size = greatest_size(k)
    check_score(factor * max(k_size, 1), "the product of those of scale, q and k that exceed 1")

    arrays = q, k, v, terms[..., None]
    which = np.zeros((*batch, 4), np.intp)
    for column, x in enumerate(arrays):
        if (count := math.prod(x.shape[:-2])) > 1:
            which[..., column] = np.arange(count).reshape(x.shape[:-2])
    q, k, v, terms = (x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]) for x in arrays)
    problem = AttentionProblem(
        q, k, v, terms[..., 0], which.reshape(-1, 4), scale, diagonal, eps, dtype
    )

    if not (which.size and n and m):
        output, lse = np.zeros((*batch, n, dv)), np.full((*batch, n), -np.inf)
    elif is_reference:
        output, lse = reference.attend(problem, progress)
    else:
        output, lse = cpu.attend(problem, method, return_lse, workers, progress)

    results = [rounded(output.reshape(*batch, n, dv), dtype, v_size)]
    if return_lse:
        results.append(lse.reshape(*batch, n))
    for is_bad in (bad_queries, spoilt):
        if is_bad is not None:
            for result in results:
                result[np.broadcast_to(is_bad, (*batch, n))] = np.nan
    if is_column:
        results[0] = results[0][..., 0]
    return tuple(results) if return_lse else results[0]


def _batch_shape(q: Array, k: Array, v: Array) -> tuple[int, ...]:
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"k has shape {k.shape}; expected d = {q.shape[-1]} columns, as in q")
    if v.shape[-2] != k.shape[-2]:
        raise ValueError(f"v has shape {v.shape}; expected m = {k.shape[-2]} rows, as in k")
    if q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return q.shape[:-2]
    try:
        return np.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    except ValueError:
        raise ValueError(
            f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}; expected leading axes "
            "that broadcast"
        ) from None


def _diagonal(causal: Any, n: int, m: int) -> int:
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


def _key_terms(
    bias: ArrayLike | None, mask: ArrayLike | None, batch: tuple[int, ...], m: int
) -> NDArray[np.float64]:
    """The bias, with -inf for masked keys."""

    def per_key(name: str, array: Array) -> Array:
        sizes = zip(array.shape, batch, strict=False)
        has_batch = array.ndim == len(batch) + 1 and all(have in (1, want) for have, want in sizes)
        if array.shape[-1:] != (m,) or not (array.ndim == 1 or has_batch):
            shapes = " or ".join(dict.fromkeys(map(str, [(m,), (*batch, m)])))
            raise ValueError(
                f"{name} has shape {array.shape}; expected one entry for each key, {shapes}. There "
                "is no axis for the queries: drop it from a padding mask, as in "
                "attn_mask[..., 0, :], and pass causal=True for a triangular one"
            )
        return array

    terms = np.zeros(m)
    if bias is not None:
        bias = as_array("bias", bias, REAL)
        if bias.dtype == bool:
            raise TypeError("bias has dtype bool; expected real numbers. Pass it as mask instead")
        terms = np.ascontiguousarray(per_key("bias", bias), np.float64)
    if mask is not None:
        mask = as_array("mask", mask, REAL)
        if mask.dtype != bool and mask.size:
            raise TypeError(
                f"mask has dtype {mask.dtype}; expected bool, with True for the keys to keep. "
                "Pass an additive mask as bias"
            )
        terms = np.ascontiguousarray(np.where(per_key("mask", mask), terms, -np.inf))
    return terms


def _spoilt_entries(
    terms: Array, bad_keys: Array | None, bad_values: Array | None, check_values: bool
) -> tuple[Array | None, Array]:
    """Raise for a bad bias or a bad unmasked key, or else find its batch entries, as (..., 1)."""
    spoilt: Any = None
    if not terms.max(initial=0) < np.inf:
        if check_values:
            raise ValueError("bias has an entry of NaN or +inf; expected finite values or -inf")
        spoilt = ~(terms < np.inf).all(axis=-1, keepdims=True)
        terms = np.where(terms < np.inf, terms, 0)
    for name, is_bad in ("k", bad_keys), ("v", bad_values):
        if is_bad is not None and (is_bad := is_bad & (terms > -np.inf)).any():
            if check_values:
                index = ", ".join(map(str, np.argwhere(is_bad)[0]))
                raise ValueError(
                    f"{name} isn't finite at key [{index}]; expected it finite or masked"
                )
            found = is_bad.any(axis=-1, keepdims=True)
            spoilt = found if spoilt is None else spoilt | found
    return spoilt, terms


def merge_attention(
    outputs: Iterable[ArrayLike],
    lses: Iterable[ArrayLike],
    *,
    backend: Backend = "auto",
    workers: int = -1,
    progress: bool = False,
    check_values: bool = True,
) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """Combine the results of attention over disjoint sets of keys.

    Parameters
    ----------
    outputs : sequence of array_like, each of shape (..., n, dv) or (..., n)
    lses : sequence of array_like, each of shape (..., n)
        The results of `attention` with ``return_lse=True``, for the same queries.
    backend, workers, progress : optional
        Accepted as by `attention`. Merging is a few NumPy operations on any of them.
    check_values : bool, optional
        If False, an `lse` of ``+inf`` gives NaN instead of an error.

    Returns
    -------
    output, lse : ndarray
        The results over all the keys.

    Examples
    --------
    >>> from sfda_numba import attention, merge_attention
    >>> halves = [attention([0], k, v, return_lse=True) for k, v in [([1], [3]), ([1, 2], [6, 9])]]
    >>> merge_attention(*zip(*halves))[0].round(6)
    array([6.])
    """
    uses_reference(backend), worker_count(workers)
    check_flags(progress=progress, check_values=check_values)
    if not (np.iterable(outputs) and np.iterable(lses)):
        kinds = type(outputs).__name__, type(lses).__name__
        raise TypeError(f"outputs and lses have the types {kinds}; expected sequences of arrays")
    parts = [as_array("outputs", x, REAL) for x in outputs]
    logs = [as_array("lses", x, REAL).astype(np.float64) for x in lses]
    if not parts or len(parts) != len(logs):
        raise ValueError(
            f"there are {len(parts)} outputs and {len(logs)} lses; expected as many, at least one"
        )
    shape, rows = parts[0].shape, logs[0].shape
    if rows not in (shape, shape[:-1]) or any(
        (x.shape, lse.shape) != (shape, rows) for x, lse in zip(parts, logs, strict=True)
    ):
        raise ValueError(
            f"outputs have shapes {[x.shape for x in parts]} and lses {[x.shape for x in logs]}; "
            "expected all to be (..., n, dv) and (..., n)"
        )
    if check_values and any((lse == np.inf).any() for lse in logs):
        raise ValueError("lses has an entry of +inf; expected finite values or -inf")
    output, lse = merge([x[..., None] if rows == shape else x for x in parts], logs)
    return output.reshape(shape).astype(result_dtype(tuple(parts))), lse
