"""Running a serial kernel on several threads.

Numba's own threading layers are not used: they don't survive concurrent calls or ``fork``, and
they change other libraries' thread counts. Instead each thread runs the same kernel, which takes
jobs from a shared counter until there are none left. Such a kernel has this outline::

    def solve(*arguments, workspace, context):
        if hand_over(context.mailbox):
            return
        job = claim(context)
        while job < jobs and report(context, 0):
            ...
            job = claim(context)
"""

import contextlib
import math
from collections.abc import Callable
from queue import Empty
from typing import Any, NamedTuple

import numpy as np

from ..._core.progress import progress_bar
from ..._core.workers import OpenMPTeam
from ..simd import View
from . import atomics, mailbox, openmp
from .jit import inline
from .machine import CACHE_LINE
from .mailbox import hand_over
from .scratch import WorkspaceSpec, reused
from .worker_pool import Worker, acquire, idle, is_worker, shut_down

__all__ = [
    "NO_MAILBOX",
    "Load",
    "WorkerContext",
    "claim",
    "flag_error",
    "hand_over",
    "new_counters",
    "report",
    "run",
    "useful_threads",
]

# The seconds that it takes to hand a call over to a worker that is asleep.
_START_SECONDS = 1e-5
# Longer work runs on workers alone, so that the calling thread can handle Ctrl-C and show progress.
_LONG_SECONDS = 0.1
# Shorter work stays off an OpenMP team. It would gain little, and a team waits for all its threads,
# which on a busy machine takes milliseconds.
_TEAM_SECONDS = 2e-4
_PROGRESS_INTERVAL = 0.05

# A thread claims about this much work at once, as moving the counter between cores is slow.
_CLAIM_SECONDS = 2e-5

# The counters have a row that all threads share. A claim takes 1 + `_GRAIN` jobs.
_NEXT_JOB, _GRAIN, _ERROR_FLAG = range(3)
# Then each thread has a row: its progress, its stop flag, and the range of jobs it has claimed.
_DONE, _STOP, _OWN_JOB, _OWN_END = range(4)
# No two rows share a cache line.
_ROW = 2 * CACHE_LINE // 8

NO_MAILBOX = np.empty(0, np.int64)


class Load(NamedTuple):
    """The size of a kernel's work."""

    jobs: int
    #: A rough time for a single thread.
    seconds: float
    #: The sum of the amounts that the threads will `report`, for the progress bar.
    total: int

    def threads(self, workers: int) -> int:
        """How many of the `workers` `run` uses."""
        return min(useful_threads(workers, self.seconds), self.jobs) or 1


class WorkerContext(NamedTuple):
    """What one thread needs to `claim` jobs and `report` on them."""

    counters: View
    thread: int
    mailbox: View

    def succeeded(self) -> bool:
        """Whether no thread has called `flag_error`."""
        return not self.counters.item(0, _ERROR_FLAG)


@inline
def claim(context: WorkerContext) -> int:
    """The number of a job that no other thread has."""
    shared, own = context.counters[0], context.counters[1 + context.thread]
    if own[_OWN_JOB] == own[_OWN_END]:
        count = 1 + shared[_GRAIN]
        own[_OWN_JOB] = atomics.add(shared, _NEXT_JOB, count)
        own[_OWN_END] = own[_OWN_JOB] + count
    own[_OWN_JOB] += 1
    return own[_OWN_JOB] - 1


@inline
def report(context: WorkerContext, amount: int) -> bool:
    """Count some work as done, and return whether to go on. Call it every few milliseconds."""
    own = context.counters[1 + context.thread]
    atomics.store(own, _DONE, own[_DONE] + amount)
    return not atomics.load(own, _STOP)


@inline
def flag_error(context: WorkerContext) -> None:
    """Make `run` return False."""
    atomics.store(context.counters[0], _ERROR_FLAG, 1)


def useful_threads(workers: int, seconds: float) -> int:
    """How many of the `workers` to use for work that would take one of them `seconds`."""
    # They start one after another, so the time is about seconds / n + n * _START_SECONDS.
    return max(1, min(workers, int(math.sqrt(seconds / _START_SECONDS))))


def new_counters(threads: int) -> View:
    return np.zeros((1 + threads, _ROW), np.int64)


def run(
    kernel: Callable[..., None],
    arguments: tuple[Any, ...],
    spec: WorkspaceSpec,
    load: Load,
    workers: int,
    progress: bool,
) -> bool:
    """Call ``kernel(*arguments, workspace, context)`` on each of the useful threads.

    Each has its own workspace, made from `spec`. Return False if any thread calls `flag_error`.
    """
    jobs, seconds = load.jobs, load.seconds
    threads, is_long = load.threads(workers), seconds > _LONG_SECONDS and not is_worker()
    counters = new_counters(threads)
    if threads == 1 and not is_long:
        kernel(*arguments, reused(spec), WorkerContext(counters, 0, NO_MAILBOX))
        return not counters[0, _ERROR_FLAG]

    counters[0, _GRAIN] = jobs * _CLAIM_SECONDS / max(seconds, 8 * _CLAIM_SECONDS)
    if isinstance(workers, OpenMPTeam) and seconds > _TEAM_SECONDS and not (is_long or is_worker()):
        table, caches = openmp.new_table(workers), openmp.workspace_caches(threads)
        workspaces = [reused(spec, cache) for cache in caches[:threads]]
        for thread, workspace in enumerate(workspaces):
            kernel(*arguments, workspace, WorkerContext(counters, thread, table[1 + thread]))
        openmp.run_posted(workers, table)
        return not counters[0, _ERROR_FLAG]

    acquired: list[Worker] = []
    try:
        for thread in range(not is_long, threads):
            acquired.append(worker := acquire())
            context = WorkerContext(counters, thread, worker.mailbox)
            worker.post(kernel, (*arguments, reused(spec, worker.workspaces), context))
        if is_long:
            _wait_with_progress(acquired, counters[1:, _DONE], load.total, progress)
        else:
            kernel(*arguments, reused(spec), WorkerContext(counters, 0, NO_MAILBOX))
            for worker in acquired:
                if not mailbox.retract(worker.mailbox):
                    worker.submit()
                    worker.wait()
        for worker in acquired:
            worker.arguments = ()
    except BaseException:
        counters[1:, _STOP] = 1
        shut_down(acquired)
        raise
    idle.extend(reversed(acquired))
    return not counters[0, _ERROR_FLAG]


def _wait_with_progress(acquired: list[Worker], done: View, total: int, progress: bool) -> None:
    """Wait for the workers, in steps short enough for a progress bar and for signals."""
    for worker in acquired:
        worker.submit()
    busy, shown = acquired.copy(), 0
    with progress_bar(total, progress) as advance:
        while busy:
            with contextlib.suppress(Empty):
                busy[-1].wait(_PROGRESS_INTERVAL)
                busy.pop()
            before, shown = shown, int(done.sum())
            advance(shown - before)
