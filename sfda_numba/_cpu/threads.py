"""Running a serial kernel on several threads.

Numba's own threading layers are not used: they don't survive concurrent calls or ``fork``, and
they change other libraries' thread counts. Instead each thread runs the same kernel, which takes
jobs from a shared counter until there are none left.
"""

import os
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .machine import CACHE_LINE
from .simd import View

_T = TypeVar("_T")

# Waking a thread takes about a tenth of this, in seconds.
_WORTH_A_THREAD = 4e-4
# Work expected to take longer leaves the calling thread free to notice Ctrl-C.
_WORTH_WATCHING = 0.1
_WATCH_INTERVAL = 0.05
# Threads are made only when all others are busy, so this merely has to be out of reach.
_MOST_THREADS = 4096

_NEXT_JOB, _DONE, _STOP = range(3)


class Shift(NamedTuple):
    """What a kernel needs to `claim` jobs and `report` on them."""

    shared: View
    own: View


def _counter(context: Any, builder: ir.IRBuilder, shift: ir.Value, field: str, at: int) -> ir.Value:
    data = builder.extract_value(shift, [Shift._fields.index(field), 0])
    counter = ir.IntType(64)
    return builder.gep(builder.bitcast(data, counter.as_pointer()), [counter(at)])


@intrinsic
def claim(_: Any, shift: Any) -> Any:
    """The number of a job that no other thread has."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        counter = _counter(context, builder, values[0], "shared", _NEXT_JOB)
        return builder.atomic_rmw("add", counter, ir.IntType(64)(1), "monotonic")

    return types.int64(shift), emit


@intrinsic
def report(_: Any, shift: Any, amount: Any) -> Any:
    """Count some work as done, and return whether to go on. Call it every few milliseconds."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        done, stop = (_counter(context, builder, values[0], "own", at) for at in (_DONE, _STOP))
        builder.store_atomic(builder.add(builder.load(done), values[1]), done, "monotonic", 8)
        flag = builder.load_atomic(stop, "monotonic", 8)
        return builder.icmp_signed("==", flag, flag.type(0))

    return types.boolean(shift, types.int64), emit


def _reset_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="sfda_numba")


_pool: ThreadPoolExecutor
_reset_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pool)


def useful_threads(workers: int, seconds: float) -> int:
    """How many of the workers to wake for work that would take one of them this long."""
    return max(1, min(workers, int(seconds / _WORTH_A_THREAD)))


def run(
    work: Callable[[Shift], _T], threads: int, seconds: float, total: int, progress: bool
) -> list[_T]:
    """Call `work` on so many threads, and return the results of those that took part.

    `seconds` is a rough time for a single thread, and `total` is the sum that the kernels report.
    """
    # Each row of counters has a cache line to itself.
    counters = np.zeros((threads + 1, 2 * CACHE_LINE // 8), np.int64)
    shifts = [Shift(counters[-1], counters[thread]) for thread in range(threads)]
    is_watched = seconds > _WORTH_WATCHING
    if threads == 1 and not is_watched:
        return [work(shifts[0])]

    futures: list[Future[_T]] = []
    try:
        futures.extend(_pool.submit(work, shift) for shift in shifts[not is_watched :])
        if is_watched:
            _watch(futures, counters[:, _DONE], total, progress)
            return [future.result() for future in futures]
        return [work(shifts[0]), *(future.result() for future in futures if not future.cancel())]
    except BaseException:
        counters[:, _STOP] = 1
        wait(futures)
        raise


def _watch(futures: list[Future[_T]], done: View, total: int, progress: bool) -> None:
    """Wait until the work ends or fails, in steps short enough for signals on any system."""

    def is_running() -> bool:
        finished, pending = wait(futures, _WATCH_INTERVAL, FIRST_EXCEPTION)
        for future in finished:
            future.result()
        return bool(pending)

    if not progress:
        while is_running():
            pass
        return

    from tqdm.auto import tqdm  # slow to import

    with tqdm(total=total, bar_format="{l_bar}{bar}| {elapsed}<{remaining}") as bar:
        while is_running():
            bar.update(int(done.sum()) - bar.n)
        bar.update(int(done.sum()) - bar.n)
