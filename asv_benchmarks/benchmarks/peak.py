"""The machine's limit."""

import numpy as np

from sfda_numba._cpu.runtime.fork_join import ForkJoinPool
from sfda_numba._cpu.runtime.jit import kernel
from sfda_numba._cpu.simd import fma, lanes, span

from .measure import THREADS, ratio_of_times


@kernel()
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
        return sum(ForkJoinPool(THREADS).map(work, range(THREADS)))

    return 100 * flop / saturate() * ratio_of_times(saturate, function)
