"""The backward pass of softmax attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._backends import backend_named, execution_of
from .._core.arguments import as_operand, result_dtype
from .._core.arrays import namespace, to_device
from .._core.backend import Execution
from .._core.differentiation import Gradients, Pullback, Rule, Spec, summed_to
from .._core.inputs import SoftmaxInputs
from .._core.problems import Array, BackwardProblem
from .._core.signatures import Arguments, same_signature
from .._gpu.placement import placed
from . import _backward_pass
from ._attention import attention
from ._attention_problem import checked, parse_attention

_OF_THE_PROBLEM = "q", "k", "v", "scale", "bias", "mask", "causal", "eps", "method", "enable_gqa"


@placed("q", "k", "v", "bias", "mask")
@same_signature(attention)
def attention_vjp(*positional: Any, **keywords: Any) -> tuple[Any, Pullback]:
    """`attention`, and a function that gives its gradients.

    The pullback is subquadratic wherever `attention` is, and keeps nothing but the arguments.

    Parameters
    ----------
    q, k, v, ...
        As in `attention`. The pullback raises if a NumPy array has changed since.

    Returns
    -------
    result : ndarray, or tuple of ndarray
        What `attention` returns.
    pullback : callable
        ``pullback(d_output)``, or with ``return_lse=True``, ``pullback(d_output, d_lse=None)``.
        Each cotangent has its result's shape, or is a scalar, or None for zero. It returns a dict
        with the gradients of `q`, `k`, `v` and any `bias`, each in that argument's shape.

    Notes
    -----
    A gradient is within ``100 * eps`` of its largest entry, or, where its terms cancel, of the
    size of those terms; the manual's error budget states this in full.

    A masked key and a row with no key have zero gradients. A query whose cotangents are zero adds
    nothing to the others, whatever it holds. Nor does one that isn't finite, which gets NaN.

    Examples
    --------
    Two keys tie, so moving the query towards either one favours its value.

    >>> from sfda_numba import attention_vjp
    >>> output, pullback = attention_vjp([0], [-1, 1], [10, 20], scale=1)
    >>> gradients = pullback([1])
    >>> output.round(6), gradients["q"].round(6), gradients["v"].round(6)
    (array([15.]), array([5.]), array([0.5, 0.5]))
    """
    arguments = RULE.bind(*positional, **keywords)
    names = ("output", "lse") if arguments["return_lse"] else ("output",)
    results, pullback = RULE.vjp(arguments, names, backend_named(arguments["backend"]).checksum)
    if arguments["v"] is not None:
        return results, pullback

    def pullback_of_lse(d_output: None, d_lse: ArrayLike | None = None) -> Gradients:
        if d_output is not None:
            raise TypeError("v is None, so there is no output; expected pullback(None, d_lse)")
        return pullback(None, d_lse)

    return (None, results[1]), pullback_of_lse


def _forward(arguments: Arguments, *_: Any) -> Sequence[Array]:
    results = attention(**arguments)
    if arguments["v"] is None:  # an output with no columns stands for None
        return namespace(results[1]).empty((*results[1].shape, 0)), results[1]
    return results if arguments["return_lse"] else [results]


def _specs(arguments: Arguments) -> tuple[list[Spec], list[Spec]]:
    q, k, v = (arguments[name] for name in "qkv")
    if v is None:
        v = Spec((0, 0), np.dtype(float))
    batch: list[Any] = []
    for axis in range(-max(len(x.shape) for x in (q, k, v)), -2):
        sizes = [x.shape[axis] for x in (q, k, v) if len(x.shape) >= -axis]
        batch.append(next((size for size in sizes if size != 1), 1))
    rows = *batch, q.shape[max(len(q.shape) - 2, 0)]
    output = Spec(rows if len(v.shape) == 1 else (*rows, v.shape[-1]), result_dtype((q, k, v)))
    return [output, Spec(rows, np.dtype(float))][: 1 + arguments["return_lse"]], []


def _backward(
    arguments: Arguments, _saved: Any, cotangents: Sequence[Array], _buffers: Any
) -> Gradients:
    how, method = execution_of(arguments), arguments["method"]
    given = parse_attention(
        **{name: arguments[name] for name in _OF_THE_PROBLEM}, xp=how.backend.xp
    )
    batch, n, dv = math.prod(given.batch), given.q.shape[-2], given.v.shape[-1]
    d_lse = cotangents[1] if len(cotangents) > 1 else namespace(given.q).zeros(batch * n)
    g, d_lse = cotangents[0].reshape(batch, n, dv), d_lse.reshape(batch, n)
    found = how.backend.try_attention_gradients(
        given, (g, d_lse), arguments["bias"] is not None, how
    )
    gradients = {}
    for name, x in zip(
        RULE.variables, found or _checked_gradients(given, method, g, d_lse, how), strict=True
    ):
        if arguments[name] is not None:
            x = summed_to(x.reshape(*given.batch, *x.shape[1:]), getattr(given, name).shape)
            gradients[name] = x.reshape(as_operand(name, arguments[name]).shape)
    return gradients


def _checked_gradients(
    given: SoftmaxInputs, method: str, g: Array, d_lse: Array, how: Execution
) -> list[Array]:
    """Each entry's gradients of q, k, v and the bias, for any values and by any method."""
    with np.errstate(under="ignore", over="ignore", invalid="ignore"):
        problem, faults = checked(given, how.check_values)
    batch, n = d_lse.shape
    q, k, v, bias = (
        np.broadcast_to(x, (batch, *x.shape[1:]))
        if len(x) in (1, batch)
        else x[to_device(which, namespace(x))]
        for x, which in zip(problem[:4], problem.which.T, strict=True)
    )

    def by_entry(flags: Array | None, count: int) -> Array | None:
        return (
            None
            if flags is None
            else np.broadcast_to(flags, (*given.batch, count)).reshape(batch, count)
        )

    gain = np.full(q.shape[2], problem.score.scale)
    backward = BackwardProblem(
        q, k, v, bias, g, d_lse, gain, False, problem.diagonal, False, problem.eps, problem.dtype
    )
    found = _backward_pass.gradients(backward, by_entry(faults.bad_queries, n), method, how)
    with np.errstate(under="ignore", over="ignore"):
        gradients = [*(x.astype(given.dtype, copy=False) for x in (found.q, found.k, found.v))]
    gradients.append(found.bias)
    if (spoilt := by_entry(faults.spoilt, 1)) is not None:
        for gradient in gradients:
            gradient[spoilt[:, 0]] = np.nan
    return gradients


RULE = Rule(attention, ("q", "k", "v", "bias"), ("mask",), _forward, _specs, _backward)
