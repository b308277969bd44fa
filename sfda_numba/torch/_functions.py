"""The four differentiable functions on tensors."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..delta._vjp import PADDED_RULE
from ..delta._vjp import RULE as DELTA
from ..softmax._attention_vjp import RULE as ATTENTION
from ..softmax._gaussian_vjp import DENSITY, REGRESSION
from ..softmax._times import accepts_times
from ._operators import Operator, is_compiled_in
from ._replay import replays
from ._state import with_state

_sfda, _attention = Operator(DELTA, results=2, is_asynchronous=True), Operator(ATTENTION, results=2)
_regression, _density = Operator(REGRESSION, results=1), Operator(DENSITY, results=1)
_accepts_times = functools.partial(
    accepts_times, is_numeric=is_compiled_in, untraced=torch.compiler.disable
)
_padded_sfda = Operator(PADDED_RULE, results=2, is_asynchronous=True, suffix="_padded")


@replays
def sfda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None,
    beta: Tensor | float,
    *,
    overwrite_state: bool = False,
    **keywords: Any,
) -> tuple[Tensor, Tensor]:
    """`sfda_numba.sfda` on tensors, with the same keywords.

    The state is in single or double precision, whatever the output's is.

    Examples
    --------
    >>> import torch
    >>> from sfda_numba.torch import sfda
    >>> q, k, v = torch.randn(3, 1, 100, 4, 32)
    >>> phase = torch.zeros(1, 100, 4, 32, requires_grad=True)
    >>> output, state = sfda(q, k, v, None, 0.5, phase=phase, normalize=True)
    >>> output.imag.sum().backward()
    >>> phase.grad.shape
    torch.Size([1, 100, 4, 32])
    """
    given = {"q": q, "k": k, "v": v, "log_decay": log_decay, "beta": beta, **keywords}
    return with_state(_sfda, given, overwrite_state)


def padded_sfda(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor | None, beta: Tensor, **keywords: Any
) -> tuple[Tensor, Tensor]:
    """`sfda`, but `cu_seqlens` may end before T. Later tokens get outputs and gradients of zero."""
    given = {"q": q, "k": k, "v": v, "log_decay": log_decay, "beta": beta, **keywords}
    output, state = _padded_sfda(given)
    return output, state


@replays
def attention(q: Tensor, k: Tensor, v: Tensor | None, **keywords: Any) -> Any:
    """`sfda_numba.attention` on tensors, with the same keywords. `scale` is a number."""
    output, *lse = _attention({"q": q, "k": k, "v": v, **keywords})
    return (None if v is None else output, lse[0]) if lse else output


@_accepts_times
def kernel_regression(
    queries: Tensor, points: Tensor, values: Tensor, bandwidth: Any = None, **keywords: Any
) -> Tensor:
    """`sfda_numba.kernel_regression` on tensors, with the same keywords."""
    given = {"queries": queries, "points": points, "values": values, "bandwidth": bandwidth}
    return _regression({**given, **keywords})[0]


@_accepts_times
def kernel_log_density(
    queries: Tensor, points: Tensor, bandwidth: Any = None, **keywords: Any
) -> Tensor:
    """`sfda_numba.kernel_log_density` on tensors, with the same keywords. It is in float64."""
    return _density({"queries": queries, "points": points, "bandwidth": bandwidth, **keywords})[0]
