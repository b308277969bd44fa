"""The library's threads, which sleep between calls."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from . import desks
from .scratch import Shelf


class Helper(threading.Thread):
    """It does one thing at a time: a task in Python, or the kernel's call that is on its desk."""

    def __init__(self) -> None:
        super().__init__(name="sfda_numba", daemon=True)
        self.desk = desks.new_desk()
        self.shelf: Shelf = {}
        #: The arguments of the call on the desk, which only borrows their memory.
        self.arguments: tuple[Any, ...] = ()
        self._tasks: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
        # Compile here. An exit or a fork mustn't find this thread inside the compiler.
        self._serve()
        try:
            self.start()
        except BaseException:  # Ctrl-C, perhaps with the thread running
            self._tasks.put(None)
            raise

    def run(self) -> None:
        for task in iter(self._tasks.get, None):
            try:
                task()
            except BaseException as error:
                self._outcomes.put(error)

    def post(self, kernel: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        """Have a kernel hand its call over, and see that the helper then looks at its desk."""
        self.arguments = arguments
        kernel(*arguments)
        # A helper that seems to linger may be about to leave, so one more spell is always queued.
        if self._tasks.empty():
            self._tasks.put(self._serve)

    def give(self, *tasks: Callable[[], Any]) -> None:
        """After any call that has been posted, it is to do these tasks and then end a `wait`."""
        self.desk[desks.IS_WANTED] = True
        for task in *tasks, self._report:
            self._tasks.put(task)

    def wait(self, timeout: float | None = None) -> None:
        """Wait for what was given, or raise `queue.Empty` after the timeout."""
        if error := self._outcomes.get(timeout=timeout):
            raise error

    def dismiss(self) -> None:
        """Wait for its work to end, whatever has become of that, and end the thread."""
        self._tasks.put(None)
        self.join()

    def _serve(self) -> None:
        desks.serve(self.desk)

    def _report(self) -> None:
        self.desk[desks.IS_WANTED] = False
        self._outcomes.put(None)


idle: list[Helper] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=idle.clear)


def hire() -> Helper:
    """A helper of the caller's own, to be put back in `idle` or else dismissed."""
    try:
        return idle.pop()
    except IndexError:
        return Helper()
