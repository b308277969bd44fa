"""A fork-join pool, for algorithms that are planned in Python and made of short kernel calls.

A thread that waits to join steals other work meanwhile, so nesting needs no further threads.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ..._core.progress import Advance, ignore
from .worker_pool import Worker, acquire, idle, shut_down

_T = TypeVar("_T")

# Seconds after which a sleeping thread checks for work anyway: Ctrl-C can make it miss its wake-up.
_POLL_INTERVAL = 0.1


class _Stopped(Exception):
    """Ends one thread's share of the work after another has failed."""


@dataclass(eq=False)
class _Fork:
    """One call of `ForkJoinPool.map`."""

    function: Callable[[Any], Any]
    items: Sequence[Any]
    results: list[Any]
    #: How many calls of `map` enclose it.
    depth: int
    #: Only members of lower rank than this take its items.
    threads: int
    claimed: int = 0
    finished: int = 0

    @property
    def is_finished(self) -> bool:
        return self.finished == len(self.items)

    def is_open_to(self, member: "_Member", awaited: "_Fork") -> bool:
        """Whether `member` may take one of its items while waiting for the fork `awaited`.

        It takes nothing shallower than that one, which bounds the depth of its stack.
        """
        has_items = self.claimed < len(self.items)
        return has_items and member.rank < self.threads and self.depth >= awaited.depth


@dataclass(eq=False)
class _Member:
    """One thread's state within a pool. The calling thread has rank 0, and no `worker`."""

    rank: int
    worker: Worker | None = None
    #: The depth of any fork that its current item starts.
    depth: int = 0
    # Not a `threading.Condition`, which is written in Python, so Ctrl-C can leave it locked.
    wakeups: SimpleQueue[None] = field(default_factory=SimpleQueue)


class ForkJoinPool:
    """Keeps up to `workers` threads busy, however deeply calls of `map` are nested."""

    def __init__(self, workers: int, advance: Advance = ignore) -> None:
        self.workers, self.advance = workers, advance
        self._failure: BaseException | None = None
        self._lock = threading.Lock()
        self._members: dict[int, _Member] = {}  # by thread id
        self._acquired: list[Worker] = []  # by rank
        self._started: list[Worker] = []  # an entry for each `submit` not yet awaited
        self._forks: list[_Fork] = []  # oldest first
        self._asleep: dict[_Member, _Fork] = {}  # with the fork that each awaits

    def check(self) -> None:
        """Raise if any thread has failed or been interrupted."""
        if self._failure is not None:
            raise _Stopped

    def together(self, *tasks: Callable[[], Any]) -> list[Any]:
        """The results of tasks that don't depend on each other."""
        return self.map(lambda task: task(), tasks)

    def map(
        self, function: Callable[[_T], Any], items: Sequence[_T], threads: int = sys.maxsize
    ) -> list[Any]:
        """``[function(item) for item in items]``, with the help of any workers that are free.

        Only threads of rank below `threads` take part. As all such calls share those few threads,
        that bounds their total memory, including what malloc keeps for each thread afterwards.
        """
        self.check()
        member = self._members.get(threading.get_ident())
        is_alone = len(items) == 1 and (member is None or member.rank < threads)
        if self.workers == 1 or is_alone or not items:
            return [function(item) for item in items]
        fork = _Fork(function, items, [None] * len(items), member.depth if member else 0, threads)
        if member:
            self._fork_and_join(fork, member)
        else:
            self._run_root(fork)
        return fork.results

    def _run_root(self, root: _Fork) -> None:
        """Run the outermost fork. The pool keeps the workers that it acquires until this ends."""
        try:
            self._members[threading.get_ident()] = member = _Member(0)
            self._fork_and_join(root, member)
            while self._started:
                self._started.pop().wait()
        except BaseException as error:
            self._failure = self._failure or error  # Python handles no signal before this line
            self._wake_all()
            shut_down(self._acquired)
            raise self._failure from None
        self._members.clear()
        self._asleep.clear()
        while self._acquired:
            idle.append(self._acquired.pop())

    def _steal(self, root: _Fork, member: _Member) -> None:
        """A worker's task. It returns when no item is free, so the caller seldom waits for it."""
        try:
            self._members[threading.get_ident()] = member
            while self._run_one(root, member):
                pass
        except BaseException as error:
            self._failure = self._failure or error
            self._wake_all()
            raise

    def _fork_and_join(self, fork: _Fork, member: _Member) -> None:
        """Offer the items to sleeping threads and then to new workers, and work on them too."""
        wanted = len(fork.items) - (member.rank < fork.threads)
        with self._lock:
            self.check()
            self._forks.append(fork)
            sleepers = [x for x, awaited in self._asleep.items() if fork.is_open_to(x, awaited)]
            for sleeper in sleepers[:wanted]:
                if sleeper.worker and self._asleep[sleeper] is self._forks[0]:
                    del self._asleep[sleeper]  # its `_steal` has returned, so it needs another
                    self._start(sleeper.worker, sleeper)
                else:
                    self._wake([sleeper])
            vacancies = min(self.workers, fork.threads) - 1 - len(self._acquired)
            for _ in range(min(wanted - len(sleepers), vacancies)):
                self._acquired.append(worker := acquire())
                self._start(worker, _Member(len(self._acquired), worker))
        # Run items, this fork's first, until all of its own are finished.
        while not fork.is_finished:
            if not self._run_one(fork, member) and not fork.is_finished:
                with contextlib.suppress(Empty):
                    member.wakeups.get(timeout=_POLL_INTERVAL)

    def _start(self, worker: Worker, member: _Member) -> None:
        self._started.append(worker)
        worker.submit(functools.partial(self._steal, self._forks[0], member))

    def _run_one(self, awaited: _Fork, member: _Member) -> bool:
        """Run an item and return True, or if none is free, register as asleep and return False."""
        with self._lock:
            self.check()
            self._asleep.pop(member, None)
            if awaited.is_finished:
                return False
            fork = next((x for x in (awaited, *self._forks) if x.is_open_to(member, awaited)), None)
            if fork is None:
                self._asleep[member] = awaited
                return False
            number = fork.claimed
            fork.claimed += 1
        outer, member.depth = member.depth, fork.depth + 1
        fork.results[number] = fork.function(fork.items[number])
        member.depth = outer
        with self._lock:
            fork.finished += 1
            if fork.is_finished:
                self._forks.remove(fork)
                self._wake([x for x, other in self._asleep.items() if other is fork])
        return True

    def _wake(self, members: list[_Member]) -> None:
        for member in members:
            del self._asleep[member]
            member.wakeups.put(None)

    def _wake_all(self) -> None:
        with self._lock:
            self._wake([*self._asleep])


def pieces(length: int, size: int) -> list[slice]:
    """Cut ``range(length)`` into equal slices of at most `size`."""
    count = -(-length // max(size, 1))
    return [slice(length * n // count, length * (n + 1) // count) for n in range(count)]
