"""Softmax attention."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._arguments import Backend, Execution, check_flags, result_dtype
from .._cpu import softmax as cpu
from .._gpu.arrays import namespace, recast
from .._gpu.placement import placed
from .._merging import merge
from .._problems import Array, AttentionProblem
from ..reference import softmax as reference
from ._attention_problem import make_problem
from ._checks import as_reals, rounded, widened


@placed("q", "k", "v", "bias", "mask")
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
    backend : {'auto', 'cpu', 'cuda', 'reference'}, optional
        'auto' runs the compiled kernels where the arrays live. 'cuda' copies NumPy arrays to the
        GPU and back, and returns CuPy's, PyTorch's or Numba's arrays in kind. 'reference' is dense
        NumPy in double precision.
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
    attention_vjp, merge_attention, kernel_regression, kernel_log_density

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
    check_flags(return_lse=return_lse)
    how = Execution.of(backend, workers, progress, check_values)
    problem, layout = make_problem(q, k, v, scale, bias, mask, causal, eps, method, check_values)
    output, lse = solve(problem, method, return_lse, how)

    rows = *layout.batch, problem.q.shape[1]
    results = [rounded(output.reshape(*rows, output.shape[2]), problem.dtype, layout.largest_value)]
    if return_lse:
        results.append(lse.reshape(rows))
    for is_bad in (layout.bad_queries, layout.spoilt):
        if is_bad is not None:
            for result in results:
                result[np.broadcast_to(is_bad, rows)] = np.nan
    if layout.is_column:
        results[0] = results[0][..., 0]
    return tuple(results) if return_lse else results[0]


def solve(
    problem: AttentionProblem, method: str, wants_lse: bool, how: Execution
) -> tuple[Array, Array]:
    """The outputs and `lse` of each batch entry, in float64, from the chosen backend."""
    batch, (_, n, d), (_, m, dv) = len(problem.which), problem.q.shape, problem.v.shape
    if not (batch and n and m):
        columns, xp = dv + 2 * d if problem.probes else dv, namespace()
        return xp.zeros((batch, n, columns)), xp.full((batch, n), -np.inf)
    if how.is_reference:
        return reference.attend(problem, how.progress)
    if how.is_cuda:
        from .._gpu import softmax as gpu  # it needs CuPy

        return gpu.attend(problem, method, how.progress)
    return cpu.attend(problem, method, wants_lse, how.workers, how.progress)


@placed(unmoved=("outputs", "lses"))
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
        Accepted as by `attention`. Merging is a few array operations on any backend.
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
    Execution.of(backend, workers, progress, check_values)
    if not (np.iterable(outputs) and np.iterable(lses)):
        kinds = type(outputs).__name__, type(lses).__name__
        raise TypeError(f"outputs and lses have the types {kinds}; expected sequences of arrays")
    parts = [as_reals("outputs", x) for x in outputs]
    logs = [as_reals("lses", x).astype(np.float64) for x in lses]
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
    if check_values and sum((lse == np.inf).any() for lse in logs):
        raise ValueError("lses has an entry of +inf; expected finite values or -inf")
    dtype, parts = result_dtype(tuple(parts)), list(map(widened, parts))
    output, lse = merge([x[..., None] if rows == shape else x for x in parts], logs)
    return recast(output.reshape(shape), dtype), lse
