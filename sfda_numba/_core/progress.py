"""Progress bars."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from .forks import importing

#: Adds its argument to the count of finished work. Any thread may call it.
Advance: TypeAlias = Callable[[float], None]

_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}"


def new_bar(*iterable: Any, **options: Any) -> Any:
    """A tqdm bar. Its import is slow."""
    with importing:
        from tqdm.auto import tqdm

        return tqdm(*iterable, **options)


def ignore(amount: float) -> None:
    """The `Advance` for a call with no bar."""


@contextlib.contextmanager
def progress_bar(total: int, is_wanted: bool, delay: float = 0) -> Iterator[Advance]:
    """A bar that shows after `delay` seconds, and never passes its total."""
    if not is_wanted:
        yield ignore
        return
    lock = threading.Lock()
    with new_bar(total=total, delay=delay, bar_format=_FORMAT) as bar:

        def advance(amount: float) -> None:
            with lock:
                bar.update(min(amount, total - bar.n))

        yield advance
