"""Softmax attention."""

from __future__ import annotations

from typing import Any, Literal

from numpy.typing import ArrayLike

from .._backends import execution
from .._core.arguments import Backend, check_flags
from .._cpu.runtime.replay import replays
from .._gpu.placement import placed
from ._attention_arguments import parse_attention, validate_attention
from ._attention_shapes import check_has_result
from ._forward import forward


@replays
@placed("q", "k", "v", "bias", "mask")
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None,
    *,
    scale: float | None = None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    causal: bool | Literal["upper_left", "lower_right"] = False,
    enable_gqa: bool = False,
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
    v : array_like, shape (..., m, dv), or None
        Real queries, keys and values. Leading axes broadcast, and a 1-D array is a column. With
        `return_lse`, `v` may be None, and so is the output.
    scale : float, optional
        The inverse temperature, of any sign. The default is ``d ** -0.5``.
    bias : array_like, shape (m,), (..., m) or (..., 1, m), optional
        A real term for each key. ``-inf`` masks the key. An array with one axis fewer than the
        scores has the second form: every batch axis, each of which may have size 1. Any other
        broadcasts against the scores, (..., n, m), as PyTorch's ``attn_mask`` does.
    mask : array_like of bool, in those shapes, optional
        True for the keys to keep. A masked key has no effect, whatever it holds.
    causal : bool or {'upper_left', 'lower_right'}, optional
        Let query ``i`` see only keys up to ``i``, or for 'lower_right' up to ``i + m - n``. True
        needs ``n == m``.
    enable_gqa : bool, optional
        Grouped-query attention, as in PyTorch. The last batch axis holds the heads, and each head
        of `k` and `v` serves an equal run of the heads of `q`. It isn't copied for them.
    eps : float, optional
        Each output is within ``eps * max(abs(v))`` of the exact one, taken over its own column, and
        `lse` is within `eps`. The default is 1e-5 in single precision and 1e-8 in double; the
        least is 3e-7 and 1e-12. See the notes on rounding.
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

    From ``d = 7`` on (``d = 6`` on the GPU), the share of `eps` for rounding scores to float32 is a
    statistical bound, with a margin of five standard deviations. The rest is a worst-case bound.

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
    check_flags(return_lse=return_lse, enable_gqa=enable_gqa)
    check_has_result(v, return_lse)
    how = execution(backend, workers, progress, check_values)
    inputs = parse_attention(
        q, k, v, scale, bias, mask, causal, eps, method, enable_gqa, how.backend.xp
    )
    output, lse = forward(inputs, validate_attention, return_lse, how)
    return (output, lse) if return_lse else output
