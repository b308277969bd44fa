"""`attention` and the Gaussian functions, in float32 with three value columns unless stated.

On a million points, a quadratic peer is timed on some of the queries and scaled up.
"""

import time
import tracemalloc
from functools import partial

import numpy as np

from sfda_numba import attention, kernel_log_density, kernel_regression

from .measure import best_times, in_unit, ratio_of_times
from .softmax_peers import cities, finufft_regression, torch_sdpa

_SUBSET = 512


def inputs(distribution, n, d, dv=3):
    rng = np.random.default_rng(0)
    shape = 2, n, d
    points = rng.uniform(-1, 1, shape) if distribution == "cube" else rng.standard_normal(shape)
    if distribution == "sphere":
        points /= np.linalg.norm(points, axis=2, keepdims=True)
    return *points.astype(np.float32), rng.uniform(-1, 1, (n, dv)).astype(np.float32)


def _speedup(q, k, v, scale, causal=False, rounds=2):
    """Against PyTorch, whose causal kernel skips half of the pairs."""
    ours = partial(attention, q, k, v, scale=scale, causal=causal)
    our_time, peer_time = best_times(
        ours, torch_sdpa(q[:_SUBSET], k, v, scale=scale), rounds=rounds
    )
    return peer_time * len(q) / _SUBSET / (1 + causal) / our_time


class Million:
    param_names = ("d", "distribution", "scale")
    params = ([1, 2, 3], ["normal", "sphere", "cube"], [1, 10, 100, 1000, 10_000])

    def setup(self, d, distribution, scale):
        self.arrays = q, k, v = inputs(distribution, 10**6, d)
        self.exact = attention(q[:16].astype(float), k, v, scale=scale, method="dense")

    def time_attention(self, d, distribution, scale):
        assert abs(attention(*self.arrays, scale=scale)[:16] - self.exact).max() <= 1e-5

    @in_unit("times the peer")
    def track_speedup(self, d, distribution, scale):
        return _speedup(*self.arrays, scale)


class Harder:
    """Causal attention, four dimensions, and a low rank inside a wide head."""

    timeout = 1800
    param_names = ("case",)
    params = (
        ["causal, d = 2", "causal, d = 3", "d = 4, sphere", "d = 4, normal", "rank 2 in d = 64"],
    )

    @in_unit("times the peer")
    def track_speedup(self, case):
        match case:
            case "causal, d = 2":
                return _speedup(*inputs("cube", 10**6, 2), 10_000, causal=True, rounds=1)
            case "causal, d = 3":
                return _speedup(*inputs("normal", 10**6, 3), 10, causal=True, rounds=1)
            case "d = 4, normal":
                return _speedup(*inputs("normal", 10**6, 4), 5, rounds=1)
            case "d = 4, sphere":
                return _speedup(*inputs("sphere", 10**6, 4), 100, rounds=1)
        q, k, v = inputs("normal", 10**5, 2)
        left, right = np.random.default_rng(1).standard_normal((2, 2, 64), np.float32)
        return _speedup(q @ left, k @ right, v, 1 / 8)


class Dense:
    """PyTorch's fused kernel needs equal widths, so it also sums the columns that pad `v`."""

    param_names = ("n", "d and dv")
    params = ([300, 1000, 4000], [(3, 3), (8, 3), (16, 3), (64, 3), (16, 16), (64, 64)])

    def setup(self, n, widths):
        arrays = inputs("normal", n, *widths)
        self.ours, self.peer = partial(attention, *arrays, method="dense"), torch_sdpa(*arrays)
        assert abs(self.ours() - self.peer()).max() <= 1e-5

    def time_attention(self, *_):
        self.ours()

    @in_unit("times the peer")
    def track_speedup(self, *_):
        return ratio_of_times(self.peer, self.ours)


class Regression:
    """A million points in the unit cube, against a Gauss sum by FINUFFT."""

    param_names = ("d and bandwidth",)
    params = (
        [(d, h) for d in (1, 2) for h in (0.1, 0.01, 0.003)] + [(3, 0.1), (3, 0.03), (3, 0.01)],
    )

    def setup(self, case):
        d, bandwidth = case
        queries, points, values = inputs("cube", 10**6, d)
        arguments = (queries + 1) / 2, (points + 1) / 2, values, bandwidth
        self.ours, self.peer = (
            partial(kernel_regression, *arguments),
            partial(finufft_regression, *arguments),
        )

    def time_kernel_regression(self, _):
        self.ours()

    @in_unit("times the peer")
    def track_speedup(self, _):
        assert abs(self.ours() - self.peer()).max() <= 2e-5
        peer_time, our_time = best_times(self.peer, self.ours, rounds=3)
        return peer_time / our_time

    @in_unit("bytes")
    def track_memory(self, _):
        tracemalloc.start()
        self.ours()
        return tracemalloc.get_traced_memory()[1]


class Cities:
    """The world's cities at themselves. scikit-learn is timed on one query in twenty."""

    param_names = ("bandwidth",)
    params = ([0.1, 1, 5],)

    @in_unit("times the peer")
    def track_speedup(self, bandwidth):
        from sklearn.neighbors import KernelDensity

        places, _ = cities()
        start = time.perf_counter()
        peer = KernelDensity(bandwidth=bandwidth, rtol=1e-5).fit(places)
        fit_time = time.perf_counter() - start
        ours = partial(kernel_log_density, places, places, bandwidth, eps=1e-5)
        assert abs(ours()[::20] - peer.score_samples(places[::20])).max() <= 1e-3
        our_time, peer_time = best_times(ours, partial(peer.score_samples, places[::20]), rounds=3)
        return (fit_time + 20 * peer_time) / our_time
