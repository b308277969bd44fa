"""Allocation and copies for the code that launches kernels, which a trace must be able to see."""

import contextvars
import sys
from typing import Any

import numpy as np

from .._core import arrays

#: The `Tracer` that takes CuPy's place while a call is traced.
TRACER: contextvars.ContextVar[Any] = contextvars.ContextVar("tracer", default=None)


class _Namespace:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `inspect` and `doctest` probe for these, perhaps with no CuPy
            raise AttributeError(name)
        return getattr(TRACER.get() or sys.modules["cupy"], name)


#: CuPy, or its tracer. A call can be replayed only if it doesn't allocate from CuPy directly.
xp = _Namespace()


def to_device(x: Any) -> Any:
    return arrays.to_device(x, xp)


def converted(x: Any, dtype: np.dtype[Any]) -> Any:
    """An array from either side, on the GPU and in this dtype."""
    return arrays.recast(x, dtype) if arrays.is_on_gpu(x) else arrays.to_device(x, xp, dtype)
