"""The key index keeps the guarantee on every row, against an oracle in extended precision."""

import math

import numpy as np
import pytest
from numpy.polynomial.chebyshev import chebvander

from sfda_numba import KeyIndex, attention, kernel_log_density, kernel_regression
from sfda_numba._cpu.index import tree
from sfda_numba._cpu.index.expansion import _ROUNDING
from sfda_numba._cpu.index.moments import BLOCK, basis_for
from sfda_numba._cpu.index.walk import _KEY_SECONDS
from sfda_numba._cpu.runtime.fork_join import ForkJoinPool
from sfda_numba.softmax import _index
from tests.softmax.cases import (
    DISTRIBUTIONS,
    arrays,
    assert_within,
    extended,
    gaussian_oracle,
    oracle,
    score_rounding,
)

PRECISIONS = [(np.float32, 1e-5), (np.float64, 1e-2), (np.float64, 1e-8), (np.float64, 1e-12)]


@pytest.fixture(autouse=True)
def always_walk(monkeypatch):
    """No batch goes to the one-shot functions, so these tests are of the tree."""
    monkeypatch.setattr(_index, "rival_seconds", lambda *_: math.inf)
    for name in "forward", "kernel_regression", "kernel_log_density":
        monkeypatch.delattr(_index, name)


def bias_rounding(bias):
    return 2.0**-50 * abs(np.max(bias))


def check_attention(index, q, k, v, scale, eps, bias=0.0):
    results = index.attention(q, scale=scale, return_lse=True)
    rounding = score_rounding(q, k, scale) + bias_rounding(bias)
    assert_within(results, oracle(q, k, v, scale, bias), v, eps, rounding)


def check_gaussian(index, q, k, v, bandwidth, eps, bias=0.0):
    results = index.kernel_regression(q, bandwidth), index.kernel_log_density(q, bandwidth)
    nearest = (((q[:, None] - k.astype(float)) / bandwidth) ** 2).sum(axis=2).min(axis=1)
    rounding = 2.0**-50 * nearest + bias_rounding(bias)
    assert_within(results, gaussian_oracle(q, k, v, bandwidth, bias), v, eps, rounding)


def check_both(index, q, k, v, eps, bias=0.0):
    for scale in 0.3, -3, 30, 1e4:
        check_attention(index, q, k, v, scale, eps, bias)
    for bandwidth in 0.01, np.linspace(0.2, 0.6, k.shape[1]), 3:
        check_gaussian(index, q, k, v, bandwidth, eps, bias)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("d", [1, 2, 3, 4, 6])
def test_sweep(distribution, d):
    q, k, v = arrays(distribution, 4, 2500 * min(d, 4), d, np.float32)
    indexes = {eps: KeyIndex(k.astype(x), v.astype(x), eps=eps) for x, eps in PRECISIONS}
    for scale in 0, 0.3, -3, 30, 1e4:
        expected, rounding = oracle(q, k, v, scale), score_rounding(q, k, scale)
        for eps, index in indexes.items():
            results = index.attention(q, scale=scale, return_lse=True)
            assert_within(results, expected, v, eps, rounding)
    for bandwidth in 0.01, np.linspace(0.2, 0.6, d), 3:
        expected = gaussian_oracle(q, k, v, bandwidth)
        rounding = 2.0**-49 * abs(expected[1])
        for eps, index in indexes.items():
            results = index.kernel_regression(q, bandwidth), index.kernel_log_density(q, bandwidth)
            assert_within(results, expected, v, eps, rounding)


@pytest.mark.parametrize(("d", "scale", "bandwidth"), [(1, 30, 0.03), (2, 5, 0.2), (3, 2, 0.6)])
@pytest.mark.parametrize("eps", [1e-2, 1e-5])
def test_every_row_where_moments_do_the_work(d, scale, bandwidth, eps, monkeypatch):
    q, k, v = arrays("cube", 400, 60_000, d)
    index, options = KeyIndex(k, v, eps=eps), {"scale": scale, "return_lse": True}
    # By the walk's own count of its work, that is under a quarter of summing every key.
    monkeypatch.setattr(_index, "rival_seconds", lambda *_: len(q) * len(k) * _KEY_SECONDS / 2)
    exact = attention(q, k, v, method="dense", eps=1e-11, **options)
    assert_within(index.attention(q, **options), exact, v, eps)
    fitted = index.kernel_regression(q, bandwidth), index.kernel_log_density(q, bandwidth)
    exact = kernel_regression(q, k, v, bandwidth), kernel_log_density(q, k, bandwidth)
    assert_within(fitted, exact, v, eps)


def test_axes_in_different_units_cost_no_more(monkeypatch):
    q, k, v = arrays("cube", 16, 60_000, 2)
    q, k, bandwidth = q * [1e9, 1], k * [1e9, 1], np.array([1e8, 0.1])
    monkeypatch.setattr(_index, "rival_seconds", lambda *_: len(q) * len(k) * _KEY_SECONDS / 2)
    check_gaussian(KeyIndex(k, v, eps=1e-5), q, k, v, bandwidth, 1e-5)


@pytest.mark.parametrize("d", [1, 2])
def test_keys_appended_in_sorted_order(d):
    q, k, v = arrays("normal", 2, 12_000, d)
    k, index, length = k[k[:, 0].argsort()], KeyIndex(k[:0], v[:0]), 0
    counts = set()
    for step, size in enumerate(np.random.default_rng(0).choice([1, 1, 7, 60, 300], 150)):
        index.append(k[length : length + size], v[length : length + size])
        length = len(index)
        check_attention(index, q, k[:length], v[:length], 3, 1e-8)
        counts.add(sum(len(x.links) > 0 for x in index._forest.trees))
        if step % 50 == 49:
            check_both(index, q, k[:length], v[:length], 1e-8)
    assert counts >= {1, 2, 3}


def hard_keys(name, k):
    match name:
        case "all equal":
            return np.full_like(k, 1 / 3)
        case "one apart from duplicates":
            return np.r_[k[:1] * 0 + 2, np.full_like(k[1:], 1 / 3)]
        case "a few units in the last place":
            return 1 + np.round(k) * 2.0**-52
        case "every octave":
            return k * 2.0 ** -(np.arange(len(k))[:, None] % 1070)
        case "a fill value":
            return np.where(np.arange(len(k))[:, None] % 50, k, -1e20)
    return k / np.roll(k, 1, axis=0)  # Cauchy's


@pytest.mark.parametrize(
    "name",
    [
        "all equal",
        "one apart from duplicates",
        "a few units in the last place",
        "every octave",
        "a fill value",
        "heavy tails",
    ],
)
@pytest.mark.parametrize(("d", "eps"), [(1, 1e-12), (2, 1e-8), (3, 1e-5)])
def test_hard_keys(name, d, eps):
    q, k, v = arrays("normal", 3, 5000, d)
    k = hard_keys(name, k)
    check_both(KeyIndex(k, v, eps=eps), q, k, v, eps)


@pytest.mark.parametrize("scale", [39, 40.9, 41.5])
def test_many_leaves_that_round_the_same_way(scale):
    # Six axes have no moments. At these scales, a leaf weighs about one rounding of the sum.
    k, v = np.zeros((10**6, 6)), np.full((10**6, 1), -1.0)
    k[1:, 0], v[0] = -1, 1
    results = KeyIndex(k, v, eps=1e-12).attention(np.eye(6)[:1], scale=scale, return_lse=True)
    crowd = (len(k) - 1) * np.exp([-scale])
    assert_within(results, ((1 - crowd) / (1 + crowd), np.log1p(crowd)), v, 1e-12)


@pytest.mark.parametrize("d", [1, 2, 3])
def test_far_queries_and_a_far_origin(d):
    q, k, v = arrays("cube", 4, 5000, d)
    check_both(KeyIndex(k, v), q * [[5], [100], [1e4], [1e30]], k, v, 1e-8)
    for bandwidth in 0.05, 1:  # differences are exact, so the offset earns no exception
        check_gaussian(KeyIndex(k + 1e12, v), q + 1e12, k + 1e12, v, bandwidth, 1e-8)


@pytest.mark.parametrize("name", ["noise", "steep", "opposed", "offset", "huge", "huge and low"])
@pytest.mark.parametrize(("d", "eps"), [(1, 1e-12), (2, 1e-8), (3, 1e-5)])
def test_biases(name, d, eps):
    q, k, v = arrays("normal", 3, 5000, d)
    noise = np.random.default_rng(0).standard_normal(len(k))
    bias = {
        "noise": noise,
        "steep": 300 * noise,
        # The heaviest keys are where the first query's kernel is least, so its series cancels.
        "opposed": -30 * k @ q[0],
        "offset": noise - 1e6,
        "huge": 1e308 * np.tanh(noise / 4),
        "huge and low": np.where(noise > 0, noise, np.finfo(float).min),
    }[name]
    index = KeyIndex(k, v, bias=bias, eps=eps)
    with np.errstate(over="ignore"):
        check_both(index, q, k, v, eps, bias)
    if name == "huge":  # the exception allows anything there, but one key has all the weight
        np.testing.assert_allclose(index.attention(q), v[[bias.argmax()] * 3], rtol=eps)


@pytest.mark.parametrize("common", [-1e12, np.finfo(np.float32).min, 1e300])
def test_a_bias_that_all_keys_share_rounds_no_score(common):
    q, k, v = arrays("normal", 3, 5000, 2)
    bias = np.where(np.arange(len(k)) % 9, float(common), -np.inf)
    index = KeyIndex(k[:-50], v[:-50], bias=bias[:-50])
    index.attention(q)
    index.append(k[-50:], v[-50:], bias=bias[-50:])
    check_gaussian(index, q, k, v, 0.3, 1e-8, bias - common)
    output, lse = index.attention(q, scale=9, return_lse=True)
    expected = oracle(q, k, v, 9, bias - common)
    assert abs(output - expected[0]).max() < 1e-8
    np.testing.assert_allclose(lse, expected[1] + common, rtol=2.0**-50)


@pytest.mark.parametrize(
    ("distribution", "d"), [("heavy tails", 1), ("lattice", 1), ("heavy tails", 2), ("lattice", 3)]
)
def test_the_moments_are_rounded_by_far_less_than_they_are_charged(distribution, d):
    _, k, v = arrays(distribution, 1, 40_000, d)
    basis, v = basis_for(d, 1e-12), np.full((len(k), 1), 1 / 3)
    root = tree.build(k, v, np.zeros(len(k)), np.ones(d), basis, ForkJoinPool(1)).moments[0]
    x = 2 * (extended(k) - k.min(axis=0)) / (extended(k.max(axis=0)) - k.min(axis=0)) - 1
    polynomials = [chebvander(column, len(basis.points)).T.copy() for column in x.T]
    for block in range(0, len(basis.degrees), 1 + len(basis.degrees) // 12):
        degrees = basis.degrees[block, :d]
        exact = np.prod([p[n] for p, n in zip(polynomials, degrees, strict=True)], axis=0).mean()
        errors = root[:, BLOCK * block] / len(k) - exact * np.array([1, 1 / 3])
        # Moving a key by its rounding changes T_n by n² times as much, but not its kernel.
        assert abs(errors).max() <= _ROUNDING / 32 + 2.0**-51 * (degrees**2).sum()
