"""Densities that come from a stored grid, with the rows that it leaves to other methods."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sfda_numba import kernel_log_density
from sfda_numba._gaussian_sum import GaussianSum
from tests.estimators import oracle

#: Axes and bandwidths, for which the points are spread both sorted and unsorted.
CASES = [(1, 0.05), (2, 1.0), (2, 0.1), (3, 0.7)]


def sample(kind, d, m=30_000):
    rng = np.random.default_rng(d)
    points, weights = rng.standard_normal((m, d)), rng.lognormal(size=m)
    if kind == "spikes":  # copies of a few points, a heavy stray and a far one
        points = points.round()
        points[1], points[3], weights[1] = 9, -1e9, m
    return points + 1e6, weights


@pytest.mark.parametrize("eps", [1e-3, 1e-8])
@pytest.mark.parametrize("kind", ["normal", "spikes"])
@pytest.mark.parametrize(("d", "h"), CASES)
def test_every_row_is_within_eps(d, h, kind, eps):
    points, weights = sample(kind, d)
    x = points[4:2004] + np.random.default_rng(0).normal(0, 1, (2000, d))
    total = GaussianSum(points, np.full(d, h), weights, eps)
    got = total.log_density(x, workers=2)
    assert total._grid or kind == "spikes"
    some = np.r_[got.argsort()[::200], got.argsort()[:40:8]]
    want = oracle.log_density(x[some], points, h**2 * np.eye(d), weights)
    assert_allclose(got[some], want, rtol=1e-13, atol=eps)
    serial = GaussianSum(points, np.full(d, h), weights, eps)
    serial.log_density(x[:1], workers=1)  # an earlier call has no effect either
    assert_array_equal(serial.log_density(x, workers=1), got)


@pytest.mark.parametrize("kind", ["normal", "spikes"])
@pytest.mark.parametrize(("d", "h"), CASES)
def test_leave_one_out(d, h, kind):
    points, weights = sample(kind, d, m=12_000)
    total = GaussianSum(points, np.full(d, h), weights, 1e-6)
    got = total.leave_one_out(workers=2)
    assert total._grid or kind == "spikes"
    want = kernel_log_density(points, points, h, weights=weights, leave_one_out=True)
    assert_allclose(got, want, rtol=1e-12, atol=1e-6)


def test_atol_settles_the_tails():
    points, _ = sample("normal", 2)
    x = np.random.default_rng(0).uniform(-7, 7, (5000, 2)) + 1e6
    total = GaussianSum(points, np.full(2, 0.1), None, 1e-8, atol=1e-5)
    got = total.log_density(x, workers=2)
    assert "_index" not in vars(total)
    assert np.isfinite(got).all()
    assert_allclose(np.exp(got), np.exp(kernel_log_density(x, points, 0.1)), rtol=0, atol=1e-5)
