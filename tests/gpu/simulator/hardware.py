"""The simulated machine's settings, memory and counters."""

import ctypes
import dataclasses
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np

#: CuPy's pool aligns to this. It is also the least gap between allocations.
_ALIGNMENT = 512
#: Every float is then a NaN, and every signed integer -1.
GARBAGE = 0xFF


class Launch(NamedTuple):
    name: str
    ptx: Path
    blocks: int
    threads: int
    shared_bytes: int
    device: int
    stream: int
    #: Both are counted once for a warp.
    instructions: int
    mma: int


class OutOfMemoryError(MemoryError):
    pass


@dataclasses.dataclass
class Hardware:
    """A test may change the settings, with ``monkeypatch.setattr``."""

    devices: int = 2
    capability: str = "90"
    multiprocessors: int = 132
    shared_bytes: int = 232448
    memory_limit: int = 2 << 30
    #: Sets the order of the blocks.
    seed: int = 0
    #: For one launch, so that an endless loop ends.
    most_instructions: int = 4 * 10**9

    def __post_init__(self):
        #: The end and the device of each live allocation, by its start.
        self.allocations = {}
        self.used_bytes = 0
        self.reset()

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        if name in ("capability", "multiprocessors", "shared_bytes"):
            for forget in CACHES:
                forget()

    def reset(self):
        """Start the counters anew. `waits` names each call that waited for the device."""
        self.launches, self.waits = [], []
        self.bytes_to_host = self.bytes_to_device = 0
        self.peak_bytes = self.used_bytes

    def wait(self, reason, copied=0):
        self.waits.append(reason)
        self.bytes_to_host += copied

    def allocate(self, size, device):
        """Bytes that kernels may address for as long as they or their views live."""
        self.require(size)
        block = np.full(size + 2 * _ALIGNMENT, GARBAGE, np.uint8)
        start = _ALIGNMENT - block.ctypes.data % _ALIGNMENT
        self.register(block, block.ctypes.data + start, size, device)
        return block[start : start + size]

    def require(self, size):
        if self.used_bytes + size > self.memory_limit:
            raise OutOfMemoryError(
                f"Out of memory allocating {size:,} bytes "
                f"(allocated so far: {self.used_bytes:,} bytes)."
            )

    def register(self, owner, start, size, device):
        if size:
            self.allocations[start] = start + size, device
            self.used_bytes += size
            self.peak_bytes = max(self.peak_bytes, self.used_bytes)
            weakref.finalize(owner, self._release, start)

    def _release(self, start):
        self.used_bytes -= self.allocations.pop(start)[0] - start

    def device_of(self, address):
        """None for an address on the host."""
        spans = self.allocations.copy().items()
        return next((device for start, (end, device) in spans if start <= address < end), None)


class _Current(threading.local):
    def __init__(self):
        self.device, self.streams, self.allocator = 0, {}, None


def bytes_at(address, size, owner):
    """An array of memory that stays valid while `owner` lives."""
    buffer = (ctypes.c_uint8 * size).from_address(address)
    buffer.owner = owner
    return np.frombuffer(buffer, np.uint8)


#: Functions that clear what the library remembers of the settings.
CACHES = []
gpu, current = Hardware(), _Current()
