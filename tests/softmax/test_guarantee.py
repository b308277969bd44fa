"""Achieved against requested error, at sizes that reach the moment paths."""

import numpy as np
import pytest
from numpy.polynomial.polynomial import polyder, polyval
from scipy.interpolate import BSpline

from sfda_numba import attention, kernel_log_density, kernel_regression
from sfda_numba.reference.moments import halfspace_attention, sorted_prefix_attention
from sfda_numba.softmax._budget import spline_step
from sfda_numba.softmax._planning import exponential_splines
from sfda_numba.softmax._planning.gaussian_taps import stencil
from sfda_numba.softmax._planning.splines import pieces
from tests.softmax.cases import (
    DISTRIBUTIONS,
    arrays,
    assert_within,
    each_compiled,
    gaussian_oracle,
    oracle,
    score_rounding,
    telling_rows,
)

PRECISIONS = [("float32", eps) for eps in (1e-2, 1e-5, 3e-7)] + [
    ("float64", 1e-8),
    ("float64", 1e-12),
]
SCALES = [1e-3, 1, 30, 1e3, 1e6]


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("d", [1, 2, 3, 4])
@each_compiled
def test_attention(distribution, d, plan, backend, fit):
    for number, scale in enumerate(SCALES):
        q, k, v = arrays(distribution, fit(12_000), fit(12_000), d, np.float32)
        rows = telling_rows(q)
        expected, rounding = oracle(q[rows], k, v, scale), score_rounding(q[rows], k, scale)
        for dtype, eps in fit.some(PRECISIONS, 5, number):
            tensors = [x.astype(dtype) for x in (q, k, v)]
            options = {"scale": scale, "eps": eps, "return_lse": True, "backend": backend}
            for method in ["halfspace", "prefix"][: 1 + (d == 1)]:
                output, lse = attention(*tensors, method=method, **options)
                assert_within((output[rows], lse[rows]), expected, v, eps, rounding)
            dense = attention(tensors[0][rows], *tensors[1:], method="dense", **options)
            assert_within(dense, expected, v, eps, rounding)
    assert plan.queries("moments") >= fit(11_000)


@pytest.mark.parametrize(
    ("distribution", "d", "scale"),
    [("normal", 1, 5), ("normal", 2, 10), ("sphere", 2, 300), ("cube", 3, 10), ("sphere", 4, 1)],
)
@each_compiled
def test_every_row_where_moments_do_the_work(distribution, d, scale, plan, backend, fit):
    q, k, v = arrays(distribution, fit(30_000), fit(50_000), d, np.float32)
    bias = np.random.default_rng(5).normal(0, 1, len(k))
    options = {"scale": scale, "bias": bias, "return_lse": True}
    results = attention(q, k, v, backend=backend, **options)
    assert plan.queries("moments") > len(q) / 2
    exact = attention(q.astype(float), k, v, method="dense", **options)
    assert_within(results, exact, v, 1e-5)


@pytest.mark.parametrize("return_lse", [False, True])
def test_outliers_are_peeled(return_lse, plan):
    q, k, v = arrays("normal", 150_000, 150_000, 3, np.float32)
    results = attention(q, k, v, scale=5, return_lse=return_lse)
    assert plan.queries("peeled")
    rows = np.r_[telling_rows(q), :3000]
    exact = attention(q[rows].astype(float), k, v, scale=5, method="dense", return_lse=True)
    got = [x[rows] for x in results] if return_lse else [results[rows], exact[1]]
    assert_within(got, exact, v, 1e-5)


@pytest.mark.parametrize("d", [16, 64, 128])
@pytest.mark.parametrize("score", [5, 9, 13, 16, 25])
@each_compiled
def test_single_precision_scores_when_late_keys_align_with_the_queries(d, score, backend, fit):
    """Until the last block of keys, the partial sums are small and give no warning."""
    rng = np.random.default_rng(d)
    signs = rng.choice([-1, 1], (131, d))
    signs[-2:] = 1
    q, k = rng.uniform(0.9, 1.1, (fit(4000), d)), signs * rng.uniform(0.9, 1.1, signs.shape)
    q, k, v = (x.astype(np.float32) for x in (q, k, (-1.0) ** np.arange(131)[:, None]))
    results = attention(q, k, v, scale=score / d, return_lse=True, backend=backend)
    assert_within(results, oracle(q, k, v, score / d), v, 1e-5)


@pytest.mark.parametrize("d", [8, 32, 64, 200])
@pytest.mark.parametrize("score", [3, 10, 14, 17, 20, 30, 100])
@each_compiled
def test_single_precision_scores_when_all_terms_add_up(d, score, backend, fit):
    """The worst case of the rounding model: aligned vectors, and two keys that nearly tie."""
    rng = np.random.default_rng(d)
    q, k = (rng.uniform(0.9, 1.1, (n, d)).astype(np.float32) for n in (fit(4000), 2))
    v, scale = np.float32([[1], [-1]]), score / d
    results = attention(q, k, v, scale=scale, return_lse=True, backend=backend)
    assert_within(results, oracle(q, k, v, scale), v, 1e-5)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.parametrize("leave_one_out", [False, True])
@each_compiled
def test_gaussian_kernels(distribution, d, leave_one_out, plan, backend, fit):
    queries, points, values = arrays(distribution, fit(10_000), fit(10_000), d, np.float32)
    queries = points if leave_one_out else 1.5 * queries
    rows, log_weights = telling_rows(queries), np.random.default_rng(5).normal(0, 3, len(points))
    for number, bandwidth in enumerate([1e-3, 0.05, 0.5, 30], 1):
        own = rows if leave_one_out else None
        expected = gaussian_oracle(queries[rows], points, values, bandwidth, log_weights, own)
        for dtype, eps in fit.some(PRECISIONS, 5, number):
            x, p, v = (array.astype(dtype) for array in (queries, points, values))
            options = {"log_weights": log_weights, "leave_one_out": leave_one_out, "eps": eps}
            fitted = kernel_regression(x, p, v, bandwidth, backend=backend, **options)
            log_pdf = kernel_log_density(x, p, bandwidth, backend=backend, **options)
            rounding = 2.0**-50 * abs(expected[1])
            assert_within((fitted[rows], log_pdf[rows]), expected, values, eps, rounding)
    assert plan.queries("moments", "convolution") >= fit(9_000)


@pytest.mark.parametrize(("d", "bandwidth"), [(1, 0.002), (2, 0.02), (2, [0.3, 0.01]), (3, 0.15)])
@pytest.mark.parametrize("eps", [1e-2, 1e-5, 1e-8])
@pytest.mark.parametrize("leave_one_out", [False, True])
@each_compiled
def test_where_a_convolution_does_the_work(d, bandwidth, eps, leave_one_out, plan, backend, fit):
    """The points leave a hole and crowd a spot. Left out or not, they aren't the queries."""
    _, points, values = arrays("cube", 0, fit(40_000), d)
    bandwidth = np.multiply(bandwidth, fit.spacing(d))
    queries = points + 0.3 * bandwidth
    points[(points[:, 0] > 0.5) & (points[:, 0] < 0.8), 0] -= 1
    points[:3] = 0.2
    options = {"leave_one_out": leave_one_out, "eps": eps, "backend": backend}
    fitted = kernel_regression(queries, points, values, bandwidth, **options)
    log_pdf = kernel_log_density(queries, points, bandwidth, **options)
    settled = [cell.queries for cell in plan.cells if cell.kind == "convolution"]
    assert len(settled) == 2
    assert min(settled) > fit(20_000)
    assert max(settled) < fit(40_000) or d > 1
    rows = np.arange(0, len(points), fit(211))
    own = rows if leave_one_out else None
    expected = gaussian_oracle(queries[rows], points, values, bandwidth, own=own)
    assert_within((fitted[rows], log_pdf[rows]), expected, values, eps)


@pytest.mark.parametrize(("order", "step"), [(4, 0.3), (6, 0.2), (8, 0.3), (10, 0.45), (12, 0.3)])
def test_the_convolution_bound_holds_and_is_not_slack(order, step):
    """With one point, the greatest density is 1 and the bound is on the kernel itself."""
    taps, bound = stencil(order, step)
    spline = BSpline.basis_element(np.arange(order + 1) - order / 2, extrapolate=False)
    x, y = np.random.default_rng(0).uniform([[-12], [-1]], [[12], [1]], (2, 1000))
    nodes = np.arange(-100, 101)
    reads, writes = (np.nan_to_num(spline(z[:, None] / step - nodes)) for z in (x, y))
    kernel = reads @ np.array([np.convolve(row, taps, "same") for row in writes]).T
    error = abs(kernel - np.exp(-((x[:, None] - y) ** 2) / 2)).max()
    assert bound / 10 < error <= bound


@pytest.mark.parametrize(("n", "m"), [(15_000, 15_000), (12_000, 20_000), (20_000, 12_000)])
@pytest.mark.parametrize("causal", ["upper_left", "lower_right"])
@pytest.mark.parametrize(("method", "d"), [("prefix", 1), ("halfspace", 2), ("auto", 2)])
@each_compiled
def test_causal(n, m, causal, method, d, plan, backend, fit):
    n, m = fit(n), fit(m)
    q, k, v = arrays("normal", n, m, d, np.float32)
    mask = np.arange(m) % fit(1000) > fit(300)
    options = {"scale": -2, "mask": mask, "causal": causal, "return_lse": True}
    results = attention(q, k, v, method=method, backend=backend, **options)
    assert plan.queries("moments", "prefix")
    rows = np.arange(0, n, fit(97))
    is_seen = mask & (np.arange(m) <= rows[:, None] + (m - n) * (causal == "lower_right"))
    expected = oracle(q[rows], k, v, -2, np.where(is_seen, 0, -np.inf))
    assert_within([x[rows] for x in results], expected, v, 1e-5)
    assert_within(results, attention(q.astype(float), k, v, method="dense", **options), v, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("low", ["q", "k", "qk"])
@pytest.mark.parametrize("rank", [1, 2])
@each_compiled
def test_low_rank_takes_the_fast_path(dtype, low, rank, plan, backend, fit):
    rng = np.random.default_rng(0)
    q, k = (
        rng.standard_normal((fit(20_000), size)) @ rng.standard_normal((size, 64)) / size**0.5
        for size in (rank if name in low else 64 for name in "qk")
    )
    q, k, v = (x.astype(dtype) for x in (q, k, np.sign(k[:, :3])))
    output, lse = attention(q, k, v, return_lse=True, backend=backend)
    assert plan.queries("moments", "prefix") > len(q) / 2
    rows, eps = telling_rows(q), 1e-5 if dtype == "float32" else 1e-8
    assert_within((output[rows], lse[rows]), oracle(q[rows], k, v, 1 / 8), v, eps)


@each_compiled
def test_one_key_outside_a_low_rank_subspace_is_not_dropped(backend, fit):
    q, k, v = arrays("normal", fit(20_000), fit(20_000), 12)
    k[:, 2:] = 0
    k[fit(12_345), 7] = 9
    output, lse = attention(q, k, v, scale=1, return_lse=True, backend=backend)
    rows = np.r_[telling_rows(q), q[:, 7].argmax()]
    assert_within((output[rows], lse[rows]), oracle(q[rows], k, v, 1), v, 1e-8)


@pytest.mark.parametrize("order", [4, 6, 8, 12, 16])
def test_the_spline_bound_holds_and_is_not_slack(order):
    offsets, nodes = np.linspace(-0.5, 0.5, 101), np.arange(order) - (order - 1) / 2
    weights = np.polynomial.polynomial.polyval(offsets, pieces(order).T).T
    spline = BSpline.basis_element(np.arange(order + 1) - order / 2)
    np.testing.assert_allclose(weights, spline(offsets[:, None] - nodes), atol=1e-15)

    allowed = 10.0 ** (-0.6 * order - 1)
    step = spline_step(order, allowed)
    deconvolution = (np.sinh(step / 2) / (step / 2)) ** order
    error = abs(weights @ np.exp(step * nodes) / deconvolution / np.exp(step * offsets) - 1).max()
    assert 0.5 * allowed < error <= allowed


@pytest.mark.parametrize("order", [4, 6, 8, 12, 16])
@pytest.mark.parametrize("allowed", [3e-3, 1e-6, 1e-9, 2e-14])
def test_the_exponential_spline_bounds_hold_and_are_not_slack(order, allowed):
    step = min(exponential_splines.longest_step(order, allowed, np.inf), 3)
    (terms, derivatives), log_gain = exponential_splines.spline_for(order, step)
    x, nodes = np.linspace(-0.5, 0.5, 41), np.arange(order) - (order - 1) / 2
    theta = np.linspace(-step, step, 201)[:, None]
    divisor = np.exp(theta * x + polyval(theta**2, log_gain))
    weights, slopes = (np.exp(theta * nodes) @ polyval(x, c.T) for c in (terms, derivatives))
    bound, rounding = exponential_splines.error(order, step), 2.0**-53 * 4 * order
    assert 0.3 * bound < abs(weights / divisor - 1).max() <= bound + rounding

    # A mean of the keys has an error from each side. Both are here in half-widths of one step.
    by_queries = abs(slopes / divisor - theta).max() * (order + 1) / step
    means = np.exp(theta * nodes) * nodes @ polyval(x, terms.T) / weights
    by_keys = 2 * abs(means - x - 2 * theta * polyval(theta**2, polyder(log_gain))).max()
    assert by_queries + by_keys <= 5 * order**2 * (bound + rounding) / step


@pytest.mark.parametrize("scale", [0, 1, 1000])
def test_the_papers_algorithms(scale):
    q, k, v = arrays("lattice", 4, 9, 2)
    for algorithm, eta, axes in [
        (sorted_prefix_attention, 1e-6, 0),
        (halfspace_attention, 1e-3, [0, 1]),
    ]:
        queries, keys = scale * q[:, axes], k[:, axes]
        expected, _ = oracle(queries.reshape(4, -1), keys.reshape(9, -1), v, 1)
        error = abs(algorithm(queries, keys, v, eta) - expected)
        assert (error <= 7 * eta * abs(v).max(axis=0)).all()


@pytest.mark.parametrize("d", [4, 16, 32, 64])
@pytest.mark.parametrize("score", [4, 5.6, 8, 11.2, 13.7, 14.6])
@pytest.mark.parametrize("is_constant", [False, True])
@each_compiled
def test_single_precision_scores_when_one_early_term_dominates(d, score, is_constant, backend, fit):
    rng = np.random.default_rng(d)
    q, k = (0.01 * rng.standard_normal((n, d), np.float32) for n in (fit(50_000), 2))
    if is_constant:
        q[:], k[:] = 9.6e-4, 6.8e-4
    k[1] = -k[0]
    q[:, 0] = k[:, 0] = score**0.5
    v = np.float32([[1], [-1]])
    results = attention(q, k, v, scale=1, return_lse=True, backend=backend)
    assert_within(results, oracle(q, k, v, 1), v, 1e-5)


@pytest.mark.parametrize("side", ["q", "k"])
@pytest.mark.parametrize("size", [1e3, 1e6, 1e12, 1e20, 9.97e36])
@pytest.mark.parametrize("thickness", [1, 1e-7, 0])
@each_compiled
def test_an_outlier_neither_spoils_nor_slows_the_other_rows(
    side, size, thickness, plan, backend, fit
):
    q, k, v = arrays("normal", fit(20_000), fit(20_000), 2)
    q, k = abs(q), k * [1, thickness]
    (q if side == "q" else k)[0] = size if side == "q" else -size
    output, lse = attention(q, k, v, scale=1, return_lse=True, backend=backend)
    assert_within((output[1:30], lse[1:30]), oracle(q[1:30], k, v, 1), v, 1e-8)
    assert plan.queries("moments", "prefix") > fit(15_000)
