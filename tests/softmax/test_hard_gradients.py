"""The softmax gradients on hard inputs, against an oracle, at sizes where grids and trees run."""

import numpy as np
import pytest

from sfda_numba import attention_vjp, kernel_log_density_vjp, kernel_regression_vjp
from tests.autograd import assert_gradients
from tests.softmax import gradient_oracle as oracle
from tests.softmax.cases import DISTRIBUTIONS, cloud, each_backend, each_compiled, every_way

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
        x[rows] *= 2.0 ** rng.integers(6, 27)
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
    """Within 100 eps of the largest entry that the dtype holds, or of a floor if terms cancel."""
    for name, gradient in got.items():
        exact, floor = want[name], np.broadcast_to(floors.get(name, 0), gradient.shape)
        fits = np.maximum(abs(exact), floor) < np.finfo(gradient.dtype).max / 1e3
        largest = np.maximum(abs(exact[fits]).max(initial=1e-300), floor[fits])
        error = (abs(gradient[fits] - exact[fits]) / largest).max(initial=0)
        assert error <= 100 * eps, f"{name}: {error=}"


def attention_case(seed, size, backend):
    """Odd seeds draw few axes and a moderate scale, as the grids need."""
    rng, is_mild = np.random.default_rng([seed, 1]), seed % 2
    (dtype, eps), d = pick(rng, *PRECISIONS), pick(rng, 1, 2) if is_mild else pick(rng, 1, 2, 3, 9)
    n, m = pick(rng, (size, size), (size, size // 2), (size // 2, size))
    exponent = rng.uniform(-1, 1) if is_mild else pick(rng, rng.uniform(1, 20), 20.0)
    scale, method = pick(rng, 1, -1) * 10**exponent, "halfspace" if is_mild else "auto"
    causal = pick(rng, False, False, False, "upper_left", "lower_right")
    distribution = pick(rng, *DISTRIBUTIONS)
    q, k = (with_outliers(rng, cloud(distribution, x, d, dtype, rng)) for x in (n, m))
    v = np.column_stack([np.sin(3 * k[:, 0]), rng.standard_normal(m)]).astype(dtype)
    v = with_outliers(rng, v) if rng.random() < 0.2 else v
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
        method=method, backend=backend,
    )  # fmt: skip
    got = pullback(rows.spread(g), rows.spread(d_lse))
    floor = float(abs(g).max()) * float(abs(v).max()) + abs(d_lse).max()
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
    values = with_outliers(rng, values) if rng.random() < 0.2 else values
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
    floor = float(abs(g).max()) * float(abs(values).max()) + abs(d_lse).max()
    floors = dict.fromkeys(["queries", "points", "bandwidth"], floor / width)
    floors |= {"covariance": floor / width**2, "log_weights": floor / size}
    floors["weights"] = np.maximum(want["weights' terms"], floor / size)
    assert_within_bound(got, want, eps, floors)


@pytest.mark.parametrize("case", [attention_case, gaussian_case])
@pytest.mark.parametrize("first", [0, 20])
@each_compiled
def test_random_hard_inputs(case, first, backend, fit, plan):
    for seed in range(first, first + 20):
        case(seed, fit(8000), backend)
    assert plan.queries("moments", "convolution") > fit(8000)


@pytest.mark.parametrize("case", [attention_case, gaussian_case])
@pytest.mark.parametrize("seed", range(100, 130))
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_small_random_hard_inputs(case, seed, backend):
    case(seed, 2 * DISTINCT, backend)


def unit_kernel(queries, points, values, bandwidth, weights, g, d_log_pdf):
    """The oracle's gradients for a scalar bandwidth, with no point left out."""
    n, covariance = len(queries), bandwidth**2 * np.eye(points.shape[1])
    want = oracle.gaussian(queries, points, values, covariance, weights, [-1] * n, g, d_log_pdf)
    return want | {"bandwidth": want["bandwidth"].sum()}


@each_compiled
@pytest.mark.parametrize("light", [0, 1e-30])
@pytest.mark.parametrize("others", [0, 1e-60])
def test_rows_that_do_not_count_swamp_nothing(light, others, backend, fit, plan):
    """Queries among the light points have tiny densities, and so huge probabilities per weight."""
    p, bandwidth = np.random.default_rng(0).random((fit(20_000), 2)), 0.04
    weights, is_chosen = (
        np.where(p[:, 0] < 0.5, 1, light),
        abs(p[:, 0] - 0.5).argsort().argsort() < 60,
    )
    want = unit_kernel(p, p, p, bandwidth, weights, 0 * p, 1.0 * is_chosen)
    _, pullback = kernel_log_density_vjp(p, p, bandwidth, weights=weights, backend=backend)
    assert_within_bound(pullback(np.where(is_chosen, 1, others)), want, 1e-8, {})
    assert plan.queries("convolution") or backend == "cuda"


@each_backend
@pytest.mark.parametrize("place", [100, 1e20, 1e37, np.nan])
def test_a_weight_of_zero_far_away(place, backend):
    queries, points = [0, min(place, 100)], [0, place]
    _, pullback = kernel_log_density_vjp(queries, points, 1.0, weights=[1, 0], backend=backend)
    np.testing.assert_allclose(pullback([1, 0])["weights"], [0, -1], atol=1e-12)


@each_backend
@pytest.mark.parametrize("distance", [0, 30, 300, 2900, 3100, 1e4, 1e5, 1e9, 1e15])
def test_the_bandwidth_of_a_far_query(distance, backend):
    """The points' scores differ by 1 / bandwidth² at any distance."""
    arguments = [[distance, distance]], [[0, 0], [1, -1]], [0, 1], 1.0
    gradient = kernel_regression_vjp(*arguments, backend=backend)[1](1)["bandwidth"]
    assert gradient == pytest.approx(2 / (2 + np.e + 1 / np.e), rel=1e-6)


@each_backend
@pytest.mark.parametrize("kernel", ["bandwidth", "covariance"])
@pytest.mark.parametrize("distance", [200, 1e4, 1e20])
def test_one_far_point_at_the_least_eps(kernel, distance, backend, fit):
    p = cloud("normal", fit(2000), 2)
    p[7], covariance = distance, np.array([[1, 0.3 * (kernel == "covariance")], [0, 1]])
    covariance = np.maximum(covariance, covariance.T)
    ones, skipped = np.ones(len(p)), [-1] * len(p)
    want = oracle.gaussian(p, p, p, covariance, ones, skipped, 0 * p, ones)[kernel]
    given = {"bandwidth": np.ones(2), "covariance": covariance}[kernel]
    got = kernel_log_density_vjp(p, p, **{kernel: given}, eps=1e-12, backend=backend)[1](1)
    assert_gradients(got, {kernel: want}, 1e-10)


@every_way
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("row", [0, 77, 199])
def test_a_padding_query_has_no_effect(way, dtype, row):
    q, k, v, g = (cloud("normal", 200, 2, dtype, seed) for seed in range(4))
    g[row] = 0
    calls = [(attention_vjp, [], way, 1e20)]
    if "method" not in way or way["method"] == "auto":
        calls.append((kernel_regression_vjp, [0.5], {"backend": way.get("backend", "cpu")}, 1e9))
    for vjp, rest, options, size in calls:
        padded = q.copy()
        padded[row] *= size
        want, got = (vjp(x, k, v, *rest, **options)[1](g) for x in (q, padded))
        assert_gradients(got, want, 1e-5 if dtype == "float32" else 1e-8)


@every_way
@pytest.mark.parametrize("scale", [1e12, 1e15, 1e17, -1e20, 1e100])
@pytest.mark.parametrize("d", [1, 2, 16])
def test_each_query_picks_one_key(way, scale, d):
    q, k, v = (cloud("normal", 50, x, seed=seed) for seed, x in enumerate([d, d, 1]))
    gradients = attention_vjp(q, k, v, scale=scale, **way)[1](1)
    counts = np.bincount((scale * q @ k.T).argmax(axis=1), minlength=50)
    np.testing.assert_array_equal(gradients["v"][:, 0], counts)
    assert not gradients["q"].any()
    assert not gradients["k"].any()


@each_backend
@pytest.mark.parametrize("size", [1234.5678, 10**2.3, 10**5.1])
def test_keys_that_tie_to_within_rounding(size, backend):
    """The query's last bit picks the winner, which is why the random cases have no such ties.

    Either key may win, but the weights sum to 1, and a few more bits settle it.
    """
    keys = [[1.5, -1], [1, 0.5]]
    q = size * np.array([[1.5 + 2.0**-49 * step, 0.5] for step in (-1, 0, 1)])
    d_v = attention_vjp(q, keys, np.zeros((2, 3)), scale=1e20, backend=backend)[1](np.eye(3))["v"]
    np.testing.assert_array_equal(d_v[:, [0, 2]], [[0, 1], [1, 0]])
    assert d_v[:, 1].sum() == 1


@pytest.mark.parametrize("name", ["attention", "causal", "regression", "leave_one_out"])
@each_compiled
def test_cells_with_origins_of_their_own(name, backend, plan):
    """Two crowds too far apart for one origin, and every row with a cotangent."""
    n = 1600
    q, k, v, g = (cloud("normal", n, 2, seed=seed) for seed in range(4))
    sides, rows = np.where(np.arange(n) % 2, 1, -1), np.arange(n)
    if name in ("attention", "causal"):
        q[:, 0], k[:, 0] = sides, 2.0**60 * sides
        last_keys = rows if name == "causal" else rows + n
        want = oracle.attention(q, k, v, 1, np.zeros(n), last_keys, g, np.zeros(n))
        got = attention_vjp(q, k, v, scale=1, causal=name == "causal", backend=backend)[1](g)
    else:
        q[:, 0], k[:, 0] = q[:, 0] + 1e7 * sides, k[:, 0] + 1e7 * sides
        skips = name == "leave_one_out"
        want = oracle.gaussian(
            q, k, v, np.eye(2), rows + 1, rows if skips else -1 - rows, g, 0 * rows
        )
        options = {"weights": rows + 1.0, "leave_one_out": skips, "backend": backend}
        got = kernel_regression_vjp(q, k, v, np.ones(2), **options)[1](g)
    assert_within_bound(got, want, 1e-8, {})
    assert [cell.kind for cell in plan.cells].count("recentred") == 2


@each_backend
def test_a_covariance_far_narrower_than_the_points_are_apart(backend):
    p, v, g = (cloud("cube", 900, 3, seed=seed) for seed in range(3))
    p[1::3], p[2::3] = p[::3] + 1e-4 * v[::3], p[::3] + 1e-4 * g[::3]
    covariance = 1e-8 * (np.eye(3) + 0.4)
    want = oracle.gaussian(p, p, v, covariance, np.ones(900), np.arange(900), g, np.zeros(900))
    _, pullback = kernel_regression_vjp(
        p, p, v, covariance=covariance, leave_one_out=True, backend=backend
    )
    assert_within_bound(pullback(g), want, 1e-10, {})


@every_way
def test_one_hard_entry_in_a_batch(way):
    q, k, v, g = (cloud("normal", 120, 2, seed=seed).reshape(3, 40, 2) for seed in range(4))
    q[1, ::2] *= 1e18
    got = attention_vjp(q, k, v, scale=1, causal=True, **way)[1](g)
    for entry, zeros in enumerate(np.zeros((3, 40))):
        want = oracle.attention(q[entry], k[entry], v[entry], 1, zeros, range(40), g[entry], zeros)
        assert_within_bound({name: x[entry] for name, x in got.items()}, want, 1e-10, {})


def test_hard_rows_do_not_depend_on_the_workers():
    p = cloud("heavy tails", 20_000, 2)
    one, three = (
        kernel_log_density_vjp(p, p, 1e-3, leave_one_out=True, workers=w)[1](1) for w in (1, 3)
    )
    for name in one:
        np.testing.assert_array_equal(one[name], three[name])
