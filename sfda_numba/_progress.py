"""Progress bars."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeAlias

#: Reports so much more work as done. Any thread may call it.
Advance: TypeAlias = Callable[[float], None]


def ignore(amount: float) -> None:
    """The `Advance` of no bar."""


@contextlib.contextmanager
def progress_bar(total: int, is_wanted: bool, delay: float = 0) -> Iterator[Advance]:
    """A bar that shows after `delay` seconds, and never passes its total."""
    if not is_wanted:
        yield ignore
        return
    from tqdm.auto import tqdm  # slow to import

    lock = threading.Lock()
    with tqdm(total=total, delay=delay, bar_format="{l_bar}{bar}| {elapsed}<{remaining}") as bar:

        def advance(amount: float) -> None:
            with lock:
                bar.update(min(amount, total - bar.n))

        yield advance
