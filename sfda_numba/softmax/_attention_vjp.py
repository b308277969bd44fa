"""The backward pass of softmax attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._arguments import Execution, as_array, result_dtype
from .._arrays import is_placed, namespace, to_device
from .._cpu import softmax as cpu
from .._differentiable import Gradients, Pullback, Rule, Spec, summed_to
from .._gpu.placement import placed
from .._problems import Array, AttentionProblem, Probes
from .._signatures import Arguments, execution, same_signature
from . import _passes
from ._attention import attention, solve
from ._attention_problem import Given, checked
from ._checks import extremes, size_of

_OF_THE_PROBLEM = "q", "k", "v", "scale", "bias", "mask", "causal", "eps", "method", "enable_gqa"
# Single-precision sums round by about 2e-7, which a gradient may magnify up to 4 times the default
# eps. They also need sizes that are within this factor of 1.
_LONGEST_SINGLE_REACH = 200
_SINGLE_RANGE = 1e6
# A key that trails by this much has a weight of zero in float64.
_VANISHING = 750


@placed("q", "k", "v", "bias", "mask")
@same_signature(attention)
def attention_vjp(*positional: Any, **keywords: Any) -> tuple[Any, Pullback]:
    """`attention`, and a function that gives its gradients.

    The pullback is subquadratic wherever `attention` is, and keeps nothing but the arguments.

    Parameters
    ----------
    q, k, v, ...
        As in `attention`. The pullback keeps copies of the arrays, so they may change afterwards.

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

    A masked key and a row with no key have zero gradients. A query that isn't finite gets NaN, and
    adds nothing to the other gradients.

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
    results, pullback = RULE.vjp(arguments, names)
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
        return namespace().empty((*results[1].shape, 0)), results[1]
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
    how, method = execution(arguments), arguments["method"]
    given = Given.of(*(arguments[name] for name in _OF_THE_PROBLEM))
    batch, n, dv = math.prod(given.batch), given.q.shape[-2], given.v.shape[-1]
    d_lse = cotangents[1] if len(cotangents) > 1 else namespace().zeros(batch * n)
    g, d_lse = cotangents[0].reshape(batch, n, dv), d_lse.reshape(batch, n)
    wants_bias, found = arguments["bias"] is not None, None
    if how.backend == "cpu":
        problem = given.problem()
        found = cpu.gradients_unchecked(
            problem, method, (g, d_lse), wants_bias, how.workers, how.progress
        )
    gradients = {}
    for name, x in zip(
        RULE.variables, found or _by_two_sums(given, method, g, d_lse, how), strict=True
    ):
        if arguments[name] is not None:
            x = summed_to(x.reshape(*given.batch, *x.shape[1:]), getattr(given, name).shape)
            gradients[name] = x.reshape(as_array(name, arguments[name]).shape)
    return gradients


@np.errstate(under="ignore", over="ignore", invalid="ignore")
def _by_two_sums(given: Given, method: str, g: Array, d_lse: Array, how: Execution) -> list[Array]:
    """Each entry's gradients of q, k, v and the bias, for any values and by any method."""
    problem, faults = checked(given, how.check_values)
    (batch, n), xp = d_lse.shape, namespace()
    problem, offset, reach = _conditioned(problem)

    def solve_forwards(probes: Array) -> tuple[Array, Array]:
        return solve(problem._replace(probes=Probes(probes, reach)), method, True, how)

    def solve_transposed(values: Array, bias: Array, probes: Array) -> tuple[Array, Array]:
        # Reversing both sides puts a causal mask's triangle the right way up again.
        m = problem.k.shape[1]
        order = slice(None, None, -1 if problem.diagonal < m - 1 else 1)
        transposed = problem._replace(
            q=problem.k[:, order],
            k=problem.q[:, order],
            v=values[:, order],
            bias=xp.ascontiguousarray(bias[:, order]),
            diagonal=n - m + problem.diagonal,
            probes=Probes(probes[:, order], reach),
        )
        means, lse = solve(transposed, "halfspace" if method == "prefix" else method, True, how)
        return means[:, order], lse[:, order]

    def by_entry(flags: Array | None, count: int) -> Array | None:
        return (
            None
            if flags is None
            else np.broadcast_to(flags, (*given.batch, count)).reshape(batch, count)
        )

    bad_queries = by_entry(faults.bad_queries, n)
    sums = _passes.both_sides(solve_forwards, solve_transposed, problem.v, g, d_lse, bad_queries)
    shares, moment = sums.shares(problem.bias), sums.queries.moment
    if offset is not None:
        moment += sums.queries.total * offset
    products = (
        (moment, problem.scale),
        (sums.keys.moment, problem.scale * shares),
        (sums.values, shares),
    )
    found = [np.multiply(x, y, out=xp.empty(x.shape, given.dtype)) for x, y in products]
    found.append((sums.keys.total * shares)[..., 0])
    if (spoilt := by_entry(faults.spoilt, 1)) is not None:
        for gradient in found:
            gradient[spoilt[:, 0]] = np.nan
    return found


def _conditioned(problem: AttentionProblem) -> tuple[AttentionProblem, Array | None, float]:
    """The same probabilities, with arrays for every batch entry and with little left to cancel.

    Also return what was subtracted from the keys, and the `Probes.reach`.
    """
    batch = len(problem.which)
    q, k, v, bias = (
        np.broadcast_to(x, (batch, *x.shape[1:])) if len(x) in (1, batch) else x[to_device(which)]
        for x, which in zip(problem[:4], problem.which.T, strict=True)
    )
    is_kept = bias > -np.inf
    (k, offset), (v, _) = _passes.centred(k, is_kept), _passes.centred(v, is_kept)
    if not is_kept.all():
        k, v = (np.where(is_kept[..., None], x, 0) for x in (k, v))

    sizes = q_size, k_size, _ = list(map(size_of, extremes(q, k, v)))
    reach = abs(problem.scale) * max(q_size, 1) * max(k_size, 1)
    if problem.diagonal < k.shape[1] - 1:
        bias = _without_cliffs(bias, 2 * k.shape[2] * reach + _VANISHING)
    elif bias.size:
        top = bias.max(axis=1, keepdims=True)
        bias = bias - np.where(top > -np.inf, top, 0)
    bias = namespace().ascontiguousarray(bias)
    is_moderate = all(1 / _SINGLE_RANGE < size < _SINGLE_RANGE for size in sizes)
    dtype = problem.dtype if is_moderate and reach <= _LONGEST_SINGLE_REACH else np.dtype(float)
    which = np.arange(batch).repeat(4).reshape(batch, 4)
    return problem._replace(q=q, k=k, v=v, bias=bias, which=which, dtype=dtype), offset, reach


def _without_cliffs(bias: Array, enough: float) -> Array:
    """A causal bias near zero, with each rise of its running maximum cut to what is `enough`.

    Such a rise hides all earlier keys either way, and a greater one would swamp some rows' `lse`.
    """
    if not bias.size:
        return bias
    level = _running_maximum(bias)
    rises = np.nan_to_num(np.diff(level, axis=1, prepend=-np.inf)).clip(None, enough)
    lowered = rises.cumsum(axis=1)
    return np.where(bias > -np.inf, bias - level + (lowered - lowered[:, -1:]), -np.inf)


def _running_maximum(rows: Array) -> Array:
    if not is_placed(rows):
        return np.maximum.accumulate(rows, axis=1)
    # CuPy's only scans are sums and products.
    for shift in (2**x for x in range((rows.shape[1] - 1).bit_length())):
        rows = np.hstack([rows[:, :shift], np.maximum(rows[:, shift:], rows[:, :-shift])])
    return rows


RULE = Rule(attention, ("q", "k", "v", "bias"), ("mask",), _forward, _specs, _backward)
