"""Inputs on which axis-aligned boxes, or a fixed cover of a causal mask, do badly."""

import numpy as np
import pytest
from scipy.stats import ortho_group

from sfda_numba import attention, attention_vjp, kernel_log_density, kernel_regression
from sfda_numba._cpu.softmax import leaves
from tests.autograd import assert_gradients, cotangents_for
from tests.softmax.cases import (
    arrays,
    assert_within,
    cloud,
    gaussian_oracle,
    oracle,
    score_rounding,
    telling_rows,
)

N = 20_000


@pytest.fixture
def pairs(monkeypatch):
    """For each leaf, the pairs that it is given: a bound on its work."""
    counts, solve = [], leaves.solve

    def counted(queries, keys, *rest):
        counts.append(len(queries) * keys.shape[1])
        solve(queries, keys, *rest)

    monkeypatch.setattr(leaves, "solve", counted)
    return counts


def tied(shape, n=N):
    """Queries that each tie with many keys, tilted away from the axes."""
    (a, b, c, e), zero = np.random.default_rng(0).uniform(-1, 1, (4, n)), np.zeros(n)
    side = np.arange(n) % 2 == 0
    q, k = {
        "two lines": ([a, zero], [zero, b]),
        "plane and normal": ([a, c, zero], [zero, zero, b]),
        "axis and circle": ([zero, zero, a], [np.cos(4 * b), np.sin(4 * b), zero]),
        "two planes": ([a, c, zero, zero], [zero, zero, b, e]),
        "edges of a square": (
            [a * side, a * ~side],
            [np.where(side, b, np.sign(c)), np.where(side, np.sign(c), b)],
        ),
    }[shape]
    tilt = ortho_group.rvs(len(q), random_state=1)
    return np.transpose(q) @ tilt, np.transpose(k) @ tilt, np.column_stack([b, np.sign(c)])


@pytest.mark.parametrize(
    "shape", ["two lines", "plane and normal", "axis and circle", "two planes", "edges of a square"]
)
@pytest.mark.parametrize(("dtype", "scale"), [("float32", -1e6), ("float64", 1e8)])
def test_ties_take_few_pairs(shape, dtype, scale, pairs):
    q, k, v = (x.astype(dtype) for x in tied(shape, 5 * N))
    output, lse = attention(q, k, v, scale=scale, return_lse=True, eps=1e-5)
    assert sum(pairs) < len(q) * len(k) / 5
    rows = telling_rows(q, 8)
    expected, rounding = oracle(q[rows], k, v, scale), score_rounding(q[rows], k, scale)
    assert_within((output[rows], lse[rows]), expected, v, 1e-5, rounding)


@pytest.mark.parametrize("bandwidth", [1e-2, 1e-5])
@pytest.mark.parametrize("leave_one_out", [False, True])
def test_points_at_one_distance_take_few_pairs(bandwidth, leave_one_out, pairs):
    stretch = np.array([1, 4, 0.5])
    queries, points, values = tied("axis and circle")
    queries, points, widths = 3 + queries * stretch, 3 + points * stretch, bandwidth * stretch
    fitted = kernel_regression(queries, points, values, widths, leave_one_out=leave_one_out)
    log_pdf = kernel_log_density(queries, points, widths, leave_one_out=leave_one_out)
    assert sum(pairs) < N * N / 5
    rows = telling_rows(queries, 8)
    own = rows if leave_one_out else None
    expected = gaussian_oracle(queries[rows], points, values, widths, own=own)
    rounding = 2.0**-49 * abs(expected[1])  # a squared distance is twice its score
    assert_within((fitted[rows], log_pdf[rows]), expected, values, 1e-8, rounding)


@pytest.mark.parametrize("unit", [1e8, 1e12])
def test_axes_in_unlike_units_are_not_mixed(unit):
    """Every term of a score is small, though the norms of a query and a key are huge."""
    q, k, v = tied("two lines", N // 2)
    q, k = (
        np.hstack([30 * x, cloud("normal", len(x), 2, seed=seed) * units / 3])
        for seed, (x, units) in enumerate([(q, [unit, 1 / unit]), (k, [1 / unit, unit])])
    )
    output, lse = attention(q, k, v, scale=1, return_lse=True, method="halfspace")
    rows = telling_rows(q, 8)
    assert_within((output[rows], lse[rows]), oracle(q[rows], k, v, 1), v, 1e-8)


def test_gradients_through_a_rotation(plan):
    q, k, v = tied("two lines")
    q, k = q + cloud("normal", N, 2) / 1000, k + cloud("normal", N, 2, seed=1) / 1000
    output, pullback = attention_vjp(q, k, v, scale=1e3, method="halfspace")
    (g,) = cotangents_for([output])
    assert abs(output[:20] - oracle(q[:20], k, v, 1e3)[0]).max() <= 1e-8
    plan.cells.clear()
    gradients = pullback(g)
    assert plan.queries("rotated")
    exact = attention_vjp(q, k, v, scale=1e3, method="dense", eps=1e-12)[1](g)
    assert_gradients(gradients, exact, 1e-6)


def causal_bias(kind, m):
    bias = np.zeros(m)
    match kind:
        case "ramp":
            bias += np.arange(m) / 50
        case "slow ramp":
            bias += np.arange(m) / 1000
        case "spike":
            bias[2 * m // 3] = 2000
        case "late start":
            bias[: m // 3] = -np.inf
    return bias


@pytest.mark.parametrize("kind", ["none", "ramp", "slow ramp", "spike", "late start"])
@pytest.mark.parametrize(("d", "scale", "causal"), [(2, 1, "upper_left"), (3, 300, "lower_right")])
def test_every_causal_row(kind, d, scale, causal):
    q, k, v = arrays("normal", 12_000, 14_000, d, np.float32)
    options = {"scale": scale, "causal": causal, "bias": causal_bias(kind, len(k))}
    results = attention(q, k, v, method="halfspace", return_lse=True, **options)
    exact = attention(q, k, v, method="dense", return_lse=True, eps=3e-7, **options)
    assert_within(results, exact, v, 1e-5)


@pytest.mark.parametrize("kind", ["none", "ramp", "slow ramp", "spike", "late start"])
def test_causal_sums_take_few_pairs(kind, pairs):
    q, k, v = arrays("normal", 3 * N, 3 * N, 2, np.float32)
    attention(q, k, v, scale=1, causal=True, bias=causal_bias(kind, len(k)))
    assert sum(pairs) < len(q) * len(k) / 10


def test_a_causal_cell_is_peeled(plan):
    q, k, v = arrays("normal", 120_000, 120_000, 3, np.float32)
    output, lse = attention(q, k, v, scale=4, causal=True, return_lse=True)
    assert plan.queries("peeled")
    rows = np.r_[telling_rows(q, 40), :4]
    bias = np.where(np.arange(len(k)) <= rows[:, None], 0, -np.inf)
    assert_within((output[rows], lse[rows]), oracle(q[rows], k, v, 4, bias), v, 1e-5)


@pytest.mark.parametrize("scale", [-40, 15])
def test_unit_vectors_take_a_convolution(scale, plan):
    """Some queries have other norms, or lie where the keys leave a gap. Those go to the tree."""
    q, k, v = arrays("sphere", 3 * N, 3 * N, 3, np.float32)
    q, bias = 5 * q, np.where(k[:, 0] > 0.8, -np.inf, k[:, 1])
    q[1:20] *= np.linspace(0.5, 1.3, 19, dtype=np.float32)[:, None]
    output, lse = attention(q, k, v, scale=scale, bias=bias, return_lse=True)
    assert 2 * N < plan.queries("convolution") < 3 * N
    rows = np.arange(100)
    assert_within((output[rows], lse[rows]), oracle(q[rows], k, v, scale, bias), v, 1e-5)


def test_a_peaked_density_takes_a_convolution_at_the_default_eps(plan):
    points = cloud("normal", 3 * N, 3)
    log_pdf, rows = kernel_log_density(points, points, 0.25), telling_rows(points)
    assert plan.queries("convolution") > 0.9 * len(points)
    assert abs(log_pdf[rows] - gaussian_oracle(points[rows], points, points, 0.25)[1]).max() <= 1e-8
