"""Running a serial kernel on several threads.

Numba's own threading layers are not used: they don't survive concurrent calls or ``fork``, and
they change other libraries' thread counts. Instead each thread runs the same kernel, which takes
jobs from a shared counter until there are none left. Such a kernel has this outline::

    def solve(*arguments, room, shift):
        if hand_over(shift.desk):
            return
        job = claim(shift)
        while job < jobs and report(shift, 0):
            ...
            job = claim(shift)
"""

import contextlib
import math
from collections.abc import Callable
from queue import Empty
from typing import Any, NamedTuple

import numpy as np

from ..._core.progress import progress_bar
from ..simd import View
from . import atomics, desks
from .desks import hand_over
from .helpers import Helper, dismiss, hire, idle, is_helper
from .jit import inline
from .machine import CACHE_LINE
from .scratch import Recipe, reused

__all__ = ["Load", "Shift", "claim", "complain", "hand_over", "report", "run", "useful_threads"]

# The seconds that it takes to hand a call over to a helper that is asleep.
_START = 1e-5
# Work expected to take longer leaves the calling thread free to notice Ctrl-C.
_WORTH_WATCHING = 0.1
_WATCH_INTERVAL = 0.05

# A thread claims jobs for so many seconds at once, as the counter takes long to change cores.
_CLAIM = 2e-5

# Row 0 of the counters is shared, and each thread has one more. No two rows share a cache line.
_NEXT_JOB, _GRAIN, _COMPLAINT = range(3)
_DONE, _STOP, _OWN_JOB, _OWN_END = range(4)
_ROW = 2 * CACHE_LINE // 8

_NO_DESK = np.empty(0, np.int64)


class Load(NamedTuple):
    """The size of a kernel's work."""

    jobs: int
    #: A rough time for a single thread.
    seconds: float
    #: The sum that the threads `report`.
    total: int

    def threads(self, workers: int) -> int:
        """How many of these `run` uses."""
        return min(useful_threads(workers, self.seconds), self.jobs) or 1


class Shift(NamedTuple):
    """What one thread needs to `claim` jobs and `report` on them."""

    counters: View
    thread: int
    desk: View


@inline
def claim(shift: Shift) -> int:
    """The number of a job that no other thread has."""
    shared, own = shift.counters[0], shift.counters[1 + shift.thread]
    if own[_OWN_JOB] == own[_OWN_END]:
        count = 1 + shared[_GRAIN]
        own[_OWN_JOB] = atomics.add(shared, _NEXT_JOB, count)
        own[_OWN_END] = own[_OWN_JOB] + count
    own[_OWN_JOB] += 1
    return own[_OWN_JOB] - 1


@inline
def report(shift: Shift, amount: int) -> bool:
    """Count some work as done, and return whether to go on. Call it every few milliseconds."""
    own = shift.counters[1 + shift.thread]
    atomics.store(own, _DONE, own[_DONE] + amount)
    return not atomics.load(own, _STOP)


@inline
def complain(shift: Shift) -> None:
    """Make `run` return False."""
    atomics.store(shift.counters[0], _COMPLAINT, 1)


def useful_threads(workers: int, seconds: float) -> int:
    """How many of the workers to use for work that would take one of them this long."""
    # They start one after another, so the time is about seconds / n + n * _START.
    return max(1, min(workers, int(math.sqrt(seconds / _START))))


def run(
    kernel: Callable[..., None],
    arguments: tuple[Any, ...],
    room: Recipe,
    load: Load,
    workers: int,
    progress: bool,
) -> bool:
    """Call the kernel on each useful thread, in its own room. Return False if one complains."""
    jobs, seconds, total = load
    threads, is_watched = load.threads(workers), seconds > _WORTH_WATCHING and not is_helper()
    counters = np.zeros((1 + threads, _ROW), np.int64)
    if threads == 1 and not is_watched:
        kernel(*arguments, reused(room), Shift(counters, 0, _NO_DESK))
        return not counters[0, _COMPLAINT]

    counters[0, _GRAIN] = jobs * _CLAIM / max(seconds, 8 * _CLAIM)
    helpers: list[Helper] = []
    try:
        for thread in range(not is_watched, threads):
            helpers.append(helper := hire())
            shift = Shift(counters, thread, helper.desk)
            helper.post(kernel, (*arguments, reused(room, helper.shelf), shift))
        if is_watched:
            _watch(helpers, counters[1:, _DONE], total, progress)
        else:
            kernel(*arguments, reused(room), Shift(counters, 0, _NO_DESK))
            for helper in helpers:
                if not desks.recall(helper.desk):
                    helper.give()
                    helper.wait()
        for helper in helpers:
            helper.arguments = ()
    except BaseException:
        counters[1:, _STOP] = 1
        dismiss(helpers)
        raise
    idle.extend(reversed(helpers))
    return not counters[0, _COMPLAINT]


def _watch(helpers: list[Helper], done: View, total: int, progress: bool) -> None:
    """Wait for the helpers, in steps short enough for a progress bar and for signals."""
    for helper in helpers:
        helper.give()
    busy, shown = helpers.copy(), 0
    with progress_bar(total, progress) as advance:
        while busy:
            with contextlib.suppress(Empty):
                busy[-1].wait(_WATCH_INTERVAL)
                busy.pop()
            before, shown = shown, int(done.sum())
            advance(shown - before)
