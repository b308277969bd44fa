"""The fitted estimators against those that they replace, with validation included.

A peer is timed on at most a hundred queries, and scaled up.
"""

from functools import partial

import numpy as np

from .measure import best_time, best_times, in_unit, ratio_of_times, shortened
from .softmax_peers import cities

_DATA = ["normal, d = 1", "normal, d = 2", "normal, d = 3", "cities", "colours"]


def _ours():
    try:
        from sfda_numba import sklearn, stats
    except ImportError:
        raise NotImplementedError("this commit has no estimators") from None
    return stats, sklearn


def _draw(data, n, seed=0):
    """Real points are drawn with replacement, and moved a little so that they differ."""
    from sklearn.datasets import load_sample_image

    rng, n = np.random.default_rng(seed), shortened(n)
    if data.startswith("normal"):
        return rng.standard_normal((n, int(data[-1])))
    rows = cities()[0] if data == "cities" else load_sample_image("china.jpg").reshape(-1, 3)
    return rng.normal(rng.choice(rows, n), 0.01 * rows.std(axis=0))


def _speedup(ours, peer, queries, most, tolerance):
    some = queries[:most]
    assert abs(ours(queries)[:most] - peer(some)).max() <= tolerance
    our_time, peer_time = best_times(partial(ours, queries), partial(peer, some), rounds=2)
    return peer_time * len(queries) / len(some) / our_time


class GaussianKDE:
    """A million points, against SciPy."""

    param_names = ("data", "queries")
    params = (_DATA, [1, 100, 10_000])

    def setup(self, *_):
        self.stats, _ = _ours()

    @in_unit("times the peer")
    def track_speedup(self, data, queries):
        from scipy.stats import gaussian_kde

        points = _draw(data, 10**6).T
        ours, peer = self.stats.gaussian_kde(points), gaussian_kde(points)
        x = _draw(data, queries, seed=1)
        return _speedup(lambda x: ours(x.T), lambda x: peer(x.T), x, 30, 1e-8)


class ScoreSamples:
    """10⁵ points, against scikit-learn at the same `rtol`. The bandwidth is in spreads."""

    param_names = ("data", "bandwidth", "queries")
    params = (_DATA, [0.01, 0.1], [1, 100, 10_000])

    def setup(self, *_):
        _, self.sklearn = _ours()

    @in_unit("times the peer")
    def track_speedup(self, data, bandwidth, queries):
        from sklearn.neighbors import KernelDensity

        points = _draw(data, 10**5)
        options = {"bandwidth": bandwidth * points.std(axis=0).mean(), "rtol": 1e-8}
        ours, peer = (
            estimator(**options).fit(points).score_samples
            for estimator in (self.sklearn.KernelDensity, KernelDensity)
        )
        # The logarithms can't be compared: in the tails, the peer doesn't keep its tolerance.
        densities = [lambda x, f=f: np.exp(f(x)) for f in (ours, peer)]
        return _speedup(*densities, _draw(data, queries, seed=1), 100, 1e-5)


class Tolerance:
    """50,000 normal points at themselves, with Scott's bandwidth and fitting included."""

    param_names = ("d", "rtol")
    params = ([2, 3, 4], [1e-8, 1e-5, 1e-3])

    def setup(self, *_):
        _, self.sklearn = _ours()

    @in_unit("seconds")
    def track_time(self, d, rtol):
        points, kde = _draw(f"normal, d = {d}", 50_000), self.sklearn.KernelDensity(rtol=rtol)
        return best_time(lambda: kde.fit(points).score_samples(points), rounds=1)


class CrossValidation:
    """Choosing a density's bandwidth on 10⁵ points in the plane."""

    param_names = ("data",)
    params = (["normal, d = 2", "cities"],)

    def setup(self, _):
        _, self.sklearn = _ours()

    @in_unit("evaluations")
    def track_cost(self, data):
        """An evaluation is a fit with the chosen bandwidth, and the density at every point."""
        points, estimator = _draw(data, 10**5), self.sklearn.KernelDensity
        search = partial(estimator(bandwidth="cv").fit, points)
        kde = estimator(bandwidth=search().bandwidth_)
        return ratio_of_times(search, lambda: kde.fit(points).score_samples(points), rounds=1)


class LocalLinear:
    """Fitting two features and predicting at every point, against statsmodels."""

    param_names = ("points",)
    params = ([100, 10_000, 100_000],)

    def setup(self, _):
        _, self.sklearn = _ours()

    @in_unit("times the peer")
    def track_speedup(self, points):
        from statsmodels.nonparametric.kernel_regression import KernelReg

        x = _draw("normal, d = 2", points)
        y, model = np.sin(x.sum(axis=1)), self.sklearn.KernelRegression(bandwidth=0.3)
        return _speedup(
            lambda queries: model.fit(x, y).predict(queries),
            lambda queries: KernelReg(y, x, "cc", bw=[0.3, 0.3], rng=0).fit(queries)[0],
            x,
            100,
            1e-6,
        )
