"""Summing slopes over the value heads that share a key, or the channels that share a decay."""

from numba import cuda

from ..control import rolled, split
from ..jit import WARP, kernel
from ..views import View

THREADS = 256


@kernel(threads=THREADS)
def sum_groups(slopes: View, total: View) -> None:
    """From (rows, group, columns) to (rows, columns). A warp has one row."""
    row, lane = split(cuda.threadIdx.x, WARP)
    row += cuda.blockIdx.x * (THREADS // WARP)
    for column in rolled(lane, total.shape[1] if row < total.shape[0] else 0, WARP):
        terms = slopes[row, :, column]
        result = terms[0]
        for member in range(1, terms.shape[0]):
            result += terms[member]
        total[row, column] = result
