"""The state before each piece of a sequence, from the pieces' summaries."""

from numba import cuda

from ..control import warp_number
from ..jit import WARP, kernel
from ..tiles import TILE, dot, like, read, stack, workspace, write, zeros
from ..views import View
from .mode import Mode
from .sequences import Sequences, pieces_in, slot_of

WARPS = 8


@kernel(threads=WARP * WARPS)
def scan_summaries(
    mode: Mode,
    sequences: Sequences,
    shift: int,
    summaries: View,
    initial: View,
    starts: View,
    final: View,
) -> None:
    """S ← P S + B, for summaries [B, P] by slot. A block has 16 columns of one state.

    Its shared memory holds those twice, transposed: before a piece and after it.
    """
    _, heads, d, dv = final.shape
    job, j = divmod(cuda.blockIdx.x, (dv + TILE - 1) // TILE)
    n, h = divmod(job, heads)
    slabs, columns = (d + TILE - 1) // TILE, slice(TILE * j, min(TILE * (j + 1), dv))
    first, count = slot_of(sequences, n, 0, shift), pieces_in(sequences, n, shift)
    states = stack(workspace(mode), zeros(mode, TILE, TILE))
    own = range(warp_number(), slabs, WARPS)

    for c in own:
        states[c] = read(mode, initial[n, h, TILE * c :, columns], TILE, TILE).T
    for step in range(count):
        cuda.syncthreads()
        slot, before = first + (count - 1 - step if mode.is_reverse else step), slabs * (step & 1)
        for c in own:
            write(starts[slot, h, TILE * c :, columns], states[before + c].T)
            summary = summaries[slot, h, TILE * c :]
            total = like(mode, read(mode, summary[:, columns], TILE, TILE))
            for source in range(slabs):
                transition = read(mode, summary[:, dv + TILE * source :], TILE, TILE)
                total = dot(transition, states[before + source], total)
            states[slabs - before + c] = total.T
    for c in own:
        write(final[n, h, TILE * c :, columns], states[slabs * (count & 1) + c].T)
