"""CuPy's arrays on PyTorch's memory, and back.

DLPack would take longer than a step of decoding. Its tensors would also be strangers to PyTorch's
allocator, which ignores them in `record_stream` and refuses them in compiled CUDA graphs.

This module is also PyTorch's `replay.Library`.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import cupy
import ml_dtypes
import numpy as np
import torch

ARRAYS = frozenset([torch.Tensor, torch.nn.Parameter])
_STORAGES: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def _strides(x: torch.Tensor) -> tuple[int, ...]:
    return tuple(stride * x.itemsize for stride in x.stride())


def _pointer(x: torch.Tensor) -> Any:
    storage = x.untyped_storage()
    _STORAGES[start := storage.data_ptr()] = storage
    memory = cupy.cuda.UnownedMemory(start, storage.nbytes(), storage, x.device.index)
    return cupy.cuda.MemoryPointer(memory, x.storage_offset() * x.itemsize if x.numel() else 0)


def allocate(device: int, size: int) -> Any:
    """An allocator for CuPy, whose sorts can pass on a `MemoryError` but would print any other."""
    try:
        return _pointer(torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", device)))
    except torch.OutOfMemoryError as error:
        raise MemoryError(error) from None


def borrow(x: torch.Tensor) -> Any:
    x = x.resolve_conj().resolve_neg()
    return cupy.ndarray(tuple(x.shape), _numpy_dtype(x.dtype), _pointer(x), _strides(x))


def lend(x: Any) -> torch.Tensor:
    """A tensor for an array whose memory is from `allocate` or `borrow`."""
    kind = {"dtype": getattr(torch, x.dtype.name), "device": torch.device("cuda", x.device.id)}
    if not x.size:
        return torch.empty(x.shape, **kind)
    x = x.copy() if min(x.strides, default=0) < 0 else x
    start, strides = x.data.mem.ptr, [stride // x.itemsize for stride in x.strides]
    offset = (x.data.ptr - start) // x.itemsize
    return torch.empty(0, **kind).set_(_STORAGES[start], offset, x.shape, strides)


def locate(x: torch.Tensor) -> tuple[int, Hashable]:
    return x.data_ptr(), (x.shape, x.stride(), x.dtype, x.device, x.is_conj(), x.is_neg())


def layout(x: torch.Tensor) -> tuple[int, np.dtype[Any], tuple[int, ...]] | None:
    if not x.is_cuda or x.is_conj() or x.is_neg():
        return None
    return x.device.index, _numpy_dtype(x.dtype), _strides(x)


def maker(
    shape: tuple[int, ...], dtype: np.dtype[Any], device: int
) -> Callable[[], tuple[torch.Tensor, int]]:
    kind, place = getattr(torch, dtype.name), torch.device("cuda", device)
    return lambda: (x := torch.empty(shape, dtype=kind, device=place), x.data_ptr())


def stream(device: int) -> int:
    """As Triton and Inductor find it. The public way takes some microseconds."""
    try:
        return torch._C._cuda_getCurrentRawStream(device)
    except (AttributeError, TypeError):  # a later release may change a private name
        return int(torch.cuda.current_stream(device).cuda_stream)


class CurrentStream:
    """For ``Stream.from_external``. PyTorch's own streams have this protocol only from 2.10 on."""

    def __init__(self, device: int) -> None:
        self._handle = stream(device)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle
