"""Calls as dicts of arguments, for functions that share another's parameters."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ._arguments import Execution

#: Every argument of a call by name, defaults included.
Arguments: TypeAlias = dict[str, Any]

signature = functools.cache(inspect.signature)


def bind(function: Callable[..., Any], positional: Sequence[Any], keywords: Arguments) -> Arguments:
    bound = signature(function).bind(*positional, **keywords)
    bound.apply_defaults()
    return bound.arguments


def execution(arguments: Arguments) -> Execution:
    names = "backend", "workers", "progress", "check_values"
    return Execution.of(*(arguments[name] for name in names))


def same_signature(function: Callable[..., Any]) -> Callable[[Any], Any]:
    """Show another function's parameters for one that takes ``*arguments, **keywords``."""

    def decorate(wrapper: Any) -> Any:
        wrapper.__signature__ = signature(function).replace(
            return_annotation=inspect.Signature.empty
        )
        return wrapper

    return decorate
