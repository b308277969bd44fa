"""Loading and launching kernels, as ``cupy.RawModule`` and ``cupy.cuda.driver`` do."""

import ctypes
import functools
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from . import bytecode as b
from . import machine
from .assembler import assemble
from .bytecode import WARP, KernelError, Op
from .hardware import GARBAGE, Launch, current, gpu
from .ndarray import ndarray
from .runtime import MemoryPointer, get_current_stream

#: What a block may have without asking for more.
_DEFAULT_SHARED = 48 << 10
_PYTHON_SCALARS = {bool: np.bool_, int: np.int64, float: np.float64}

_STATES = np.zeros(1, machine.STATE)
_SHARED = np.zeros(machine.MOST_SHARED, np.uint8)
_LOCK = threading.Lock()
_LOADED = weakref.WeakValueDictionary()


class RawModule:
    def __init__(self, *, path):
        self._ptx = Path(path).with_suffix("").with_suffix(".ptx")

    def get_function(self, name):
        return RawKernel(self._ptx, name)


@functools.cache
def _program(path, name):
    return assemble(path.read_text(), name)


class RawKernel:
    def __init__(self, ptx, name):
        self.name, self._ptx, self._program = name, ptx, _program(ptx, name)
        self.shared_size_bytes = self._program.shared_bytes
        self.max_dynamic_shared_size_bytes = _DEFAULT_SHARED - self.shared_size_bytes
        self._device, _LOADED[id(self)] = current.device, self

    @property
    def kernel(self):
        return SimpleNamespace(ptr=id(self), module=self)

    def __call__(self, grid, block, args, *, shared_mem=0):
        self._run(*grid, *block, shared_mem, get_current_stream().ptr, list(map(_parameter, args)))

    def _run(self, blocks, threads, shared_mem, stream, values):
        program = self._program
        self._check(blocks, threads, shared_mem, values)
        registers = _registers(program, blocks, threads)
        for (register, _), value in zip(program.parameters, values, strict=True):
            registers[:, register] = int.from_bytes(value, "little", signed=True)
        order = np.random.default_rng(gpu.seed).permutation(blocks)
        local = np.full(threads * program.local_bytes, GARBAGE, np.uint8)
        settings = {
            "threads": threads,
            "shared": _SHARED.ctypes.data,
            "shared_bytes": program.shared_bytes + shared_mem,
            "granule": _granule(program.code),
            "local": local.ctypes.data,
            "local_bytes": program.local_bytes,
            "most_instructions": gpu.most_instructions,
            "instructions": 0,
            "products": 0,
            "rival": -1,
        }
        with _LOCK:
            for name, value in settings.items():
                _STATES[name] = value
            try:
                machine.run(_STATES, program.code, registers, _allocations(program), order)
            except KernelError as error:
                raise KernelError(self._report(error, _STATES[0])) from None
            counts = _STATES["instructions"].item(), _STATES["products"].item()
        place = current.device, stream
        gpu.launches.append(
            Launch(self.name, self._ptx, blocks, threads, shared_mem, *place, *counts)
        )

    def _check(self, blocks, threads, shared_bytes, values):
        program = self._program
        allowed = min(self.max_dynamic_shared_size_bytes, gpu.shared_bytes - program.shared_bytes)
        given, expected = list(map(len, values)), [size for _, size in program.parameters]
        if self._device != current.device:
            problem = f"device {current.device} current; expected {self._device}"
        elif not 0 < blocks < 2**31:
            problem = f"{blocks} blocks"
        elif not 0 < threads <= program.most_threads:
            problem = f"{threads} threads; expected at most {program.most_threads}"
        elif not 0 <= shared_bytes <= allowed:
            problem = f"{shared_bytes} bytes of shared memory; expected at most {allowed}"
        elif given != expected:
            problem = f"parameters of {given} bytes; expected {expected}"
        else:
            return
        raise KernelError(f"{self.name} was launched with {problem}")

    def _report(self, error, state):
        instruction = self._program.code[state["pc"]]
        line, thread = instruction["line"], state["warp"] * WARP + state["lane"]
        text = f"{error} by thread {state['rival']}" if state["rival"] >= 0 else str(error)
        if Op.LD <= instruction["op"] <= Op.ATOM:
            text += f", at address {state['address']:#x}"
        return (
            f"{self.name}, block {state['block']}, thread {thread}: {text}\n"
            f"{self._ptx}, line {line}: {self._program.lines[line - 1].strip()}"
        )


def _launch_kernel(f, blocks, gy, gz, threads, by, bz, shared_bytes, stream, parameters, extra, /):
    assert (gy, gz, by, bz, extra) == (1, 1, 1, 1, 0)
    sizes = [size for _, size in _LOADED[f]._program.parameters]
    addresses = (ctypes.c_void_p * len(sizes)).from_address(parameters)
    values = list(map(ctypes.string_at, addresses, sizes))
    _LOADED[f]._run(blocks, threads, shared_bytes, stream, values)


driver = SimpleNamespace(launchKernel=_launch_kernel)


def _parameter(x):
    x = x.data if isinstance(x, ndarray) else x
    x = x.ptr if isinstance(x, MemoryPointer) else x
    x = _PYTHON_SCALARS[type(x)](x) if type(x) in _PYTHON_SCALARS else x
    if not isinstance(x, np.generic):
        raise TypeError(f"Unsupported type {type(x)}")
    return x.tobytes()


def _registers(program, blocks, threads):
    special = b.special_registers(blocks, threads, program.shared_bytes)
    registers = np.full((-(-threads // WARP), program.registers, WARP), -1)
    for name, register in program.inputs.items():
        if not isinstance(name, tuple):
            registers[:, register] = special[name] if isinstance(name, str) else name
    return registers


def _granule(code):
    """The logarithm of the smallest access that may go to shared memory."""
    is_access = (code["op"] >= Op.LD) & (code["op"] <= Op.ATOM)
    is_shared = is_access & ((code["mode"] == b.SHARED) | (code["mode"] == b.GENERIC))
    sizes = (code["kind"] & b.WIDTH) // 8 * code["count"]
    return int(sizes[is_shared].min(initial=16)).bit_length() - 1


def _allocations(program):
    live = gpu.allocations.copy().items()
    spans = [(start, end) for start, (end, device) in live if device == current.device]
    spans += [(x.ctypes.data, x.ctypes.data + x.nbytes) for x in program.tables]
    return np.array(sorted([(0, 0), *spans]))
