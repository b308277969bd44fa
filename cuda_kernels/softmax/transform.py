"""From the keys' grids to the queries', one axis at a time. Here a job's items are entries."""

import math
from typing import NamedTuple

from ..control import rolled
from ..jit import WARP, device, kernel
from ..views import PACKET, View
from .jobs import RESIDENT, Jobs, lane, own_job
from .primitives import add_scaled, packet, set_packet

# This many terms give sinh(x)/x to double precision, for the |x| ≤ 1.5 that a step allows.
_TERMS = 11


class Matrices(NamedTuple):
    """Each cell's matrix, with entry (i, j) at ``origin + i·old_stride + j·new_stride``."""

    entries: View
    new_stride: int
    #: Entries farther than this from the diagonal are zero.
    reach: int
    #: (cells,)
    origins: View
    old_strides: View
    #: (cells,): the shapes.
    old_sizes: View
    new_sizes: View


@device
def deconvolution(x: float, order: int) -> tuple[float, float]:
    """The factor that a spline puts on an exponential, and the derivative of its logarithm.

    Here `x` is half of the exponent's change across a step.
    """
    term, sinhc, slope = 1.0, 0.0, 0.0
    for n in range(_TERMS):
        sinhc, term = sinhc + term, term * (1 / (2 * n + 3))
        slope, term = slope + term, term * x * x * (1 / (2 * n + 2))
    power = 1.0
    for _ in rolled(order):
        power *= sinhc
    return power, order * x * slope / sinhc


@kernel(WARP, RESIDENT)
def exponentials(jobs: Jobs, order: int, couplings: View, matrices: Matrices) -> None:
    """The exponentials between two grids' nodes, over the queries' deconvolution factor."""
    job = own_job(jobs)
    m, n, coupling = matrices.old_sizes[job.cell], matrices.new_sizes[job.cell], couplings[job.cell]
    key_intervals, query_intervals = m - order + 1, n - order + 1
    for i in rolled(job.first + lane(), job.last, WARP):
        old, new = divmod(i, n)
        key, query = (2 * old - m + 1) / key_intervals, (2 * new - n + 1) / query_intervals
        factor, _ = deconvolution(coupling * key / query_intervals, order)
        matrices.entries[job.offset + i] = math.exp(coupling * query * key) / factor


@kernel(WARP, RESIDENT // 2)
def contract(jobs: Jobs, matrices: Matrices, source: View, target: View) -> None:
    """Contract each grid's first axis and put the new one last: (old, rest, ·) to (rest, new, ·).

    The items are the target's nodes, and each list starts where its source does.
    """
    job = own_job(jobs)
    m, n = matrices.old_sizes[job.cell], matrices.new_sizes[job.cell]
    stride, rests = matrices.old_strides[job.cell], (jobs.offsets[job.cell + 1] - job.offset) // n
    for i in rolled(job.first + lane(), job.last, WARP):
        rest, new = divmod(i, n)
        column = matrices.entries[matrices.origins[job.cell] + new * matrices.new_stride :]
        line = source[jobs.starts[job.cell] + rest :]
        for number in rolled(source.shape[1] // PACKET):
            total = 0.0, 0.0, 0.0, 0.0
            for old in range(max(new - matrices.reach, 0), min(new + matrices.reach + 1, m)):
                total = add_scaled(total, column[old * stride], packet(line[old * rests], number))
            set_packet(target[job.offset + i], number, total)
