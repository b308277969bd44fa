"""`attention` and the Gaussian functions, in float32 with three value columns unless stated.

On a million points, a quadratic peer is timed on some of the queries and scaled up.
"""

import time
from functools import partial

import numpy as np

from sfda_numba import attention, kernel_log_density, kernel_regression

from .measure import QUICK, best_time, best_times, in_unit, peak_memory, ratio_of_times, shortened
from .softmax_peers import cities, finufft_regression, torch_sdpa

_SUBSET = 512


def inputs(distribution, n, d, dv=3):
    rng, n = np.random.default_rng(0), shortened(n)
    shape = 2, n, d
    points = rng.uniform(-1, 1, shape) if distribution == "cube" else rng.standard_normal(shape)
    if distribution == "sphere":
        points /= np.linalg.norm(points, axis=2, keepdims=True)
    return *points.astype(np.float32), rng.uniform(-1, 1, (n, dv)).astype(np.float32)


def _speedup(q, k, v, scale, causal=False):
    """Against PyTorch, whose causal kernel skips half of the pairs."""
    outputs = []

    def ours():  # some calls are too long to make another one for the check
        outputs[:] = [attention(q, k, v, scale=scale, causal=causal)]

    ratio = ratio_of_times(torch_sdpa(q[:_SUBSET], k, v, scale=scale), ours, rounds=1, seconds=0.2)
    rows = 1 if causal else 16  # the last ones, which see every key
    exact = torch_sdpa(*(x.astype(float) for x in (q[-rows:], k, v)), scale=scale)()
    assert abs(outputs[0][-rows:] - exact).max() <= 1e-5
    return ratio * len(q) / _SUBSET / (1 + causal)


class Million:
    param_names = ("d", "distribution", "scale")
    params = ([1, 2, 3], ["normal", "sphere", "cube"], [1, 10, 100, 1000, 10_000])

    @in_unit("times the peer")
    def track_speedup(self, d, distribution, scale):
        return _speedup(*inputs(distribution, 10**6, d), scale)


class Harder:
    """Causal attention, four dimensions, and a low rank inside a wide head."""

    param_names = ("case",)
    params = (
        ["causal, d = 2", "causal, d = 3", "d = 4, sphere", "d = 4, normal", "rank 2 in d = 64"],
    )

    @in_unit("times the peer")
    def track_speedup(self, case):
        match case:
            case "causal, d = 2":
                return _speedup(*inputs("cube", 10**6, 2), 10_000, causal=True)
            case "causal, d = 3":
                return _speedup(*inputs("normal", 10**6, 3), 10, causal=True)
            case "d = 4, normal":
                return _speedup(*inputs("normal", 10**6, 4), 5)
            case "d = 4, sphere":
                return _speedup(*inputs("sphere", 10**6, 4), 100)
        q, k, v = inputs("normal", 10**5, 2)
        left, right = np.random.default_rng(1).standard_normal((2, 2, 64), np.float32)
        return _speedup(q @ left, k @ right, v, 1 / 8)


class Dense:
    """PyTorch's fused kernel needs equal widths, so it also sums the columns that pad `v`."""

    param_names = ("n", "(d, dv)")
    params = ([300, 1000, 4000], [(3, 3), (8, 3), (16, 3), (64, 3), (16, 16), (64, 64)])

    @in_unit("times the peer")
    def track_speedup(self, n, widths):
        arrays = inputs("normal", n, *widths)
        ours, peer = partial(attention, *arrays, method="dense"), torch_sdpa(*arrays)
        assert abs(ours() - peer()).max() <= 1e-5
        return ratio_of_times(peer, ours)


class Regression:
    """A million points in the unit cube, against a Gauss sum by FINUFFT."""

    param_names = ("(d, bandwidth)",)
    params = (
        [(d, h) for d in (1, 2) for h in (0.1, 0.01, 0.003)] + [(3, 0.1), (3, 0.03), (3, 0.01)],
    )

    def setup(self, case):
        d, bandwidth = case
        queries, points, values = inputs("cube", 10**6, d)
        if QUICK:  # the peer fails where points are sparse
            bandwidth = 0.1
        arguments = (queries + 1) / 2, (points + 1) / 2, values, bandwidth
        self.ours, self.peer = (
            partial(kernel_regression, *arguments),
            partial(finufft_regression, *arguments),
        )

    @in_unit("seconds")
    def track_time(self, _):
        return best_time(self.ours, rounds=2)

    @in_unit("times the peer")
    def track_speedup(self, _):
        assert abs(self.ours() - self.peer()).max() <= 2e-5
        return ratio_of_times(self.peer, self.ours, rounds=1, seconds=0.5)

    @in_unit("bytes")
    def track_peak_memory(self, _):
        return peak_memory(self.ours)


class Cities:
    """The world's cities at themselves. scikit-learn is timed on one query in twenty."""

    param_names = ("bandwidth",)
    params = ([0.1, 1, 5],)

    @in_unit("times the peer")
    def track_speedup(self, bandwidth):
        from sklearn.neighbors import KernelDensity

        places, _ = cities()
        places = places[: shortened(len(places))]
        start = time.perf_counter()
        peer = KernelDensity(bandwidth=bandwidth, rtol=1e-5).fit(places)
        fit_time = time.perf_counter() - start
        ours = partial(kernel_log_density, places, places, bandwidth, eps=1e-5)
        assert abs(ours()[::20] - peer.score_samples(places[::20])).max() <= 1e-3
        our_time, peer_time = best_times(ours, partial(peer.score_samples, places[::20]), rounds=1)
        return (fit_time + 20 * peer_time) / our_time
