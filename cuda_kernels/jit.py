"""Compiling kernels with numba.cuda, and launching them with CuPy.

Numba's own launcher takes tens of microseconds for each foreign array, waits for its stream, and
has no way to raise the limit on shared memory. Its cache also misses edits to device functions.
"""

import contextvars
import functools
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import cupy
import numba.cuda
import numba_cuda
import numpy as np
from cuda.pathfinder import find_nvidia_binary_utility
from filelock import FileLock
from llvmlite import ir
from numba.core.caching import FunctionCache
from numba.cuda import types
from numba.cuda.cudadrv import nvvm

from .extending import StaticType
from .ptx import without_paired_conversions
from .views import Packed, ViewType

_F = TypeVar("_F", bound=Callable[..., Any])

#: The oldest compute capability that is served. It has a PTX of its own.
OLDEST = 75
#: The oldest with tensor cores for bfloat16 and float64. One PTX serves it and all later ones.
AMPERE = 80
WARP = 32

_SCALARS = {int: types.int64, float: types.float64, np.float32: types.float32}


class Static(NamedTuple):
    """Marks a hashable argument that is compiled in. The kernel may use its attributes."""

    value: Any


class Symbolic:
    """The base of what may stand for one of CuPy's arrays while launches go to a `RECORDER`."""


class Launch(NamedTuple):
    #: One of CuPy's kernels, loaded on the current device.
    function: Any
    blocks: int
    threads: int
    shared_bytes: int
    #: The parameters: scalars, and the `data` of arrays.
    values: tuple[Any, ...]


def _issue(launch: Launch) -> None:
    function, blocks, threads, shared_bytes, values = launch
    function((blocks,), (threads,), values, shared_mem=shared_bytes)


#: If it is set, it gets each launch instead of the device.
RECORDER: contextvars.ContextVar[Callable[[Launch], None]] = contextvars.ContextVar("recorder")


class Card(NamedTuple):
    """What launches need to know of a GPU."""

    capability: int
    multiprocessors: int
    #: The most shared memory for one block.
    shared_bytes: int

    @property
    def has_bfloat16(self) -> bool:
        """Whether its tensor cores do. Without them, no kernel that multiplies tiles assembles."""
        return self.capability >= AMPERE


def card() -> Card:
    """The current device's."""
    return _card(cupy.cuda.runtime.getDevice())


@functools.cache
def _card(number: int) -> Card:
    gpu = cupy.cuda.Device(number)
    facts = gpu.attributes
    if (capability := int(gpu.compute_capability)) < OLDEST:
        raise RuntimeError(
            f"GPU {number} has compute capability {capability / 10}; expected {OLDEST / 10} or "
            "later. Use backend='cpu'"
        )
    return Card(capability, facts["MultiProcessorCount"], facts["MaxSharedMemoryPerBlockOptin"])


def device(function: _F) -> _F:
    """Make a function callable from kernels. It becomes part of its caller."""
    return cast(_F, numba.cuda.jit(device=True, forceinline=True)(function))


class Kernel:
    """Launch it as ``kernel[blocks, threads](...)`` or ``kernel[blocks, threads, shared_bytes]``.

    It runs on CuPy's current device and stream, and takes CuPy arrays, which arrive as views, and
    `Packed`, `Static`, int, bool, float, float32 and tuples of all those.
    """

    def __init__(self, function: Callable[..., None], bounds: tuple[int, int]) -> None:
        self.function, self.bounds = function, bounds

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(self._launch, *(*grid, 0)[:3])

    def _launch(self, blocks: int, threads: int, shared_bytes: int, *arguments: Any) -> None:
        if not blocks:
            return
        values: list[Any] = []
        loaded = _load(self, _flatten(arguments, values), cupy.cuda.runtime.getDevice())
        RECORDER.get(_issue)(Launch(loaded, blocks, threads, shared_bytes, tuple(values)))

    def build(self, signature: tuple[Any, ...], capability: int) -> Path:
        """The file of machine code. The PTX lies beside it, with ".ptx" for both its suffixes."""
        name, virtual = self.function.__name__, min(capability, AMPERE)
        variant = self.function.__module__, signature, self.bounds, virtual, _build_digest()
        stem = f"{name}-{hashlib.sha256(str(variant).encode()).hexdigest()[:24]}"
        source = _cache_folder() / f"{stem}.ptx"
        target = source.with_suffix(f".sm_{capability}.cubin")
        if _is_intact(source) and _is_intact(target):
            return target
        with FileLock(source.with_suffix(".lock")):  # so that only one process compiles it
            if not _is_intact(source):
                text, _ = numba.cuda.compile_ptx(
                    self.function, signature, cc=divmod(virtual, 10), launch_bounds=self.bounds
                )
                text = text if virtual == AMPERE else without_paired_conversions(text)
                mangled = text.partition(".entry ")[2].partition("(")[0]
                _publish(source, text.replace(mangled, name).encode())
            if not _is_intact(target):
                _publish(target, assemble(source, capability)[0])
        return target


def kernel(threads: int, blocks: int = 1) -> Callable[[Callable[..., None]], Kernel]:
    """An entry point for at most `threads` threads, with registers for `blocks` resident blocks.

    It is compiled when first launched with each mix of types, and cached on disk.
    """
    return lambda function: Kernel(function, (threads, blocks))


@functools.cache
def _load(kernel: Kernel, key: Any, number: int) -> Any:
    """The variant with this key from `_flatten`, on the current device, which has this number."""
    path = kernel.build(tuple(_numba_type(key)), _card(number).capability)
    loaded = cupy.RawModule(path=str(path)).get_function(kernel.function.__name__)
    loaded.max_dynamic_shared_size_bytes = _card(number).shared_bytes - loaded.shared_size_bytes
    return loaded


def _flatten(argument: Any, values: list[Any]) -> Any:
    """Append the parameters that Numba makes of an argument, and return a key to its type."""
    kind = type(argument)
    if kind is cupy.ndarray or kind is Packed or isinstance(argument, Symbolic):
        x = argument.array if kind is Packed else argument
        values += x.data, *x.shape, *x.strides
        return ViewType, x.dtype, x.ndim, kind is Packed
    if kind is Static:
        return StaticType, argument.value
    if isinstance(argument, tuple):
        return kind, *[_flatten(x, values) for x in argument]
    if kind is not bool and kind not in _SCALARS:
        raise TypeError(f"a kernel can't take a {kind.__module__}.{kind.__name__}")
    values.append(np.bool_(argument) if kind is bool else argument)
    return (kind,)


def _numba_type(key: Any) -> Any:
    kind, *details = key
    if kind is ViewType:
        return ViewType(details[0].name, *details[1:])
    if kind is StaticType:
        return StaticType(*details)
    if issubclass(kind, tuple):
        return types.BaseTuple.from_types(list(map(_numba_type, details)), kind)
    return types.boolean if kind is bool else _SCALARS[kind]


def assemble(source: Path, capability: int) -> tuple[bytes, str]:
    """The machine code of a PTX file, and the assembler's report.

    Numba's linker would make it relocatable, and then each call of a slow path spills registers.
    """
    program = _assembler()
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "kernel.cubin")
        options = "--verbose", f"--gpu-name=sm_{capability}", "-o", str(target)
        done = subprocess.run(
            [program, *options, source], capture_output=True, text=True, check=False
        )
        if done.returncode:
            raise RuntimeError(f"{program} failed on {source}: {done.stderr}")
        return target.read_bytes(), done.stderr


def _assembler() -> str:
    return find_nvidia_binary_utility("ptxas") or "ptxas"


def _is_intact(path: Path) -> bool:
    """Whether a file is as it was published. The driver may crash on one that isn't."""
    try:
        return hashlib.sha256(path.read_bytes()).digest() == Path(f"{path}.sha256").read_bytes()
    except OSError:
        return False


def _publish(path: Path, content: bytes) -> None:
    _replace(path, content)
    _replace(Path(f"{path}.sha256"), hashlib.sha256(content).digest())


def _replace(path: Path, content: bytes) -> None:
    """Write a file so that no other process sees a part of it."""
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    os.chmod(file.name, 0o644)
    os.replace(file.name, path)


@functools.cache
def _cache_folder() -> Path:
    try:
        return Path(FunctionCache(device).cache_path)
    except RuntimeError:  # Numba has found no place that it can write to
        return Path(tempfile.mkdtemp())


@functools.cache
def _build_digest() -> str:
    """Of the sources and the tools. An older ptxas refuses newer PTX, and a driver newer code."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(sources + " ".join(_tool_versions()).encode()).hexdigest()


def _tool_versions() -> list[str]:
    """NVVM names its release only at the head of its output, so it compiles an empty module."""
    module = ir.Module()
    module.triple, module.data_layout = "nvptx64-nvidia-cuda", nvvm.NVVM().data_layout
    nvvm.add_ir_version(module)
    head = nvvm.compile_ir(str(module), arch=f"compute_{AMPERE}").decode()
    assembler = subprocess.check_output([_assembler(), "--version"], text=True)
    return [numba_cuda.__version__, head, assembler]
