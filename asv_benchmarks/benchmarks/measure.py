"""Timing, and the machine's limit."""

import math
import os
import time

import numpy as np

from sfda_numba._cpu import threads
from sfda_numba._cpu.jit import kernel
from sfda_numba._cpu.simd import fma, lanes, span

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def best_times(*functions, rounds=7, seconds=0.1):
    """Each function's shortest time. They take turns, so that noise strikes them all alike."""
    best = [math.inf] * len(functions)
    for function in functions:
        function()
    for _ in range(rounds):
        for which, function in enumerate(functions):
            deadline = time.perf_counter() + seconds
            while (start := time.perf_counter()) < deadline:
                function()
                best[which] = min(best[which], time.perf_counter() - start)
    return best


def ratio_of_times(numerator, denominator):
    first, second = best_times(numerator, denominator)
    return first / second


def in_unit(unit):
    """Give an asv ``track_`` benchmark its unit."""

    def decorate(function):
        function.unit = unit
        return function

    return decorate


@kernel(key=lambda *_: None)
def _multiply_add(sums, steps):
    many, more = span(0, lanes(sums, 8)), span(0, lanes(sums, 4))
    x, y = sums[0, many], sums[1, more]
    for _ in range(steps):
        x, y = fma(x, 0.5, 1.0), fma(y, 0.5, 1.0)
    sums[0, many], sums[1, more] = x, y
    return 2 * steps * (many.stop + more.stop)


def share_of_peak(function, flop):
    """The function's rate, as a percentage of what float32 multiply-adds reach on every core."""

    def work(_):
        return _multiply_add(np.zeros((2, 128), np.float32), 10**7)

    def saturate():
        return sum(threads.run(work, THREADS, 0, 0, False))

    return 100 * flop / saturate() * ratio_of_times(saturate, function)
