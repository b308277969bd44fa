"""The library's threads, which sleep between calls."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any


class Helper(threading.Thread):
    """It does one task at a time. An executor is too slow for a decoding step."""

    def __init__(self) -> None:
        super().__init__(name="sfda_numba", daemon=True)
        self.tasks: SimpleQueue[tuple[Callable[[Any], Any], Any] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[Any] = SimpleQueue()
        self.start()

    def run(self) -> None:
        for work, shift in iter(self.tasks.get, None):
            try:
                outcome = work(shift)
            except BaseException as error:
                outcome = error
            del work, shift  # they hold the caller's arrays
            self._outcomes.put(outcome)

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the result of the task, or raise `queue.Empty` after the timeout."""
        outcome = self._outcomes.get(timeout=timeout)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def dismiss(self) -> None:
        """Wait for the task to end, whatever has become of its result, and end the thread."""
        self.tasks.put(None)
        self.join()


idle: list[Helper] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=idle.clear)


def hire() -> Helper:
    """A helper of the caller's own, to be put back in `idle` or else dismissed."""
    try:
        return idle.pop()
    except IndexError:
        return Helper()
