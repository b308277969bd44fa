"""Problems that calls to `attention` solve, and that therefore make it hard.

These are the reductions in Section 5 of S. Gupta, B. Huang, B. Saha, Y. Xu and C. Ye, "Subquadratic
Algorithms and Hardness for Attention with Any Temperature", arXiv:2505.14840. They see only the
outputs of `attention`, never its `lse`, and rely only on its guarantee.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._backends import execution
from ._core.arguments import INTEGER, REAL, Backend, as_array, check_flags, finite_scalar
from ._core.problems import Array
from .softmax import attention
from .softmax._budget import LEAST_EPS

__all__ = [
    "has_orthogonal",
    "log_row_sums",
    "max_inner_products",
    "orthogonal_parities",
    "parity_test",
]

_Oracle: TypeAlias = Callable[..., Array]

# A share within eps / 16, near one half, puts a log sum in an interval of width 0.54 eps.
_SHARE_EPS = 1 / 16
_LEAST_EPS = LEAST_EPS[8] / _SHARE_EPS
# The search closes in only if a share's error is well below one half.
_GREATEST_EPS = 0.5
# float64 rounds a score by up to 2⁻⁵⁰ of the product of the norms, and that is outside attention's
# guarantee. A key's and the sentinel's add up to under 4 times that, and may take half of eps.
_ROUNDING = 2 * 4 * 2.0**-50


def log_row_sums(
    q: ArrayLike,
    k: ArrayLike,
    *,
    scale: float = 1.0,
    eps: float = 1e-8,
    backend: Backend = "auto",
    workers: int = -1,
    progress: bool = False,
    check_values: bool = True,
) -> NDArray[np.float64]:
    r"""The logarithms of the sums :math:`S_i = \sum_j e^{\text{scale} \cdot q_i \cdot k_j}`.

    Give every key the value 1, and add a sentinel with the value 0 and the score :math:`\ln c_i`.
    Attention then returns :math:`S_i / (c_i + S_i)`, and a search on :math:`\ln c_i` finds the sum.
    The number of calls is logarithmic in the range of the scores.

    Parameters
    ----------
    q : array_like, shape (n, d)
    k : array_like, shape (m, d)
        Real and finite.
    scale : float, optional
    eps : float, optional
        The most that a logarithm may be off by, with rounding included.
    backend, workers, progress : optional
        As in `attention`.
    check_values : bool, optional
        If False, a row is NaN if it or a key isn't finite, or its scores are too large for `eps`.

    Returns
    -------
    ndarray of float64, shape (n,)
        It is ``-inf`` if there are no keys.

    Raises
    ------
    ValueError
        If `eps` can't be guaranteed. The floor is 1.6e-11, or 7e-15 of the bound on the scores.

    See Also
    --------
    sfda_numba.attention : With ``return_lse=True``, the same result from one call.

    Examples
    --------
    >>> import numpy as np
    >>> from sfda_numba.reductions import log_row_sums
    >>> np.exp(log_row_sums([[0], [1]], [[1], [2], [3]], scale=np.log(10))).round(3)
    array([   3., 1110.])
    """
    oracle = _oracle(backend, workers, progress)
    check_flags(check_values=check_values)
    q, k = _vectors(lambda x: np.isfinite(x) | (not check_values), "finite numbers", q=q, k=k)
    scale, eps = finite_scalar("scale", scale), finite_scalar("eps", eps)
    if not eps >= (least := _least_eps(q, k, scale) if check_values else _LEAST_EPS):
        raise ValueError(
            f"eps is {eps:g}; expected at least {least:.2g}, the floor for these scores"
        )
    is_good = np.isfinite(q).all(axis=1) & np.isfinite(k).all() & (_rounding(q, k, scale) <= eps)
    sums = np.full(len(q), np.nan)
    if is_good.any():
        sums[is_good] = _search(oracle, q[is_good], k, scale, min(eps, _GREATEST_EPS))
    return sums


def max_inner_products(
    a: ArrayLike,
    b: ArrayLike,
    *,
    backend: Backend = "auto",
    workers: int = -1,
    progress: bool = False,
) -> NDArray[np.int64]:
    r"""Each integer vector's greatest inner product with a set of others, exactly.

    At a scale of :math:`\lambda = \ln m + 2`, a row with the maximum :math:`M` has a log sum
    between :math:`\lambda M` and :math:`\lambda (M + 1) - 2`. An error of 1/2 leaves no doubt.

    Parameters
    ----------
    a : array_like, shape (n, d)
    b : array_like, shape (m, d)
        Whole numbers. `b` may be empty only if `a` is.
    backend, workers, progress : optional
        As in `attention`.

    Returns
    -------
    ndarray of int64, shape (n,)
        ``(a @ b.T).max(axis=1)``.

    Raises
    ------
    ValueError
        If the greatest norms in `a` and `b` have a product above about ``7e13 / (log(m) + 2)``,
        where float64's rounding of the scores could change the answer.

    Examples
    --------
    >>> from sfda_numba.reductions import max_inner_products
    >>> max_inner_products([[1, 2], [-1000, 0]], [[3, 4], [5, -6], [1, 5]])
    array([   11, -1000])
    """
    oracle = _oracle(backend, workers, progress)
    a, b = _vectors(lambda x: np.isfinite(x) & (x == np.rint(x)), "whole numbers", a=a, b=b)
    if len(a) and not len(b):
        raise ValueError(f"b has shape {b.shape}; expected at least one row to take a maximum over")
    scale = _log_count(b) + 2
    if not _least_eps(a, b, scale) <= _GREATEST_EPS:
        reach = float(_norms(a).max()) * float(_norms(b).max())
        raise ValueError(
            f"the product of the greatest norms in a and b is {reach:.3g}; expected at most "
            f"{_GREATEST_EPS / _ROUNDING / scale:.3g}, for an exact answer"
        )
    sums = _search(oracle, a, b, scale, _GREATEST_EPS)
    maxima: Array = np.floor((sums + 1) / scale)
    return maxima.astype(np.int64)


def has_orthogonal(
    a: ArrayLike,
    b: ArrayLike,
    *,
    backend: Backend = "auto",
    workers: int = -1,
    progress: bool = False,
) -> NDArray[np.bool_]:
    r"""Whether each Boolean vector is orthogonal to any of a set of others, from one call.

    A pair has the weight :math:`(10 m)^{-a \cdot b}`, so a row sums to at least 1 if it has an
    orthogonal pair, and otherwise to at most 1/10. Beside a sentinel of weight 1/2, attention gives
    at least 2/3 or at most 1/6.

    Parameters
    ----------
    a : array_like, shape (n, d)
    b : array_like, shape (m, d)
        Zeros and ones.
    backend, workers, progress : optional
        As in `attention`.

    Returns
    -------
    ndarray of bool, shape (n,)
        ``(a @ b.T == 0).any(axis=1)``. Its ``any()`` answers the orthogonal vectors problem.

    Examples
    --------
    >>> from sfda_numba.reductions import has_orthogonal
    >>> has_orthogonal([[1, 1, 0], [1, 0, 0]], [[0, 1, 1], [1, 0, 1]])
    array([False,  True])
    """
    oracle = _oracle(backend, workers, progress)
    a, b = _boolean_vectors(a, b)
    scale = -math.log(10) - _log_count(b)
    shares = _shares(oracle, scale * a, b, np.full(len(a), -math.log(2)), eps=1 / 8)
    return shares > (1 / 6 + 2 / 3) / 2


def orthogonal_parities(
    a: ArrayLike,
    b: ArrayLike,
    *,
    backend: Backend = "auto",
    workers: int = -1,
    progress: bool = False,
) -> NDArray[np.bool_]:
    r"""Whether each Boolean vector is orthogonal to an odd number of a set of others.

    Only orthogonal pairs add an odd term to :math:`\sum_j 2^{a \cdot b_j}`, and `log_row_sums`
    finds that integer exactly. The scale is :math:`\ln 2` in all: that factor on both `a` and `b`,
    as in the paper's first version, would give sums that aren't whole.

    Parameters
    ----------
    a : array_like, shape (n, d)
    b : array_like, shape (m, d)
        Zeros and ones.
    backend, workers, progress : optional
        As in `attention`.

    Returns
    -------
    ndarray of bool, shape (n,)
        ``(a @ b.T == 0).sum(axis=1) % 2 == 1``.

    Raises
    ------
    ValueError
        If a sum is above about 2.5e10, where the least `eps` can't tell it from its neighbours.

    Examples
    --------
    >>> from sfda_numba.reductions import orthogonal_parities
    >>> orthogonal_parities([[0, 0], [0, 1], [1, 0]], [[0, 1], [0, 1], [1, 0]])
    array([ True,  True, False])
    """
    oracle = _oracle(backend, workers, progress)
    a, b = _boolean_vectors(a, b)
    return _parities(oracle, a, b, _parity_eps(oracle, a, b))


def parity_test(
    a: ArrayLike,
    b: ArrayLike,
    *,
    rounds: int = 40,
    rng: int | np.random.Generator | None = None,
    backend: Backend = "auto",
    workers: int = -1,
    progress: bool = False,
) -> NDArray[np.bool_]:
    """`has_orthogonal` at a constant scale, from the `orthogonal_parities` of random halves of `b`.

    Parameters
    ----------
    a : array_like, shape (n, d)
    b : array_like, shape (m, d)
        Zeros and ones.
    rounds : int, optional
        The number of halves. Each finds a row that has an orthogonal pair with probability 1/2.
    rng : int or numpy.random.Generator, optional
        Passed to `numpy.random.default_rng`.
    backend, workers, progress : optional
        As in `attention`.

    Returns
    -------
    ndarray of bool, shape (n,)
        True is always right. A row that should be True is False with probability ``2 ** -rounds``.

    Raises
    ------
    ValueError
        Where `orthogonal_parities` would on the whole of `b`.

    Examples
    --------
    >>> from sfda_numba.reductions import parity_test
    >>> parity_test([[1, 0], [1, 1]], [[0, 1], [0, 1]], rng=0)
    array([ True, False])
    """
    oracle = _oracle(backend, workers, progress)
    a, b = _boolean_vectors(a, b)
    if (count := as_array("rounds", rounds, INTEGER)).shape != () or count < 1:
        raise ValueError(f"rounds is {rounds}; expected a positive integer")
    generator, eps = np.random.default_rng(rng), _parity_eps(oracle, a, b)
    is_found = np.zeros(len(a), bool)
    for _ in range(rounds):
        half = b[generator.random(len(b)) < 0.5]
        is_found[~is_found] = _parities(oracle, a[~is_found], half, eps)
    return is_found


def _shares(oracle: _Oracle, q: Array, k: Array, thresholds: Array, eps: float) -> Array:
    """S / (c + S) for each row, with ln c its threshold, which takes one more coordinate."""
    (m, d), keys = k.shape, np.pad(k, (0, 1))
    keys[m, d] = 1
    return oracle(np.column_stack([q, thresholds]), keys, 1 - keys[:, d], scale=1, eps=eps)


def _search(oracle: _Oracle, q: Array, k: Array, scale: float, eps: float) -> Array:
    """The log sums, within an `eps` that is between the least and the greatest.

    A call at the middle of a row's interval shows which half holds the sum, or else gives a share
    near one half, which pins it down.
    """
    if not len(k):
        return np.full(len(q), -np.inf)
    # Keys no longer than the sentinel keep the product of the norms, and so the rounding, small.
    size = _norms(k).max()
    q, k = (q * size * scale, k / size) if size and scale else (np.zeros_like(q), np.zeros_like(k))
    low, high = _log_count(k) - _norms(q), _log_count(k) + _norms(q)
    error = _SHARE_EPS * eps
    while len(rows := np.flatnonzero(high - low > eps)):
        middle = (low[rows] + high[rows]) / 2
        shares = _shares(oracle, q[rows], k, middle, error)
        low[rows] = np.maximum(low[rows], middle + _log_odds(shares - error))
        high[rows] = np.minimum(high[rows], middle + _log_odds(shares + error))
    return (low + high) / 2


@np.errstate(divide="ignore")
def _log_odds(share: Array) -> Array:
    share = share.clip(0, 1)
    return np.asarray(np.log(share) - np.log1p(-share))


@np.errstate(over="ignore", under="ignore", invalid="ignore")
def _rounding(q: Array, k: Array, scale: float) -> Array:
    """The least `eps` that leaves room for the rounding of each row's scores."""
    if not scale:
        return np.zeros(len(q))
    reach = _norms(q) * _norms(k).max(initial=0)
    return np.asarray(_ROUNDING * (reach * abs(scale) + _log_count(k)))


def _least_eps(q: Array, k: Array, scale: float) -> float:
    return float(_rounding(q, k, scale).max(initial=_LEAST_EPS))


def _parity_eps(oracle: _Oracle, a: Array, b: Array) -> float:
    """An `eps` at which the sums over any subset of `b` round to the right integers."""
    rough, scale = 0.01, math.log(2)
    bound = float(_search(oracle, a, b, scale, rough).max(initial=0)) + rough
    # A sum S is then off by at most S · (exp(0.4 / S) − 1), which is less than one half.
    eps, least = 0.4 * math.exp(-bound), _least_eps(a, b, scale)
    if eps < least:
        raise ValueError(
            f"the greatest sum of 2 ** (a · b) over b is about 2 ** {bound / scale:.1f}; expected "
            f"at most 2 ** {math.log2(0.4 / least):.1f}, for an exact parity"
        )
    return eps


def _parities(oracle: _Oracle, a: Array, b: Array, eps: float) -> Array:
    sums = np.rint(np.exp(_search(oracle, a, b, math.log(2), eps)))
    return np.asarray(sums % 2 == 1)


def _norms(vectors: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(np.hypot.reduce(vectors, axis=1, initial=0))


def _log_count(k: Array) -> float:
    return math.log(max(len(k), 1))


def _oracle(backend: Backend, workers: int, progress: bool) -> _Oracle:
    execution(backend, workers, progress, True)  # an empty input makes no call to check them
    return functools.partial(attention, backend=backend, workers=workers, progress=progress)


def _vectors(is_valid: Callable[[Array], Array], expected: str, **sets: ArrayLike) -> list[Array]:
    """Two sets of vectors of one length, in double precision."""
    arrays: list[Array] = []
    for name, value in sets.items():
        array = as_array(name, value, REAL).astype(np.float64)
        d = arrays[0].shape[1] if arrays else "d"
        if array.ndim != 2 or d not in ("d", array.shape[1]):
            raise ValueError(f"{name} has shape {array.shape}; expected (rows, {d})")
        if len(invalid := array[~is_valid(array)]):
            raise ValueError(f"{name} has the entry {invalid[0]:g}; expected {expected}")
        arrays.append(array)
    return arrays


def _boolean_vectors(a: ArrayLike, b: ArrayLike) -> list[Array]:
    return _vectors(lambda x: (x == 0) | (x == 1), "zeros and ones", a=a, b=b)
