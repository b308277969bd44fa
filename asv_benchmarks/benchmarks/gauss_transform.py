"""`GaussTransform` in float64, against a planned FINUFFT and against KDEpy's binned estimate."""

import functools
from functools import partial

import numpy as np

import sfda_numba

from .measure import QUICK, best_time, in_unit, peak_memory, ratio_of_times, shortened


def finufft_operator(points, bandwidth, eps=1e-6, **options):
    """A function from weights to the Gauss sums at the points, which lie in the unit cube."""
    import finufft

    d, reach = points.shape[1], np.sqrt(-2 * np.log(eps))
    radians = 2 * np.pi / (1 + reach * bandwidth)  # a period that keeps the images out of reach
    width = bandwidth * radians
    modes = 2 * int(np.ceil(reach / width))
    gaussian = np.exp(-0.5 * (width * (np.arange(modes) - modes // 2)) ** 2)
    spectrum = functools.reduce(np.multiply.outer, [gaussian * width / np.sqrt(2 * np.pi)] * d)
    to_modes = finufft.Plan(1, spectrum.shape, eps=eps, isign=-1, **options)
    to_points = finufft.Plan(2, spectrum.shape, eps=eps, isign=1, **options)
    for plan in to_modes, to_points:
        plan.setpts(*np.ascontiguousarray(radians * points.T))
    return lambda weights: to_points.execute(to_modes.execute(weights + 0j) * spectrum).real


def mesh(side):
    axis = np.linspace(-6, 6, side)
    return np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=-1).reshape(-1, 2)


def fftkde(nodes, points, bandwidth):
    from KDEpy import FFTKDE

    return FFTKDE(bw=bandwidth).fit(points).evaluate(nodes)


def on_mesh(nodes, points, bandwidth, **options):
    """The same density, with the planning."""
    weights = np.full(len(points), 1 / (len(points) * 2 * np.pi * bandwidth**2))
    return sfda_numba.GaussTransform(nodes, points, bandwidth, eps=1e-4, **options) @ weights


def _skip_if_absent():
    if not hasattr(sfda_numba, "GaussTransform"):
        raise NotImplementedError("this commit has no GaussTransform")


class Planned:
    """New signed weights on the same points, in the unit cube, at ``eps=1e-6``."""

    param_names = ("points", "(d, bandwidth)")
    params = (
        [10**5, 10**6],
        [(1, 0.1), (1, 0.001), (2, 0.1), (2, 0.01), (2, 0.003), (3, 0.1), (3, 0.03), (3, 0.01)],
    )

    def setup(self, m, case):
        _skip_if_absent()
        rng, m, self.bandwidth = np.random.default_rng(0), shortened(m), 0.1 if QUICK else case[1]
        self.points, self.weights = rng.random((m, case[0])), rng.standard_normal(m)
        self.plan = partial(sfda_numba.GaussTransform, *[self.points] * 2, self.bandwidth, eps=1e-6)

    @in_unit("seconds")
    def track_planning(self, *_):
        return best_time(self.plan, rounds=2)

    @in_unit("seconds")
    def track_time(self, *_):
        return best_time(partial(self.plan().dot, self.weights), rounds=2)

    @in_unit("times the peer")
    def track_speedup(self, *_):
        ours, peer = self.plan().dot, finufft_operator(self.points, self.bandwidth)
        greatest = ours(abs(self.weights)).max()
        ours, peer = partial(ours, self.weights), partial(peer, self.weights)
        assert abs(ours() - peer()).max() <= 1e-5 * greatest
        return ratio_of_times(peer, ours, rounds=2)

    @in_unit("bytes")
    def track_peak_memory(self, *_):
        return peak_memory(lambda: self.plan() @ self.weights)


class Mesh:
    """The density of a million normal points on a 512² mesh, at ``eps=1e-4``."""

    param_names = ("bandwidth",)
    params = ([0.03, 0.1, 0.3],)

    @in_unit("times the peer")
    def track_speedup(self, bandwidth):
        _skip_if_absent()
        points = np.random.default_rng(0).standard_normal((shortened(10**6), 2))
        ours, peer = (partial(f, mesh(512), points, bandwidth) for f in (on_mesh, fftkde))
        # The peer's error is that of binning, which goes as the square of its step.
        assert abs(ours() - peer()).max() <= (12 / 511 / bandwidth) ** 2 / 4 * ours().max()
        return ratio_of_times(peer, ours, rounds=2)
