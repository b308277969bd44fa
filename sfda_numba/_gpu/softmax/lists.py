"""A list of rows for each cell, and launches over all of them."""

import functools
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from ..._core.problems import Array
from ..._cuda.jit import WARP, Kernel
from ..._cuda.softmax import cells
from ..._cuda.softmax.jobs import Jobs, partition_rows
from ..arrays import to_device

# Enough items to share a job's search and its atomic updates, and few enough to fill the card.
_JOB = 256


def offsets_of(counts: Array) -> Array:
    """Where each of some runs starts when they lie end to end, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts)])


def upload(*columns: Array) -> list[Array]:
    """Copy arrays of one shape to the device in one transfer."""
    return list(to_device(np.stack(columns)))


class Lists:
    """Ranges of an array of row indices. The array is on the device, and the ranges on the host."""

    def __init__(self, rows: Array, starts: Array, counts: Array) -> None:
        self.rows, self.starts, self.counts = rows, starts, counts
        self.offsets = offsets_of(counts)
        self.total = int(self.offsets[-1])
        self._jobs: dict[int, tuple[int, Jobs]] = {}

    @classmethod
    def end_to_end(cls, rows: Array | None, counts: Array) -> "Lists":
        """Consecutive lists. With no `rows`, they only divide `counts` items among jobs."""
        return cls(cupy.empty(0, int) if rows is None else rows, offsets_of(counts)[:-1], counts)

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, which: Any) -> "Lists":
        return Lists(self.rows, self.starts[which], self.counts[which])

    def jobs(self, size: int = _JOB) -> tuple[int, Jobs]:
        """How many jobs of this size there are, and what a kernel needs to find its own."""
        if size not in self._jobs:
            firsts = offsets_of(-(-self.counts // size))
            starts, offsets, before = upload(np.append(self.starts, 0), self.offsets, firsts)
            self._jobs[size] = int(firsts[-1]), Jobs(self.rows, starts, offsets, before, size)
        return self._jobs[size]

    def launch(self, kernel: Kernel, size: int = _JOB, shared: int = 0) -> Callable[..., None]:
        """The kernel, with its first argument given."""
        count, jobs = self.jobs(size)
        return functools.partial(kernel[count, WARP, shared], jobs)

    def extents(
        self, points: Array, flags: Array | None = None, into: Array | None = None
    ) -> Array:
        """(lists, 2, axes) on the device: minus the least coordinates, and the greatest."""
        if into is None:
            into = cupy.full((len(self), 2, points.shape[1]), -np.inf)
        self.launch(cells.enclose)(points, cupy.empty(0, bool) if flags is None else flags, into)
        return into

    def partitioned(self, flags: Array, size: int) -> Array:
        """The first `size` rows of a stable partition, with the flagged ones first."""
        rows = cupy.empty(size, int)
        self.launch(partition_rows)(flags, flags.cumsum(), rows)
        return rows

    def flagged(self, flags: Array, counts: Array) -> "Lists":
        """The flagged rows. `counts` says how many each list has."""
        return Lists.end_to_end(self.partitioned(flags, int(counts.sum())), counts)

    def entries(self) -> tuple[Array, Array]:
        """Each entry's list and its row, on the device."""
        jobs, places = self.jobs()[1], cupy.arange(self.total)
        lists = cupy.searchsorted(jobs.offsets, places, side="right") - 1
        return lists, self.rows[places + (jobs.starts - jobs.offsets)[lists]]
