"""The backward pass of softmax attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._backends import backend_named, execution_of
from .._core.arguments import as_operand, result_dtype
from .._core.arrays import namespace
from .._core.backend import Execution
from .._core.differentiation import Gradients, Pullback, Rule, Spec, Wanted, summed_to
from .._core.problems import Array
from .._core.signatures import Arguments, same_signature
from .._gpu.placement import placed
from ._attention import attention
from ._attention_arguments import parse_attention, validate_attention
from ._backward import gradients
from ._inputs import SoftmaxInputs
from ._problem import GradientRequest

_PARSED = "q", "k", "v", "scale", "bias", "mask", "causal", "eps", "method", "enable_gqa"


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
        With ``wrt=``, a name or several, it finds only those.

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

    def pullback_of_lse(
        d_output: None, d_lse: ArrayLike | None = None, *, wrt: Any = None
    ) -> Gradients:
        if d_output is not None:
            raise TypeError("v is None, so there is no output; expected pullback(None, d_lse)")
        return pullback(None, d_lse, wrt=wrt)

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
    arguments: Arguments, _saved: Any, cotangents: Sequence[Array], _buffers: Any, wanted: Wanted
) -> Gradients:
    how = execution_of(arguments)
    inputs = parse_attention(**{name: arguments[name] for name in _PARSED}, xp=how.backend.xp)
    batch, n, dv = inputs.entries, inputs.q.shape[-2], inputs.v.shape[-1]
    d_lse = cotangents[1] if len(cotangents) > 1 else namespace(inputs.q).zeros(batch * n)
    request = GradientRequest(
        cotangents[0].reshape(batch, n, dv), d_lse.reshape(batch, n), frozenset(wanted)
    )
    by_entry = how.backend.try_unchecked_gradients(inputs, request, how)
    by_entry = by_entry or _checked_gradients(inputs, request, how)
    found = {}
    for name, x in zip(RULE.variables, by_entry, strict=True):
        if name in wanted:
            x = summed_to(x.reshape(*inputs.batch, *x.shape[1:]), getattr(inputs, name).shape)
            found[name] = x.reshape(as_operand(name, arguments[name]).shape)
    return found


@np.errstate(under="ignore", over="ignore", invalid="ignore")
def _checked_gradients(
    inputs: SoftmaxInputs, request: GradientRequest, how: Execution
) -> tuple[Array, Array, Array, Array]:
    """Each entry's gradients of q, k, v and the bias, for any values and by any method."""
    found = gradients(validate_attention(inputs, how.check_values), request, how)
    d_q, d_k, d_v = (x.astype(inputs.dtype, copy=False) for x in (found.q, found.k, found.v))
    return d_q, d_k, d_v, found.bias


RULE = Rule(attention, ("q", "k", "v", "bias"), ("mask",), _forward, _specs, _backward)
