"""Checks of softmax attention, merging and Gaussian kernel regression.

The reference is quadratic, so it is given a sample of the queries. The other queries get cotangents
of zero, which leaves every gradient that of the sample.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from .._core.arguments import Backend
from .._core.problems import Array
from ..softmax import (
    GaussTransform,
    KeyIndex,
    attention,
    attention_vjp,
    kernel_log_density,
    kernel_regression,
    kernel_regression_vjp,
    merge_attention,
)
from .comparison import Comparison, fetch, max_error, name_of, normal, send, sent

# The reference takes at most this many queries.
_SAMPLE = 150
# A gradient is documented to be within this many times eps of its largest entry.
_GRADIENT_FACTOR = 100


class Attention(NamedTuple):
    """`attention` of n queries on m keys, and perhaps its gradients."""

    dtype: str
    method: Literal["auto", "prefix", "halfspace", "dense"]
    n: int
    m: int
    d: int
    dv: int = 3
    scale: float | None = None
    eps: float = 1e-5
    #: It needs n to be no more than the sample, since a query's place then matters.
    causal: bool = False
    gradients: bool = False

    @property
    def name(self) -> str:
        sizes = f"{self.n}x{self.m}", f"d{self.d}", f"eps{self.eps:.0e}"
        flags = {"causal": self.causal, "gradients": self.gradients}
        return name_of("attention", self.method, self.dtype, *sizes, **flags)

    def run(self, backend: Backend) -> Iterator[Comparison]:
        q, k, v = _points(self.n, self.m, self.d, self.dv, self.dtype)
        arguments = {"q": q, "k": k, "v": v, "scale": self.scale, "eps": self.eps}
        arguments |= {"causal": self.causal and "lower_right", "method": self.method}
        rows, (on_backend, sampled) = _sample(self.n), _both_calls(arguments, "q", backend)
        output, lse = attention(**on_backend, return_lse=True)
        expected = attention(**sampled, return_lse=True)
        yield from _compare((fetch(output)[rows], fetch(lse)[rows]), expected, v, self.eps)
        if self.gradients:
            yield from _compare_gradients(attention_vjp, arguments, "q", backend)


class Gaussian(NamedTuple):
    """`kernel_regression` and `kernel_log_density`, and perhaps the former's gradients."""

    dtype: str
    n: int
    m: int
    d: int
    bandwidth: float
    eps: float = 1e-5
    gradients: bool = False

    @property
    def name(self) -> str:
        sizes = f"{self.n}x{self.m}", f"d{self.d}", f"eps{self.eps:.0e}"
        return name_of("gaussian", self.dtype, *sizes, gradients=self.gradients)

    def run(self, backend: Backend) -> Iterator[Comparison]:
        queries, points, values = _points(self.n, self.m, self.d, 3, self.dtype)
        queries[-1] = 2 + 5 * self.bandwidth  # too far out for the convolution to settle
        arguments = {"queries": queries, "points": points, "values": values}
        arguments |= {"bandwidth": self.bandwidth, "eps": self.eps}
        results, expected = (
            (kernel_regression(values=call.pop("values"), **call), kernel_log_density(**call))
            for call in _both_calls(arguments, "queries", backend)
        )
        rows = _sample(self.n)
        yield from _compare([fetch(x)[rows] for x in results], expected, values, self.eps)
        if self.gradients:
            yield from _compare_gradients(kernel_regression_vjp, arguments, "queries", backend)


class Index(NamedTuple):
    """A `KeyIndex` with a tree and a few keys beside it, asked one query at a time."""

    dtype: str
    d: int
    eps: float

    @property
    def name(self) -> str:
        return name_of("index", self.dtype, f"d{self.d}")

    def run(self, backend: Backend) -> Iterator[Comparison]:
        q, k, v = _points(7, 20_011, self.d, 3, self.dtype)
        bias = normal(np.random.default_rng(1), (len(k),), float)
        index = KeyIndex(k[:-9], v[:-9], bias=bias[:-9], eps=self.eps)
        index.attention(q[0])
        index.append(k[-9:], v[-9:], bias=bias[-9:])
        rows = [index.attention(x, scale=3, return_lse=True) for x in q]
        expected = attention(q, k, v, scale=3, bias=bias, return_lse=True, backend="reference")
        yield from _compare([np.array(x) for x in zip(*rows, strict=True)], expected, v, self.eps)
        got = np.array([index.kernel_log_density(x, 0.3) for x in q])
        exact = kernel_log_density(q, k, 0.3, log_weights=bias, backend="reference")
        yield Comparison("log density", max_error(got, exact, 1), self.eps)


class Transform(NamedTuple):
    """A `GaussTransform` of signed weights."""

    d: int
    eps: float

    @property
    def name(self) -> str:
        return name_of("transform", f"d{self.d}", f"eps{self.eps:.0e}")

    def run(self, backend: Backend) -> Iterator[Comparison]:
        queries, points, weights = _points(5003, 4999, self.d, 2, "float64")
        arguments = {"queries": queries, "points": points, "bandwidth": 0.7, "eps": self.eps}
        ours, exact = (GaussTransform(**x) for x in _both_calls(arguments, "queries", backend))
        sums, greatest = (ours @ weights)[_sample(len(queries))], (exact @ abs(weights)).max(axis=0)
        yield Comparison("sums", max_error(sums, exact @ weights, greatest), self.eps)


class Merge(NamedTuple):
    """`merge_attention` of three parts."""

    dtype: str
    eps: float

    @property
    def name(self) -> str:
        return name_of("merge", self.dtype)

    def run(self, backend: Backend) -> Iterator[Comparison]:
        rng = np.random.default_rng(0)
        outputs, lses = normal(rng, (3, 37, 5), self.dtype), normal(rng, (3, 37), float)
        arguments = {"outputs": outputs, "lses": lses}
        results, expected = (merge_attention(**sent(arguments, x)) for x in (backend, "reference"))
        return _compare(results, expected, outputs.reshape(-1, 5), self.eps)


def _points(n: int, m: int, d: int, dv: int, dtype: str) -> tuple[Any, Any, Any]:
    """Queries and keys in a cube, and values that follow the keys, so that errors don't cancel."""
    rng = np.random.default_rng(0)
    q, k = rng.uniform(-2, 2, (n, d)), rng.uniform(-2, 2, (m, d))
    v = np.sign(np.sin(k @ normal(rng, (d, dv), float))) + 0.1 * normal(rng, (m, dv), float)
    return q.astype(dtype), k.astype(dtype), v.astype(dtype)


def _sample(n: int) -> Array:
    """Rows at even steps, with the first and the last."""
    return np.linspace(0, n - 1, min(n, _SAMPLE), dtype=int)


def _both_calls(
    arguments: dict[str, Any], queries: str, backend: Backend
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The backend's keywords and the reference's. `queries` names the argument to sample."""
    sample = fetch(arguments[queries][_sample(len(arguments[queries]))])
    return sent(arguments, backend), sent(arguments | {queries: sample}, "reference")


def _compare(results: Any, expected: Any, values: Array, eps: float) -> Iterator[Comparison]:
    """The guarantee, for an output and the logarithm of its sum."""
    largest = abs(fetch(values)).max(axis=0)
    yield Comparison("output", max_error(results[0], expected[0], largest), eps)
    yield Comparison("lse", max_error(results[1], expected[1], 1), eps)


def _compare_gradients(
    vjp: Callable[..., Any], arguments: dict[str, Any], queries: str, backend: Backend
) -> Iterator[Comparison]:
    (output, pullback), (expected, exact_pullback) = (
        vjp(**call) for call in _both_calls(arguments, queries, backend)
    )
    rows, cotangent = _sample(len(output)), np.zeros(output.shape, output.dtype)
    cotangent[rows] = normal(np.random.default_rng(1), expected.shape, output.dtype)
    gradients = pullback(send(cotangent, backend))
    for name, exact in exact_pullback(cotangent[rows]).items():
        got = fetch(gradients[name])
        error = max_error(got[rows] if name == queries else got, exact)
        yield Comparison(f"d_{name}", error, _GRADIENT_FACTOR * arguments["eps"])
