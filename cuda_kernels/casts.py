"""Copies that CuPy can't make. Its kernels flush denormal numbers to zero, and can't be traced."""

from numba import cuda

from .control import split
from .jit import kernel
from .views import View

THREADS = 256


def grid(size: int) -> tuple[int, int]:
    """With a thread for each entry of the target."""
    return -(-size // THREADS), THREADS


@kernel(threads=THREADS)
def copy(source: View, target: View) -> None:
    i = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    if i < target.shape[0]:
        target[i] = source[i]


@kernel(threads=THREADS)
def gather(source: View, target: View) -> None:
    """Flatten four axes, of fewer than 2³² entries in all."""
    i = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    if i < target.shape[0]:
        rows, column = split(i, source.shape[3])
        matrices, row = split(rows, source.shape[2])
        first, second = split(matrices, source.shape[1])
        target[i] = source[first, second, row, column]


@kernel(threads=THREADS)
def fill(value: float, target: View) -> None:
    i = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    if i < target.shape[0]:
        target[i] = value
