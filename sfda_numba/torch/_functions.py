"""The four differentiable functions on tensors."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._core.overlap import layout_at
from .._core.problems import Array
from ..delta._shapes import TOKEN_ARRAYS, check_no_overlap
from ..delta._vjp import PADDED_RULE
from ..delta._vjp import RULE as DELTA
from ..softmax._attention_vjp import RULE as ATTENTION
from ..softmax._gaussian_vjp import DENSITY, REGRESSION
from ..softmax._times import accepts_times
from ._observers import has_observer
from ._operators import Operator, is_compiled_in

_sfda, _attention = Operator(DELTA, results=2, is_asynchronous=True), Operator(ATTENTION, results=2)
_regression, _density = Operator(REGRESSION, results=1), Operator(DENSITY, results=1)
_accepts_times = functools.partial(
    accepts_times, is_numeric=is_compiled_in, untraced=torch.compiler.disable
)
_padded_sfda = Operator(PADDED_RULE, results=2, is_asynchronous=True, suffix="_padded")


def _layout(x: Any) -> Array | None:
    if not isinstance(x, Tensor) or not x.numel():
        return None
    return layout_at(x.data_ptr(), x.shape, [n * x.itemsize for n in x.stride()], x.itemsize)


def _check_no_overlap(state: Tensor, given: dict[str, Any]) -> None:
    """Compare address ranges first, which is quick and usually enough, and only then layouts."""
    start, is_near = state.data_ptr(), not state.is_contiguous()
    end = start + state.nbytes
    for x in map(given.get, TOKEN_ARRAYS):
        if x is not None and isinstance(x, Tensor) and (first := x.data_ptr()) < end:
            reach = x.nbytes if x.is_contiguous() else x.untyped_storage().nbytes()
            is_near |= start < first + reach
    if is_near and (layout := _layout(state)) is not None:
        check_no_overlap(layout, [_layout(given.get(name)) for name in TOKEN_ARRAYS])


@torch.library.custom_op("sfda_numba::is_overwritable", mutates_args=())
def _is_overwritable(state: Tensor) -> Tensor:
    """True, or the error for a state that overlaps itself. A compiler drops an unused check."""
    _check_no_overlap(state, {})
    return state.new_ones((), dtype=torch.bool)


@_is_overwritable.register_fake
def _(state: Tensor) -> Tensor:
    return state.new_empty((), dtype=torch.bool)


@_is_overwritable.register_vmap
def _(info: Any, axes: Any, state: Tensor) -> tuple[Tensor, None]:
    return _is_overwritable(state), None


def _may_overlap_unseen(state: Tensor) -> bool:
    """Whether a traced or transformed call must check it. Its other arguments are read first."""
    if torch.compiler.is_compiling():
        return not state.is_contiguous()
    return has_observer()  # `vmap` hides an axis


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
    initial, check = keywords.get("initial_state"), None
    if overwrite_state:
        if not isinstance(initial, Tensor):
            raise TypeError("overwrite_state is True, but initial_state isn't a tensor")
        if torch.is_grad_enabled():  # the backward pass reads it
            given["initial_state"] = initial.clone()
        check = functools.partial(_check_no_overlap, initial, given)
    output, state = _sfda(given, check)
    if overwrite_state and initial is not None:
        if initial.dtype != state.dtype:
            raise TypeError(
                f"initial_state has dtype {initial.dtype}; overwrite_state needs the result's, "
                f"{state.dtype}"
            )
        if _may_overlap_unseen(initial):
            state = state.where(_is_overwritable(initial.detach()), torch.nan)
        state = initial.copy_(state)
    return output, state


def padded_sfda(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor | None, beta: Tensor, **keywords: Any
) -> tuple[Tensor, Tensor]:
    """`sfda`, but `cu_seqlens` may end before T. Later tokens get outputs and gradients of zero."""
    given = {"q": q, "k": k, "v": v, "log_decay": log_decay, "beta": beta, **keywords}
    output, state = _padded_sfda(given)
    return output, state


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
