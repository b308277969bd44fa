"""The paper's recursion for the factors of one chunk of any length, in the frame.

Keys and decays are (B, T, HV, d), and the results are as in `FactorArrays`.
"""

from numba import cuda

from ..control import warp_number
from ..jit import WARP, kernel
from ..tiles import TILE, conj, read, row_numbers, row_sums, where, write, zeros
from ..views import View
from .mode import Mode

WARPS = 4


@kernel(threads=WARP * WARPS)
def decay_keys(
    mode: Mode, writers: View, erasers: View, decays: View, Y: View, overlaps: View
) -> None:
    """Y ← [λ Y, u], and ``overlaps[t, s] += e_t* y_ts``. A warp has 16 columns of one Y."""
    batch, heads, prefixes, d, length = Y.shape
    job, tile = divmod(cuda.blockIdx.x * WARPS + warp_number(), (length + TILE - 1) // TILE)
    (b, h), first = divmod(job, heads), TILE * tile
    for c in range(0, d if b < batch else 0, TILE):
        y = zeros(mode, TILE, TILE)
        for t in range(first, length):
            y = where(row_numbers() < t - first, y * read(mode, decays[b, t:, h, c:], 1, TILE), 0)
            y = where(row_numbers() == t - first, read(mode, writers[b, t:, h, c:], 1, TILE), y)
            seen = row_sums(conj(read(mode, erasers[b, t:, h, c:], 1, TILE)) * y)
            sums = overlaps[b, h, t:, first:].T
            write(sums, read(mode, sums, TILE, 1) + seen)
            if t >= length - prefixes:
                write(Y[b, h, t - (length - prefixes), c:, first:].T, y)
        cuda.syncwarp()


@kernel(threads=WARP * WARPS)
def substitute(overlaps: View, M: View) -> None:
    """M inverts the unit triangle with these entries below its diagonal. A thread has a column."""
    batch, heads, length, _ = M.shape
    job, s = divmod(cuda.grid(1), length)
    b, h = divmod(job, heads)
    for t in range(length if b < batch else 0):
        M[b, h, t, s] = t == s
        total = M[b, h, t, s]
        for r in range(s, t):
            total -= overlaps[b, h, t, r] * M[b, h, r, s]
        M[b, h, t, s] = total
