"""Summing gradients over the value heads that share a key, or the channels that share a decay."""

from numba import cuda

from ..jit import kernel
from ..views import View

THREADS = 256


@kernel(threads=THREADS)
def sum_groups(grads: View, total: View) -> None:
    """From (rows, group, columns) to (rows, columns)."""
    row, column = divmod(cuda.blockIdx.x * THREADS + cuda.threadIdx.x, total.shape[1])
    if row < total.shape[0]:
        terms = grads[row, :, column]
        result = terms[0]
        for member in range(1, terms.shape[0]):
            result += terms[member]
        total[row, column] = result
