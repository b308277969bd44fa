"""Scratch space for kernels, which can't allocate."""

import ctypes
import math
import mmap
import sys
import threading
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .machine import CACHE_LINE

#: ``(allocate, *arguments)``, where ``allocate(*arguments)`` makes a workspace.
WorkspaceSpec: TypeAlias = tuple[Any, ...]
#: One thread's latest small workspaces, by their specs.
WorkspaceCache: TypeAlias = dict[Any, Any]

_this_thread = threading.local()

# A cache keeps at most this many workspaces, each of at most this size.
_KEPT_COUNT = 8
_KEPT_BYTES = 2**22
# NumPy's own threshold for huge pages.
_HUGE_BYTES = 2**22


def padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def aligned(dtype: DTypeLike, *shape: int) -> NDArray[Any]:
    """An array of zeros that starts on a cache line."""
    memory = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


def ask_for_huge_pages(array: NDArray[Any]) -> None:
    """Spare most page faults in another library's large array, as NumPy does for its own."""
    if sys.platform == "linux" and array.nbytes >= _HUGE_BYTES:
        start = padded(array.ctypes.data, mmap.PAGESIZE)
        size = array.ctypes.data + array.nbytes - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def reused(spec: WorkspaceSpec, cache: WorkspaceCache | None = None) -> Any:
    """A workspace from `cache`, by default this thread's. Allocating would slow short calls."""
    if cache is None:
        cache = cast(WorkspaceCache, _this_thread.__dict__)
    if (workspace := cache.get(spec)) is None:
        workspace = spec[0](*spec[1:])
        if _bytes(workspace) <= _KEPT_BYTES:
            if len(cache) == _KEPT_COUNT:
                del cache[next(iter(cache))]
            cache[spec] = workspace
    return workspace


def _bytes(value: Any) -> int:
    return sum(map(_bytes, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)
