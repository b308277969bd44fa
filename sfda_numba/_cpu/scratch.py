"""Scratch space for kernels, which can't allocate."""

import ctypes
import functools
import math
import mmap
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .machine import CACHE_LINE

_F = TypeVar("_F", bound=Callable[..., Any])

# What a thread may keep between calls, for each kind of workspace.
_KEPT_COUNT = 4
_KEPT_BYTES = 2**22
_HUGE_BYTES = 2**22


def padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def aligned(dtype: DTypeLike, *shape: int) -> NDArray[Any]:
    """An array of zeros that starts on a cache line."""
    memory = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


def ask_for_huge_pages(array: NDArray[Any]) -> None:
    """Do for a large foreign array what NumPy does for its own, which spares most page faults."""
    if sys.platform == "linux" and array.nbytes >= _HUGE_BYTES:
        start = padded(array.ctypes.data, mmap.PAGESIZE)
        size = array.ctypes.data + array.nbytes - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def reused(allocate: _F) -> _F:
    """Let each thread keep its latest small workspaces, as allocating would slow short calls."""
    this_thread = threading.local()

    @functools.wraps(allocate)
    def fetch(*sizes: Any) -> Any:
        kept: dict[Any, Any] = this_thread.__dict__
        if sizes in kept:
            return kept[sizes]
        workspace = allocate(*sizes)
        if _bytes(workspace) <= _KEPT_BYTES:
            if len(kept) == _KEPT_COUNT:
                del kept[next(iter(kept))]
            kept[sizes] = workspace
        return workspace

    return cast(_F, fetch)


def _bytes(value: Any) -> int:
    return sum(map(_bytes, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)
