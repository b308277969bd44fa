"""Fork and join, for algorithms that are planned in Python and made of short kernel calls."""

from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from .._progress import Advance, ignore
from .helpers import Helper, hire, idle

_T = TypeVar("_T")


class _Stopped(Exception):
    """Ends one thread's share of the work after another has failed."""


class Team:
    """Keeps up to `workers` threads busy, however deeply calls of `map` are nested."""

    def __init__(self, workers: int, advance: Advance = ignore) -> None:
        self.workers, self.advance = workers, advance
        # A semaphore is written in Python, and Ctrl-C can leave it locked.
        self._vacancies: SimpleQueue[None] = SimpleQueue()
        self._vacate(workers - 1)
        self._failure: BaseException | None = None

    def check(self) -> None:
        """Raise if any thread has failed or been interrupted."""
        if self._failure is not None:
            raise _Stopped

    def together(self, *tasks: Callable[[], Any]) -> list[Any]:
        """The results of tasks that don't depend on each other."""
        return self.map(lambda task: task(), tasks)

    def map(self, function: Callable[[_T], Any], items: Sequence[_T]) -> list[Any]:
        """``[function(item) for item in items]``, with the help of any workers that are free."""
        results: list[Any] = [None] * len(items)
        numbers = iter(range(len(items)))
        helpers: list[Helper] = []

        def do(number: int) -> None:
            self.check()
            results[number] = function(items[number])

        def help_out() -> None:
            try:
                for number in numbers:
                    do(number)
            except BaseException as error:
                self._failure = self._failure or error
                raise
            finally:
                self._vacate(1)

        try:
            for number in numbers:
                for _ in range(len(items) - number - 1 - len(helpers)):
                    if not self._occupy():
                        break
                    helpers.append(hire())
                    helpers[-1].give(help_out)
                do(number)
            if helpers:
                self._vacate(1)  # while this thread waits, another may work
                for helper in helpers:
                    helper.wait()
                self._vacancies.get()
        except BaseException as error:
            self._failure = self._failure or error
            self._vacate(self.workers)  # so that no thread waits for one
            for helper in helpers:
                helper.dismiss()
            raise self._failure from None
        idle.extend(helpers)
        return results

    def _vacate(self, count: int) -> None:
        for _ in range(count):
            self._vacancies.put(None)

    def _occupy(self) -> bool:
        """Take a vacancy, if there is one."""
        try:
            self._vacancies.get_nowait()
        except Empty:
            return False
        return True


def pieces(length: int, size: int) -> list[slice]:
    """Cut ``range(length)`` into equal slices of at most `size`."""
    count = -(-length // max(size, 1))
    return [slice(length * n // count, length * (n + 1) // count) for n in range(count)]
