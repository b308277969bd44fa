"""Calls as dicts of arguments, for functions that share another's parameters."""

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeAlias

#: Every argument of a call by name, defaults included.
Arguments: TypeAlias = dict[str, Any]

signature = functools.cache(inspect.signature)

_OPTIONS = frozenset([type(None), bool, int, str])


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[Arguments, list[str], set[str]]:
    """Every parameter's default, those that may be positional, and those that are required."""
    every = signature(function).parameters.values()
    return (
        {x.name: x.default for x in every},
        [x.name for x in every if x.kind == x.POSITIONAL_OR_KEYWORD],
        {x.name for x in every if x.default is x.empty},
    )


def bind(function: Callable[..., Any], positional: Sequence[Any], keywords: Arguments) -> Arguments:
    """For a function with no ``*`` or ``**`` parameter. `inspect` is slow, so it only raises."""
    defaults, names, required = _parameters(function)
    given = dict(zip(names, positional, strict=False), **keywords)
    if len(given) < len(positional) + len(keywords) or not (
        required <= given.keys() <= defaults.keys()
    ):
        signature(function).bind(*positional, **keywords)
    return defaults | given


def call_key(
    values: Sequence[Any], kinds: Collection[type], locate: Callable[[Any], tuple[int, Hashable]]
) -> tuple[list[Hashable], list[Any], list[int]] | None:
    """What a call's checks and planning can depend on; its arrays; and their addresses.

    `locate` gives the address and layout of an array of these `kinds`. The result is None if a
    value is neither such an array nor a plain option.
    """
    key: list[Any] = []
    arrays, addresses = [], []
    for x in values:
        kind = type(x)
        if kind in kinds:
            address, layout = locate(x)
            key.append(layout)
            arrays.append(x)
            addresses.append(address)
        elif kind in _OPTIONS:
            key += kind, x
        elif kind is float:
            key += kind, x.hex()  # as 0.0 == -0.0, and NaN != NaN
        else:
            return None
    return key, arrays, addresses


def same_signature(function: Callable[..., Any]) -> Callable[[Any], Any]:
    """Show another function's parameters for one that takes ``*arguments, **keywords``."""

    def decorate(wrapper: Any) -> Any:
        wrapper.__signature__ = signature(function).replace(
            return_annotation=inspect.Signature.empty
        )
        return wrapper

    return decorate
