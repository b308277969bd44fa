"""Running a serial kernel on several threads.

Numba's own threading layers are not used: they don't survive concurrent calls or ``fork``, and
they change other libraries' thread counts. Instead each thread runs the same kernel, which takes
jobs from a shared counter until there are none left.
"""

import contextlib
import math
from collections.abc import Callable
from queue import Empty
from typing import Any, NamedTuple, TypeVar

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .._progress import progress_bar
from .helpers import Helper, hire, idle
from .jit import inline
from .machine import CACHE_LINE
from .simd import View

_T = TypeVar("_T")

# The seconds that it takes to wake a thread and get it into its kernel.
_START = 3e-5
# Work expected to take longer leaves the calling thread free to notice Ctrl-C.
_WORTH_WATCHING = 0.1
_WATCH_INTERVAL = 0.05

# A thread claims jobs for so many seconds at once, as the counter takes long to change cores.
_CLAIM = 2e-5

# The shared counters, and each thread's own.
_NEXT_JOB, _GRAIN = range(2)
_DONE, _STOP, _OWN_JOB, _OWN_END = range(4)


class Shift(NamedTuple):
    """What a kernel needs to `claim` jobs and `report` on them."""

    shared: View
    own: View


def _counter(context: Any, builder: ir.IRBuilder, shift: ir.Value, field: str, at: int) -> ir.Value:
    data = builder.extract_value(shift, [Shift._fields.index(field), 0])
    counter = ir.IntType(64)
    return builder.gep(builder.bitcast(data, counter.as_pointer()), [counter(at)])


@intrinsic
def _take(_: Any, shift: Any, count: Any) -> Any:
    """The first of so many jobs that no other thread has."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        counter = _counter(context, builder, values[0], "shared", _NEXT_JOB)
        return builder.atomic_rmw("add", counter, values[1], "monotonic")

    return types.int64(shift, types.int64), emit


@inline
def claim(shift: Shift) -> int:
    """The number of a job that no other thread has."""
    own, count = shift.own, 1 + shift.shared[_GRAIN]
    if own[_OWN_JOB] == own[_OWN_END]:
        own[_OWN_JOB] = _take(shift, count)
        own[_OWN_END] = own[_OWN_JOB] + count
    own[_OWN_JOB] += 1
    return own[_OWN_JOB] - 1


@intrinsic
def report(_: Any, shift: Any, amount: Any) -> Any:
    """Count some work as done, and return whether to go on. Call it every few milliseconds."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        done, stop = (_counter(context, builder, values[0], "own", at) for at in (_DONE, _STOP))
        builder.store_atomic(builder.add(builder.load(done), values[1]), done, "monotonic", 8)
        flag = builder.load_atomic(stop, "monotonic", 8)
        return builder.icmp_signed("==", flag, flag.type(0))

    return types.boolean(shift, types.int64), emit


def useful_threads(workers: int, seconds: float) -> int:
    """How many of the workers to wake for work that would take one of them this long."""
    # They start one after another, so the time is about seconds / n + n * _START.
    return max(1, min(workers, int(math.sqrt(seconds / _START))))


def run(
    work: Callable[[Shift], _T],
    threads: int,
    seconds: float,
    total: int,
    progress: bool,
    jobs: int = 1,
) -> list[_T]:
    """Call `work` on so many threads, and return their results.

    `seconds` is a rough time for a single thread, and `total` is the sum that the kernels report.
    Given the number of `jobs`, threads claim short ones several at a time.
    """
    # Each row of counters has a cache line to itself.
    counters = np.zeros((threads + 1, 2 * CACHE_LINE // 8), np.int64)
    shared = counters[threads]
    is_watched = seconds > _WORTH_WATCHING
    if threads == 1 and not is_watched:
        return [work(Shift(shared, counters[0]))]
    shared[_GRAIN] = jobs * _CLAIM / max(seconds, 8 * _CLAIM)
    helpers: list[Helper] = []
    try:
        for thread in range(not is_watched, threads):
            helpers.append(hire())
            helpers[-1].tasks.put((work, Shift(shared, counters[thread])))
        if is_watched:
            results = _watch(helpers, counters[:, _DONE], total, progress)
        else:
            results = [work(Shift(shared, counters[0])), *map(Helper.result, helpers)]
    except BaseException:
        counters[:, _STOP] = 1
        for helper in helpers:
            helper.dismiss()
        raise
    idle.extend(helpers)
    return results


def _watch(helpers: list[Helper], done: View, total: int, progress: bool) -> list[Any]:
    """Wait for the results, in steps short enough for a progress bar and for signals."""
    results: list[Any] = []
    shown = 0
    with progress_bar(total, progress) as advance:
        while len(results) < len(helpers):
            with contextlib.suppress(Empty):
                results.append(helpers[len(results)].result(_WATCH_INTERVAL))
            before, shown = shown, int(done.sum())
            advance(shown - before)
    return results
