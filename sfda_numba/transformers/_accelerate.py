"""Changing a model's modules to accelerated subclasses, and back."""

from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from .._core.layer import ACTIVATIONS
from ._families import LAYERS
from ._layer import GatedNorm
from ._packing import DilatedConvolution, TextModel
from ._subclass import Accelerated, subclass

_Model = TypeVar("_Model", bound=nn.Module)


def accelerate(model: _Model) -> _Model:
    """Run this model's delta layers on the library's kernels, for inference and for training.

    Other instances are unaffected. Weights, ``state_dict`` keys, and hooks and adapters on the
    projections stay as they are. Copies and pickles of the model are accelerated too.

    Parameters
    ----------
    model : torch.nn.Module
        A model of one of the :doc:`supported families </transformers>`, or any module that has
        their delta layers in it. It is changed in place, unless it is accelerated already.

    Returns
    -------
    torch.nn.Module
        The same model.

    Raises
    ------
    ValueError
        If it has no delta layer.
    NotImplementedError
        If a delta layer has an unknown activation or a `forward` other than transformers' own, or
        the text model's `forward` has been replaced. The model is then unchanged.

    See Also
    --------
    restore
    """
    changes = [*_changes(model)]
    for module, mixin in changes:
        module.__class__ = subclass(module.__class__, mixin)
    return model


def restore(model: _Model) -> _Model:
    """Undo `accelerate`.

    Parameters
    ----------
    model : torch.nn.Module
        It is changed in place, unless it isn't accelerated.

    Returns
    -------
    torch.nn.Module
        The same model.

    Raises
    ------
    ValueError
        If it has no delta layer.
    NotImplementedError
        If a delta layer or the text model has been subclassed or given another `forward` since.
        The model is then unchanged.
    """
    _check_has_layers(model)
    changed = {name: x for name, x in model.named_modules() if isinstance(x, Accelerated)}
    for name, module in changed.items():
        _check_is_plain(name, module, subclass(module.stock, module.mixin))
    for module in changed.values():
        module.__class__ = module.stock
    return model


def _stock_class(module: nn.Module) -> type | None:
    """The nearest of its classes that is part of a model in transformers."""
    classes = (x for x in type(module).__mro__ if not issubclass(x, Accelerated))
    return next((x for x in classes if x.__module__.startswith("transformers.models.")), None)


def _is_delta_layer(module: nn.Module) -> bool:
    return getattr(_stock_class(module), "__name__", None) in LAYERS


def _check_has_layers(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    if not any(map(_is_delta_layer, model.modules())):
        raise ValueError(
            f"model is a {type(model).__name__}, which has no delta layer; expected one of "
            f"transformers' {', '.join(LAYERS)} in it"
        )


def _check_is_plain(name: str, module: nn.Module, expected: type) -> None:
    if type(module) is not expected:
        raise NotImplementedError(
            f"{name or 'model'} is a {type(module).__name__}, a subclass of {expected.__name__}; "
            "expected that class itself"
        )
    if "forward" in vars(module):
        raise NotImplementedError(
            f"{name or 'model'} has had its forward replaced, as by `kernelize` or by a device_map "
            "that offloads or splits the model; load it without them"
        )


def _changes(model: nn.Module) -> Iterator[tuple[Any, type]]:
    _check_has_layers(model)
    owners = {_stock_class(x).__module__ for x in model.modules() if _is_delta_layer(x)}
    for name, module in model.named_modules():
        stock = _stock_class(module)
        if isinstance(module, Accelerated):
            continue
        if _is_text_model(module):
            _check_is_plain(name, module, type(module))
            yield module, TextModel
        elif stock and stock.__module__ in owners and (mixin := _mixin(stock.__name__)):
            _check_is_plain(name, module, stock)
            if (activation := getattr(module, "activation", None)) not in ACTIVATIONS:
                raise NotImplementedError(
                    f"{name or 'model'} has the activation {activation!r}; expected one of "
                    f"{', '.join(map(repr, ACTIVATIONS))}"
                )
            yield module, mixin


def _mixin(name: str) -> type | None:
    if name.endswith("RMSNormGated"):
        return GatedNorm
    return DilatedConvolution if name.endswith("PLELayer") else LAYERS.get(name)


def _is_text_model(module: nn.Module) -> bool:
    """Whether its own decoder layers have delta layers. It builds the masks of the others."""
    layers = dict(module.named_children()).get("layers")
    inside = layers.modules() if layers and isinstance(module, PreTrainedModel) else ()
    return any(map(_is_delta_layer, inside))
