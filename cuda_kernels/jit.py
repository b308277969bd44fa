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
from numba.core.caching import FunctionCache
from numba.cuda import types

from .extending import StaticType
from .views import Packed, ViewType

_F = TypeVar("_F", bound=Callable[..., Any])

#: The oldest compute capability with the matrix instructions. One PTX serves all later ones.
OLDEST = 80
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
        self._loaded: dict[Any, Any] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(self._launch, *(*grid, 0)[:3])

    def _launch(self, blocks: int, threads: int, shared_bytes: int, *arguments: Any) -> None:
        if not blocks:
            return
        values: list[Any] = []
        key = cupy.cuda.runtime.getDevice(), _flatten(arguments, values)
        if key not in self._loaded:
            path = self.build(tuple(_numba_type(key[1])), card().capability)
            loaded = cupy.RawModule(path=str(path)).get_function(self.function.__name__)
            loaded.max_dynamic_shared_size_bytes = card().shared_bytes - loaded.shared_size_bytes
            self._loaded[key] = loaded
        RECORDER.get(_issue)(Launch(self._loaded[key], blocks, threads, shared_bytes, (*values,)))

    def build(self, signature: tuple[Any, ...], capability: int) -> Path:
        """The file of machine code. The PTX lies beside it, with ".ptx" for both its suffixes."""
        name = self.function.__name__
        variant = self.function.__module__, signature, self.bounds, _source_digest()
        stem = f"{name}-{hashlib.sha256(str(variant).encode()).hexdigest()[:24]}"
        source = _cache_folder() / f"{stem}.ptx"
        target = source.with_suffix(f".sm_{capability}.cubin")
        if target.exists():
            return target
        with FileLock(source.with_suffix(".lock")):  # so that only one process compiles it
            if not source.exists():
                text, _ = numba.cuda.compile_ptx(
                    self.function, signature, cc=divmod(OLDEST, 10), launch_bounds=self.bounds
                )
                mangled = text.partition(".entry ")[2].partition("(")[0]
                _publish(source, text.replace(mangled, name).encode())
            if not target.exists():
                _publish(target, assemble(source, capability)[0])
        return target


def kernel(threads: int, blocks: int = 1) -> Callable[[Callable[..., None]], Kernel]:
    """An entry point for at most so many threads, with few enough registers for so many blocks.

    It is compiled when first launched with each mix of types, and cached on disk.
    """
    return lambda function: Kernel(function, (threads, blocks))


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
    program = find_nvidia_binary_utility("ptxas") or "ptxas"
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "kernel.cubin")
        command = [program, "--verbose", f"--gpu-name=sm_{capability}", source, "-o", target]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{program} failed on {source}: {done.stderr}")
        return target.read_bytes(), done.stderr


def _publish(path: Path, content: bytes) -> None:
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
def _source_digest() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(sources + numba_cuda.__version__.encode()).hexdigest()
