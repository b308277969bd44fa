"""What a check is, and how it measures a backend's results against the reference's."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._core.arguments import Backend
from .._core.problems import Array

# The kernels that pass work between threads are reached even on one core.
_THREADS = 2


class Comparison(NamedTuple):
    """The error of one result."""

    result: str
    error: float
    tolerance: float

    @property
    def share(self) -> float:
        """The fraction of the tolerance that the error takes. NaN counts as infinite."""
        return np.inf if np.isnan(self.error) else self.error / self.tolerance

    def __str__(self) -> str:
        return f"{self.result} has error {self.error:.1e}, tolerance {self.tolerance:.0e}"


class Check(Protocol):
    """A few calls of public functions. It is pickled, to run in another process."""

    @property
    def name(self) -> str: ...

    def run(self, backend: Backend) -> Iterator[Comparison]: ...


def sent(arguments: dict[str, Any], backend: Backend) -> dict[str, Any]:
    """The keyword arguments of a call on this backend, with the arrays where it runs."""
    how = {"backend": backend, "workers": _THREADS}
    return {name: send(x, backend) for name, x in arguments.items()} | how


def send(x: Any, backend: Backend) -> Any:
    if backend != "cuda" or not isinstance(x, np.ndarray):
        return x
    import cupy

    return cupy.asarray(x)


def fetch(x: Any) -> Array:
    """A result on the host, in double precision."""
    array = np.asarray(x.get() if hasattr(x, "get") else x)
    return array.astype(complex if array.dtype.kind == "c" else float)


def max_error(got: Any, expected: Array, scale: Any = None) -> float:
    """The greatest error, relative to `scale`, which by default is the largest entry."""
    scale = abs(expected).max() if scale is None else scale
    return float((abs(_difference(got, expected)) / scale).max())


def rms_error(got: Any, expected: Array) -> float:
    """The root mean square of the error, relative to that of the entries."""
    return float(np.linalg.norm(_difference(got, expected)) / np.linalg.norm(expected))


def _difference(got: Any, expected: Array) -> Array:
    if got.shape != expected.shape:
        raise ValueError(f"a result has shape {got.shape}; expected {expected.shape}")
    return np.asarray(fetch(got) - expected)


def normal(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> Array:
    """Standard normal entries, real or complex."""
    real, imaginary = rng.standard_normal((2, *shape))
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def name_of(*words: str, **flags: bool) -> str:
    """A check's name: the words that aren't empty, and the flags that are set."""
    return "-".join([*filter(None, words), *(flag for flag, is_set in flags.items() if is_set)])
