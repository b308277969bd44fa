"""Replays of short calls on CPU tensors, which skip the views as arrays too."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .._cpu.runtime import replay
from ._observers import has_observer, is_profiling, may_have_tangents

_F = TypeVar("_F", bound=Callable[..., Any])

_CPU = torch.device("cpu")


def _locate(x: Tensor) -> tuple[int, Hashable]:
    layout = x.shape, x.stride(), x.dtype, x.is_cpu, x.is_conj(), x.is_neg(), x.requires_grad
    return x.data_ptr(), layout


def _maker(like: Tensor) -> Callable[[], tuple[Tensor, int]]:
    shape, dtype = tuple(like.shape), like.dtype
    return lambda: (x := torch.empty(shape, dtype=dtype, device=_CPU), x.data_ptr())


_TENSORS = replay.Library(
    frozenset([Tensor, torch.nn.Parameter]), _locate, _maker, torch.autograd.graph.increment_version
)


def replayed(name: Hashable, values: Sequence[Any], call: Callable[[], Any]) -> Any:
    """`replay.replayed`, unless PyTorch must see the call. Autograd's function refuses for it."""
    if not (values and getattr(values[0], "is_cpu", False)):
        return call()
    if has_observer() or is_profiling() or may_have_tangents():
        return call()
    mode = name, torch.get_num_threads(), torch.is_grad_enabled()
    return replay.replayed(_TENSORS, mode, values, call)


def replays(function: _F) -> _F:
    """Let a public function's calls be `replayed`."""

    @functools.wraps(function)
    def wrapper(*positional: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*positional, **keywords)
        values = *positional, *keywords.values()
        return replayed((function, *keywords), values, lambda: function(*positional, **keywords))

    # Dynamo limits the recompilations of a code object, so each function needs its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    return cast(_F, wrapper)
