"""`KeyIndex` and the prefix method, in float32 with three value columns, Python included."""

import time
from functools import partial

import numpy as np

import sfda_numba
from sfda_numba import attention

from .measure import best_time, in_unit, peak_memory, ratio_of_times, shortened
from .softmax import inputs
from .softmax_peers import torch_sdpa

DISTRIBUTIONS, SCALES = ["normal", "sphere", "cube"], [1, 10, 100, 1000, 10_000]
# Timings take turns through this many queries, so that the cache doesn't hold just one walk.
_QUERIES = 100
# scikit-learn is timed on at most this many queries of a batch, and scaled up.
_PEER_QUERIES = 20


def built(keys, values):
    """An index with its tree, which the first query builds."""
    if not hasattr(sfda_numba, "KeyIndex"):
        raise NotImplementedError("this commit has no KeyIndex")
    index = sfda_numba.KeyIndex(keys, values)
    index.attention(np.zeros_like(keys, shape=keys.shape[1]), return_lse=True)
    return index


def fitted(keys, bandwidth=1.0):
    from sklearn.neighbors import KernelDensity

    return KernelDensity(bandwidth=bandwidth, rtol=1e-5).fit(keys)


class OneQuery:
    """A million keys, and one query in each call, against PyTorch."""

    param_names = ("d", "distribution", "scale")
    params = ([1, 2, 3], DISTRIBUTIONS, SCALES)

    def setup(self, d, distribution, _):
        self.q, self.k, self.v = inputs(distribution, 10**6, d)
        self.index = built(self.k, self.v)

    @in_unit("times the peer")
    def track_speedup(self, _, __, scale):
        q, k, v = self.q[:_QUERIES], self.k, self.v

        def ours():
            return [self.index.attention(x, scale=scale) for x in q[:, None]]

        exact = torch_sdpa(*(x.astype(float) for x in (q[:8], k, v)), scale=scale)()
        assert abs(np.concatenate(ours()[:8]) - exact).max() <= 1e-5
        return len(q) * ratio_of_times(torch_sdpa(q[:1], k, v, scale=scale), ours)


class Density:
    """A million normal points, against scikit-learn's fitted tree at the same tolerance."""

    param_names = ("d", "bandwidth", "batch")
    params = ([1, 2, 3], [0.2, 0.05, 0.01], [1, 100, 10_000])

    def setup(self, d, bandwidth, _):
        self.q, k, _ = inputs("normal", 10**6, d)
        self.index, self.peer = built(k, None), fitted(k, bandwidth)

    @in_unit("times the peer")
    def track_speedup(self, _, bandwidth, batch):
        q, few = self.q[: max(batch, _PEER_QUERIES)], self.q[:_PEER_QUERIES]

        def in_batches(function, queries):
            return [function(queries[i : i + batch]) for i in range(0, len(queries), batch)]

        ours = partial(in_batches, partial(self.index.kernel_log_density, bandwidth=bandwidth), q)
        peer = partial(in_batches, self.peer.score_samples, few)
        # scikit-learn's bounds cancel far from the points, so the worst row isn't compared.
        assert np.median(abs(np.concatenate(ours())[: len(few)] - np.concatenate(peer()))) <= 1e-4
        return len(q) / len(few) * ratio_of_times(peer, ours, rounds=1)


class Building:
    """A million normal keys, against scikit-learn's `fit`."""

    param_names = ("d",)
    params = ([1, 2, 3],)

    def setup(self, d):
        _, self.k, v = inputs("normal", 10**6, d)
        self.build = partial(built, self.k, v)
        self.build()

    @in_unit("times the peer")
    def track_speedup(self, _):
        return ratio_of_times(partial(fitted, self.k), self.build, rounds=2)

    @in_unit("bytes")
    def track_peak_memory(self, _):
        return peak_memory(self.build)


class Decoding:
    """Append a key and ask a query, 10⁵ times at d = 2. PyTorch is timed at every 500th length."""

    param_names = ("scale",)
    params = ([1, 10, 1000],)

    def setup(self, _):
        self.q, self.k, self.v = inputs("normal", 10**5, 2)
        built(self.k, self.v)

    def seconds(self, steps, scale):
        index, start = built(self.k[:0], self.v[:0]), time.perf_counter()
        for q, k, v in zip(self.q[:steps], self.k, self.v, strict=False):
            index.append(k, v)
            index.attention(q, scale=scale)
        return time.perf_counter() - start

    @in_unit("times the peer")
    def track_speedup(self, scale):
        q, k, v = self.q, self.k, self.v
        steps = [torch_sdpa(q[t, None], k[:t], v[:t], scale=scale) for t in range(250, len(k), 500)]
        peer = 500 * best_time(lambda: [step() for step in steps], rounds=2)
        return peer / self.seconds(len(k), scale)

    @in_unit("times as long")
    def track_ten_times_the_steps(self, scale):
        steps = shortened(10**5)
        return self.seconds(steps, scale) / self.seconds(steps // 10, scale)


class Prefix:
    """A million queries and keys on a line, against the halfspace method."""

    param_names = ("distribution", "scale")
    params = (["normal", "cube"], SCALES)

    @in_unit("times the peer")
    def track_speedup(self, distribution, scale):
        call = partial(attention, *inputs(distribution, 10**6, 1), scale=scale)
        halfspace, prefix = (partial(call, method=x) for x in ("halfspace", "prefix"))
        assert abs(prefix() - halfspace()).max() <= 2e-5
        return ratio_of_times(halfspace, prefix, rounds=3)
