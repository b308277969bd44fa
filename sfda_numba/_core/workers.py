"""How many threads a call may use."""

import functools
import operator
import os
import time
from collections.abc import Callable
from typing import Any

# `joblib.cpu_count` wraps this, but gives 1 where there are no semaphores for its own processes.
from joblib.externals.loky import cpu_count

from .forks import run_in_child

_MOST_WORKERS = 1024
_VARIABLES = "OMP_NUM_THREADS", "NUMBA_NUM_THREADS"


class OpenMPTeam(int):
    """As `workers`: the size of another library's OpenMP team, which short kernels then run on."""

    #: ``GOMP_parallel(task, data, threads, flags)``, which LLVM's and Intel's runtimes export too.
    parallel: Callable[[int, int, int, int], None]

    def __new__(cls, threads: int, parallel: Callable[[int, int, int, int], None]) -> "OpenMPTeam":
        team = super().__new__(cls, threads)
        team.parallel = parallel
        return team


def worker_count(workers: Any) -> int:
    """The number of threads. Negative values count back from what the process may use."""
    if type(workers) is OpenMPTeam:
        return workers
    try:
        count = operator.index(workers)
    except TypeError:
        raise TypeError(f"workers is {workers!r}; expected an integer") from None
    if count > 0:
        return min(count, _MOST_WORKERS)
    allowed, cores = _limits(int(time.monotonic()))
    if not -cores <= count < 0:
        raise ValueError(f"workers is {count}; expected a positive number, or -1 down to -{cores}")
    return max(allowed + 1 + count, 1)


@functools.lru_cache(maxsize=1)
def _limits(second: int) -> tuple[int, int]:
    """The threads that the process may use, and the machine's cores.

    Reading them takes longer than a short call, so it is done at most once in each `second`.
    """
    limits = [cpu_count()]  # the least of the affinity and the cgroup's quota
    for name in _VARIABLES:
        # OpenMP takes a list, with the outermost level first, and ignores what it can't read.
        outermost = os.environ.get(name, "").partition(",")[0].strip()
        if outermost.isdecimal() and int(outermost):
            limits.append(int(outermost))
    return min(limits), os.cpu_count() or 1


run_in_child(_limits.cache_clear)
