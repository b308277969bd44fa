"""Inside a call on the GPU, arrays are CuPy's. This is what code for any backend needs of them."""

import contextvars
import sys
from typing import Any

import numpy as np

from .problems import Array

#: True while a call runs on the GPU.
IS_ACTIVE = contextvars.ContextVar("is_active", default=False)
#: What stands for CuPy while such a call is traced.
TRACER: contextvars.ContextVar[Any] = contextvars.ContextVar("tracer", default=None)

_IMMUTABLE = frozenset([type(None), bool, int, float, str])


def is_placed(x: Any) -> bool:
    """Whether this is an array on the GPU, during a call there."""
    return IS_ACTIVE.get() and type(x) in (sys.modules["cupy"].ndarray, namespace().ndarray)


def namespace() -> Any:
    """The module that makes arrays where the call runs. Most other functions of NumPy dispatch."""
    return (TRACER.get() or sys.modules["cupy"]) if IS_ACTIVE.get() else np


class _Namespace:
    def __getattr__(self, name: str) -> Any:
        return getattr(namespace(), name)


#: The `namespace` of the moment. A call can be replayed only if it allocates through this.
xp = _Namespace()


def to_host(x: Any) -> Any:
    """Wait for an array on the GPU, and copy it. Anything else stays as it is."""
    if not is_placed(x):
        return x
    copy = unstretched(x).get()
    copy = copy.astype(np.float32) if copy.dtype.char == "E" else copy
    return stretched(copy, x.shape)


def to_device(x: Any) -> Any:
    """A NumPy array where the call runs, with no wait. Anything else stays as it is.

    Half precision becomes single: after a copy, less accurate arithmetic would save no time.
    """
    if not (IS_ACTIVE.get() and isinstance(x, np.ndarray)):
        return x
    return converted(x, np.dtype({"e": "f", "g": "d", "G": "D"}.get(x.dtype.char, x.dtype.char)))


def converted(x: Any, dtype: np.dtype[Any]) -> Any:
    """`recast`, but an array on the host is also copied to the GPU, less its repeats."""
    if is_placed(x):
        return recast(x, dtype)
    with np.errstate(over="ignore", under="ignore"):
        source = unstretched(x).astype(dtype, order="C", copy=False)
    cupy = namespace()
    # One entry is set by a kernel, which unlike a copy can be part of a CUDA graph.
    is_scalar = source.size == 1
    copy = cupy.full(source.shape, source.flat[0], dtype) if is_scalar else cupy.asarray(source)
    return stretched(copy, x.shape)


def recast(x: Any, dtype: np.dtype[Any]) -> Any:
    """`astype` with no needless copy.

    On the GPU, an axis that is broadcast stays so, and float32's denormal numbers are kept.
    """
    if not is_placed(x):
        return x.astype(dtype, copy=False)
    if x.dtype == dtype:
        return x
    if {x.dtype.char, dtype.char} != {"f", "d"}:
        return stretched(unstretched(x).astype(dtype, order="C"), x.shape)
    from .._cuda import casts

    source = compact(x)
    target = namespace().empty(source.shape, dtype)
    casts.copy[casts.grid(source.size)](source.ravel(), target.ravel())
    return stretched(target, x.shape)


def compact(x: Any) -> Any:
    """The entries of an array on the GPU, contiguous and less the repeats of broadcasting."""
    return unstretched(x).astype(x.dtype, order="C", copy=False)


def snapshot(x: Any) -> Any:
    """An argument as it is now, whatever the caller does next. A broadcast axis stays so."""
    if type(x) is np.ndarray or is_placed(x):
        if 0 in x.strides:
            return stretched(unstretched(x).copy("K"), x.shape)
        return x.copy("K")
    if isinstance(x, str | np.generic) or not (hasattr(x, "__len__") or hasattr(x, "__array__")):
        return x
    # NumPy's view of a table would lose its time zones and its missing values.
    is_table = hasattr(x, "to_numpy") and hasattr(x, "copy")
    return x.copy() if is_table else np.asarray(x).copy("K")


def snapshots(arguments: dict[str, Any]) -> dict[str, Any]:
    """Each one's `snapshot`. An array that is given twice is copied once."""
    kept, copies = dict(arguments), {}
    for name, x in arguments.items():
        if type(x) not in _IMMUTABLE:
            if id(x) not in copies:
                copies[id(x)] = snapshot(x)
            kept[name] = copies[id(x)]
    return kept


def stretched(x: Any, shape: tuple[int, ...]) -> Array:
    """`np.broadcast_to`, but an array that has the shape stays as it is, and so writable."""
    return x if x.shape == shape else np.broadcast_to(x, shape)


def unstretched(x: Any) -> Any:
    """With one entry along each axis that is broadcast."""
    return x[(*(slice(None if stride else 1) for stride in x.strides), ...)]
