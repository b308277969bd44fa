"""Running a call on arrays that have no data, to learn what it allocates and launches.

A `Placeholder` has only views, and copies by this package's kernels. CuPy refuses it as an operand,
and one of CuPy's own arrays may neither go to a kernel nor be a result. So a call that reads a
value, or has CuPy compute one, fails to be traced: no work can be left out unnoticed.
"""

import contextvars
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import cupy
import numpy as np

from .._core.arrays import Traced
from .._cuda import casts, jit
from .arrays import TRACER

#: The widest access of a thread. A trace holds for any addresses with the same remainders.
ALIGNMENT = 16
# Placeholders' addresses start here, where no memory is, and no size or stride reaches.
_ORIGIN = 2**60
# No buffer is this long, so none seems to overlap the next.
_SPACING = 2**40
_VIEWS = np.broadcast_to, np.moveaxis, np.swapaxes, np.squeeze, np.expand_dims
_BASIC_INDICES = int, slice, type(None), type(...)


class UntraceableError(Exception):
    """The call does more than to allocate, and to launch this package's kernels."""


class Pointer(NamedTuple):
    """An offset in bytes into a numbered buffer. `ptr` is made up, but has the true alignment."""

    buffer: int
    offset: int
    ptr: int


class Allocation(NamedTuple):
    size: int
    #: The buffers that were in use when it was made, and whose memory it therefore can't share.
    live: list[int]


class _Buffer:
    """An argument or an allocation. It lives as long as its views, as memory would."""

    def __init__(self, tracer: "Tracer", number: int, interface: dict[str, Any]) -> None:
        self.tracer, self.number, self.__array_interface__ = tracer, number, interface
        self.start: int = interface["data"][0]


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise UntraceableError("a placeholder has no values")


class Placeholder(jit.Symbolic, Traced):
    """An array's layout. NumPy works out its views, from an address that must never be read."""

    __array_ufunc__ = None
    __array__ = __bool__ = __eq__ = __ne__ = _refuse

    shape, strides, dtype, ndim, size, itemsize, nbytes, flags = (
        property(operator.attrgetter(f"_layout.{name}"))
        for name in ("shape", "strides", "dtype", "ndim", "size", "itemsize", "nbytes", "flags")
    )

    def __init__(self, buffer: _Buffer, layout: np.ndarray[Any, Any]) -> None:
        self._buffer, self._layout, self.xp = buffer, layout, buffer.tracer

    @property
    def data(self) -> Pointer:
        address = self._layout.ctypes.data
        return Pointer(self._buffer.number, address - self._buffer.start, address)

    @property
    def real(self) -> "Placeholder":
        return Placeholder(self._buffer, self._layout.real)

    def __len__(self) -> int:
        return len(self._layout)

    def __getitem__(self, key: Any) -> "Placeholder":
        key = key if type(key) is tuple else (key,)
        if not all(type(x) in _BASIC_INDICES for x in key):
            _refuse()
        return Placeholder(self._buffer, self._layout[key if ... in key else (*key, ...)])

    def __array_function__(self, function: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        if function not in _VIEWS:
            _refuse()
        return Placeholder(self._buffer, function(self._layout, *arguments[1:], **keywords))

    def swapaxes(self, first: int, second: int) -> "Placeholder":
        return Placeholder(self._buffer, self._layout.swapaxes(first, second))

    def view(self, dtype: Any) -> "Placeholder":
        return Placeholder(self._buffer, self._layout.view(dtype))

    def reshape(self, *shape: Any) -> "Placeholder":
        return Placeholder(self._buffer, self._layout.reshape(*shape, copy=False))

    def ravel(self) -> "Placeholder":
        return self.astype(self.dtype, order="C", copy=False).reshape(-1)

    def astype(self, dtype: Any, order: str = "K", copy: bool = True) -> "Placeholder":
        """Only to its own dtype, as another kernel than CuPy's might round differently."""
        if np.dtype(dtype) != self.dtype or order != "C":
            _refuse()
        if self.flags.c_contiguous and not copy:
            return self
        target: Placeholder = self.xp.empty(self.shape, dtype)
        source = self[(None,) * (4 - self.ndim)]
        if source.ndim > 4 or source.size >= 2**32:
            _refuse()
        casts.gather[casts.grid(source.size)](source, target.reshape(-1))
        return target


class Tracer:
    """It takes CuPy's place as the array namespace, and keeps the record of one call.

    The buffers are numbered as they come: first the arguments, and then the allocations.
    """

    ndarray = Placeholder

    def __init__(self) -> None:
        self.allocations: dict[int, Allocation] = {}
        self.launches: list[jit.Launch] = []
        self._buffers: list[weakref.ref[_Buffer]] = []

    def run(self, call: Callable[[], Any]) -> Any:
        context = contextvars.copy_context()
        context.run(TRACER.set, self)
        context.run(jit.RECORDER.set, self._record)
        return context.run(call)

    def _record(self, launch: jit.Launch) -> None:
        for x in launch.values:
            if type(x) is cupy.cuda.MemoryPointer and x.ptr:
                raise UntraceableError("a kernel was given one of CuPy's arrays")
            if type(x) is int and abs(x - _ORIGIN) < _ORIGIN // 2:
                raise UntraceableError("a kernel was given an address as a number")
        self.launches.append(launch)

    def placeholder(self, shape: Any, dtype: Any, strides: Any, address: int) -> Placeholder:
        """For a new buffer. It seems no better aligned than `ALIGNMENT` can promise."""
        start = _ORIGIN + _SPACING * len(self._buffers) + ALIGNMENT + address % ALIGNMENT
        interface = {"shape": tuple(shape), "strides": strides, "data": (start, False)}
        buffer = _Buffer(self, len(self._buffers), interface | {"typestr": f"|V{dtype.itemsize}"})
        self._buffers.append(weakref.ref(buffer))
        return Placeholder(buffer, np.asarray(buffer).view(dtype))

    def empty(self, shape: Any, dtype: Any = float) -> Placeholder:
        shape, dtype = shape if np.iterable(shape) else (shape,), np.dtype(dtype)
        live = [number for number in self.allocations if self._buffers[number]()]
        self.allocations[len(self._buffers)] = Allocation(math.prod(shape) * dtype.itemsize, live)
        return self.placeholder(shape, dtype, None, 0)

    def empty_like(self, x: Placeholder) -> Placeholder:
        return self.empty(x.shape, x.dtype)

    def full(self, shape: Any, value: Any, dtype: Any) -> Placeholder:
        target = self.empty(shape, dtype)
        if value != 0 and target.dtype.char not in "fd":  # the kernel takes a float64
            _refuse()
        casts.fill[casts.grid(target.size)](float(value), target.reshape(-1))
        return target

    def zeros(self, shape: Any, dtype: Any = float) -> Placeholder:
        return self.full(shape, 0, dtype)

    def asarray(self, x: Any, dtype: Any, order: str) -> Placeholder:
        return x.astype(dtype, order, copy=False) if type(x) is Placeholder else _refuse()

    def __getattr__(self, name: str) -> Any:
        """CuPy's scalar types, but none of its functions."""
        found = getattr(cupy, name)
        return found if found is getattr(np, name, None) else _refuse()
