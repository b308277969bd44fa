"""The CPU's prefix moments, on the inputs that their cut, their bins and their series find hard."""

import numpy as np
import pytest

from sfda_numba import attention
from tests.softmax.cases import arrays, assert_within, oracle, score_rounding, telling_rows

RNG = np.random.default_rng(0)
# The greatest key is 0 in each, so the exception for the scores' rounding isn't needed.
KEYS = {
    "one above a crowd": np.r_[0, np.full(20_000, -1.0)],
    "a crowd inside": np.r_[0, np.full(20_000, -0.3), -1],
    "every octave": np.r_[0, -(2.0 ** -np.arange(0, 900, 0.25))],
    "on the bins' edges": -np.arange(1025) / 1024,
    "all equal": np.zeros(100),
    "denormal": -5e-324 * np.arange(100),
}


@pytest.mark.parametrize("name", KEYS)
@pytest.mark.parametrize("eps", [0.05, 1e-5, 1e-12])
def test_hard_keys(name, eps):
    k = KEYS[name][:, None]
    v = np.c_[np.where(k < 0, -1 / 3, 1 / 3), RNG.standard_normal((len(k), 4))]
    q = np.r_[0, np.arange(1, 60, 1.7), np.geomspace(60, 1e250, 15)][:, None]
    expected = oracle(q, k, v, 1)
    for sign in 1, -1:
        results = attention(q, sign * k, v, scale=sign, eps=eps, method="prefix", return_lse=True)
        assert_within(results, expected, v, eps)


def test_a_huge_query_does_not_lengthen_the_sums_of_equal_keys():
    k, q, value = np.r_[-1, np.zeros(65_000)], np.r_[1e280, 1], 1 - 2.0**-39
    output = attention(q, k, np.full(len(k), value), eps=1e-12, method="prefix")
    assert abs(output - value).max() < 1e-12 / 4  # the share for sums


@pytest.mark.parametrize(
    ("options", "columns", "is_prefix"),
    [
        ({}, 3, True),
        ({"mask": np.arange(20_000) % 3 > 0}, 3, True),
        ({"bias": np.linspace(0, 1, 20_000)}, 3, False),
        ({}, 60, False),
    ],
)
def test_auto_takes_it_where_it_can_win(options, columns, is_prefix, plan):
    q, k, v = arrays("normal", 20_000, 20_000, 1, np.float32)
    v, rows = np.tile(v, columns // 3), telling_rows(q, 4)
    results = attention(q, k, v, scale=30, return_lse=True, **options)
    assert [x.method for x in plan.choices] == ["prefix" if is_prefix else "halfspace"]
    assert plan.queries("prefix") == is_prefix * len(q)
    bias = np.where(options.get("mask", True), options.get("bias", 0), -np.inf)
    expected, rounding = oracle(q[rows], k, v, 30, bias), score_rounding(q[rows], k, 30)
    assert_within([x[rows] for x in results], expected, v, 1e-5, rounding)


def test_results_do_not_depend_on_workers():
    q, k, v = arrays("normal", 150_000, 150_000, 1)
    first, second = (attention(q, k, v, scale=9, method="prefix", workers=x) for x in (1, 3))
    np.testing.assert_array_equal(first, second)
