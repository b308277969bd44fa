"""The key index keeps the guarantee on every row, against an oracle in extended precision."""

import math

import numpy as np
import pytest

from sfda_numba import KeyIndex
from sfda_numba.softmax import _index
from tests.softmax.cases import (
    DISTRIBUTIONS,
    arrays,
    assert_within,
    gaussian_oracle,
    oracle,
    score_rounding,
)

PRECISIONS = [(np.float32, 1e-5), (np.float64, 1e-2), (np.float64, 1e-8), (np.float64, 1e-12)]


@pytest.fixture(autouse=True)
def always_walk(monkeypatch):
    """No batch goes to the one-shot functions, so these tests are of the tree."""
    monkeypatch.setattr(_index, "rival_seconds", lambda *_: math.inf)
    for name in "attention", "kernel_regression", "kernel_log_density":
        monkeypatch.delattr(_index, name)


def check_attention(index, q, k, v, scale, eps, bias=0.0):
    results = index.attention(q, scale=scale, return_lse=True)
    rounding = score_rounding(q, k, scale) + 2.0**-50 * np.max(
        abs(bias), where=bias > -np.inf, initial=0
    )
    assert_within(results, oracle(q, k, v, scale, bias), v, eps, rounding)


def check_gaussian(index, q, k, v, bandwidth, eps, bias=0.0):
    results = index.kernel_regression(q, bandwidth), index.kernel_log_density(q, bandwidth)
    nearest = (((q[:, None] - k.astype(float)) / bandwidth) ** 2).sum(axis=2).min(axis=1)
    rounding = 2.0**-50 * (nearest + np.max(abs(bias), where=bias > -np.inf, initial=0))
    assert_within(results, gaussian_oracle(q, k, v, bandwidth, bias), v, eps, rounding)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("d", [1, 2, 3, 4, 6])
def test_sweep(distribution, d):
    for dtype, eps in PRECISIONS:
        q, k, v = arrays(distribution, 4, 2500 * min(d, 4), d, dtype)
        index = KeyIndex(k, v, eps=eps)
        for scale in 0, 0.3, -3, 30, 1e4:
            check_attention(index, q, k, v, scale, eps)
        for bandwidth in 0.01, np.linspace(0.2, 0.6, d), 3:
            check_gaussian(index, q, k, v, bandwidth, eps)
