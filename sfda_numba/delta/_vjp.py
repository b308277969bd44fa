"""The backward pass of delta attention."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backends import backend_named, execution_of
from .._core.arguments import result_dtype
from .._core.arrays import snapshot
from .._core.backend import Execution
from .._core.differentiation import Buffers, Gradients, Pullback, Rule, Spec, Wanted, buffer_or_new
from .._core.problems import Array, DeltaGradients, DeltaProblem
from .._core.signatures import Arguments, same_signature
from .._gpu.placement import placed
from ._sfda import sfda, solve
from ._shapes import ARRAYS, Layout, make_problem
from ._values import clear_padding, with_safe_bounds

_PARSED = operator.itemgetter(
    *("q", "k", "v", "log_decay", "beta", "phase", "rotation", "permutation", "erase"),
    *("scale", "normalize", "initial_state", "cu_seqlens"),
)
# The checkpoints are saved as a vector with this many entries to spare. PyTorch traces sizes of 0
# and 1 as special cases, so no one exported program could serve a size that may be either.
_SPARE = 2


@placed(unmoved=ARRAYS)
@same_signature(sfda)
def sfda_vjp(*positional: Any, **keywords: Any) -> tuple[tuple[Array, Array], Pullback]:
    r"""`sfda`, and a function that gives its gradients.

    Parameters
    ----------
    q, k, v, log_decay, beta, ...
        As in `sfda`. The pullback raises if a NumPy array has changed since.

    Returns
    -------
    results : tuple of ndarray
        ``(output, state)``.
    pullback : callable
        ``pullback(d_output, d_state=None)`` takes the cotangents of the results. Each has its
        result's shape, or is a scalar, or None for zero. It returns a dict with the gradient of
        each of `q`, `k`, `v`, `log_decay`, `beta`, `phase`, `rotation`, `erase` and `initial_state`
        that was given, in that argument's shape. It may be called many times.

    Notes
    -----
    As in PyTorch, the cotangent or gradient of a complex :math:`x + iy` is
    :math:`\partial L / \partial x + i\, \partial L / \partial y`.

    The states that are kept for the pullback take no more memory than the output. On the GPU, none
    are kept.

    Examples
    --------
    The second token reads what the first has written, after one step of decay.

    >>> import numpy as np
    >>> from sfda_numba import sfda_vjp
    >>> ones = [[1], [1]]
    >>> (output, _), pullback = sfda_vjp(ones, ones, [[6], [0]], np.log([0.1, 0.5]), beta=[1, 0])
    >>> output.ravel()
    array([6., 3.])
    >>> gradients = pullback([[0], [1]])
    >>> gradients["v"].ravel(), gradients["log_decay"]
    (array([0.5, 0. ]), array([0., 3.]))
    """
    arguments = RULE.bind(*positional, **keywords)
    initial = arguments["initial_state"]
    overwritten = {"initial_state": snapshot(initial)} if arguments["overwrite_state"] else {}
    return RULE.vjp(
        arguments, ("output", "state"), backend_named(arguments["backend"]).checksum, **overwritten
    )


def _problem(arguments: Arguments, allows_padding: bool) -> tuple[DeltaProblem, Layout, Execution]:
    how = execution_of(arguments)
    problem, layout = make_problem(*_PARSED(arguments), xp=how.backend.xp)  # type: ignore[misc]
    return problem._replace(allows_padding=True) if allows_padding else problem, layout, how


def _saved_shape(checkpoints: tuple[int, ...]) -> tuple[int]:
    return (math.prod(checkpoints) + _SPARE,)


def _forward(
    arguments: Arguments, saves: bool, buffers: Buffers, allows_padding: bool = False
) -> Sequence[Array]:
    problem, layout, how = _problem(arguments, allows_padding)
    backend, saved, checkpoints = how.backend, [], None
    output = buffer_or_new(buffers, 0, problem.v.shape, problem.dtype, backend.xp)
    if saves and (
        shape := backend.checkpoints_shape(layout.batch * layout.length, *problem.state_shape[1:])
    ):
        # Zeroed, because some slots get no checkpoint, and PyTorch expects reproducible results.
        saved = [
            buffer_or_new(buffers, 2, _saved_shape(shape), problem.dtype, backend.xp, zeroed=True)
        ]
        checkpoints = saved[0][:-_SPARE].reshape(shape)
    target = arguments["initial_state"], arguments["overwrite_state"]
    results = solve(problem, layout, arguments["method"], *target, output, checkpoints, how)
    return *results, *saved


def _specs(arguments: Arguments) -> tuple[list[Spec], list[Spec]]:
    q, k, v, bounds = (arguments[name] for name in ("q", "k", "v", "cu_seqlens"))
    tensors = [q, k, v, arguments["erase"], arguments["initial_state"]]
    is_complex = any(x is not None and x.dtype.kind == "c" for x in tensors)
    dtype = result_dtype((q, k, v), is_complex or arguments["phase"] is not None)
    sizes = (*v.shape[2:-1], q.shape[-1], v.shape[-1])  # with no heads if those axes are dropped
    is_bare = len(v.shape) == 2
    sequences = (bounds.shape[0] - 1,) if bounds is not None else () if is_bare else v.shape[:1]
    tokens = math.prod(v.shape[: 2 - is_bare])
    checkpoints = backend_named(arguments["backend"]).checkpoints_shape(tokens, *(1, *sizes)[-3:])
    saved = [Spec(_saved_shape(checkpoints), dtype)] if checkpoints else []
    return [Spec(v.shape, dtype), Spec((*sequences, *sizes), dtype)], saved


def _backward(
    arguments: Arguments,
    saved: Sequence[Array],
    cotangents: Sequence[Array],
    buffers: Buffers,
    _wanted: Wanted,
    allows_padding: bool = False,
) -> Gradients:
    problem, layout, how = _problem(arguments, allows_padding)
    d_output, d_state = layout.full(cotangents[0]), cotangents[1].reshape(problem.state_shape)
    is_given = arguments["log_decay"] is not None
    decays, is_per_head = problem.log_decay.shape[3] * is_given, is_given and problem.has_head_decay
    result = padded = _allocate(
        problem, 1 if is_per_head else decays, d_state, buffers, how.backend.xp
    )
    if layout.is_packed:
        problem = with_safe_bounds(problem, how.check_values)
        d_output = d_output[:, : problem.v.shape[1]]
        by_token = (clear_padding(x, problem) for x in padded[:-1])
        result = DeltaGradients._make([*by_token, padded.initial_state])
    checkpoints, tokens = None, layout.batch * layout.length
    if shape := how.backend.checkpoints_shape(tokens, *problem.state_shape[1:]):
        if [(x.shape, x.dtype) for x in saved] != [(_saved_shape(shape), problem.dtype)]:
            saved = _forward(arguments | {"overwrite_state": False}, True, {}, allows_padding)[2:]
        checkpoints = saved[0][:-_SPARE].reshape(shape)
    if 0 in problem.state_shape:
        for gradient in result:
            gradient[...] = 0
    else:
        how.backend.delta_backward(problem, checkpoints, d_output, result, how)

    found = {**padded._asdict(), "phase": padded.angle, "rotation": padded.angle}
    found["beta"] = padded.beta[..., 0]
    if is_per_head:
        found["log_decay"] = padded.log_decay[..., 0]
    if layout.is_bare:
        found |= {name: x[0, :, 0] for name, x in found.items() if name != "initial_state"}
    return found


def _allocate(
    problem: DeltaProblem, decays: int, d_state: Array, buffers: Buffers, xp: Any
) -> DeltaGradients:
    real, tokens = np.finfo(problem.dtype).dtype, problem.beta.shape

    def like(name: str) -> Array:
        array = getattr(problem, name)
        if array is None:
            return buffer_or_new({}, name, (*tokens, 0), real, xp)
        return buffer_or_new(
            buffers, name, array.shape, problem.dtype if array.dtype.kind == "c" else real, xp
        )

    return DeltaGradients(
        q=like("q"),
        k=like("k"),
        v=like("v"),
        log_decay=buffer_or_new(buffers, "log_decay", (*tokens, decays), real, xp),
        beta=xp.empty((*tokens, 1), real),
        angle=like("rotation" if problem.phase is None else "phase"),
        erase=like("erase"),
        initial_state=d_state.astype(problem.dtype, order="C"),
    )


RULE = Rule(
    sfda,
    ("q", "k", "v", "log_decay", "beta", "phase", "rotation", "erase", "initial_state"),
    ("permutation", "cu_seqlens"),
    _forward,
    _specs,
    _backward,
    takes_half=True,
)
#: With flash-linear-attention's meaning of `cu_seqlens`, which may end before T.
PADDED_RULE = RULE._replace(
    forward=functools.partial(_forward, allows_padding=True),
    backward=functools.partial(_backward, allows_padding=True),
)
