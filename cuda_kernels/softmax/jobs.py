"""Lists of rows, one for each cell, and how a launch shares them out. A block is one warp."""

from typing import NamedTuple

from numba import cuda

from ..control import rolled
from ..jit import WARP, device, kernel
from ..views import View

#: The most blocks on one multiprocessor. Asking for them all limits a thread to 64 registers.
RESIDENT = 32


class Jobs(NamedTuple):
    """Arrays with an entry for each item of each list have the lists end to end."""

    #: The array of row indices, of which each list is a range.
    rows: View
    starts: View  # (cells,)
    #: (cells + 1,): how many items, and how many jobs, come before each list's.
    offsets: View
    firsts: View
    #: The most items in a job.
    size: int


class Job(NamedTuple):
    cell: int
    #: The cell's whole list, and where its entries start.
    rows: View
    offset: int
    #: This warp's part of the list.
    first: int
    last: int


@device
def lane() -> int:
    return int(cuda.threadIdx.x)


@device
def search(ascending: View, x: int) -> int:
    """The last place that holds at most `x`, or else 0."""
    low, high = 0, ascending.shape[0]
    while high - low > 1:
        middle = (low + high) >> 1
        if ascending[middle] <= x:
            low = middle
        else:
            high = middle
    return low


@device
def own_job(jobs: Jobs) -> Job:
    cell = search(jobs.firsts, cuda.blockIdx.x)
    start, offset = jobs.starts[cell], jobs.offsets[cell]
    count = jobs.offsets[cell + 1] - offset
    first = (cuda.blockIdx.x - jobs.firsts[cell]) * jobs.size
    return Job(cell, jobs.rows[start : start + count], offset, first, min(first + jobs.size, count))


@kernel(WARP, RESIDENT)
def partition_rows(jobs: Jobs, flags: View, ranks: View, target: View) -> None:
    """A stable partition: the flagged rows, and then as many others as `target` holds.

    `ranks` is the running sum of the flags.
    """
    job, flagged = own_job(jobs), ranks[ranks.shape[0] - 1]
    for i in rolled(job.first + lane(), job.last, WARP):
        entry = job.offset + i
        place = ranks[entry] - 1 if flags[entry] else flagged + entry - ranks[entry]
        if place < target.shape[0]:
            target[place] = job.rows[i]
