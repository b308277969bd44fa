"""The key index: built once, for any scale or bandwidth."""

from __future__ import annotations

import os
import threading
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._backends import execution
from .._core.arguments import (
    REAL,
    as_array,
    check_allocatable,
    check_choice,
    check_flags,
    finite_scalar,
    result_dtype,
)
from .._core.problems import Array
from .._core.workers import worker_count
from .._cpu.index.forest import MOST_AXES, RECENT, Forest, rival_seconds
from .._cpu.index.store import Store
from .._cpu.index.walk import Request
from ._arguments import tolerance, with_columns
from ._attention_arguments import validate_attention
from ._budget import total_error
from ._forward import forward
from ._gaussian import kernel_log_density, kernel_regression
from ._gaussian_arguments import bandwidths
from ._index_arguments import as_points, as_rows, describe_invalid, parse_keys, would_round
from ._inputs import SoftmaxInputs
from ._problem import Results, Score

# The version of what a pickle holds.
_FORMAT = 1
_NO_WIDTHS = np.empty(0)


class KeyIndex:
    """Keys that are preprocessed once, to answer queries in far less than linear time.

    It is a k-d tree with polynomial moments in its nodes. Those depend on no scale or bandwidth, so
    one index serves them all. Each method equals the function of its name on all the keys so far,
    under the same guarantee.

    Parameters
    ----------
    keys : array_like, shape (m, d) or (m,)
        Real coordinates, which are copied. `m` may be 0.
    values : array_like, shape (m, dv) or (m,), optional
        Without them, the index gives only `lse` and densities.
    bias : array_like, shape (m,), optional
        A term for each key's score, which for a Gaussian kernel is its log weight. ``-inf`` masks
        the key.
    eps : float, optional
        As in `attention`, for every query.
    backend : {'auto', 'cpu'}, optional
        The index is for the CPU.
    workers, progress : optional
        As in `attention`. Each method can override them.
    check_values : bool, optional
        If False, a bad key, value or bias makes every later result NaN instead of raising.

    See Also
    --------
    attention, kernel_regression, kernel_log_density, scipy.spatial.KDTree

    Notes
    -----
    The tree is built by the first query that needs it. Above four dimensions it has no moments, and
    only prunes. Above eight, and for a batch so large that they are faster, the functions are
    called instead. So a query's result may differ, within `eps`, with the batch that it is in.

    Threads may query at once, and while another appends. A pickle holds the data and the
    parameters, and not the tree.

    References
    ----------
    .. [1] S. Gupta, B. Huang, B. Saha, Y. Xu and C. Ye, "Subquadratic Algorithms and Hardness for
       Attention with Any Temperature", arXiv:2505.14840.

    Examples
    --------
    >>> from sfda_numba import KeyIndex
    >>> index = KeyIndex([0, 1], [10, 20])
    >>> index.append(2, 60)
    >>> index.attention([1, -1], scale=1e6).round(6)
    array([60., 10.])
    >>> index.kernel_regression([0.5], bandwidth=0.1).round(6)
    array([15.])
    """

    def __init__(
        self,
        keys: ArrayLike,
        values: ArrayLike | None = None,
        *,
        bias: ArrayLike | None = None,
        eps: float | None = None,
        backend: Literal["auto", "cpu"] = "auto",
        workers: int = -1,
        progress: bool = False,
        check_values: bool = True,
    ) -> None:
        check_choice("backend", backend, ("auto", "cpu"))
        check_flags(progress=progress, check_values=check_values)
        worker_count(workers)
        k = with_columns("keys", as_points("keys", keys))
        if k.ndim != 2 or not k.shape[1]:
            raise ValueError(f"keys has shape {k.shape}; expected (m, d) with d > 0, or (m,)")
        given = None if values is None else as_array("values", values, REAL)
        v = k[:, :0] if given is None else with_columns("values", given)
        if v.ndim != 2:
            raise ValueError(f"values has shape {v.shape}; expected one or two axes")
        self._value_shape = None if given is None else given.shape[1:]
        # Queries in double precision may have this eps even if the keys are single.
        self._eps = None if eps is None else tolerance(eps, np.dtype(float))
        self._workers, self._progress, self._check_values = workers, progress, check_values
        dtype = result_dtype((k, v))
        check_allocatable("the index", (len(k), k.shape[1] + v.shape[1]), dtype)
        self._store = Store.empty(k.shape[1], v.shape[1], dtype)
        self._forest = self._empty_forest(self._store)
        self._locks: dict[int, threading.Lock] = {}
        self.append(k, given, bias=bias)

    def __len__(self) -> int:
        """The number of keys, with those that are masked."""
        return self._store.length

    def __repr__(self) -> str:
        d, dv = self._store.keys.shape[1], self._store.values.shape[1]
        return f"<KeyIndex of {len(self)} keys, d={d}, dv={dv}, {self._store.keys.dtype}>"

    def append(
        self, keys: ArrayLike, values: ArrayLike | None = None, *, bias: ArrayLike | None = None
    ) -> None:
        """Add one key or several. If this raises or is interrupted, the index is as it was.

        Parameters
        ----------
        keys : array_like, shape (n, d) or (d,)
            For ``d = 1``, also a scalar or shape (n,). Keys or values that aren't single or half
            turn an index in single precision into one in double.
        values : array_like, optional
            One for each key, if and only if the index has values.
        bias : array_like, optional
            One for each key. The default is 0.
        """
        d = self._store.keys.shape[1]
        k, v, b = parse_keys(as_points("keys", keys), values, bias, d, self._value_shape)
        with self._lock():
            old = self._store
            new = old.extended(k, v, b, result_dtype((old.keys, k, v)))
            if self._check_values and not new.is_valid:
                raise ValueError(describe_invalid(k, v, b))
            if new.keys.dtype != old.keys.dtype:  # the default eps is smaller now
                self._forest = self._empty_forest(new)
            self._store = new

    def attention(
        self,
        q: ArrayLike,
        *,
        scale: float | None = None,
        return_lse: bool = False,
        workers: int | None = None,
        progress: bool | None = None,
    ) -> Any:
        """`sfda_numba.attention` over the keys so far.

        Parameters
        ----------
        q : array_like, shape (..., d)
            One query or several. For ``d = 1``, also a scalar or shape (n,).
        scale : float, optional
            The inverse temperature, of any sign. The default is ``d ** -0.5``.
        return_lse : bool, optional
            Also return the logarithm of each row's sum of exponentials.
        workers, progress : optional
            By default, the index's.

        Returns
        -------
        output : ndarray, shape (..., dv), or (...) if the values are 1-D, or None if there are none
        lse : ndarray of float64, shape (...)
            Only if `return_lse` is True.
        """
        if return_lse is not False:
            check_flags(return_lse=return_lse)
        if self._value_shape is None and not return_lse:
            raise ValueError("the index has no values; expected them, or return_lse=True")
        (q, rows), how = self._queries("q", q), self._options(workers, progress)
        scale = q.shape[1] ** -0.5 if scale is None else finite_scalar("scale", scale)
        found = self._try_walk(q, _NO_WIDTHS, scale, False, *how)
        found = found or self._attend(q, scale, return_lse, *how)
        output = None if self._value_shape is None else found[0].reshape(rows + self._value_shape)
        return (output, found[1].reshape(rows)) if return_lse else output

    def kernel_regression(
        self,
        queries: ArrayLike,
        bandwidth: ArrayLike,
        *,
        workers: int | None = None,
        progress: bool | None = None,
    ) -> NDArray[Any]:
        """`sfda_numba.kernel_regression` on the keys so far, with the bias as `log_weights`.

        Parameters
        ----------
        queries : array_like, shape (..., d)
            One query or several. For ``d = 1``, also a scalar or shape (n,).
        bandwidth : float or array_like of shape (d,)
            The kernel's standard deviation, for all axes or for each.
        workers, progress : optional
            By default, the index's.

        Returns
        -------
        fitted : ndarray, shape (..., dv), or (...) if the values are 1-D
        """
        if self._value_shape is None:
            raise ValueError("the index has no values; expected them for kernel_regression")
        (q, rows), how = self._queries("queries", queries), self._options(workers, progress)
        widths = bandwidths(bandwidth, q.shape[1])
        if found := self._try_walk(q, widths, 1.0, False, *how):
            fitted = found[0]
        else:
            k, v, bias = self._store.arrays()
            fitted = kernel_regression(q, k, v, bandwidth, log_weights=bias, **self._keywords(*how))
        return fitted.reshape(rows + self._value_shape)

    def kernel_log_density(
        self,
        queries: ArrayLike,
        bandwidth: ArrayLike,
        *,
        workers: int | None = None,
        progress: bool | None = None,
    ) -> NDArray[np.float64]:
        """`sfda_numba.kernel_log_density` of the keys so far, with the bias as `log_weights`.

        Parameters
        ----------
        queries, bandwidth, workers, progress
            As in `KeyIndex.kernel_regression`.

        Returns
        -------
        log_pdf : ndarray of float64, shape (...)
        """
        (q, rows), how = self._queries("queries", queries), self._options(workers, progress)
        widths = bandwidths(bandwidth, q.shape[1])
        if found := self._try_walk(q, widths, 1.0, True, *how):
            log_pdf = found[1]
        else:
            k, _, bias = self._store.arrays()
            log_pdf = kernel_log_density(q, k, bandwidth, log_weights=bias, **self._keywords(*how))
        return cast(Array, log_pdf.reshape(rows))

    def __getstate__(self) -> dict[str, Any]:
        (keys, values, bias), shape = self._store.arrays(), self._value_shape
        shaped = None if shape is None else values.reshape(len(keys), *shape)
        data = {"format": _FORMAT, "keys": keys, "values": shaped, "bias": bias}
        # A count back from this machine's cores may be too many for another.
        return data | self._keywords(max(int(self._workers), -1), self._progress)

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = dict(state)
        if (version := arguments.pop("format")) > _FORMAT:
            raise ValueError(
                f"this KeyIndex was stored in format {version}; expected at most {_FORMAT}, so "
                "upgrade sfda_numba"
            )
        KeyIndex.__init__(self, **arguments)

    def _lock(self) -> threading.Lock:
        """This process's own, since a fork copies a lock without the thread that holds it."""
        return self._locks.get(pid := os.getpid()) or self._locks.setdefault(pid, threading.Lock())

    def _empty_forest(self, store: Store) -> Forest:
        dtype = store.keys.dtype
        return Forest.empty(store.keys.shape[1], self._eps or tolerance(None, dtype))

    def _queries(self, name: str, value: ArrayLike) -> tuple[Array, tuple[int, ...]]:
        return as_rows(name, as_points(name, value), self._store.keys.shape[1])

    def _options(self, workers: int | None, progress: bool | None) -> tuple[int, bool]:
        if workers is not None:
            worker_count(workers)
        if progress is not None:
            check_flags(progress=progress)
        return workers or self._workers, self._progress if progress is None else progress

    def _keywords(self, workers: int, progress: bool) -> dict[str, Any]:
        """Those of the one-shot functions."""
        options = {"workers": workers, "progress": progress, "check_values": self._check_values}
        return {"eps": self._eps, **options}

    def _attend(
        self, q: Array, scale: float, wants_lse: bool, workers: int, progress: bool
    ) -> Results:
        """The one-shot `attention`, less its parsing, which is a third of the shortest calls."""
        k, v, bias = self._store.arrays()
        dtype, rows, each = result_dtype((q, k)), q.shape[:1], v.shape[1:]
        check_allocatable("the result", rows + each, dtype)
        rest = Score(scale), len(k), tolerance(self._eps, dtype), dtype, "auto"
        inputs = SoftmaxInputs(q, k, v, bias, None, (), rows, each, *rest)
        how = execution("cpu", workers, progress, self._check_values)
        return forward(inputs, validate_attention, wants_lse, how)

    def _try_walk(
        self, q: Array, widths: Array, scale: float, is_density: bool, workers: int, progress: bool
    ) -> Results | None:
        """The output and `lse`, unless a one-shot function is faster or must judge the input."""
        forest, store = self._forest, self._store  # in this order, the store has the trees' keys
        (n, d), dv = q.shape, 0 if is_density else store.values.shape[1]
        if not (n and store.is_moderate and d <= MOST_AXES):
            return None
        dtype = q.dtype if q.dtype is store.keys.dtype else result_dtype((q, store.keys))
        eps = tolerance(self._eps, dtype)
        if not (rival := rival_seconds(store, n, dv, widths, eps, dtype)):
            return None
        if q.dtype is not dtype:
            if would_round(q):
                return None
            q = q.astype(dtype)
        if store.length - forest.bounds[-1] > RECENT:
            with self._lock():
                forest, seen, store = self._forest, store, self._store
                # An append since then may have changed the precision, and with it eps.
                if not store.is_moderate or store.keys.dtype != seen.keys.dtype:
                    return None
                if store.length - forest.bounds[-1] > RECENT:
                    forest = self._forest = forest.covering(store, widths, workers)
        if n > 1:
            check_allocatable("the result", (n, dv or 1), dtype)
        results = np.empty((n, dv), dtype), np.empty(n)
        request = Request(widths, scale, total_error(eps), is_density, store.common_bias())
        is_done = forest.try_attend(store, q, request, rival, results, workers, progress)
        return results if is_done else None
