"""Keeping NumPy's linear algebra on the thread that calls it.

BLAS has threads of its own, which know nothing of `workers` or of a cgroup's quota. They also spin
while they wait for each other, which on a busy machine makes a small product take milliseconds.
"""

import contextlib
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy  # noqa: F401  (the controller finds only libraries that are loaded)
from threadpoolctl import ThreadpoolController

from .forks import hold_across_fork, run_in_child

# OpenBLAS starts no thread for a matrix of fewer entries, and a limit costs some microseconds.
_LEAST_THREADED = 4096

_LIBRARIES = ThreadpoolController().select(user_api="blas")
_lock = threading.RLock()
_in_force: set[Any] = set()


@contextlib.contextmanager
def serial_blas() -> Iterator[None]:
    """Limit BLAS to one thread, in a block or a decorated function.

    Some libraries have one limit for the process. So a block that finds it at 1 leaves it alone:
    it may be another thread's, and restoring it afterwards would make it permanent.
    """
    with contextlib.ExitStack() as stack:
        with _lock:
            threaded = [x.filepath for x in _LIBRARIES.lib_controllers if x.num_threads != 1]
            limit = stack.enter_context(_LIBRARIES.select(filepath=threaded).limit(limits=1))
            stack.callback(_in_force.discard, limit)
            _in_force.add(limit)
        yield


def serial_blas_for(entries: int) -> AbstractContextManager[None]:
    """`serial_blas` for matrices of up to this many entries, at no cost to short calls."""
    return serial_blas() if entries >= _LEAST_THREADED else contextlib.nullcontext()


def _lift_limits() -> None:
    """The threads that would have lifted them don't exist in a forked child."""
    while _in_force:
        _in_force.pop().restore_original_limits()


hold_across_fork(_lock)
run_in_child(_lift_limits)
