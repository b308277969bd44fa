"""`stats.gaussian_kde`, against SciPy's class and under SciPy's own tests."""

import pickle

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

from sfda_numba.stats import gaussian_kde
from tests.estimators import oracle
from tests.processes import python

SCIPYS_TESTS = """
import pytest, scipy.stats, sfda_numba.stats
scipy.stats.gaussian_kde = sfda_numba.stats.gaussian_kde
options = "-q -c {empty} -p no:cacheprovider --noconftest --disable-plugin-autoload".split()
assert pytest.main([*options, "-m", "not xslow", "--pyargs", "scipy.stats.tests.test_kdeoth"]) == 0
"""


def test_scipys_own_tests(tmp_path):
    (empty := tmp_path / "pytest.ini").touch()
    python("-c", SCIPYS_TESTS.format(empty=empty.as_posix()))


@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.parametrize("offset", [0, 1e10])
def test_every_row_is_within_eps(d, offset):
    rng = np.random.default_rng(d)
    points = rng.standard_t(3, (20_000, d)) @ rng.standard_normal((d, d)) + offset
    x = rng.standard_normal((12, d)) * np.geomspace(0.1, 100, 12)[:, None] + offset
    weights = rng.random(len(points)) * (rng.random(len(points)) < 0.9)
    kde, kept = gaussian_kde(points.T, weights=weights, eps=1e-7), weights > 0
    want = oracle.log_density(x, points[kept], kde.covariance, weights[kept])
    assert_allclose(kde.logpdf(x.T), want, rtol=1e-12, atol=1e-7)
    assert_allclose([kde.logpdf(query)[0] for query in x], want, rtol=1e-12, atol=1e-7)


def test_changes_after_an_evaluation_are_seen():
    data, x = np.random.default_rng(0).standard_normal((2, 2, 50))
    ours, theirs = gaussian_kde(data), scipy.stats.gaussian_kde(data)
    for change in lambda k: k.set_bandwidth(0.1), lambda k: setattr(k, "dataset", data + 1):
        ours(x), change(ours), change(theirs)
        assert_allclose(ours.logpdf(x), theirs.logpdf(x), rtol=0, atol=1e-8)


def test_a_write_is_never_missed():
    data = np.random.default_rng(0).standard_normal(50)
    kde, want = gaussian_kde(data), scipy.stats.gaussian_kde(data)(0)
    data += 1
    assert_allclose(kde(0), want)
    kde.dataset = data[None]
    assert_allclose(kde(1), want)
    data += 1
    for array in kde.dataset, kde.weights, kde.cho_cov:
        with pytest.raises(ValueError, match="read-only"):
            array *= 2
    kde.set_bandwidth()
    assert_allclose(kde(1), want)


def test_marginal_and_product():
    a, b = np.random.default_rng(0).standard_normal((2, 3, 200))
    options = {"bw_method": 0.3, "weights": abs(b[0])}
    ours, theirs = gaussian_kde(a, eps=1e-10, **options), scipy.stats.gaussian_kde(a, **options)
    marginal = ours.marginal(axes := np.array([-1, 0]))
    assert (type(marginal), marginal.eps, axes[0]) == (gaussian_kde, 1e-10, -1)
    assert_allclose(marginal(b[:2]), theirs.marginal([2, 0])(b[:2]), rtol=1e-10)
    other = scipy.stats.gaussian_kde(b + 3, weights=abs(a[0]))
    assert_allclose(ours.integrate_kde(other), theirs.integrate_kde(other), rtol=1e-10)


@pytest.mark.parametrize("bw_method", [None, "silverman", 0.3, lambda kde: 1 / kde.n])
def test_a_pickle_has_no_index(bw_method):
    data = np.random.default_rng(0).standard_normal((2, 500))
    kde = gaussian_kde(data, bw_method)
    want, stored = kde(data), pickle.dumps(kde)
    assert b"KeyIndex" not in stored
    kde = pickle.loads(stored)
    kde.set_bandwidth()
    assert_array_equal(kde(data), want)


def test_bad_input():
    kde = gaussian_kde(np.random.default_rng(0).standard_normal((2, 50)))
    assert_array_equal(np.isnan(kde([[0, np.nan, np.inf], [0, 0, 0]])), [False, True, True])
    assert kde(np.empty((2, 0))).shape == (0,)
    with pytest.raises(ValueError, match="eps is 0; expected at least 1e-12"):
        gaussian_kde([0, 1], eps=0)
