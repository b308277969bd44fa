"""Changing precision with denormal numbers kept. CuPy's own kernels flush them to zero."""

from numba import cuda

from .jit import kernel
from .views import View

THREADS = 256


@kernel(threads=THREADS)
def copy(source: View, target: View) -> None:
    i = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    if i < target.shape[0]:
        target[i] = source[i]
