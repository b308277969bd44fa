"""Repeating a call on the GPU with none of its checks and planning.

A call's signature is all that the host can see without waiting: its options, and its arrays'
layouts, devices and alignments. The first call with a signature runs as usual. The second is traced
to a `Plan`, and from then on a call only allocates, fills in addresses and launches.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import cupy
import numpy as np

from .._core.overlap import layout_of, overlapping_gaps
from .._core.signatures import call_key
from .._cuda.jit import Launch
from .tracing import ALIGNMENT, Placeholder, Pointer, Tracer, UntraceableError

# The most signatures that are remembered. A plan takes some kilobytes, and none on the GPU.
_SIGNATURES = 256
# That of the pools' own blocks.
_SCRATCH_ALIGNMENT = 512


class Library(Protocol):
    """What a replay needs of the caller's library of arrays."""

    @property
    def ARRAYS(self) -> frozenset[type]: ...

    def locate(self, x: Any, /) -> tuple[int, Hashable]:
        """An array's address, and all else that sets its layout. This must be quick."""

    def layout(self, x: Any, /) -> tuple[int, np.dtype[Any], tuple[int, ...]] | None:
        """Its device, dtype and strides in bytes, or None if kernels can't read it as it is."""

    def maker(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], device: int, /
    ) -> Callable[[], tuple[Any, int]]:
        """A function that allocates such an array, and gives it with its address."""

    def stream(self, device: int, /) -> int:
        """The handle of the current one."""


class CuPy:
    ARRAYS = frozenset([cupy.ndarray])

    def locate(self, x: Any) -> tuple[int, Hashable]:
        data = x.data
        return data.ptr, (x.shape, x.strides, x.dtype, data.device_id)

    def layout(self, x: Any) -> tuple[int, np.dtype[Any], tuple[int, ...]]:
        return x.data.device_id, x.dtype, x.strides

    def maker(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], _: int
    ) -> Callable[[], tuple[Any, int]]:
        return lambda: (x := cupy.ndarray(shape, dtype), x.data.ptr)

    def stream(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr


CUPY = CuPy()


class _PackedLaunch(NamedTuple):
    """A launch whose parameters lie ready for the driver, each in a cell of 8 bytes."""

    #: The arguments of ``cuLaunchKernel`` that come before the stream.
    configuration: tuple[int, ...]
    #: The address of the cells' addresses.
    parameters: int
    cells: memoryview
    #: For each pointer: its cell, and the base and offset that it is the sum of.
    pointers: list[tuple[int, int, int]]
    #: What those numbers refer to.
    owners: tuple[Any, ...]

    @classmethod
    def of(cls, launch: Launch, places: dict[int, tuple[int, int]]) -> "_PackedLaunch":
        """`places` has the base and offset of each buffer."""
        cells, pointers = np.zeros(len(launch.values), np.int64), []
        for cell, x in enumerate(launch.values):
            if type(x) is Pointer:
                base, offset = places[x.buffer]
                pointers.append((cell, base, offset + x.offset))
            elif type(x) is not cupy.cuda.MemoryPointer:  # whose address is null
                cells[cell] = int.from_bytes(np.asarray(x).tobytes(), "little", signed=True)
        table = cells.ctypes.data + cells.itemsize * np.arange(len(cells), dtype=np.int64)
        function = launch.function.kernel
        configuration = function.ptr, launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes
        return cls(configuration, table.ctypes.data, cells.data, pointers, (function, table))


class Plan:
    """A traced call. Its bases are the arguments, each new result, and a block for scratch."""

    def __init__(
        self, library: Library, device: int, tracer: Tracer, given: list[Any], results: list[Any]
    ) -> None:
        self._library, self._device, self._lock = library, device, threading.Lock()
        self._makers: list[Callable[[], tuple[Any, int]]] = []
        places = {number: (number, 0) for number in range(len(given))}

        def add_base(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
            self._makers.append(library.maker(shape, dtype, device))
            return len(given) + len(self._makers) - 1

        for x in results:
            if not any(x is argument for argument in given):
                if x.data.buffer in places or not _is_whole(x, tracer):
                    raise UntraceableError("a result shares its memory")
                places[x.data.buffer] = add_base(x.shape, x.dtype), 0
        self._results = [places[x.data.buffer][0] for x in results]
        # An argument that is also a result may be overwritten, and was traced apart from the rest.
        #: For each such pair of bases, the gaps between their addresses at which they may overlap.
        self.hazards = [
            (written, other, *overlapping_gaps(layout_of(given[written]), layout_of(x)))
            for written in self._results
            for other, x in enumerate(given)
            if other != written < len(given) and x.size and given[written].size
        ]

        ends: dict[int, int] = {}
        for number, (size, live) in tracer.allocations.items():
            if number not in places:
                start = max([ends.get(other, 0) for other in live], default=0)
                places[number] = len(given) + len(self._makers), start
                ends[number] = start + size + -size % _SCRATCH_ALIGNMENT
        if ends:
            add_base((max(ends.values()),), np.dtype(np.uint8))
        self._launches = [_PackedLaunch.of(launch, places) for launch in tracer.launches]

    def __call__(self, arrays: list[Any], addresses: list[int]) -> list[Any]:
        """The results for these arguments. Both lists get the other bases appended."""
        runtime, launch = cupy.cuda.runtime, cupy.cuda.driver.launchKernel
        outer = runtime.getDevice()
        runtime.setDevice(self._device)  # even if it is current, a new thread has no context yet
        try:
            for make in self._makers:
                x, address = make()
                arrays.append(x)
                addresses.append(address)
            stream = self._library.stream(self._device)
            with self._lock:  # the driver copies the cells, but without the GIL
                for configuration, parameters, cells, pointers, _ in self._launches:
                    for cell, base, offset in pointers:
                        cells[cell] = addresses[base] + offset
                    launch(*configuration, stream, parameters, 0)
        finally:
            if outer != self._device:
                runtime.setDevice(outer)
        return [arrays[base] for base in self._results]


def _is_whole(x: Placeholder, tracer: Tracer) -> bool:
    """Whether a view is all of its allocation, in C order."""
    return x.flags.c_contiguous and x.nbytes == tracer.allocations[x.data.buffer].size


def _trace(
    library: Library, values: Sequence[Any], call: Callable[[list[Any]], Sequence[Any]]
) -> Plan | None:
    tracer, inside, devices = Tracer(), list(values), set()
    for position, x in enumerate(values):
        if type(x) in library.ARRAYS:
            if (layout := library.layout(x)) is None:
                return None
            devices.add(layout[0])
            inside[position] = tracer.placeholder(x.shape, *layout[1:], library.locate(x)[0])
    (device,), given = devices, [x for x in inside if type(x) is Placeholder]
    try:
        with cupy.cuda.Device(device):
            results = list(tracer.run(lambda: call(inside)))
            if any(type(x) is not Placeholder for x in results):
                return None
            return Plan(library, device, tracer, given, results)
    except (UntraceableError, AttributeError, TypeError, ValueError):
        # The call has run with this signature, so it was a placeholder that was refused.
        return None


class _Entry:
    """What is known of a signature."""

    has_run = is_traced = False
    plan: Plan | None = None


@functools.lru_cache(maxsize=_SIGNATURES)
def _entry(*_signature: Hashable) -> _Entry:
    return _Entry()


forget_plans = _entry.cache_clear


def _is_capturing(library: Library, x: Any) -> bool:
    """A trace may load kernels that the first call didn't, which a CUDA graph's capture forbids."""
    layout = library.layout(x)
    return layout is not None and cupy.cuda.runtime.streamIsCapturing(library.stream(layout[0]))


def replayed(
    library: Library,
    name: Hashable,
    values: Sequence[Any],
    run: Callable[[], Sequence[Any]],
    call: Callable[[list[Any]], Sequence[Any]],
) -> Sequence[Any]:
    """The arrays that `run` gives, which must depend on nothing but `name` and `values`.

    `call` does the same from a list of the values, in which placeholders stand for the arrays.
    """
    if (key := call_key(values, library.ARRAYS, library.locate)) is None:
        return run()
    signature, arrays, addresses = key
    entry = _entry(name, *signature, *[address % ALIGNMENT for address in addresses])
    if entry.has_run and not entry.is_traced and not _is_capturing(library, arrays[0]):
        entry.plan, entry.is_traced = _trace(library, values, call), True
    if plan := entry.plan:
        for written, other, low, high in plan.hazards:
            if low < addresses[written] - addresses[other] < high:
                return run()
        return plan(arrays, addresses)
    results = run()
    entry.has_run = True
    return results
