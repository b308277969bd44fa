"""The constructive WY factors of a chunk, and its summary."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._backends import execution_of
from .._core.arguments import Backend, as_operand, check_allocatable
from .._core.backend import Execution
from .._core.blas import serial_blas
from .._core.norms import unit_rows
from .._core.problems import Array, DeltaProblem, DeltaResult, FactorArrays
from .._core.signatures import Arguments, bind, same_signature
from .._gpu.placement import placed
from ._operators import ChunkSummary, Control, DenseOperator, Operator, WYFactors, star
from ._sfda import solve
from ._shapes import ARRAYS, Layout, make_problem
from ._values import check_gates, check_overflow

_GATES = "log_decay", "beta", "phase", "rotation", "permutation", "erase"


@placed(*ARRAYS)
def wy_factors(
    k: ArrayLike,
    log_decay: ArrayLike | None,
    beta: ArrayLike,
    *,
    phase: ArrayLike | None = None,
    rotation: ArrayLike | None = None,
    permutation: ArrayLike | None = None,
    erase: ArrayLike | None = None,
    normalize: bool = False,
    backend: Backend = "auto",
    workers: int = -1,
    progress: bool = False,
    check_values: bool = True,
) -> WYFactors:
    r"""The product of a chunk's transitions, as :math:`P = \Gamma - Y M W^*`.

    All ``T`` tokens form one chunk. Token :math:`t` has the transition
    :math:`\Lambda_t - u_t r_t^*`, with :math:`u = \beta k` and :math:`r = \Lambda^* k`, or if
    `erase` is given, :math:`u = k` and :math:`r = \Lambda^* e`. It extends the factors like this,
    with no inverse of :math:`\Lambda`, so that any decay is safe:

    .. math::

        \Gamma \gets \Lambda \Gamma, \quad
        Y \gets [\Lambda Y,\ u], \quad
        W \gets [W,\ \Gamma^* r], \quad
        M \gets \begin{bmatrix} M & 0 \\ -r^* Y M & 1 \end{bmatrix}

    Parameters
    ----------
    k, log_decay, beta, phase, rotation, permutation, erase, normalize
        As in `sfda`. ``HV`` is the greatest number of heads that any of them has.
    backend, workers, progress, check_values : optional
        As in `sfda`.

    Returns
    -------
    factors : WYFactors
        In the precision of `k`. They take :math:`O(T^2)` memory and :math:`O(T^3)` time, so for
        long chunks use `chunk_summary`.

    See Also
    --------
    prefix_factors, chunk_summary

    References
    ----------
    .. [1] T. Zhang, "Semidirect Fourier Delta Attention: Phase-Controlled Delta Memory with
       Constructive Chunk-WY Kernels", arXiv:2607.11897, Theorem 4.2.

    Examples
    --------
    Each of two tokens erases one row, and the third row only decays.

    >>> import numpy as np
    >>> from sfda_numba import wy_factors
    >>> factors = wy_factors([[1, 0, 0], [0, 1, 0]], np.log([0.5, 0.5]), beta=1)
    >>> factors.Y.shape, factors.M.shape
    ((3, 2), (2, 2))
    >>> factors.dense().diagonal()
    array([0.  , 0.  , 0.25])
    """
    return _factorize(*_checked(locals()), every_prefix=False).last()


@placed(*ARRAYS)
@same_signature(wy_factors)
def prefix_factors(*positional: Any, **keywords: Any) -> list[WYFactors]:
    """`wy_factors` for the first token, the first two, and so on, from one pass of the recursion.

    Parameters
    ----------
    k, log_decay, beta, ...
        As in `wy_factors`.

    Returns
    -------
    factors : list of WYFactors
        ``T`` of them. They share `M` and `W`, and together take :math:`O(T^2 d)` memory.

    See Also
    --------
    prefix_outputs
    """
    prefixes = _factorize(*_checked(bind(wy_factors, positional, keywords)), every_prefix=True)
    return [prefixes.at(t, t + 1) for t in range(prefixes.M.shape[-1])]


@placed(*ARRAYS)
@np.errstate(over="ignore", under="ignore", invalid="ignore")
@serial_blas()
def prefix_outputs(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_decay: ArrayLike | None,
    beta: ArrayLike,
    *,
    scale: float | None = None,
    initial_state: ArrayLike | None = None,
    **keywords: Any,
) -> Array:
    r"""The output of `sfda`, from the factors of each prefix and with no later state formed.

    With the rows of :math:`V` the tokens' :math:`v^*`, or :math:`\beta v^*` if `erase` is given,

    .. math:: o_t^* = \text{scale} \cdot q_t^* \left[\Gamma_t S + Y_t M_t (V_t - W_t^* S)\right]

    This shows the algebra, at a cost of :math:`O(T^2 d)` memory. `sfda` is the fast way.

    Parameters
    ----------
    q, k, v, log_decay, beta, scale, initial_state
        As in `sfda`.
    **keywords
        Those of `wy_factors`.

    Returns
    -------
    output : ndarray, shape (B, T, HV, dv)

    Examples
    --------
    >>> from sfda_numba import prefix_outputs
    >>> prefix_outputs([[1], [1]], [[1], [1]], [[4], [8]], None, beta=0.5)
    array([[2.],
           [5.]])
    """
    arguments = bind(wy_factors, (k, log_decay, beta), keywords)
    arguments |= {"q": q, "v": v, "scale": scale, "initial_state": initial_state}
    problem, layout, how = _checked(arguments)
    double = np.promote_types(problem.dtype, float)
    prefixes = _factorize(problem._replace(dtype=double), None, how, every_prefix=True)

    group = layout.heads // max(problem.q.shape[2], 1)
    queries = problem.q.astype(double).repeat(group, axis=2).swapaxes(1, 2)
    queries = (unit_rows(queries) if problem.normalize else queries)[..., None]
    values = problem.v.astype(double).conj()
    if problem.erase is not None:
        values *= problem.beta[..., None]
    state = problem.initial_state
    state = how.backend.xp.zeros(problem.state_shape) if state is None else state
    residuals = values.swapaxes(1, 2) - star(prefixes.W) @ state
    reads = star(prefixes.gamma.apply_adjoint(queries))[..., 0, :] @ state
    for t in range(layout.length):
        factors = prefixes.at(t, t + 1)
        weights = star(queries[:, :, t]) @ factors.Y @ factors.M
        reads[:, :, t : t + 1] += weights @ residuals[:, :, : t + 1]
    output: Array = (problem.scale * reads.conj()).swapaxes(1, 2).astype(problem.dtype, order="C")
    if how.check_values and not np.isfinite(output).all():
        check_overflow(problem, DeltaResult(output, state, False))
    return output[0, :, 0] if layout.is_bare else output


@placed(*ARRAYS)
def chunk_summary(
    k: ArrayLike, v: ArrayLike, log_decay: ArrayLike | None, beta: ArrayLike, **keywords: Any
) -> ChunkSummary:
    r"""All that a chunk of tokens does to any state, :math:`S \mapsto P S + B`.

    Summaries compose as ``later @ earlier``, so the parts of a long sequence can be summarised
    independently. Time is linear in ``T``, and memory is :math:`O(d^2 + d \cdot dv)` for each head,
    unless an array has a dtype that `sfda` would convert.

    Parameters
    ----------
    k, v, log_decay, beta
        As in `sfda`.
    **keywords
        Those of `wy_factors`: `phase`, `rotation`, `permutation`, `erase`, `normalize`, `backend`,
        `workers`, `progress` and `check_values`.

    Returns
    -------
    summary : ChunkSummary
        Its `transition` is `WYFactors` for up to ``d`` tokens, and dense beyond. Both are exact.

    Examples
    --------
    >>> import numpy as np
    >>> from sfda_numba import chunk_summary
    >>> first = chunk_summary([[1, 0]], [[5]], None, beta=1)
    >>> second = chunk_summary([[0, 1]], [[7]], None, beta=0.5)
    >>> (second @ first).apply([[1], [1]]).ravel()
    array([5., 4.])
    """
    problem, layout, how = _checked(bind(wy_factors, (k, log_decay, beta), keywords) | {"v": v})
    batch, heads, d, dv = problem.state_shape
    output = how.backend.xp.empty((*problem.beta.shape, 0), problem.dtype)
    if layout.length <= d:
        transition: Operator = _factorize(problem, layout, how, every_prefix=False).last()
        return ChunkSummary(
            transition, solve(problem, layout, "auto", None, False, output, None, how)[1]
        )

    # Columns that start as the identity, and are never written to, end as the transition.
    shape = batch, heads, d, dv + d
    check_allocatable("the summary", shape, problem.dtype, how.backend.xp)
    initial = np.broadcast_to(how.backend.xp.eye(d, dv + d, dv, problem.dtype), shape)
    problem = problem._replace(initial_state=initial, state_shape=shape)
    _, state = solve(problem, layout, "auto", None, False, output, None, how)
    return ChunkSummary(DenseOperator(state[..., dv:].copy()), state[..., :dv].copy())


def _checked(arguments: Arguments) -> tuple[DeltaProblem, Layout, Execution]:
    """The problem of a call that may have no queries, values, scale or initial state."""
    how, k = execution_of(arguments), as_operand("k", arguments["k"])
    gates = [arguments[name] for name in _GATES]
    if "v" not in arguments:
        given = [
            as_operand(name, x) for name, x in zip(_GATES, gates, strict=True) if x is not None
        ]
        shape = k.shape[:-1]
        if k.ndim == 4 and shape[2]:
            counts = [x.shape[2] for x in (k, *given) if x.ndim > 2]
            shape = *shape[:2], max(count for count in counts if count % shape[2] == 0)
        arguments["v"] = np.empty((*shape, 0), np.float32)
    log_decay, beta, phase, rotation, permutation, erase = gates
    problem, layout = make_problem(
        arguments.get("q", k), k, arguments["v"], log_decay, beta, phase, rotation, permutation,
        erase, arguments.get("scale"), arguments["normalize"], arguments.get("initial_state"), None,
        how.backend.xp, first="q" if "q" in arguments else "k",
    )  # fmt: skip
    if "q" not in arguments:  # the keys served as queries, and needn't be read twice
        problem = problem._replace(q=np.broadcast_to(np.float32(0), problem.k.shape))
    return problem, layout, how


class _Prefixes(NamedTuple):
    """Factors whose `gamma` and `Y` have an axis for the prefixes, after the heads."""

    gamma: Control
    Y: Array
    M: Array
    W: Array

    def at(self, p: int, tokens: int) -> WYFactors:
        factors, sources = self.gamma.factors, self.gamma.sources
        sources = None if sources is None else sources[..., p, :]
        gamma = Control(factors[..., p, :], sources, self.gamma.is_rotation)
        Y, M, W = self.Y[..., p, :, :tokens], self.M[..., :tokens, :tokens], self.W[..., :tokens]
        return WYFactors(gamma, Y, M, W)

    def last(self) -> WYFactors:
        return self.at(-1, self.M.shape[-1])


@np.errstate(over="ignore", under="ignore", invalid="ignore")
def _factorize(
    problem: DeltaProblem, layout: Layout | None, how: Execution, every_prefix: bool
) -> _Prefixes:
    """With the problem's dtype, and without the axes that the layout has dropped, if given."""
    (batch, length, heads), d, dtype = problem.beta.shape, problem.k.shape[3], problem.dtype
    double, rows = np.promote_types(dtype, float), (batch, heads, length if every_prefix else 1, d)
    xp = how.backend.xp
    check_allocatable("Y", (*rows, length), double, xp)
    check_allocatable("M", (batch, heads, length, length), double, xp)
    result = FactorArrays(
        decays=xp.ones(rows),
        angles=xp.zeros(rows),
        sources=xp.broadcast_to(xp.arange(d), rows).copy(),
        Y=xp.zeros((*rows, length), double),
        M=xp.empty((batch, heads, length, length), double),
        W=xp.empty((batch, heads, d, length), double),
    )
    if not result.W.size:
        result.M[:] = xp.eye(length)
    else:
        how.backend.wy_factors(problem, result, how)

    Y, M, W = (x.astype(dtype, copy=False) for x in result[3:])
    if how.check_values:
        for x in *result[:2], Y, M, W:
            if not np.isfinite(x).all():
                check_gates(problem)
                check_overflow(
                    problem, DeltaResult(problem.v[..., :0], x.reshape(batch, heads, 1, -1), False)
                )

    factors, is_rotation = result.decays.astype(np.finfo(dtype).dtype), problem.rotation is not None
    if is_rotation or problem.phase is not None:
        decays = result.decays[..., :: 1 + is_rotation]
        turns = np.exp(1j * result.angles[..., : decays.shape[-1]])
        factors = (decays * turns).astype(np.promote_types(dtype, np.complex64))
    index = (0, 0) if layout and layout.is_bare else ()
    sources = None if problem.permutation is None else result.sources[index]
    return _Prefixes(Control(factors[index], sources, is_rotation), Y[index], M[index], W[index])
