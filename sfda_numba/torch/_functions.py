"""The four differentiable functions on tensors."""

from typing import Any

import torch
from torch import Tensor

from ..delta._vjp import RULE as DELTA
from ..softmax._attention_vjp import RULE as ATTENTION
from ..softmax._gaussian_vjp import DENSITY, REGRESSION
from ..softmax._times import accepts_times
from ._operators import Operator

_sfda, _attention = Operator(DELTA, results=2, is_asynchronous=True), Operator(ATTENTION, results=2)
_regression, _density = Operator(REGRESSION, results=1), Operator(DENSITY, results=1)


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
    initial = keywords.get("initial_state")
    if overwrite_state:
        if not isinstance(initial, Tensor):
            raise TypeError("overwrite_state is True, but initial_state isn't a tensor")
        if torch.is_grad_enabled():  # the backward pass reads it
            keywords["initial_state"] = initial.clone()
    given = {"q": q, "k": k, "v": v, "log_decay": log_decay, "beta": beta, **keywords}
    output, state = _sfda(given)
    if overwrite_state and initial is not None:
        if initial.dtype != state.dtype:
            raise TypeError(
                f"initial_state has dtype {initial.dtype}; overwrite_state needs the result's, "
                f"{state.dtype}"
            )
        state = initial.copy_(state)
    return output, state


def attention(q: Tensor, k: Tensor, v: Tensor | None, **keywords: Any) -> Any:
    """`sfda_numba.attention` on tensors, with the same keywords. `scale` is a number."""
    output, *lse = _attention({"q": q, "k": k, "v": v, **keywords})
    return (None if v is None else output, lse[0]) if lse else output


@accepts_times
def kernel_regression(
    queries: Tensor, points: Tensor, values: Tensor, bandwidth: Any = None, **keywords: Any
) -> Tensor:
    """`sfda_numba.kernel_regression` on tensors, with the same keywords."""
    given = {"queries": queries, "points": points, "values": values, "bandwidth": bandwidth}
    return _regression({**given, **keywords})[0]


@accepts_times
def kernel_log_density(
    queries: Tensor, points: Tensor, bandwidth: Any = None, **keywords: Any
) -> Tensor:
    """`sfda_numba.kernel_log_density` on tensors, with the same keywords. It is in float64."""
    return _density({"queries": queries, "points": points, "bandwidth": bandwidth, **keywords})[0]
