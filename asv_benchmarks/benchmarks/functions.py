"""Every public function on every backend: its time, peak memory, error and cold start.

The inputs are float32 NumPy arrays, small enough for the reference, so a time on the GPU includes
the copies. A ``*_vjp`` function is called with its pullback.
"""

import math
from functools import partial

import numpy as np

import sfda_numba

from . import delta, softmax
from .errors import arrays_in, error
from .gpu_measure import cuda_torch
from .measure import best_time, in_unit, peak_memory, start_time

# Spelt out, since asv finds a case by its position, which must be the same on every commit.
FUNCTIONS = [
    "attention",
    "attention_loss_gradient",
    "attention_vjp",
    "chunk_summary",
    "kernel_log_density",
    "kernel_log_density_vjp",
    "kernel_regression",
    "kernel_regression_vjp",
    "merge_attention",
    "prefix_factors",
    "prefix_outputs",
    "sfda",
    "sfda_vjp",
    "wy_factors",
]


def _arguments(name):
    q, k, v, log_decay, beta = delta.inputs(2, 300 if name.startswith("sfda") else 48, 4, 64)
    queries, points, values = softmax.inputs("normal", 6000, 2)
    weights = np.float32([[3, 1], [0, 2]]), np.eye(3, dtype=np.float32)
    return {
        "sfda": (q, k, v, log_decay, beta),
        "prefix_outputs": (q, k, v, log_decay, beta),
        "chunk_summary": (k, v, log_decay, beta),
        "wy_factors": (k, log_decay, beta),
        "prefix_factors": (k, log_decay, beta),
        "attention": (5 * queries, points, values),
        "merge_attention": ([values, values[::-1]], [*queries.T]),
        "attention_loss_gradient": (queries, points, values, *weights, values),
        "kernel_regression": (queries, points, values, 0.2),
        "kernel_log_density": (queries, points, 0.2),
    }[name.removesuffix("_vjp")]


def prepared(name, backend):
    """The call, with nothing run yet."""
    call = partial(getattr(sfda_numba, name), *_arguments(name), backend=backend)

    def both_passes():
        results, pullback = call()
        return pullback(results[0] if isinstance(results, tuple) else results)

    return both_passes if name.endswith("_vjp") else call


def _skip_if_absent(name, backend):
    if not hasattr(sfda_numba, name):
        raise NotImplementedError(f"this commit has no {name}")
    if backend == "cuda":
        cuda_torch()


class Warm:
    param_names = ("function", "backend")
    params = (FUNCTIONS, ["cpu", "cuda", "reference"])

    def setup(self, name, backend):
        _skip_if_absent(name, backend)
        self.call = prepared(name, backend)

    @in_unit("seconds")
    def track_time(self, _, backend):
        """The reference compiles nothing and is slow, so its first call will do."""
        return best_time(self.call, rounds=0 if backend == "reference" else 5)

    @in_unit("bytes")
    def track_peak_memory(self, *_):
        return peak_memory(self.call)

    @in_unit("of the largest entry")
    def track_error(self, name, backend):
        """The worst of the results, against the reference."""
        if backend == "reference":
            return math.nan
        pairs = zip(arrays_in(self.call()), arrays_in(prepared(name, "reference")()), strict=True)
        return max(error(got, want) for got, want in pairs)


class Cold:
    """A new process, with an empty cache, that imports the package and makes the call."""

    param_names = ("function", "backend")
    params = (FUNCTIONS, ["cpu", "cuda"])

    def setup(self, name, backend):
        _skip_if_absent(name, backend)

    @in_unit("seconds")
    def track_first_call(self, name, backend):
        program = f"from benchmarks.functions import prepared; prepared({name!r}, {backend!r})()"
        return start_time(program)
