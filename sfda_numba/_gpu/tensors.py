"""CuPy's arrays on PyTorch's memory, and back.

DLPack would take longer than a step of decoding. Its tensors would also be strangers to PyTorch's
allocator, which ignores them in `record_stream` and refuses them in compiled CUDA graphs.
"""

import functools
import weakref
from typing import Any

import cupy
import ml_dtypes
import numpy as np
import torch

_STORAGES: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def _pointer(x: torch.Tensor) -> Any:
    storage = x.untyped_storage()
    _STORAGES[start := storage.data_ptr()] = storage
    memory = cupy.cuda.UnownedMemory(start, storage.nbytes(), storage, x.device.index)
    return cupy.cuda.MemoryPointer(memory, x.storage_offset() * x.itemsize if x.numel() else 0)


def allocate(device: int, size: int) -> Any:
    """An allocator for CuPy."""
    return _pointer(torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", device)))


def borrow(x: torch.Tensor) -> Any:
    x = x.resolve_conj().resolve_neg()
    strides = tuple(stride * x.itemsize for stride in x.stride())
    return cupy.ndarray(tuple(x.shape), _numpy_dtype(x.dtype), _pointer(x), strides)


def lend(x: Any) -> torch.Tensor:
    """A tensor for an array whose memory is from `allocate` or `borrow`."""
    kind = {"dtype": getattr(torch, x.dtype.name), "device": torch.device("cuda", x.device.id)}
    if not x.size:
        return torch.empty(x.shape, **kind)
    x = x.copy() if min(x.strides, default=0) < 0 else x
    start, strides = x.data.mem.ptr, [stride // x.itemsize for stride in x.strides]
    offset = (x.data.ptr - start) // x.itemsize
    return torch.empty(0, **kind).set_(_STORAGES[start], offset, x.shape, strides)
