"""`KernelDensity`, against its definition and against scikit-learn's."""

import numpy as np
import pytest
import scipy.stats
import sklearn.neighbors
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

from sfda_numba.sklearn import KernelDensity
from tests.estimators import oracle

COVARIANCE = np.array([[0.04, -0.02], [-0.02, 0.03]])
OPEN = None, None
#: Bounds and periods, for points in the unit square.
DOMAINS = {
    "box": ([(0, 1), (0, 1)], [None, None]),
    "quadrant": ([(0, None), (None, 1)], [None, None]),
    "torus": ([OPEN, OPEN], [1, 1]),
    "cylinder": ([OPEN, (0, 1)], [1, None]),
    "strip": ([(0, 1), OPEN], [None, None]),
}


def as_covariance(bandwidth, d):
    return bandwidth if np.ndim(bandwidth) == 2 else np.eye(d) * np.square(bandwidth)


def test_it_replaces_scikit_learns():
    rng = np.random.default_rng(0)
    (points, x), weights = rng.standard_normal((2, 300, 2)), rng.random(300)
    options = {"bandwidth": 0.4, "rtol": 0, "algorithm": "ball_tree", "leaf_size": 10}
    for w in None, weights:
        ours = KernelDensity(**options).fit(points, sample_weight=w)
        theirs = sklearn.neighbors.KernelDensity(**options).fit(points, sample_weight=w)
        assert_allclose(ours.score_samples(x), theirs.score_samples(x), rtol=1e-9)
        assert_allclose(ours.score(x), theirs.score(x))
        assert_allclose(ours.sample(20, random_state=1), theirs.sample(20, random_state=1))


@pytest.mark.parametrize("rtol", [1e-3, 1e-8])
@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("bandwidth", [0.05, [0.3, 0.02], COVARIANCE], ids=["one", "each", "full"])
def test_every_row_is_within_rtol(bandwidth, adaptive, rtol):
    rng = np.random.default_rng(0)
    points = rng.standard_t(3, (4000, 2)) + 1e6
    points[:100] += 1e5  # lifted scores would cancel here
    x = np.r_[points[95:105] + 0.1, 1e6 + rng.normal(0, np.geomspace(1, 300, 10), (2, 10)).T]
    weights = rng.lognormal(0, 2, len(points))
    kde = KernelDensity(bandwidth=bandwidth, rtol=rtol, adaptive=adaptive)
    got = kde.fit(points, sample_weight=weights).score_samples(x)
    scales = kde.scales_ if adaptive else 1.0
    want = oracle.log_density(x, points, as_covariance(bandwidth, 2), weights, scales)
    assert_allclose(got, want, rtol=1e-13, atol=rtol)


def test_a_new_tolerance_needs_no_fit():
    points = np.random.default_rng(0).standard_normal((20_000, 2))
    kde = KernelDensity(bandwidth=0.3, rtol=0.1).fit(points)
    kde.score_samples(points[:5])
    want = oracle.log_density(points[:5], points, 0.09 * np.eye(2))
    assert_allclose(kde.set_params(rtol=0).score_samples(points[:5]), want, rtol=0, atol=1e-12)


@pytest.mark.parametrize("bounds", [None, (0, None)])
@pytest.mark.parametrize("n", [20, 20_000])
def test_atol(n, bounds):
    rng = np.random.default_rng(0)
    points, x = abs(rng.standard_normal((20_000, 2))), rng.uniform(0, 8, (n, 2))
    options = {"bandwidth": COVARIANCE / 4, "bounds": bounds}
    got, want = (
        KernelDensity(atol=atol, **options).fit(points).score_samples(x) for atol in (1e-4, 0)
    )
    assert np.isfinite(got).all()
    assert_allclose(np.exp(got), np.exp(want), rtol=2e-8, atol=1e-4)


def test_abramsons_law():
    rng = np.random.default_rng(0)
    points, weights = rng.standard_t(2, (200, 1)), rng.random(200)
    pilot = oracle.log_density(points, points, 0.09, weights)
    kde = KernelDensity(bandwidth=0.3, adaptive=True).fit(points, sample_weight=weights)
    assert_allclose(kde.scales_, np.exp(pilot - np.average(pilot, weights=weights)) ** -0.5)


@pytest.mark.parametrize("bandwidth", [0.01, [0.3, 0.05], COVARIANCE], ids=["one", "each", "full"])
@pytest.mark.parametrize("domain", DOMAINS)
def test_images_keep_rtol(domain, bandwidth):
    rng, (bounds, period) = np.random.default_rng(0), DOMAINS[domain]
    points, x = rng.beta(0.5, 4, (30, 2)), np.r_[rng.random((10, 2)), [[0, 0], [1, 1]]]
    x[0, 1] += 3 * (domain == "strip")
    for adaptive in False, True:
        kde = KernelDensity(bandwidth=bandwidth, bounds=bounds, period=period, adaptive=adaptive)
        got, scales = kde.fit(points).score_samples(x), kde.scales_ if adaptive else 1.0
        images = np.concatenate(oracle.images(x, bounds, period))
        terms = oracle.log_density(images, points, as_covariance(bandwidth, 2), None, scales)
        assert_allclose(got, logsumexp(terms.reshape(-1, len(x)), axis=0), rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    "options",
    [
        {"bounds": (0, 1), "bandwidth": COVARIANCE},
        {"bounds": [None, (0, 1)], "period": [1, None], "adaptive": True},
        {"period": 1, "bandwidth": [0.1, 1e6]},
    ],
)
def test_densities_integrate_to_one_and_samples_follow_them(options):
    points = np.random.default_rng(0).beta([0.5, 3], [3, 0.7], (60, 2))
    kde, (nodes, weights) = (
        KernelDensity(**options).fit(points),
        np.polynomial.legendre.leggauss(10),
    )
    axis, weights = (np.arange(5)[:, None] + (nodes + 1) / 2) / 5, np.tile(weights / 10, 5)
    grid = np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=-1).reshape(-1, 2)
    masses = np.exp(kde.score_samples(grid)) * np.outer(weights, weights).ravel()
    masses = masses.reshape(5, 10, 5, 10).sum(axis=(1, 3))
    assert masses.sum() == pytest.approx(1, abs=1e-6)
    samples = kde.sample(100_000, np.random.default_rng(1))
    counts = np.histogramdd(samples, 5, [(0, 1), (0, 1)])[0]
    assert counts.sum() == len(samples)
    expected = masses * len(samples)
    assert (abs(counts - expected) < 4 * np.sqrt(expected + 1)).all()


def test_outside_the_domain():
    points = np.random.default_rng(0).uniform([-180, 0], [180, 1], (50, 2))
    kde = KernelDensity(bounds=[None, (0, None)], period=[360, None]).fit(points)
    assert kde.score_samples([[0, -1e-9]]) == -np.inf
    assert np.ptp(kde.score_samples([[-170, 0], [190, 0], [-170 + 360e9, 0]])) < 1e-12
    samples = kde.sample(1000, 0)
    assert -180 <= samples[:, 0].min() < 0 <= samples[:, 1].min() < samples[:, 0].max() < 180


@pytest.mark.parametrize("rule", ["scott", "silverman"])
def test_rules_are_scipys_on_each_axis(rule):
    rng = np.random.default_rng(0)
    points, weights = rng.standard_normal((100, 3)) * [1, 10, 100], rng.random(100)
    want = scipy.stats.gaussian_kde(points.T, rule, weights).covariance.diagonal() ** 0.5
    assert_allclose(
        KernelDensity(bandwidth=rule).fit(points, sample_weight=weights).bandwidth_, want
    )


@pytest.mark.parametrize("rule", ["scott", "cv"])
def test_units_and_origins_change_nothing_else(rule):
    points, units = np.random.default_rng(0).vonmises(0, 4, (300, 2)), np.array([1e-160, 1e100])
    plain = KernelDensity(bandwidth=rule, period=[2 * np.pi, None]).fit(points)
    moved = KernelDensity(bandwidth=rule, period=[2 * np.pi * units[0], None])
    moved.fit(x := (points + [3, 1000]) * units)  # noqa: RUF005
    assert_allclose(moved.bandwidth_, plain.bandwidth_ * units, rtol=1e-4)
    want = plain.score_samples(points) - np.log(units).sum()
    assert_allclose(moved.score_samples(x), want, rtol=0, atol=1e-3)


def chosen(points, weights=None, **options):
    return KernelDensity(bandwidth="cv", **options).fit(points, sample_weight=weights).bandwidth_


@pytest.mark.parametrize(("bounds", "period"), [(OPEN, None), ((0, None), None), (OPEN, 3)])
def test_cv_has_the_greatest_likelihood(bounds, period):
    points = np.random.default_rng(0).gamma(1, 0.4, (80, 1))
    images = np.array(oracle.images(points, [bounds], [period], count=2))

    def likelihood(h):
        kernels = scipy.stats.norm.pdf(images - points.T, scale=h).sum(axis=0)
        return np.log((kernels * (1 - np.eye(80))).sum(axis=1)).mean()

    best = max(np.geomspace(0.03, 1, 200), key=likelihood)
    assert_allclose(chosen(points, bounds=bounds, period=period), best, rtol=0.03)


@pytest.mark.parametrize("d", [1, 2])
def test_cv_on_repeated_and_rounded_data(d):
    rng = np.random.default_rng(d)
    points = rng.standard_normal((3000, d)) + 4 * rng.integers(2, size=(3000, 1))
    want = chosen(points)
    assert_allclose(chosen(np.tile(points, (3, 1))), want, rtol=1e-3)
    assert_allclose(chosen(points[rng.integers(3000, size=3000)]), want, rtol=0.5)
    for step in 0.01, 0.1:
        assert_allclose(chosen(np.rint(points / step) * step), want, rtol=0.25)
    # Whole numbers are coarser than the best bandwidth, which then smooths over their gaps.
    coarse = chosen(np.rint(points))
    assert ((coarse >= 0.5) & (coarse < 0.8)).all()


def test_cv_on_untidy_rounding():
    rng = np.random.default_rng(0)
    points, shifts = rng.standard_normal((5000, 1)), rng.integers(9, size=(5000, 1)) / 10
    want, rounded = chosen(points), points.round(1)
    assert_allclose(chosen(np.r_[points, points * (1 + 1e-15)]), want, rtol=1e-3)
    assert_allclose(chosen(rounded + shifts - shifts), chosen(rounded), rtol=1e-3)
    for share in 0.7, 0.99:
        mixed = np.where(rng.random(points.shape) < share, rounded, points.round(3))
        assert_allclose(chosen(mixed), want, rtol=0.25)
    assert chosen(np.c_[points, shifts > 0.4])[0] > want / 2


def test_cv_with_an_atom():
    rng = np.random.default_rng(0)
    rain = rng.exponential(size=(2000, 1)) * (rng.random((2000, 1)) < 0.5)
    assert 0.02 < chosen(rain, bounds=(0, None)) < 0.5


@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("decimals", [9, 1], ids=["continuous", "rounded"])
@pytest.mark.parametrize(
    ("value", "count"), [(-9999, 1), (-9999, 50), (1e20, 600), (-5, 300), (0, 400)]
)
def test_cv_ignores_a_fill_value_or_an_atom(value, count, decimals, d):
    samples = np.random.default_rng(0).standard_normal((3, 1000, d)).round(decimals)
    samples[:, :count, 0] = value
    best = ((1000 - count) * (d + 2) / 4) ** (-1 / (d + 4))  # asymptotically, for the normal rows
    # A sample's likelihood can have two maxima, a factor of two apart.
    assert_allclose(np.median([*map(chosen, samples)], axis=0), best, rtol=0.4)


def test_cv_when_every_row_has_an_atom():
    rng = np.random.default_rng(0)
    widths = chosen(rng.exponential(size=(600, 6)) * (rng.random((600, 6)) < 0.3))
    assert 0.3 < widths.min() <= widths.max() < 1.5 * widths.min()


def test_cv_beside_a_feature_with_uneven_levels():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1000, 1))
    assert_allclose(chosen(np.c_[x, rng.choice([0, 1, 5, 20], 1000)])[0], chosen(x), rtol=0.5)


def test_a_point_of_weight_zero_has_no_effect():
    points = np.random.default_rng(0).random((50, 2))
    want = KernelDensity(bounds=(0, 1)).fit(points).score_samples(points)
    kde = KernelDensity(bounds=(0, 1)).fit(np.r_[points, [[9, 9]]], sample_weight=[1] * 50 + [0])
    assert_allclose(kde.score_samples(points), want)


def test_one_point_with_a_given_bandwidth():
    for adaptive in False, True:
        kde = KernelDensity(bandwidth=2, adaptive=adaptive).fit([[1]])
        assert_allclose(kde.score_samples([[4]]), scipy.stats.norm.logpdf(4, 1, 2))
        assert_array_equal(kde.sample(3).shape, (3, 1))


POINTS = [[0, 1], [1, 3], [2, 2]]


@pytest.mark.parametrize(
    ("options", "points", "message"),
    [
        ({}, [[0, 1]], "X has 1 sample, so bandwidth='scott' has no spread"),
        ({"bandwidth": "cv"}, [[0, 0.1], [1, 0.1], [2, 0.1]], "feature 1 is constant"),
        ({}, [[0, np.nan], [1, 2]], "contains NaN"),
        ({"kernel": "tophat"}, POINTS, "'kernel' parameter"),
        ({"metric": "haversine"}, POINTS, "'metric' parameter"),
        ({"metric_params": {"w": 2}}, POINTS, "metric_params is"),
        ({"bandwidth": [1, 2, 3]}, POINTS, r"bandwidth has shape \(3,\)"),
        ({"bandwidth": [1, 0]}, POINTS, "expected positive"),
        ({"bandwidth": np.ones((2, 2))}, POINTS, "it is a covariance, .* singular"),
        ({"bounds": (0, 2)}, POINTS, r"X has the row \[1.0, 3.0\]; expected it within bounds"),
        ({"bounds": (5, 0)}, POINTS, "with low < high"),
        ({"bounds": [(0, 5)] * 3}, POINTS, "each of the 2 features"),
        ({"bounds": [(0, 5), 3]}, POINTS, "each of the 2 features"),
        ({"period": ["day", 1]}, POINTS, "expected a positive length"),
        ({"period": [1, -1]}, POINTS, "expected a positive length"),
        ({"bounds": (0, 5), "period": [None, 5]}, POINTS, "feature 1 has bounds and a period"),
        ({"period": 1, "bandwidth": 1}, np.zeros((2, 8)), "images within reach"),
    ],
)
def test_errors(options, points, message):
    with pytest.raises(ValueError, match=message):
        KernelDensity(**options).fit(points).score_samples(points)
