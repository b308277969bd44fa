"""The stand-in for ``cupy.ndarray``. Its methods are added by `functions`."""

import math
import operator
from types import SimpleNamespace

import numpy as np

from . import runtime
from .hardware import bytes_at, current, gpu


class ndarray:
    __slots__ = "__weakref__", "_host", "_memory"
    __module__ = "cupy"
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        shape = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
        dtype = np.dtype(dtype)
        if dtype.char not in "?bhilqBHILQefdFDE" or not dtype.isnative:
            raise ValueError(f"Unsupported dtype {dtype}")
        if min(shape, default=0) < 0:
            raise ValueError("Negative dimensions are not allowed")
        if strides is None and 0 in shape:
            strides = (0,) * len(shape)
        memptr = memptr or runtime.alloc(math.prod(shape) * dtype.itemsize)
        self._memory = memptr.mem
        buffer = bytes_at(memptr.mem.ptr, memptr.mem.size, memptr.mem)
        offset = memptr.ptr - memptr.mem.ptr
        self._host = np.ndarray(shape, dtype, buffer, offset, strides, order)

    def _view(self, host):
        view = object.__new__(ndarray)
        view._host, view._memory = host, self._memory
        return view

    shape, strides, dtype, ndim, size, itemsize, nbytes = (
        property(operator.attrgetter(f"_host.{name}"))
        for name in ("shape", "strides", "dtype", "ndim", "size", "itemsize", "nbytes")
    )

    @property
    def T(self):
        return self._view(self._host.T)

    @property
    def mT(self):
        return self._view(self._host.mT)

    @property
    def data(self):
        return runtime.MemoryPointer(self._memory, self._host.ctypes.data - self._memory.ptr)

    @property
    def device(self):
        return runtime.Device(self._memory.device_id)

    @property
    def flags(self):
        return SimpleNamespace(c_contiguous=self._host.flags.c_contiguous)

    @property
    def __cuda_array_interface__(self):
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "strides": None if self.flags.c_contiguous else self.strides,
            "data": (self.data.ptr if self.size else 0, False),
            "stream": runtime.get_current_stream().ptr or 1,
            "version": 3,
        }

    def __array__(self, dtype=None, copy=None):
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed. "
            "Please use `.get()` to construct a NumPy array explicitly."
        )

    def _fetch(self, reason):
        gpu.wait(reason, self.nbytes)
        return self._host

    def get(self):
        return self._fetch("get").copy()

    def item(self):
        return self._fetch("item").item()

    def tolist(self):
        return self._fetch("tolist").tolist()

    def tobytes(self, order="C"):
        return self._fetch("tobytes").tobytes(order)

    def __bool__(self):
        return bool(self._fetch("bool"))

    def __int__(self):
        return int(self._fetch("int"))

    def __float__(self):
        return float(self._fetch("float"))

    def __complex__(self):
        return complex(self._fetch("complex"))

    def __format__(self, spec):
        return format(self._fetch("format"), spec)

    def __repr__(self):
        return repr(self._fetch("repr"))

    def __str__(self):
        return str(self._fetch("str"))

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[place] for place in range(len(self)))

    def __getitem__(self, key):
        return adopt(self._host[_index(key)], [self])

    def __setitem__(self, key, value):
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        with np.errstate(all="ignore"):
            on_host(self)[_index(key)] = flushed(on_host(value), self.dtype)


def on_host(x):
    """The NumPy array behind an operand, which must be on the current device."""
    if not isinstance(x, ndarray):
        return x
    if x._memory.device_id != current.device:
        raise ValueError(
            f"The device where the array resides ({x.device.id}) is different from the current "
            f"device ({current.device})"
        )
    return x._host


def flushed(x, dtype):
    """Before a cast to this dtype. CuPy's kernels flush float32's denormal numbers to zero."""
    if not isinstance(x, np.ndarray) or {x.dtype.char, np.dtype(dtype).char} != {"f", "d"}:
        return x
    return np.where(abs(x) < np.finfo(np.float32).smallest_normal, x.dtype.type(0), x)


def _index(key):
    """With an ellipsis, so that a single element is a view too."""
    key = tuple(map(on_host, key if isinstance(key, tuple) else (key,)))
    if any(isinstance(x, np.ndarray | list) and np.asarray(x).dtype == bool for x in key):
        gpu.wait("mask", 8)
    return key if any(x is ... for x in key) else (*key, ...)


def adopt(result, operands=(), keeps_order=False):
    """A NumPy result as a view of the operand whose memory it is in, or else as a copy."""
    result = np.asarray(result)
    address = result.ctypes.data
    for x in operands:
        if result is x._host:
            return x
        if 0 <= address - x._memory.ptr < x._memory.size + (not result.size):
            return x._view(result)
    strides = np.empty_like(result).strides if keeps_order and result.size else None
    copy = ndarray(result.shape, result.dtype, strides=strides)
    copy._host[...] = result
    return copy


def borrow(address, shape, dtype, strides, owner):
    """A view of another library's memory."""
    low, high = 0, math.prod(shape) * np.dtype(dtype).itemsize
    if not high:
        address, strides = 0, None
    elif strides is not None:
        reaches = [stride * (size - 1) for size, stride in zip(shape, strides, strict=True)]
        low = sum(min(x, 0) for x in reaches)
        high = sum(max(x, 0) for x in reaches) + np.dtype(dtype).itemsize
    device = gpu.device_of(address) if high else current.device
    memory = runtime.UnownedMemory(address + low, high - low, owner, device)
    return ndarray(shape, dtype, runtime.MemoryPointer(memory, -low), strides)
