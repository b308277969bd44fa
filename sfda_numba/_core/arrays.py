"""Arrays of NumPy or CuPy, for code that serves both. Most of NumPy's functions dispatch."""

import sys
from typing import Any, cast

import ml_dtypes
import numpy as np

from .problems import Array

BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)

_IMMUTABLE = frozenset([type(None), bool, int, float, str])


class Traced:
    """A stand-in for an array on the GPU, with a namespace that records what is allocated."""

    xp: Any


def namespace(x: Any) -> Any:
    """The module that makes arrays where this one lives. It is NumPy for anything else."""
    if type(x) is np.ndarray:
        return np
    if isinstance(x, Traced):
        return x.xp
    cupy = sys.modules.get("cupy")
    return cupy if type(x) is getattr(cupy, "ndarray", None) else np


def is_on_gpu(x: Any) -> bool:
    return type(x) is not np.ndarray and namespace(x) is not np


def to_host(x: Any) -> Any:
    """Wait for an array on the GPU, and copy it. Anything else stays as it is."""
    if not is_on_gpu(x):
        return x
    copy = unstretched(x).get()
    copy = copy.astype(np.float32) if copy.dtype.char == "E" else copy
    return stretched(copy, x.shape)


def to_device(x: Any, xp: Any, dtype: np.dtype[Any] | None = None) -> Any:
    """Copy a NumPy array to this namespace, with no wait. Anything else stays as it is.

    By default, half precision becomes single: after a copy, it would save no time.
    """
    if xp is np or not isinstance(x, np.ndarray):
        return x
    if dtype is None:
        dtype = np.dtype({"e": "f", "E": "f", "g": "d", "G": "D"}.get(x.dtype.char, x.dtype.char))
    with np.errstate(over="ignore", under="ignore"):
        source = unstretched(x).astype(dtype, order="C", copy=False)
    # One entry is set by a kernel, which unlike a copy can be part of a CUDA graph.
    copy = xp.full(source.shape, source.flat[0], dtype) if source.size == 1 else xp.asarray(source)
    return stretched(copy, x.shape)


def recast(x: Any, dtype: np.dtype[Any]) -> Any:
    """`astype` with no needless copy.

    On the GPU, an axis that is broadcast stays so, and float32's denormal numbers are kept.
    """
    if not is_on_gpu(x):
        return x.astype(dtype, copy=False)
    if x.dtype == dtype:
        return x
    if {x.dtype.char, dtype.char} != {"f", "d"}:
        return stretched(unstretched(x).astype(dtype, order="C"), x.shape)
    from .._cuda import casts

    source = compact(x)
    target = namespace(x).empty(source.shape, dtype)
    casts.copy[casts.grid(source.size)](source.ravel(), target.ravel())
    return stretched(target, x.shape)


def without_bfloat16(x: Array) -> Array:
    """A real array in a dtype that NumPy's functions take."""
    return x if x.dtype.kind in "biuf" else x.astype(np.float32)


def widened(x: Array) -> Array:
    """On the GPU, float32 as float64, because CuPy flushes float32's denormal numbers to zero."""
    return cast(Array, recast(x, np.dtype(float))) if is_on_gpu(x) and x.dtype == np.float32 else x


def compact(x: Any) -> Any:
    """The entries of an array on the GPU, contiguous and less the repeats of broadcasting."""
    return unstretched(x).astype(x.dtype, order="C", copy=False)


def computed(x: Any) -> Any:
    """The value of a Dask collection. Its own conversion to NumPy would drop a mask."""
    return x.compute() if hasattr(type(x), "__dask_graph__") else x


def snapshot(x: Any) -> Any:
    """An argument as it is now, whatever the caller does next. A broadcast axis stays so."""
    if type(x) is np.ndarray or is_on_gpu(x):
        if 0 in x.strides:
            return stretched(unstretched(x).copy("K"), x.shape)
        return x.copy("K")
    if isinstance(x, str | np.generic) or not (hasattr(x, "__len__") or hasattr(x, "__array__")):
        return x
    x = computed(x)
    if hasattr(x, "to_numpy") and hasattr(x, "copy"):  # NumPy would lose a table's time zones
        return x.copy()
    array = np.asarray(x)
    # In a list, NumPy rounds large integers to the dtype of any floats beside them.
    may_round = array.dtype == float and not hasattr(x, "dtype") and (abs(array) >= 2**53).any()
    return np.array(x, object) if may_round else array.copy("K")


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
