"""The default `workers`: PyTorch's own threads, where kernels can run on them."""

import contextlib
import ctypes
import functools
from pathlib import Path

import torch

from .._core.forks import run_in_child
from .._core.workers import OpenMPTeam

# Among the flags of a Linux process, the one for a fork with no exec since.
_PF_FORKNOEXEC = 0x40


def default_workers() -> int:
    return _team(torch.get_num_threads())


@functools.cache
def _team(threads: int) -> int:
    """A build may have no OpenMP. After a fork, GNU's would wait for the parent's threads."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is None or _is_forked():
        return threads
    parallel.argtypes, parallel.restype = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2, None
    return OpenMPTeam(threads, parallel)


def _is_forked() -> bool:
    """Whether it is, or may be. The fork may have come before this module's import."""
    with contextlib.suppress(OSError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _PF_FORKNOEXEC)
    return True


run_in_child(_team.cache_clear)
