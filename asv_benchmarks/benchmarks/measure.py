"""Time and memory."""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
# Only find out whether the benchmarks run: short inputs, one round, and no empty caches.
QUICK = os.environ.get("SFDA_QUICK") == "1"


def shortened(length, quick=4000):
    return min(length, quick) if QUICK else length


def _seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def best_times(*functions, rounds=5, seconds=0.05):
    """Each function's shortest time. They take turns, so that noise strikes them all alike.

    A first call, which may compile, comes before the rounds.
    """
    best = [_seconds(function) for function in functions]
    for _ in range(0 if QUICK else rounds):
        for which, function in enumerate(functions):
            deadline = time.perf_counter() + seconds
            while time.perf_counter() < deadline:
                best[which] = min(best[which], _seconds(function))
    return best


def best_time(function, **effort):
    """asv's own timer would repeat `setup` for every sample."""
    return best_times(function, **effort)[0]


def ratio_of_times(numerator, denominator, **effort):
    first, second = best_times(numerator, denominator, **effort)
    return first / second


def peak_memory(function):
    """The most bytes that a call holds on the host, with its results, once it is compiled."""
    function()
    tracemalloc.start()
    function()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def start_time(program, warm=False):
    """The time of a new process, whose cache is empty or has been filled by an earlier one."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | ({} if QUICK else {"NUMBA_CACHE_DIR": cache})

        def run():
            command = [sys.executable, "-c", program]
            subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], check=True)

        return best_time(run, rounds=3) if warm else _seconds(run)


def in_unit(unit):
    """Give an asv ``track_`` benchmark its unit."""

    def decorate(function):
        function.unit = unit
        return function

    return decorate
