"""`GaussTransform` against sums over every pair in float64."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.sparse.linalg import LinearOperator, aslinearoperator, cg
from scipy.spatial.distance import cdist

from sfda_numba import GaussTransform
from sfda_numba.softmax._planning.report import recording


def matrix(queries, points, bandwidth):
    """From differences, which are exact at any offset."""
    x, p = (np.asarray(a, float).reshape(len(a), -1) for a in (queries, points))
    gaps = np.subtract(x.T[:, :, None], p.T[:, None]) / np.reshape(bandwidth, (-1, 1, 1))
    return np.exp(-0.5 * np.einsum("aij,aij->ij", gaps, gaps))


def share_of_bound(G, queries, points, bandwidth, weights, rng):
    """The worst error on a sample of rows, with the outermost, over a lower bound on its limit."""
    sums = G @ weights
    extremes = [*queries.argmin(0), *queries.argmax(0), *abs(sums).argmax(0)]
    rows = np.r_[rng.integers(len(queries), size=60), extremes]
    places = np.r_[queries[rows], points[abs(weights).argmax(0)], points[:8]]
    entries = matrix(places, points, bandwidth)
    errors = abs(sums[rows] - entries[: len(rows)] @ weights).max(0)
    return (errors / (entries @ abs(weights)).max(0)).max() / G.eps


def hard_weights(points, bandwidth, rng):
    """Positive; cancelling; a wave as short as a grid's step; heavy-tailed; and a single one."""
    m = len(points)
    wave = np.cos(2 * np.pi * (points[:, 0] - points[0, 0]) / (0.4 * bandwidth))
    return np.c_[np.ones(m), rng.choice([-1, 1], m), wave, rng.standard_cauchy(m), np.eye(1, m)[0]]


def cloud(kind, m, d, rng):
    """In bandwidths."""
    x = rng.standard_normal((m, d))
    match kind:
        case "cube":
            return rng.random((m, d)) * 1500 ** (1 / d)
        case "heavy tails":
            return x / rng.standard_normal((m, 1))
        case "outliers":
            x[-40:] *= np.geomspace(10, 1e30, 40)[:, None]
        case "clusters":
            x += 1e5 * np.random.default_rng(0).standard_normal((3, d))[rng.integers(3, size=m)]
        case "line":
            x = x / 10 + rng.uniform(0, 200, (m, 1))
        case "sparse":
            x *= 10 * m ** (1 / d)
        case "duplicates":
            x = rng.integers(3, size=(m, d)) * 1.7
        case "offset":
            x += 1e14
    return x


KINDS = "cube", "heavy tails", "outliers", "clusters", "line", "sparse", "duplicates", "offset"


@pytest.mark.parametrize("d", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("kind", KINDS)
def test_the_bound(kind, d):
    seed = KINDS.index(kind) + d
    rng, eps = np.random.default_rng(seed), [1e-2, 1e-4, 1e-6, 1e-8, 1e-12][seed % 5]
    m, bandwidth = 12_001 if d < 4 else 4001, 10 ** rng.uniform(-3, 3)
    queries, points = (cloud(kind, size, d, rng) * bandwidth for size in (m - 998, m))
    queries[:20] += bandwidth * np.geomspace(1, 1e6, 20)[:, None]
    queries[20] = points[0]
    G = GaussTransform(queries, points, bandwidth, eps=eps)
    for operator, x, p in (G, queries, points), (G.T, points, queries):
        assert share_of_bound(operator, x, p, bandwidth, hard_weights(p, bandwidth, rng), rng) <= 1


@pytest.mark.parametrize("eps", [1e-2, 1e-4, 1e-6, 1e-9, 1e-12])
@pytest.mark.parametrize("d", [1, 2, 3, 4])
def test_single_entries_of_a_grid(d, eps):
    """With one weight, no error averages out, and the greatest sum is 1."""
    points = np.random.default_rng(d).random((30_000 if d < 4 else 20_000, d)) * 16 / 2**d
    with recording() as plan:
        G = GaussTransform(points, points, 1, eps=eps)
    assert plan.queries("convolution") == len(points)
    assert abs(G @ np.eye(len(points), 2) - matrix(points, points[:2], 1)).max() <= eps


@pytest.mark.parametrize(("n", "d"), [(50_000, 1), (3, 5)])
def test_a_million_equal_terms_round_the_same_way(n, d):
    G = GaussTransform(np.full((n, d), 0.3), np.zeros((10**6, d)), 1, eps=1e-12)
    assert abs(G @ np.full(10**6, 0.1) - 1e5 * np.exp(-0.045 * d)).max() <= 1e-12 * 1e5


def test_a_shell_of_points_at_any_distance():
    """All its terms are dropped at once, and in eight dimensions the sum is nowhere large."""
    x = np.random.default_rng(0).standard_normal((20_000, 8))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    for radius in np.arange(4, 8, 0.25):
        (total,) = GaussTransform(np.zeros((1, 8)), radius * x, 1, eps=1e-4) @ np.ones(len(x))
        greatest = matrix(x[:20] * (radius - 7 / radius), radius * x, 1).sum(1).max()
        assert abs(total - len(x) * np.exp(-(radius**2) / 2)) <= 1e-4 * greatest


@pytest.mark.parametrize("kind", ["heavy tails", "outliers", "clusters"])
def test_crowds_get_grids_and_the_operator_stays_symmetric(kind):
    rng = np.random.default_rng(0)
    points, (u, v) = cloud(kind, 40_000, 2, rng), rng.standard_normal((2, 40_000))
    with recording() as plan:
        G = GaussTransform(points.copy(), points, 1, eps=1e-3)
    assert len(plan.cells) > 1
    assert plan.queries("convolution") > 0.9 * len(points)
    size = abs(G @ u).max()
    assert abs(G @ u - G.T @ u).max() <= 1e-13 * size
    assert abs(G @ (u + 3 * v) - G @ u - 3 * (G @ v)).max() <= 1e-12 * size
    assert u @ (G @ v) == pytest.approx(v @ (G @ u), rel=1e-11)


def test_sparse_points_get_no_grid():
    points = cloud("sparse", 20_000, 3, np.random.default_rng(0))
    with recording() as plan:
        GaussTransform(points, points, 1)
    assert plan.queries("convolution") == 0 < plan.queries("pairs")


@pytest.mark.parametrize("kind", ["cube", "heavy tails"])
def test_workers_and_pickling_change_no_bit(kind):
    rng = np.random.default_rng(0)
    points, weights = cloud(kind, 150_000, 3 if kind == "cube" else 1, rng), rng.random(150_000)
    one, three = (GaussTransform(points, points, 0.7, eps=1e-6, workers=n) for n in (1, 3))
    np.testing.assert_array_equal(one @ weights, pickle.loads(pickle.dumps(three)) @ weights)


def test_conjugate_gradients():
    rng = np.random.default_rng(0)
    points, y = rng.random((1500, 2)), rng.standard_normal(1500)
    system = GaussTransform(points, points, 0.2, eps=1e-10) + aslinearoperator(np.eye(1500))
    solution, info = cg(system, y, rtol=1e-10)
    assert info == 0
    assert abs(matrix(points, points, 0.2) @ solution + solution - y).max() < 1e-7


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_covariance_and_a_bandwidth_for_each_axis(backend):
    rng = np.random.default_rng(0)
    (x, p), w = rng.standard_normal((2, 1500, 2)) + 1e6, rng.standard_normal(1500)
    for keywords in {"covariance": [[2, -1.3], [-1.3, 1]]}, {"bandwidth": [0.1, 3]}:
        covariance = keywords.get("covariance", np.diag([0.01, 9]))
        entries = np.exp(-(cdist(x, p, "mahalanobis", VI=np.linalg.inv(covariance)) ** 2) / 2)
        sums = GaussTransform(x, p, **keywords, backend=backend) @ w
        assert abs(sums - entries @ w).max() <= 1e-8 * (entries @ abs(w)).max()


@pytest.fixture
def small():
    rng = np.random.default_rng(0)
    x, p, w = rng.integers(9, size=(30, 2)), rng.integers(9, size=(20, 2)), np.arange(20) - 7
    return x, p, w, matrix(x, p, 2)


def close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-6, strict=True)


def test_it_is_a_linear_operator(small):
    x, p, w, entries = small
    G = GaussTransform(x.reshape(5, 6, 2), p, 2)
    assert isinstance(G, LinearOperator)
    assert (G.shape, G.T.shape, G.dtype) == ((30, 20), (20, 30), np.float64)
    close(G @ np.eye(20), entries)
    close(G @ w[:, None], entries @ w[:, None])
    close(G @ (w + 2j), entries @ (w + 2j))
    close(G.rmatvec(x[:, 0] * 1j), entries.T @ x[:, 0] * 1j)
    close(x.T @ G, x.T @ entries)
    close((2 * G.H @ G.T.T) @ w / 100, entries.T @ entries @ w / 50)


def test_arrays_as_users_have_them(small):
    x, p, w, entries = small
    for change in list, pd.DataFrame, lambda a: a.astype(">f8"), lambda a: np.repeat(a, 2, 0)[::2]:
        sums = GaussTransform(change(x), change(p), 2) @ change(w)
        close(sums.ravel(), entries @ w)
    close(GaussTransform(x + 2**62, p + 2**62, 2) @ w, entries @ w)
    days = (np.datetime64("2024-01-01", "ns") + a[:, 0].astype("m8[D]") for a in (x, p))
    close(GaussTransform(*days, pd.Timedelta("2D")) @ w, matrix(x[:, 0], p[:, 0], 2) @ w)


@pytest.mark.parametrize(("dates", "durations"), [("i8", "i8"), ("M8[ns]", "m8[ns]")])
def test_nanoseconds_that_round_apart(dates, durations):
    """Three years from the middle, float64 moves each of this pair by 8 ns: 1.25e-8 of a kernel."""
    points = np.r_[np.arange(5) * 10**9, 10**17 + 8]
    queries, bandwidth = points[-1:] + 810_000_016, np.array(810_000_000, durations)
    arguments = queries.astype(dates), points.astype(dates), bandwidth
    with pytest.raises(ValueError, match="Raise eps"):
        GaussTransform(*arguments)
    (total,) = GaussTransform(*arguments, eps=1e-7) @ np.ones(6)
    assert abs(total - np.exp(-0.5 * (810_000_016 / 810_000_000) ** 2)) <= 1e-7


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_it_owns_its_coordinates(small, backend):
    x, p, w = (a.astype(float) for a in (small[0][:, 0], small[1][:, 0], small[2]))
    G, expected = GaussTransform(x, p, 2, backend=backend), matrix(x, p, 2) @ w
    x[:] = p[:] = 0
    close(G @ w, expected)


def test_precision(small):
    x, p, w = (a.astype(np.float32) for a in small[:3])
    G = GaussTransform(x, p, 2)
    assert (G.dtype, G.eps) == (np.float32, 1e-5)
    assert [(G @ w.astype(code)).dtype.char for code in "efdFD"] == [*"ffdFD"]


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_extreme_scales(scale):
    p, w = np.random.default_rng(0).random((2, 3000))
    expected = matrix(p, p, 0.1) @ w
    sums = GaussTransform(p * scale, p * scale, 0.1 * scale) @ (w * scale)
    assert abs(sums / scale - expected).max() <= 1e-8 * expected.max()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("n", "m", "c"), [(0, 3, 2), (3, 0, 2), (0, 0, 1), (3, 2, 0)])
def test_empty(n, m, c, backend):
    G = GaussTransform(np.ones((n, 2)), np.ones((m, 2)), 1, backend=backend)
    close(G @ np.ones((m, c)), np.zeros((n, c)))


def test_values_that_are_not_finite():
    G = GaussTransform([0, np.nan, np.inf], [0, 100], 1)
    close(G @ [2, 3], np.array([2, np.nan, np.nan]))
    close(G.T @ [2, 0, 0], np.array([2.0, 0]))
    with pytest.raises(ValueError, match="queries isn't finite in row 2"):
        G.T @ [2, 0, 1]
    with pytest.raises(ValueError, match="weights isn't finite in row 1"):
        G @ [1, np.inf]
    with pytest.raises(ValueError, match="points isn't finite in row 1"):
        GaussTransform([0], [0, np.nan], 1)
    unchecked = GaussTransform([0], [0, 100], 1, check_values=False)
    close(unchecked @ [[2, np.nan], [3, 1]], np.array([[2, np.nan]]))
    assert np.isnan(GaussTransform([0], [0, np.nan], 1, check_values=False) @ [1, 1]).all()


def test_bad_arguments():
    G = GaussTransform([0, 1], [0, 1, 2], 1)
    with pytest.raises(ValueError, match=r"weights has shape \(2,\); expected \(3,\) or \(3, c\)"):
        G @ [1, 2]
    with pytest.raises(ValueError, match="weights has masked entries"):
        G @ np.ma.masked_equal([1, 2, 3], 2)
    with pytest.raises(ValueError, match="weights has masked entries"):
        np.ma.masked_equal([1, 2], 2) @ G
    with pytest.raises(ValueError, match=r"weights has shape \(3,\); expected \(2,\) or \(c, 2\)"):
        [1, 2, 3] @ G
    with pytest.raises(ValueError, match="no GPU kernels"):
        GaussTransform([0], [0], 1, backend="cuda")
    with pytest.raises(ValueError, match="bandwidth and covariance are both missing"):
        GaussTransform([0], [0])
    with pytest.raises(ValueError, match="eps is 1e-13"):
        GaussTransform([0], [0], 1, eps=1e-13)


def test_progress(capsys):
    GaussTransform([0, 1], [0, 1, 2], 1, progress=True) @ [1, 2, 3]
    assert "100%" in capsys.readouterr().err
