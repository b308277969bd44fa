"""What `overwrite_state` means for tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.overlap import layout_at
from .._core.problems import Array
from .._core.signatures import Arguments
from ..delta._shapes import check_no_overlap
from ._observers import has_observer
from ._operators import Operator, is_unobserved

_Operation = Callable[[Arguments, Callable[[], None] | None], Sequence[Tensor]]


def _layout(x: Tensor) -> Array | None:
    if not x.numel():
        return None
    return layout_at(x.data_ptr(), x.shape, [n * x.itemsize for n in x.stride()], x.itemsize)


def _check_no_overlap(state: Tensor, others: dict[str, Tensor]) -> None:
    """Compare address ranges first, which is quick and usually enough, and only then layouts."""
    start, is_near = state.data_ptr(), not state.is_contiguous()
    end = start + state.nbytes
    for x in others.values():
        if (first := x.data_ptr()) < end:
            reach = x.nbytes if x.is_contiguous() else x.untyped_storage().nbytes()
            is_near |= start < first + reach
    if is_near and (layout := _layout(state)) is not None:
        check_no_overlap(layout, [*map(_layout, others.values())], [*others])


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


def _works_in_place(operation: _Operation, initial: Tensor, given: Arguments) -> bool:
    """Whether a kernel can take the state's own memory, as nothing will read the old state."""
    if not (isinstance(operation, Operator) and "overwrite_state" in operation.defaults):
        return False
    tensors = [x for x in given.values() if isinstance(x, Tensor)]
    if not is_unobserved(tensors) or not initial.is_cpu or initial.is_conj() or initial.is_neg():
        return False
    return given.get("backend") != "cuda" and not (
        torch.is_grad_enabled()
        and any(getattr(x, "requires_grad", isinstance(x, list | tuple)) for x in given.values())
    )


def with_state(
    operation: _Operation, given: Arguments, overwrite_state: bool
) -> tuple[Tensor, Tensor]:
    """The output and the final state, which `overwrite_state` puts in the initial one's place."""
    if not overwrite_state:
        output, state = operation(given, None)
        return output, state
    if not isinstance(initial := given.get("initial_state"), Tensor):
        raise TypeError("overwrite_state is True, but initial_state isn't a tensor")
    if _works_in_place(operation, initial, given):
        output, _ = operation(given | {"overwrite_state": True}, None)
        torch.autograd.graph.increment_version(initial)
        return output, initial

    others = {
        name: x for name, x in given.items() if isinstance(x, Tensor) and name != "initial_state"
    }
    if torch.is_grad_enabled():  # the backward pass reads it
        given = given | {"initial_state": initial.clone()}
    output, state = operation(given, functools.partial(_check_no_overlap, initial, others))
    if initial.dtype != state.dtype:
        raise TypeError(
            f"initial_state has dtype {initial.dtype}; overwrite_state needs the result's, "
            f"{state.dtype}"
        )
    if _may_overlap_unseen(initial):
        state = state.where(_is_overwritable(initial.detach()), torch.nan)
    return output, initial.copy_(state)
