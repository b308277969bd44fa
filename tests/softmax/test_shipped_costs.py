"""The fast paths that a real GPU picks for itself, checked on some rows."""

import numpy as np
import pytest

from sfda_numba import (
    attention,
    attention_vjp,
    kernel_log_density,
    kernel_regression,
    kernel_regression_vjp,
)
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

pytestmark = pytest.mark.hardware

POINTS = 400_000
EPS = {"float32": 1e-5, "float64": 1e-8}


def hidden(rows, keys, diagonal):
    """The bias that hides from each of these rows the keys past its diagonal."""
    return np.where(keys <= rows[:, None] + diagonal, 0, -np.inf)


def exact_gradients(q, k, v, g, rows, scale, bias, causal=False):
    """Those of these queries and keys, in float64.

    A key's needs every query's output and `lse`. They come from the dense method at its least eps.
    """
    q, k, v, g = (x.astype(float) for x in (q, k, v, g))
    options = {"scale": scale, "bias": bias, "causal": causal, "eps": 1e-12, "return_lse": True}
    output, lse = attention(q, k, v, method="dense", backend="cuda", **options)
    every, diagonal = np.arange(len(k)), 0 if causal else len(k)
    expected = oracle(q[rows], k, v, scale, bias + hidden(rows, every, diagonal))
    assert_within((output[rows], lse[rows]), expected, v, 1e-10)

    def pairs(i, j):
        """The probabilities, and the gradients of the scores."""
        p = np.exp(scale * q[i] @ k[j].T + bias[j] + hidden(i, j, diagonal) - lse[i, None])
        return p, p * (g[i] @ v[j].T - (g[i] * output[i]).sum(axis=1, keepdims=True))

    (_, by_query), (p, by_key) = pairs(rows, every), pairs(every, rows)
    gradients = scale * by_query @ k, scale * by_key.T @ q, p.T @ g, by_key.sum(axis=0)
    return dict(zip(["q", "k", "v", "bias"], gradients, strict=True))


def with_the_largest(rows, gradients):
    """The bound on a gradient is relative to its largest entry, so the rows must include that."""
    return np.r_[rows, [abs(x).reshape(len(x), -1).max(axis=1).argmax() for x in gradients]]


@pytest.mark.parametrize(
    ("distribution", "d", "bandwidth", "dtype"),
    [
        ("normal", 1, 0.02, "float64"),
        ("cube", 2, 0.02, "float32"),
        ("heavy tails", 2, 0.5, "float32"),
        ("normal", 3, 0.3, "float32"),
        ("clusters", 3, 0.02, "float32"),
    ],
)
@pytest.mark.parametrize("leave_one_out", [False, True])
def test_gaussians(distribution, d, bandwidth, dtype, leave_one_out, plan):
    queries, points, values = arrays(distribution, POINTS, POINTS, d, dtype)
    queries = points if leave_one_out else queries
    rows, logs = telling_rows(queries, 4), np.random.default_rng(5).normal(0, 1, POINTS)
    options = {"log_weights": logs, "leave_one_out": leave_one_out, "backend": "cuda"}
    fitted = kernel_regression(queries, points, values, bandwidth, **options)
    log_pdf = kernel_log_density(queries, points, bandwidth, **options)
    own = rows if leave_one_out else None
    expected = gaussian_oracle(queries[rows], points, values, bandwidth, logs, own)
    rounding = 2.0**-50 * abs(expected[1])
    assert_within((fitted[rows], log_pdf[rows]), expected, values, EPS[dtype], rounding)
    assert plan.queries("moments", "convolution") > POINTS


@pytest.mark.parametrize(
    ("distribution", "d", "scale", "dtype", "causal"),
    [
        ("normal", 1, 10, "float64", False),
        ("normal", 2, 1, "float32", False),
        ("sphere", 2, 1000, "float32", False),
        ("cube", 3, 3, "float32", False),
        ("cube", 2, 3, "float32", True),
    ],
)
def test_attention_gradients(distribution, d, scale, dtype, causal, plan):
    q, k, v = arrays(distribution, POINTS, POINTS, d, dtype)
    bias = np.random.default_rng(5).normal(0, 1, POINTS)
    output, pullback = attention_vjp(q, k, v, scale=scale, bias=bias, causal=causal, backend="cuda")
    plan.cells.clear()
    (g,) = cotangents_for([output])
    gradients = pullback(g)
    assert plan.queries("moments") > POINTS
    rows = with_the_largest(telling_rows(q, 4), gradients.values())
    expected = exact_gradients(q, k, v, g, rows, scale, bias, causal)
    assert_gradients({name: x[rows] for name, x in gradients.items()}, expected, 100 * EPS[dtype])


@pytest.mark.parametrize(
    ("distribution", "d", "bandwidth"), [("cube", 1, 0.01), ("normal", 2, 0.2), ("cube", 3, 0.3)]
)
def test_gaussian_gradients(distribution, d, bandwidth, plan):
    queries, points, values = arrays(distribution, POINTS, POINTS, d, np.float32)
    fitted, pullback = kernel_regression_vjp(queries, points, values, bandwidth, backend="cuda")
    (g,) = cotangents_for([fitted])
    gradients = {name: x for name, x in pullback(g).items() if name != "bandwidth"}
    assert plan.queries("moments", "convolution") > 2 * POINTS

    # A regression is attention in which each point's squared norm is its bias.
    rows, scale = with_the_largest(telling_rows(queries, 4), gradients.values()), bandwidth**-2
    bias = -scale / 2 * (points.astype(float) ** 2).sum(axis=1)
    exact = exact_gradients(queries, points, values, g, rows, scale, bias)
    exact["k"] -= scale * exact["bias"][:, None] * points[rows]
    expected = {"queries": exact["q"], "points": exact["k"], "values": exact["v"]}
    assert_gradients({name: x[rows] for name, x in gradients.items()}, expected, 1e-3)


@pytest.mark.parametrize(("d", "method"), [(1, "prefix"), (1, "auto"), (2, "auto")])
def test_a_large_batch(d, method, plan):
    """Its entries differ in scale and in mask, and groups of them share their keys."""
    batch, n = (8, 8), POINTS // 8
    q, k = (cloud("normal", x * n, d, np.float32, x).reshape(8, -1, n, d) for x in (64, 8))
    q *= np.geomspace(0.1, 30, 8, dtype=np.float32)[:, None, None]
    v, mask = np.sign(k - 0.1), np.arange(n) % 8 <= np.arange(8)[:, None, None]
    options = {"scale": 1, "mask": mask, "method": method, "return_lse": True, "backend": "cuda"}
    results = attention(q, k, v, **options)
    assert plan.queries("moments") > 16 * n
    for i, j in np.ndindex(batch):
        rows, kept = telling_rows(q[i, j], 2), mask[i, 0]
        expected = oracle(q[i, j, rows], k[i, 0, kept], v[i, 0, kept], 1)
        assert_within([x[i, j, rows] for x in results], expected, v[i, 0], 1e-5)


def test_a_batch_of_many_short_entries():
    q, k, v = np.random.default_rng(0).standard_normal((3, POINTS // 4, 40, 4), np.float32)
    results = attention(q, k, v, causal=True, return_lse=True, backend="cuda")
    bias = hidden(np.arange(40), np.arange(40), 0)
    for i in *range(0, len(q), 997), -1:
        assert_within([x[i] for x in results], oracle(q[i], k[i], v[i], 0.5, bias), v[i], 1e-5)


@pytest.mark.parametrize(("method", "d", "scale"), [("prefix", 1, -30), ("auto", 2, 3)])
@pytest.mark.parametrize("causal", ["upper_left", "lower_right"])
@pytest.mark.parametrize("quarters", [3, 5])
def test_causal_sums(method, d, scale, causal, quarters, plan):
    """Two entries share the keys, of which some are masked."""
    n, m = POINTS, POINTS * quarters // 4 + 1
    q, k, v = arrays("normal", 2 * n, m, d, np.float32)
    q, mask = q.reshape(2, n, d), np.arange(m) % 1000 > 300
    options = {"scale": scale, "mask": mask, "causal": causal, "return_lse": True}
    results = attention(q, k, v, method=method, backend="cuda", **options)
    assert plan.queries("moments") > n / 2
    rows = np.linspace(0, n - 1, 12).astype(int)
    bias = hidden(rows, np.where(mask, np.arange(m), 2 * (n + m)), (m - n) * (causal[0] == "l"))
    for entry in range(2):
        few = q[entry, rows]
        expected, rounding = oracle(few, k, v, scale, bias), score_rounding(few, k, scale)
        assert_within([x[entry, rows] for x in results], expected, v, 1e-5, rounding)
