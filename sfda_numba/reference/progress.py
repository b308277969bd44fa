"""The progress bar of a loop."""

from collections.abc import Iterable
from typing import TypeVar, cast

from .._core.progress import new_bar

_T = TypeVar("_T")


def counted(items: Iterable[_T], unit: str, progress: bool) -> Iterable[_T]:
    if not progress:
        return items
    return cast(Iterable[_T], new_bar(list(items), unit=unit, delay=0.1))
