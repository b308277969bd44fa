"""Running a call where its arrays live, and giving back the same kind of array."""

import contextlib
import contextvars
import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from .._core.arguments import as_operand
from .._core.arrays import to_host
from .._core.signatures import Arguments, signature
from .arrays import to_device

_F = TypeVar("_F", bound=Callable[..., Any])

_ON_HOST = frozenset([np.ndarray, type(None), bool, int, float, str])
_NAMES = {"numpy": "the host", "cupy": "CuPy", "torch": "PyTorch", "numba": "Numba"}
# Only the outermost call rewords an error for lack of memory.
_IS_ENTERED = contextvars.ContextVar("is_entered", default=False)


def placed(
    *arrays: str, unmoved: Collection[str] = (), replays: bool = False
) -> Callable[[_F], _F]:
    """Run a function on the GPU if its `backend` is "cuda", or if any argument lives there.

    It then gets ``backend="cuda"``, and CuPy's arrays for those on the GPU. The `arrays` and the
    `unmoved` must all live in one place, and from the host the former are copied. Other arguments
    stay where they are. A function among the results is placed likewise. An argument that is
    annotated as an `Iterable` arrives as a list, unless it is an array or can't be iterated.

    A function that `replays` gives a tuple of arrays, and is `replayed` unless it checks values.
    """

    def decorate(function: _F) -> _F:
        parameters = signature(function).parameters
        names = [name for name, x in parameters.items() if x.kind == x.POSITIONAL_OR_KEYWORD]
        series = [name for name, x in parameters.items() if "Iterable[" in str(x.annotation)]

        def run(positional: Sequence[Any], keywords: Arguments) -> Any:
            given = dict(zip(names, positional, strict=False)) | keywords
            if len(given) < len(positional) + len(keywords):  # the call raises its own TypeError
                return function(*positional, **keywords)
            given |= {name: _listed(given[name]) for name in series if name in given}
            place = Place.of(given, (*arrays, *unmoved), keywords.get("backend", "auto"))
            if place is None:
                return function(**given) if series else function(*positional, **keywords)
            if "backend" in parameters or "keywords" in parameters:
                given["backend"] = "cuda"
            return place.run(lambda inside: function(**inside), given, arrays)

        def trace(count: int, keywords: Iterable[str], inside: list[Any]) -> Any:
            given = dict(zip([*names[:count], *keywords], inside, strict=True))
            return function(**given | {"backend": "cuda"})

        @functools.wraps(function)
        def wrapper(*positional: Any, **keywords: Any) -> Any:
            backend, values = keywords.get("backend"), (*positional, *keywords.values())
            is_asked = isinstance(backend, str) and backend == "cuda"
            if not is_asked and _ON_HOST.issuperset(map(type, values)):
                return function(*positional, **keywords)
            if not replays or keywords.get("check_values") is not False:
                return run(positional, keywords)
            afresh = functools.partial(run, positional, keywords)
            traced = functools.partial(trace, len(positional), keywords)
            return tuple(replayed((function, *keywords), values, afresh, traced))

        return cast(_F, wrapper)

    return decorate


def replayed(
    name: Hashable,
    values: Sequence[Any],
    run: Callable[[], Sequence[Any]],
    call: Callable[[list[Any]], Sequence[Any]],
) -> Sequence[Any]:
    """`replay.replayed` if the first value is CuPy's or PyTorch's on the GPU, and else `run`."""
    kind = type(values[0])
    if hasattr(kind, "is_cuda") and values[0].is_cuda:
        return _replay().replayed(_tensors(), name, values, run, call)
    if kind is getattr(sys.modules.get("cupy"), "ndarray", None):
        replay = _replay()
        return replay.replayed(replay.CUPY, name, values, run, call)
    return run()


class Place(NamedTuple):
    """The caller's library of arrays, and its GPU, with None for the current one."""

    library: str
    device: int | None = None
    #: Numba's arrays each have one. The other libraries have a current stream.
    stream: Any = None

    @classmethod
    def of(cls, given: Arguments, arrays: Collection[str], backend: Any) -> "Place | None":
        """Where a call with these arguments runs, or None for the host."""
        found = [
            (name, place)
            for name, value in given.items()
            for leaf in _leaves(value)
            if (place := _place_of(leaf)) and (place.library != "numpy" or name in arrays)
        ]
        first, chosen = next((x for x in found if x[1].library != "numpy"), ("", None))
        if chosen is None:
            return cls("numpy") if isinstance(backend, str) and backend == "cuda" else None
        if backend not in ("auto", "cuda"):
            raise ValueError(
                f"backend is {backend!r}, but {first} is {chosen}; expected 'auto' or 'cuda', or "
                "arrays that are copied to the host first"
            )
        for name, place in found:
            if place.device != chosen.device:
                raise ValueError(f"{name} is {place}, but {first} is {chosen}; expected one device")
        return chosen

    def __str__(self) -> str:
        is_host = self.library == "numpy"
        return "on the host" if is_host else f"a {_NAMES[self.library]} array on GPU {self.device}"

    def run(
        self, call: Callable[[Arguments], Any], given: Arguments, arrays: Collection[str]
    ) -> Any:
        """Call with the arguments as CuPy's arrays, and convert the results back."""
        originals: dict[int, Any] = {}

        def bring_in(name: str, x: Any) -> Any:
            place = _place_of(x)
            if place and place.library != "numpy":
                inside = self._borrow(x, place)
                originals[id(inside)] = x, inside
                return inside
            return to_device(as_operand(name, x)) if name in arrays and x is not None else x

        def give_back(x: Any) -> Any:
            if id(x) in originals:
                return originals[id(x)][0]
            if callable(x):
                return functools.partial(self._again, x)
            return self._lend(x) if type(x) is _cupy().ndarray else x

        with self._entered():
            inside = {
                name: _mapped(functools.partial(bring_in, name), value, False)
                for name, value in given.items()
            }
            return _mapped(give_back, call(inside), True)

    def _again(self, function: Callable[..., Any], *cotangents: Any, wrt: Any = None) -> Any:
        given = {f"cotangent {number}": x for number, x in enumerate(cotangents)}
        other = Place.of(given, given, "cuda")
        if other and other.device not in (None, self.device):
            raise ValueError(f"a cotangent is {other}; expected it on the results' device")
        return self.run(lambda inside: function(*inside.values(), wrt=wrt), given, given)

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        """Work on the caller's device and stream, and for PyTorch, with its pool of memory."""
        cuda, is_nested = _cupy().cuda, _IS_ENTERED.get()
        with contextlib.ExitStack() as stack:
            stack.callback(_IS_ENTERED.reset, _IS_ENTERED.set(True))
            stack.enter_context(cuda.Device(self.device))
            if self.library == "torch":
                stream = _tensors().CurrentStream(self.device)
                allocate = functools.partial(_tensors().allocate, self.device)
                stack.enter_context(cuda.Stream.from_external(stream))
                stack.enter_context(cuda.using_allocator(allocate))
            elif self.library == "numba":
                is_default = not self.stream
                stack.enter_context(
                    cuda.Stream.null if is_default else cuda.Stream.from_external(self.stream)
                )
            try:
                yield
            except MemoryError as error:
                # CuPy's sort raises a plain MemoryError. NumPy's, for the host, is a subclass.
                if is_nested or type(error) not in (MemoryError, cuda.memory.OutOfMemoryError):
                    raise
                is_torch = self.library == "torch"
                raise (sys.modules["torch"].OutOfMemoryError if is_torch else MemoryError)(
                    f"the GPU has too little free memory for this call ({error}); pass less at a "
                    "time, or use backend='cpu'"
                ) from None

    def _borrow(self, x: Any, home: "Place") -> Any:
        """CuPy's view of an array on the GPU."""
        if home.library == "torch":
            return _tensors().borrow(x)
        if home.library != "numba":
            return _cupy().asarray(x)
        # CuPy would wait for a stream that the array names, and would lose strides of zero.
        dense = _cupy().asarray(x.bind(0) if home.stream is self.stream else x)
        return _cupy().ndarray(x.shape, x.dtype, dense.data, x.strides)

    def _lend(self, x: Any) -> Any:
        if self.library == "torch":
            return _tensors().lend(x)
        if self.library == "numba":
            cuda, dense = sys.modules["numba.cuda"], x.copy() if 0 in x.strides else x
            return cuda.as_cuda_array(dense, sync=False).bind(self.stream)
        return to_host(x) if self.library == "numpy" else x


def _place_of(x: Any) -> Place | None:
    """Where an array with some axes lives, or one on the GPU with none."""
    if hasattr(type(x), "is_cuda"):
        if x.is_cuda:
            return Place("torch", x.device.index)
    elif type(x) is getattr(sys.modules.get("cupy"), "ndarray", None):
        return Place("cupy", x.device.id)
    elif hasattr(type(x), "__cuda_ndarray__"):
        return Place("numba", _cupy().asarray(x.bind(0)).device.id, x.stream)
    elif hasattr(x, "__cuda_array_interface__"):  # JAX's arrays have it only on the GPU
        return Place("cupy", _cupy().asarray(x).device.id)
    return Place("numpy") if getattr(x, "ndim", 0) else None


def _listed(value: Any) -> Any:
    """A generator can be read only once, and its arrays say where the call runs."""
    return list(value) if isinstance(value, Iterable) and not hasattr(value, "ndim") else value


def _holds_arrays(value: Any) -> bool:
    """Whether this is a sequence of arrays on the GPU, and not the nested lists of one array."""
    if not isinstance(value, list | tuple) or not value:
        return False
    place = _place_of(value[0])
    return place is not None and place.library != "numpy"


def _leaves(value: Any) -> Sequence[Any]:
    leaves: list[Any] = []
    _mapped(leaves.append, value, False)
    return leaves


def _mapped(convert: Callable[[Any], Any], value: Any, is_result: bool) -> Any:
    """The same structure of dataclasses, dicts and sequences, with what it holds converted."""
    if type(value) in _ON_HOST:
        return convert(value)
    if dataclasses.is_dataclass(value):
        return cast(Any, type(value))(**_mapped(convert, vars(value), is_result))
    if isinstance(value, dict):
        return {name: _mapped(convert, x, is_result) for name, x in value.items()}
    if isinstance(value, list | tuple) and (is_result or _holds_arrays(value)):
        return type(value)(_mapped(convert, x, is_result) for x in value)
    return convert(value)


@functools.cache
def _replay() -> Any:
    _cupy()
    return importlib.import_module(".replay", __package__)


@functools.cache
def _tensors() -> Any:
    _cupy()
    return importlib.import_module(".tensors", __package__)


@functools.cache
def _cupy() -> Any:
    """CuPy, once it is known that a call on the GPU can run."""
    try:
        cupy = importlib.import_module("cupy")
        importlib.import_module("numba_cuda")
    except ImportError as error:
        raise ImportError(
            f"backend='cuda' needs {error.name}, which isn't installed. In sfda_numba's folder, "
            'run: pip install ".[cuda]", or ".[cuda12]" if the driver is for CUDA 12'
        ) from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(
            f"backend='cuda' found no GPU ({error}). It needs an NVIDIA GPU and a driver for CUDA "
            "13 (or for 12, with the extra cuda12), from https://www.nvidia.com/drivers; or use "
            "backend='cpu'"
        ) from None
    return cupy
