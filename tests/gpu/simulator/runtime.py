"""The stand-in for ``cupy.cuda``: devices, streams and memory."""

import contextlib
import itertools
from types import SimpleNamespace

from .hardware import OutOfMemoryError, current, gpu

__all__ = ["Device", "MemoryPointer", "Stream", "UnownedMemory", "alloc", "get_current_stream"]
__all__ += ["memory", "runtime", "using_allocator"]

_HANDLES = itertools.count(0x100, 0x100)


class CUDARuntimeError(RuntimeError):
    pass


class Device:
    def __init__(self, device=None):
        self.id, self._outer = current.device if device is None else int(device), []

    def __enter__(self):
        self._outer.append(current.device)
        _set_device(self.id)
        return self

    def __exit__(self, *_):
        current.device = self._outer.pop()

    @property
    def compute_capability(self):
        return gpu.capability

    @property
    def attributes(self):
        return {
            "MultiProcessorCount": gpu.multiprocessors,
            "MaxSharedMemoryPerBlockOptin": gpu.shared_bytes,
        }


class Stream:
    """Work runs as soon as it is launched, so a stream is only a label."""

    def __init__(self, null=False):
        self.ptr, self._outer = 0 if null else next(_HANDLES), []

    @classmethod
    def from_external(cls, obj):
        if not hasattr(obj, "__cuda_stream__"):
            raise TypeError(f"{type(obj)} does not implement the CUDA stream protocol")
        stream = cls()
        _, stream.ptr = obj.__cuda_stream__()
        return stream

    def __cuda_stream__(self):
        return 0, self.ptr

    def __enter__(self):
        self._outer.append((current.device, get_current_stream()))
        current.streams[current.device] = self
        return self

    def __exit__(self, *_):
        device, stream = self._outer.pop()
        current.streams[device] = stream


Stream.null = Stream(null=True)


def get_current_stream(device_id=-1):
    return current.streams.get(current.device if device_id < 0 else device_id, Stream.null)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner = ptr, size, owner
        self.device_id = gpu.device_of(ptr) if device_id == -1 else int(device_id)


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.device_id = mem, mem.device_id
        self.ptr = mem.ptr + offset if mem.ptr else 0


def alloc(size):
    if current.allocator:
        return current.allocator(size)
    block = gpu.allocate(size, current.device)
    start = block.ctypes.data if size else 0
    return MemoryPointer(UnownedMemory(start, size, block, current.device), 0)


@contextlib.contextmanager
def using_allocator(allocator=None):
    outer, current.allocator = current.allocator, allocator
    try:
        yield
    finally:
        current.allocator = outer


def _set_device(device):
    if not 0 <= device < gpu.devices:
        raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
    current.device = device


runtime = SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    driverGetVersion=lambda: 13000,
    getDevice=lambda: current.device,
    getDeviceCount=lambda: gpu.devices,
    getDeviceProperties=lambda device: {"name": b"Simulated GPU"},
    streamIsCapturing=lambda stream: False,
    setDevice=_set_device,
)
memory = SimpleNamespace(OutOfMemoryError=OutOfMemoryError)
