"""The softmax gradients on hard inputs, against an oracle, at sizes where grids and trees run."""

import numpy as np
import pytest

from sfda_numba import attention_vjp, kernel_log_density_vjp, kernel_regression_vjp
from tests.softmax import gradient_oracle as oracle
from tests.softmax.cases import DISTRIBUTIONS, cloud, each_compiled

PRECISIONS = [("float32", 1e-5), ("float64", 1e-8), ("float64", 1e-12), ("float32", 1e-3)]
# The oracle takes this many distinct queries.
DISTINCT = 150


def pick(rng, *options):
    return options[rng.integers(len(options))]


def with_outliers(rng, x):
    """A few rows at any position get a fill value or move far out, or half of them move."""
    kind = pick(rng, "none", "none", "fill", "far", "half")
    rows = [pick(rng, 0, len(x) - 1, rng.integers(len(x))) for _ in range(pick(rng, 1, 3))]
    if kind == "fill":
        # On a lattice, two fill values in a score could cancel, and leave nothing but rounding.
        x[rows, : None if (x % 0.5).any() else 1] = pick(rng, 1e9, 1e20, -1e20, -9999)
    elif kind == "far":
        x[rows] *= 10 ** rng.uniform(2, 8)
    elif kind == "half":
        x[::2, 0] += pick(rng, 1e3, 1e5)
    return x


def row_sizes(rng, queries):
    """Of each row's cotangents: dense, sparse, tiny but for a few, or of any order."""
    n = len(queries)
    is_chosen = queries[:, 0].argsort().argsort() < pick(rng, 1, n // 10, n // 2)
    return pick(
        rng,
        np.ones(n),
        1.0 * is_chosen,
        np.where(is_chosen, 1, 1e-30),
        10 ** rng.uniform(-25, 0, n),
    )


class Rows:
    """Many queries that cost the oracle only `DISTINCT` rows.

    They are copies of those, with cotangents in proportion. If a query's place matters, the others
    are unrelated instead, and have cotangents of zero.
    """

    def __init__(self, rng, queries, has_places):
        n = len(queries)
        self.places = np.sort(rng.choice(n, DISTINCT, replace=False))
        self.places[[0, -1]] = 0, n - 1
        self.sources, self.factors = rng.integers(DISTINCT, size=n), 2.0 ** rng.integers(-2, 2, n)
        self.factors *= not has_places
        self.sources[self.places], self.factors[self.places] = np.arange(DISTINCT), 1
        self.distinct = queries[self.places]
        self.queries = queries if has_places else self.distinct[self.sources]
        self.totals = np.bincount(self.sources, self.factors)

    def spread(self, x):
        return (x[self.sources].T * self.factors).T

    def summed(self, x):
        return (x.T * self.totals).T

    def shared(self, x):
        return self.spread((x.T / self.totals).T)


def assert_within_bound(got, want, eps, floors):
    """Within 100 eps of the largest entry that the dtype holds, or of a floor where terms cancel."""
    for name, gradient in got.items():
        exact, floor = want[name], np.broadcast_to(floors.get(name, 0), gradient.shape)
        fits = np.maximum(abs(exact), floor) < np.finfo(gradient.dtype).max / 1e3
        largest = np.maximum(abs(exact[fits]).max(initial=1e-300), floor[fits])
        error = (abs(gradient[fits] - exact[fits]) / largest).max(initial=0)
        assert error <= 100 * eps, f"{name}: {error=}"


def attention_case(seed, size, backend):
    rng = np.random.default_rng([seed, 1])
    (dtype, eps), d = pick(rng, *PRECISIONS), pick(rng, 1, 2, 2, 3, 9)
    n, m = pick(rng, (size, size), (size, size // 2), (size // 2, size))
    scale = pick(rng, 1, -1, 1) * 10.0 ** pick(rng, rng.uniform(-1, 2), rng.uniform(2, 20), 20)
    causal, distribution = (
        pick(rng, False, False, "upper_left", "lower_right"),
        pick(rng, *DISTRIBUTIONS),
    )
    q, k = (with_outliers(rng, cloud(distribution, x, d, dtype, rng)) for x in (n, m))
    v = np.column_stack([np.sin(3 * k[:, 0]), rng.standard_normal(m)]).astype(dtype)
    bias = pick(rng, 0, 0, 3, 1e4) * rng.standard_normal(m)
    bias[rng.random(m) < pick(rng, 0, 0.3)] = pick(rng, -np.inf, -1e30)

    rows = Rows(rng, q, bool(causal))
    g = (rng.standard_normal((2, DISTINCT)) * row_sizes(rng, rows.distinct)).T.astype(dtype)
    d_lse = pick(rng, 0, 1) * rng.standard_normal(DISTINCT) * row_sizes(rng, rows.distinct)
    last_keys = rows.places + {False: m, "upper_left": 0, "lower_right": m - n}[causal]
    cotangents = rows.summed(g), rows.summed(d_lse)
    want = oracle.attention(rows.distinct, k, v, scale, bias, last_keys, *cotangents)
    want["q"] = rows.shared(want["q"])
    _, pullback = attention_vjp(
        rows.queries, k, v, scale=scale, bias=bias, causal=causal, eps=eps, return_lse=True,
        backend=backend,
    )  # fmt: skip
    got = pullback(rows.spread(g), rows.spread(d_lse))
    floor = abs(g).max() * abs(v).max() + abs(d_lse).max()
    assert_within_bound(got, want, eps, dict.fromkeys(["q", "k", "bias"], floor))


def gaussian_case(seed, size, backend):
    rng = np.random.default_rng([seed, 2])
    (dtype, eps), d = pick(rng, *PRECISIONS), pick(rng, 1, 2, 2, 3)
    is_density, leave_one_out = rng.random(2) < [0.5, 0.25]
    width, distribution = (
        10 ** pick(rng, rng.uniform(-1.5, 0), rng.uniform(-10, 0)),
        pick(rng, *DISTRIBUTIONS),
    )
    points = with_outliers(rng, cloud(distribution, size, d, dtype, rng))
    queries = pick(rng, points, with_outliers(rng, cloud(distribution, size, d, dtype, rng)))
    values = np.column_stack([np.sin(3 * points[:, 0]), rng.standard_normal(size)]).astype(dtype)
    is_light = pick(rng, points[:, 0] > np.median(points[:, 0]), rng.random(size) < 0.3)
    weights = np.where(is_light, pick(rng, 1, 0, 1e-30, 1e-300), rng.uniform(0.5, 2, size))
    widths = width * pick(rng, np.ones(d), rng.uniform(0.5, 2, d))
    kernel = pick(rng, {"bandwidth": widths}, {"covariance": np.diag(widths**2)})

    rows = Rows(rng, queries, leave_one_out)
    g = (rng.standard_normal((2, DISTINCT)) * row_sizes(rng, rows.distinct)).T.astype(dtype)
    g, d_lse = (0 * g, g[:, 0].astype(float)) if is_density else (g, np.zeros(DISTINCT))
    skipped = rows.places if leave_one_out else np.full(DISTINCT, -1)
    cotangents = rows.summed(g), rows.summed(d_lse)
    want = oracle.gaussian(
        rows.distinct, points, values, np.diag(widths**2), weights, skipped, *cotangents
    )
    want["queries"] = rows.shared(want["queries"])
    want["log_weights"] = np.where(weights, want["weights"], 0) * weights
    with np.errstate(divide="ignore"):
        options = pick(rng, {"weights": weights}, {"log_weights": np.log(weights)})
    options |= {**kernel, "leave_one_out": bool(leave_one_out), "eps": eps, "backend": backend}
    if is_density:
        got = kernel_log_density_vjp(rows.queries, points, **options)[1](rows.spread(d_lse))
    else:
        got = kernel_regression_vjp(rows.queries, points, values, **options)[1](rows.spread(g))
    floor = abs(g).max() * abs(values).max() + abs(d_lse).max()
    floors = dict.fromkeys(["queries", "points", "bandwidth"], floor / width)
    floors |= {"covariance": floor / width**2, "log_weights": floor / size}
    floors["weights"] = np.maximum(want["weights' terms"], floor / size)
    assert_within_bound(got, want, eps, floors)


@pytest.mark.parametrize("case", [attention_case, gaussian_case])
@pytest.mark.parametrize("first", range(0, 40, 10))
@each_compiled
def test_random_hard_inputs(case, first, backend, fit, by_moments, by_convolution):
    for seed in fit.some(range(first, first + 10), 2, 1):
        case(seed, fit(8000), backend)
    assert sum(by_moments + by_convolution) > fit(8000)


@pytest.mark.parametrize("case", [attention_case, gaussian_case])
@pytest.mark.parametrize("seed", range(100, 130))
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_small_random_hard_inputs(case, seed, backend):
    case(seed, 2 * DISTINCT, backend)
