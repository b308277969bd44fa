"""Progress bars, and notices of slow work."""

import contextlib
import os
import sys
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


@contextlib.contextmanager
def notice_if_slow(message: str | None, seconds: float) -> Iterator[None]:
    """Print any message if the block takes this long, and standard error is a terminal."""
    timer = threading.Timer(seconds, print, [message], {"file": sys.stderr})
    timer.daemon = True
    try:
        if message and os.isatty(2):
            timer.start()
        yield
    finally:
        timer.cancel()
