"""Calls as dicts of arguments, for functions that share another's parameters."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

#: Every argument of a call by name, defaults included.
Arguments: TypeAlias = dict[str, Any]

signature = functools.cache(inspect.signature)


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


def same_signature(function: Callable[..., Any]) -> Callable[[Any], Any]:
    """Show another function's parameters for one that takes ``*arguments, **keywords``."""

    def decorate(wrapper: Any) -> Any:
        wrapper.__signature__ = signature(function).replace(
            return_annotation=inspect.Signature.empty
        )
        return wrapper

    return decorate
