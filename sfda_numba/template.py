"""The delta rule with an arbitrary matrix for each symbol, and two systems that it realises.

This is the unrestricted template of T. Zhang, "Semidirect Fourier Delta Attention:
Phase-Controlled Delta Memory with Constructive Chunk-WY Kernels", arXiv:2607.11897.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._backends import execution
from ._core.arguments import (
    INTEGER,
    Backend,
    as_array,
    check_allocatable,
    check_flags,
    result_dtype,
)
from ._core.arrays import is_on_gpu
from ._core.backend import Execution
from ._core.problems import Array, DeltaProblem, DeltaResult
from ._core.symbols import as_indices, as_sequences, as_table, check_finite, one_hot
from .delta._shapes import make_problem
from .delta._values import check_overflow, with_safe_bounds

__all__ = ["affine_lift", "dense_delta", "one_hot_matrices", "run_affine", "run_automaton"]


def dense_delta(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    matrices: ArrayLike,
    symbols: ArrayLike,
    beta: ArrayLike,
    *,
    scale: float | None = None,
    normalize: bool = False,
    initial_state: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    every_state: bool = False,
    backend: Backend = "auto",
    workers: int = -1,
    progress: bool = False,
    check_values: bool = True,
) -> tuple[NDArray[Any], NDArray[Any]]:
    r"""Delta attention whose control is a dense matrix, chosen by each token's symbol.

    .. math::

        S &\gets (I - \beta k k^*)\, A_\sigma S + \beta k v^* \\
        o &= \text{scale} \cdot S^* q

    A token costs :math:`O(d^2 d_v)`, where one of `sfda` costs :math:`O(d\, d_v)`.

    Parameters
    ----------
    q, k : array_like, shape (B, T, H, d)
    v : array_like, shape (B, T, HV, dv)
        As in `sfda`, so one sequence with one head may drop its batch and head axes.
    matrices : array_like, shape (alphabet, d, d)
        A finite matrix for each symbol, real or complex. They keep their precision beside float32
        tensors.
    symbols : array_like of int, shape (B, T, HV)
        Each token's matrix. Axes of size 1 broadcast.
    beta : array_like, shape (B, T, HV), or scalar
        The real strength of each write.
    scale, normalize, initial_state, cu_seqlens : optional
        As in `sfda`.
    every_state : bool, optional
        Return the state after each token, and not only after the last.
    backend, workers, progress : optional
        As in `sfda`.
    check_values : bool, optional
        If False, unknown symbols, bad matrices and overflow give NaN or infinity, not an error.

    Returns
    -------
    output : ndarray, shape (B, T, HV, dv)
        In single precision if `q`, `k` and `v` are all single or half, and otherwise in double. It
        is complex if any argument is. The arithmetic is always in double precision.
    state : ndarray, shape (N, HV, d, dv), or (B, T, HV, d, dv) with `every_state`
        In the same dtype.

    Raises
    ------
    ValueError, TypeError
        If an argument is bad.
    OverflowError
        If finite inputs give results that aren't. The recurrence is stable when
        :math:`0 \le \beta |k|^2 \le 2` and no matrix has a norm above 1.

    See Also
    --------
    sfda_numba.sfda, run_automaton, run_affine

    Examples
    --------
    Write 5 in the first row, add that row to the second twice, and read the second throughout.

    >>> from sfda_numba.template import dense_delta
    >>> keep, add = [[1, 0], [0, 1]], [[1, 0], [1, 1]]
    >>> q, k, v = [[0, 1]] * 3, [[1, 0]] * 3, [[5]] * 3
    >>> output, state = dense_delta(q, k, v, [keep, add], [0, 1, 1], beta=[1, 0, 0], scale=1)
    >>> output.ravel(), state.ravel()
    (array([ 0.,  5., 10.]), array([ 5., 10.]))
    """
    how = execution(backend, workers, progress, check_values)
    if not how.backend.dense_delta:
        raise NotImplementedError(
            f"backend is {backend!r}, but dense matrices have no GPU kernel; use 'cpu'"
        )
    check_flags(every_state=every_state)
    given = {"q": q, "k": k, "v": v, "beta": beta, "initial_state": initial_state}
    for name, x in (given | {"cu_seqlens": cu_seqlens}).items():
        if is_on_gpu(x):
            as_array(name, x)  # it raises
    problem, layout = make_problem(
        q, k, v, None, beta, None, None, None, None, scale, normalize, initial_state, cu_seqlens, np
    )
    matrices, indices = _as_matrices(matrices, layout.d), as_array("symbols", symbols, INTEGER)
    symbols = layout.gate("symbols", indices, INTEGER, ())
    if every_state:
        check_allocatable("the states", (*symbols.shape, layout.d, layout.dv), problem.dtype)
    if layout.is_packed:
        problem = with_safe_bounds(problem, check_values)
    if check_values:
        check_finite("matrices", matrices)
        as_indices("symbols", indices, len(matrices))
    elif (is_unknown := (symbols < 0) | (symbols >= len(matrices))).any():
        symbols = np.where(is_unknown, len(matrices), symbols.astype(np.intp))
        matrices = np.concatenate([matrices, np.full((1, layout.d, layout.d), np.nan)])
    if matrices.dtype.kind == "c":
        problem = problem._replace(dtype=np.promote_types(problem.dtype, np.complex64))

    output, state, history = _solve(problem, matrices, symbols, every_state, how)
    output, state = layout.as_given(output, state)
    if every_state:
        return output, history[0, :, 0] if layout.is_bare else history
    return output, state


def _solve(
    problem: DeltaProblem, matrices: Array, symbols: Array, every_state: bool, how: Execution
) -> tuple[Array, Array, Array]:
    """The output, the last state and, if they are wanted, all the states."""
    d, dv = problem.state_shape[2:]
    output = np.zeros(problem.v.shape, problem.dtype)
    history = np.empty((*symbols.shape, d, dv if every_state else 0), problem.dtype)
    state = np.zeros(problem.state_shape, np.promote_types(problem.dtype, np.float64))
    if problem.initial_state is not None:
        state[...] = problem.initial_state
    if state.size:
        matrices, symbols = matrices.astype(state.dtype), symbols.astype(np.intp)
        assert how.backend.dense_delta
        how.backend.dense_delta(problem, matrices, symbols, output, state, history, how)
    with np.errstate(over="ignore", under="ignore"):
        state = state.astype(problem.dtype)

    if how.check_values and not all(np.isfinite(x).all() for x in (output, state, history)):
        # An intermediate state can overflow single precision although every output is finite.
        marked = np.where(np.expand_dims(np.isfinite(history).all(axis=(3, 4)), 3), output, np.nan)
        check_overflow(problem, DeltaResult(marked, state, False), "no matrix with a norm above 1")
    return output, state, history


def one_hot_matrices(table: ArrayLike) -> NDArray[np.float32]:
    """The matrices that move a finite automaton's state, as a one-hot vector.

    Parameters
    ----------
    table : array_like of int, shape (alphabet, states)
        ``table[symbol, state]`` is the next state.

    Returns
    -------
    ndarray, shape (alphabet, states, states)
        Column ``i`` of a symbol's matrix is the one-hot vector of ``table[symbol, i]``.

    Examples
    --------
    >>> from sfda_numba.template import one_hot_matrices
    >>> one_hot_matrices([[1, 1]])
    array([[[0., 0.],
            [1., 1.]]], dtype=float32)
    """
    table = as_table(table)
    is_next: Array = np.arange(table.shape[1])[:, None] == table[:, None, :]
    return is_next.astype(np.float32)


def run_automaton(
    table: ArrayLike,
    symbols: ArrayLike,
    start: int = 0,
    *,
    backend: Backend = "auto",
    workers: int = -1,
    progress: bool = False,
) -> NDArray[np.intp]:
    """Run any deterministic finite automaton, exactly, as `dense_delta` with no writes.

    Parameters
    ----------
    table : array_like of int, shape (alphabet, states)
        ``table[symbol, state]`` is the next state.
    symbols : array_like of int, shape (T,) or (B, T)
    start : int, optional
        The state before the first symbol.
    backend, workers, progress : optional
        As in `sfda`.

    Returns
    -------
    ndarray of int, shaped like `symbols`
        The state after each symbol.

    See Also
    --------
    sfda_numba.memories.PermutationAutomaton : Cheaper, when no two states merge.

    Examples
    --------
    The number of ones at the end of the input, up to two:

    >>> from sfda_numba.template import run_automaton
    >>> run_automaton([[0, 0, 0], [1, 2, 2]], [1, 1, 1, 0, 1])
    array([1, 2, 2, 0, 1])
    """
    matrices = one_hot_matrices(table)
    states = np.arange(matrices.shape[1], dtype=np.float32)
    output, _ = _unforced(
        matrices, symbols, one_hot(start, len(states)), states, check_values=True,
        backend=backend, workers=workers, progress=progress,
    )  # fmt: skip
    return output.astype(np.intp)


def affine_lift(matrices: ArrayLike, offsets: ArrayLike) -> NDArray[Any]:
    """The matrices ``[[A, b], [0, 1]]``, which take ``[x, 1]`` to ``[A x + b, 1]``.

    Parameters
    ----------
    matrices : array_like, shape (alphabet, d, d)
    offsets : array_like, shape (alphabet, d)
        ``A`` and ``b`` for each symbol, finite, and real or complex.

    Returns
    -------
    ndarray, shape (alphabet, d + 1, d + 1)
        In single precision if both arguments are single or half, and otherwise in double.

    Examples
    --------
    >>> from sfda_numba.template import affine_lift
    >>> affine_lift([[[2]]], [[3]])
    array([[[2., 3.],
            [0., 1.]]])
    """
    return _lift(matrices, offsets, check_values=True)


def _lift(matrices: ArrayLike, offsets: ArrayLike, check_values: bool) -> Array:
    offsets = as_array("offsets", offsets)
    if offsets.ndim != 2:
        raise ValueError(f"offsets has shape {offsets.shape}; expected (alphabet, d)")
    alphabet, d = offsets.shape
    matrices = _as_matrices(matrices, d)
    if len(matrices) != alphabet:
        raise ValueError(f"offsets has shape {offsets.shape}; expected {matrices.shape[:2]}")
    if check_values:
        check_finite("matrices", matrices)
        check_finite("offsets", offsets)
    is_complex = np.iscomplexobj(matrices) or np.iscomplexobj(offsets)
    lifted = np.zeros((alphabet, d + 1, d + 1), result_dtype((matrices, offsets), is_complex))
    lifted[:, :d, :d], lifted[:, :d, d], lifted[:, d, d] = matrices, offsets, 1
    return lifted


def run_affine(
    matrices: ArrayLike,
    offsets: ArrayLike,
    symbols: ArrayLike,
    start: ArrayLike | None = None,
    *,
    backend: Backend = "auto",
    workers: int = -1,
    progress: bool = False,
    check_values: bool = True,
) -> NDArray[Any]:
    """Run ``x ← A[symbol] x + b[symbol]``, as `dense_delta` on its `affine_lift` with no writes.

    Parameters
    ----------
    matrices : array_like, shape (alphabet, d, d)
    offsets : array_like, shape (alphabet, d)
    symbols : array_like of int, shape (T,) or (B, T)
    start : array_like, shape (d,), optional
        ``x`` before the first symbol; zero by default.
    backend, workers, progress, check_values : optional
        As in `dense_delta`.

    Returns
    -------
    ndarray, shape (T, d) or (B, T, d)
        ``x`` after each symbol, in the precision of the lift.

    Examples
    --------
    Read a binary number, a digit at a time:

    >>> from sfda_numba.template import run_affine
    >>> run_affine([[[2]], [[2]]], [[0], [1]], [1, 0, 1, 1]).ravel()
    array([ 1.,  2.,  5., 11.])
    """
    lifted = _lift(matrices, offsets, check_values)
    d = lifted.shape[1] - 1
    start = np.zeros(d) if start is None else as_array("start", start)
    if start.shape != (d,):
        raise ValueError(f"start has shape {start.shape}; expected {(d,)}")
    if check_values:
        check_finite("start", start)
    _, states = _unforced(
        lifted, symbols, np.append(start, 1), np.zeros(d + 1, lifted.dtype), check_values,
        every_state=True, backend=backend, workers=workers, progress=progress,
    )  # fmt: skip
    return states.reshape(*np.shape(symbols), d + 1)[..., :d]


def _unforced(
    matrices: Array,
    symbols: ArrayLike,
    start: Array,
    query: Array,
    check_values: bool,
    **options: Any,
) -> tuple[Array, Array]:
    """`dense_delta` on one column, with no writes. The output is shaped like the symbols."""
    symbols = as_sequences(symbols)
    if check_values:  # here, the message has the position as the caller knows it
        as_indices("symbols", symbols, len(matrices))
    tokens = np.atleast_2d(symbols)[..., None]
    q = np.broadcast_to(query, (*tokens.shape, len(query)))
    k = np.broadcast_to(np.float32(0), q.shape)
    state = np.broadcast_to(start[:, None], (len(tokens), 1, len(start), 1))
    output, state = dense_delta(
        q, k, k[..., :1], matrices, tokens, 0,
        scale=1, initial_state=state, check_values=check_values, **options,
    )  # fmt: skip
    return output.reshape(symbols.shape), state


def _as_matrices(value: ArrayLike, d: int) -> Array:
    matrices = as_array("matrices", value)
    if matrices.shape[1:] != (d, d):
        raise ValueError(f"matrices has shape {matrices.shape}; expected (alphabet, {d}, {d})")
    return matrices
