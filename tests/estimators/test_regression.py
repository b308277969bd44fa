"""`KernelRegression`, against weighted least squares and against statsmodels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.datasets import co2, engel
from statsmodels.nonparametric.kernel_regression import KernelReg

from sfda_numba.sklearn import KernelRegression
from tests.estimators import oracle


def engels_data():
    table = engel.load_pandas().data
    return table[["income"]].to_numpy(), table["foodexp"].to_numpy()


def co2_data():
    series = co2.load_pandas().data["co2"].dropna()
    return series.index.to_julian_date().to_numpy()[:, None], series.to_numpy()


@pytest.mark.parametrize("degree", [0, 1])
@pytest.mark.parametrize(
    ("load", "bandwidth"), [(engels_data, 60), (engels_data, 400), (co2_data, 10), (co2_data, 700)]
)
def test_it_matches_statsmodels(load, bandwidth, degree):
    x, y = load()
    peer = KernelReg(y, x, "c", ["lc", "ll"][degree], [bandwidth], rng=0)
    got = KernelRegression(bandwidth=bandwidth, degree=degree).fit(x, y).predict(x)
    some = np.r_[: len(x) : 1 + len(x) // 300, -1]
    assert_allclose(got[some], peer.fit(x[some])[0], rtol=0, atol=1e-6)


@pytest.mark.parametrize("eps", [1e-4, 1e-8])
@pytest.mark.parametrize(
    ("d", "bandwidth", "offset"), [(1, 0.1, 0), (1, 1e-3, 1e9), (2, 0.15, 1e9), (3, 0.5, -1e4)]
)
def test_every_row_is_within_eps(d, bandwidth, offset, eps):
    rng = np.random.default_rng(d)
    points, x = rng.standard_t(5, (6000, d)), 1.5 * rng.standard_normal((3000, d))
    y = np.c_[np.sin(3 * points.sum(axis=1)), rng.choice([-1, 1], len(points))]
    points, x, weights = points + offset, x + offset, rng.lognormal(size=len(points))
    model = KernelRegression(bandwidth=bandwidth, eps=eps).fit(points, y + 1000, weights)
    got = model.predict(x) - 1000
    assert np.isfinite(got).all()
    some = np.argsort(abs(x - offset).max(axis=1))[::-40]
    some = some[oracle.least_variance(x[some], points, bandwidth) > 1e-4]
    assert len(some) > 50
    want = oracle.local_linear(x[some], points, y, bandwidth, weights)
    assert_allclose(got[some], want, rtol=0, atol=eps)


def test_a_covariance():
    rng = np.random.default_rng(0)
    (points, x), y = rng.standard_normal((2, 200, 2)), rng.standard_normal(200)
    factor = np.array([[0.8, 0], [0.5, 0.6]])
    got = KernelRegression(bandwidth=factor @ factor.T).fit(points, y).predict(x)
    matrix = np.linalg.inv(factor).T
    assert_allclose(got, oracle.local_linear(x @ matrix, points @ matrix, y, 1), rtol=0, atol=1e-8)


def test_a_wide_kernel_gives_least_squares():
    rng = np.random.default_rng(0)
    points, y = rng.standard_normal((500, 1)), rng.standard_normal(500)
    got = KernelRegression(bandwidth=1e12).fit(points, y).predict(points)
    assert_allclose(got, np.polyval(np.polyfit(points[:, 0], y, 1), points[:, 0]), atol=1e-8)


def test_undetermined_directions_are_dropped():
    rng = np.random.default_rng(0)
    t, y = rng.random((1000, 1)), rng.standard_normal(1000)
    want = oracle.local_linear(t[:100], t, y, 0.1 / np.sqrt(2))
    model = KernelRegression(bandwidth=0.1).fit(np.c_[t, t + 5, np.full(1000, 7)], y)
    for across in 0, 0.3:
        got = model.predict(np.c_[t + across, t + 5 - across, np.full(1000, 7 + across)])
        assert_allclose(got[:100], want, rtol=0, atol=1e-7)


@pytest.mark.parametrize("copies", [1, 20_000])
def test_far_queries_take_the_nearest_point(copies):
    model = KernelRegression(bandwidth=0.01).fit([[0], [1], [2]] * copies, [5, 6, 9] * copies)
    assert_allclose(model.predict([[-1e308], [-50], [0.9], [1e30]]), [5, 5, 6, 9])


@pytest.mark.parametrize("bandwidth", [0.05, 0.6])
def test_a_period(bandwidth):
    rng = np.random.default_rng(0)
    (points, x), y = rng.uniform(-3, 3, (2, 400, 2)), rng.standard_normal(400)
    widths = np.array([bandwidth, 2])
    images = oracle.images(points, [(None, None)] * 2, [1, None], count=12)
    images, ys = np.concatenate(images), np.tile(y, len(images))
    model = KernelRegression(bandwidth=widths, period=[1, None]).fit(points, y)
    want = oracle.local_linear(x[:20], images, ys, widths)
    assert_allclose(model.predict(x)[:20], want, rtol=0, atol=1e-8)
    kernels = np.exp(-np.square((x[:20, None] - images) / widths).sum(axis=2) / 2)
    got = model.set_params(degree=0).fit(points, y).predict(x[:20])
    assert_allclose(got, kernels @ ys / kernels.sum(axis=1), rtol=0, atol=1e-8)


@pytest.mark.parametrize("period", [None, 1])
@pytest.mark.parametrize("degree", [0, 1])
@pytest.mark.parametrize("decimals", [9, 1], ids=["distinct", "replicates"])
def test_cv_has_the_least_error(decimals, degree, period):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 0.94, 60).round(decimals)
    y = np.sin(2 * np.pi * x) + rng.normal(0, 0.4, 60)
    gaps = x - x[:, None] + np.array([-1, 0, 1] if period else [0])[:, None, None]

    def loss(h):
        kernels = np.exp(-((gaps / h) ** 2) / 2) * (1 - np.eye(60))
        if degree:
            first, second = ((kernels * gaps**k).sum(axis=(0, 2))[:, None] for k in (1, 2))
            kernels = kernels * (second - first * gaps)
        return np.mean((kernels.sum(axis=0) @ y / kernels.sum(axis=(0, 2)) - y) ** 2)

    (got,) = KernelRegression(degree=degree, period=period).fit(x[:, None], y).bandwidth_
    assert loss(got) <= 1.0002 * min(map(loss, np.geomspace(0.03, 1, 100)))


def test_cv_on_copies():
    rng = np.random.default_rng(0)
    x = rng.random((300, 1))
    y = np.sin(6 * x[:, 0]) + rng.normal(0, 0.3, 300)
    copies = KernelRegression().fit(np.tile(x, (3, 1)), np.tile(y, 3))
    assert_allclose(copies.bandwidth_, KernelRegression().fit(x, y).bandwidth_, rtol=1e-3)


def test_cv_on_a_few_levels_with_many_binary_replicates():
    rng = np.random.default_rng(0)
    x, rates = rng.integers(4, size=4000), np.array([0.1, 0.9, 0.2, 0.7])
    model = KernelRegression().fit(x[:, None], rng.random(4000) < rates[x])
    assert_allclose(model.predict(np.arange(4)[:, None]), rates, atol=0.04)


def test_cv_finds_the_seasons():
    x, y = co2_data()
    assert 3 < KernelRegression().fit(x, y).bandwidth_ < 20  # days


@pytest.mark.parametrize("stray", [0.5, -9999])
def test_cv_smooths_out_a_useless_feature(stray):
    rng = np.random.default_rng(0)
    x = np.r_[rng.random((300, 2)), [[0.5, stray]]]
    model = KernelRegression().fit(x, np.sin(12 * x[:, 1]) + rng.normal(0, 0.1, 301))
    assert model.bandwidth_[1] < 0.05
    assert model.bandwidth_[0] > 10 * model.bandwidth_[1]


def test_cv_with_many_large_fill_values():
    rng = np.random.default_rng(0)
    x = rng.random((500, 1))
    y = np.sin(12 * x[:, 0]) + rng.normal(0, 0.1, 500)
    x[:200] = 1e20
    want = KernelRegression().fit(x[200:], y[200:]).bandwidth_
    assert_allclose(KernelRegression().fit(x, y).bandwidth_, want, rtol=0.2)


@pytest.mark.parametrize("bandwidth", ["cv", "scott", 1])
@pytest.mark.parametrize("degree", [0, 1])
def test_degenerate_data(degree, bandwidth):
    model = KernelRegression(bandwidth=bandwidth, degree=degree)
    assert_array_equal(model.fit([[1, 2]], [7]).predict([[0, 9]]), [7])
    assert_array_equal(model.fit([[0], [1], [3]], [4, 4, 4]).predict([[2]]), [4])
    assert_allclose(model.fit([[1], [1]], [0, 4], [3, 1]).predict([[2]]), [1])
    x, y = np.random.default_rng(0).random((2, 40, 1))
    want = model.fit(x, y).predict(x)
    assert_allclose(model.fit(np.c_[x, 0 * x], y).predict(np.c_[x, x]), want, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({}, [0, np.nan, 1], "y contains NaN"),
        ({"degree": 2}, [0, 1, 2], "'degree' parameter"),
        ({"bandwidth": 1e-200}, [0, 1, 2], "of a feature's range"),
        ({"eps": 1e-11}, [0, 1, 2], "at least 1e-10 for degree 1"),
        ({"period": [9, None], "bandwidth": [[2, 1], [1, 2]]}, [0, 1, 2], "correlates a periodic"),
    ],
)
def test_errors(options, y, message):
    with pytest.raises(ValueError, match=message):
        KernelRegression(**options).fit([[0, 1], [1, 3], [2, 2]], y)
