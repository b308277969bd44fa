"""The forward pass of delta attention."""

from __future__ import annotations

from typing import Any, Literal

from numpy.typing import ArrayLike, NDArray

from .._backends import execution
from .._core.arguments import Backend, check_choice, check_flags
from .._core.arrays import is_on_gpu, to_host
from .._core.backend import Execution
from .._core.problems import Array, DeltaProblem
from .._cpu.runtime.replay import replays
from .._gpu.placement import placed
from ._shapes import ARRAYS, Layout, check_overwritable, make_problem
from ._values import check_gates, check_overflow, clear_padding, with_safe_bounds


@replays
@placed(unmoved=ARRAYS, replays=True)
def sfda(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_decay: ArrayLike | None,
    beta: ArrayLike,
    *,
    phase: ArrayLike | None = None,
    rotation: ArrayLike | None = None,
    permutation: ArrayLike | None = None,
    erase: ArrayLike | None = None,
    scale: float | None = None,
    normalize: bool = False,
    initial_state: ArrayLike | None = None,
    overwrite_state: bool = False,
    cu_seqlens: ArrayLike | None = None,
    method: Literal["auto", "chunk", "recurrent"] = "auto",
    backend: Backend = "auto",
    workers: int = -1,
    progress: bool = False,
    check_values: bool = True,
) -> tuple[NDArray[Any], NDArray[Any]]:
    r"""Semidirect Fourier Delta Attention.

    Each head keeps a ``(d, dv)`` state :math:`S`. A token moves and decays it, corrects what it
    holds for the key, and reads it with the query:

    .. math::

        \bar S &= \operatorname{diag}(e^{g + i\theta})\, S[\pi] \\
        S &= \bar S + k\,(\beta v^* - e^* \bar S) \\
        o &= \text{scale} \cdot S^* q

    Here :math:`g` is `log_decay`, :math:`\theta` is `phase`, :math:`\pi` is `permutation`,
    :math:`e` is `erase`, and :math:`^*` is the conjugate transpose. With real inputs and no
    control, this is Kimi Delta Attention.

    Parameters
    ----------
    q, k : array_like, shape (B, T, H, d)
        Queries and keys, real or complex. For one sequence with one head, every argument and
        result may drop its batch and head axes, so that `q` is ``(T, d)``.
    v : array_like, shape (B, T, HV, dv)
        Values. ``HV`` is a multiple of ``H``; value head ``h`` uses key head ``h // (HV // H)``.
    log_decay : array_like, shape (B, T, HV, d) or (B, T, HV), or None
        The logarithm of the decay, in ``[-inf, 0]``; ``-inf`` resets a row of the state. A positive
        entry up to ``2 ** -16``, as rounding may leave, counts as 0. Beside `rotation`, the last
        axis is ``d / 2``. Here and in the next five arguments, axes of size 1 broadcast.
    beta : array_like, shape (B, T, HV), or scalar
        The real strength of each write.
    phase : array_like, shape (B, T, HV, d), optional
        Radians per step, at most ``1e12`` in size. It makes the results complex. Phases are summed
        in double precision, so a float64 phase keeps its accuracy beside float32 tensors.
    rotation : array_like, shape (B, T, HV, d / 2), optional
        The real counterpart of `phase`: rows ``2j`` and ``2j + 1`` of the state turn by
        ``[[cos, -sin], [sin, cos]]``. It excludes `phase` and `permutation`.
    permutation : array_like of int, shape (B, T, HV, d), optional
        Row ``i`` of the state comes from row ``permutation[..., i]``.
    erase : array_like, shape (B, T, HV, d), optional
        The key at which the state is read before a write. The default is ``beta * k``.
        `normalize` doesn't touch it.
    scale : float, optional
        The factor on the outputs. The default is ``d ** -0.5``.
    normalize : bool, optional
        Divide each query and key by ``sqrt(sum(abs(x) ** 2) + 1e-6)``.
    initial_state : array_like, shape (N, HV, d, dv), optional
        The state before the first token; zero by default. ``N`` is ``B``, or the number of packed
        sequences.
    overwrite_state : bool, optional
        Update `initial_state` in place and return it. It must be a writable array with the dtype of
        the results, and overlap neither itself nor another argument.
    cu_seqlens : array_like of int, shape (N + 1,), optional
        Where each of ``N`` packed sequences starts, and then ``T``. It needs ``B = 1``. Sequences
        may be empty.
    method : {'auto', 'chunk', 'recurrent'}, optional
        The chunk-WY algorithm, or one token at a time. 'auto' takes the latter for sequences of a
        few tokens, for tiny heads, and on a GPU of compute capability 7.5, which has no other.
    backend : {'auto', 'cpu', 'cuda', 'reference'}, optional
        'auto' runs where the arrays live. 'cuda' copies NumPy arrays in and out, and takes those of
        CuPy, PyTorch and Numba as they are. 'reference' is plain NumPy in double precision.
    workers : int, optional
        The most threads to use. Negative values count back from what the process may use, which
        is the default: the least of its affinity, its cgroup's quota, ``OMP_NUM_THREADS`` and
        ``NUMBA_NUM_THREADS``. Results don't depend on it.
    progress : bool, optional
        Show a progress bar on long calls.
    check_values : bool, optional
        If False, bad values and overflow give NaN or infinity instead of an error, and a call on
        arrays that are on the GPU doesn't wait for it.

    Returns
    -------
    output : ndarray, shape (B, T, HV, dv)
        In single precision if `q`, `k` and `v` are all single or half, and otherwise in double.
        It is complex if any argument is, or if `phase` is given.
    state : ndarray, shape (N, HV, d, dv)
        The state after the last token, in the same dtype.

    Raises
    ------
    ValueError, TypeError
        If an argument is bad. `initial_state` is then untouched.
    OverflowError
        If finite inputs give results that aren't. The recurrence is stable when
        :math:`0 \le \beta |k|^2 \le 2`. An overwritten state survives this, and Ctrl-C, only if a
        sequence has more than 16 tokens.

    See Also
    --------
    sfda_vjp

    Notes
    -----
    A NaN in the inputs reaches only later results of its own head and sequence.

    References
    ----------
    .. [1] T. Zhang, "Semidirect Fourier Delta Attention: Phase-Controlled Delta Memory with
       Constructive Chunk-WY Kernels", arXiv:2607.11897.

    Examples
    --------
    Store a value under each of two keys, then replace the first. Every token asks for the first.

    >>> import numpy as np
    >>> from sfda_numba import sfda
    >>> q = [[1, 0], [1, 0], [1, 0]]
    >>> k = [[1, 0], [0, 1], [1, 0]]
    >>> output, state = sfda(q, k, [[5], [7], [9]], None, beta=1, scale=1)
    >>> output.ravel(), state.ravel()
    (array([5., 5., 9.]), array([9., 7.]))

    With no writes, a phase counts: each step here adds 0, 1 or 2, modulo 5.

    >>> steps = np.array([[2], [2], [0], [2], [1]])
    >>> ones = np.ones((5, 1))
    >>> phase = 2 * np.pi / 5 * steps
    >>> output, _ = sfda(ones, ones, ones, None, 0, phase=phase, initial_state=[[1]])
    >>> np.rint(np.angle(output.conj().ravel()) * 5 / (2 * np.pi)).astype(int) % 5
    array([2, 4, 4, 1, 2])
    """
    how = execution(backend, workers, progress, check_values)
    problem, layout = make_problem(
        q, k, v, log_decay, beta, phase, rotation, permutation, erase,
        scale, normalize, initial_state, cu_seqlens, how.backend.xp,
    )  # fmt: skip
    output = how.backend.xp.empty(problem.v.shape, problem.dtype)
    return solve(problem, layout, method, initial_state, overwrite_state, output, None, how)


def solve(
    problem: DeltaProblem,
    layout: Layout,
    method: str,
    initial_state: Any,
    overwrite_state: bool,
    output: Array,
    checkpoints: Array | None,
    how: Execution,
) -> tuple[Array, Array]:
    """The results of `sfda`. The backend fills in `output`, and any checkpoints that it needs."""
    check_choice("method", method, ("auto", "chunk", "recurrent"))
    check_flags(overwrite_state=overwrite_state)
    backend, check_values, padded = how.backend, how.check_values, output
    if layout.is_packed:
        problem = with_safe_bounds(problem, check_values)
        output = clear_padding(padded, problem)
    if overwrite_state:
        check_overwritable(initial_state, problem, backend.xp)

    if 0 in problem.state_shape:
        if check_values:
            check_gates(problem)
        output[...] = 0
        state = backend.xp.zeros(problem.state_shape, problem.dtype)
        in_place = False
    else:
        in_place = overwrite_state and backend.works_in_place(problem, how)
        if check_values and in_place:  # an error must leave the state as it was
            check_gates(problem)
        result = backend.delta_forward(problem, method, in_place, output, checkpoints, how)
        if check_values and not result.is_finite:
            check_gates(problem)
            check_overflow(problem, result)
        state = result.state

    output, state = layout.as_given(padded, state)
    if not overwrite_state:
        return output, state
    if not in_place:
        initial_state[...] = state if is_on_gpu(initial_state) else to_host(state)
    return output, initial_state
