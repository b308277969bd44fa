"""The progress bar of a loop."""

from collections.abc import Iterable
from typing import TypeVar, cast

_T = TypeVar("_T")


def counted(items: Iterable[_T], unit: str, progress: bool) -> Iterable[_T]:
    if not progress:
        return items
    from tqdm.auto import tqdm  # slow to import

    return cast(Iterable[_T], tqdm(list(items), unit=unit, delay=0.1))
