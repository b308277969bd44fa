"""Point sets, an extended-precision oracle, and the guarantee as an assertion."""

import numpy as np
import pytest

DISTRIBUTIONS = ["normal", "sphere", "cube", "clusters", "heavy tails", "lattice", "near-collinear"]
METHODS = ["dense", "halfspace", "auto"]

_HOST_WAYS = [pytest.param({"method": x}, id=x) for x in METHODS]
_HOST_WAYS.append(pytest.param({"backend": "reference"}, id="reference"))
_GPU_WAYS = [
    pytest.param({"method": x, "backend": "cuda"}, id=f"cuda-{x}", marks=pytest.mark.gpu)
    for x in METHODS
]
_CUDA = pytest.param("cuda", marks=pytest.mark.gpu)

every_host_way = pytest.mark.parametrize("way", _HOST_WAYS)
every_way = pytest.mark.parametrize("way", _HOST_WAYS + _GPU_WAYS)
each_backend = pytest.mark.parametrize("backend", ["cpu", "reference", _CUDA])
each_compiled = pytest.mark.parametrize("backend", ["cpu", _CUDA])


def cloud(distribution, n, d, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n, d))
    match distribution:
        case "sphere":
            x /= np.linalg.norm(x, axis=1, keepdims=True)
        case "cube":
            x = rng.uniform(-1, 1, (n, d))
        case "clusters":
            x = 0.01 * x + np.random.default_rng(9).standard_normal((5, d))[rng.integers(5, size=n)]
        case "heavy tails":
            x = rng.standard_t(1.5, (n, d))
        case "lattice":
            x = rng.integers(-3, 4, (n, d)) / 2
        case "near-collinear":
            x = x[:, :1] * np.linspace(1, 0.5, d) + 1e-4 * x
    return x.astype(dtype)


def arrays(distribution="normal", n=300, m=400, d=2, dtype=np.float64):
    """Queries, keys, and values that don't average out: a step, a wave and small noise."""
    q, k = cloud(distribution, n, d, dtype, 1), cloud(distribution, m, d, dtype, 2)
    noise = np.random.default_rng(3).uniform(-1e-3, 1e-3, m)
    v = np.column_stack([np.where(k[:, 0] > 0.1, 1, -1), 50 * np.cos(40 * k[:, -1]), noise])
    return q, k, v.astype(dtype)


def extended(x):
    return np.asarray(x, np.longdouble)


def softmax_oracle(scores, v):
    top = scores.max(axis=1)
    weights = np.exp((scores - np.where(top > -np.inf, top, 0)[:, None]).astype(np.float64))
    total = np.maximum(extended(weights).sum(axis=1), 1)
    return extended(weights) @ extended(v) / total[:, None], top + np.log(total)


def oracle(q, k, v, scale, bias=0):
    return softmax_oracle(scale * (extended(q) @ extended(k).T) + bias, v)


def gaussian_oracle(queries, points, values, bandwidth, log_weights=0.0, own=None):
    """The regression and the log density. Query i leaves out point own[i]."""
    widths = np.broadcast_to(extended(bandwidth), points.shape[1])
    gaps = (extended(queries)[:, None] - extended(points)) / widths
    log_weights = np.broadcast_to(extended(log_weights), gaps.shape[:2]).copy()
    if own is not None:
        log_weights[np.arange(len(queries)), own] = -np.inf
    fitted, lse = softmax_oracle(log_weights - (gaps**2).sum(axis=2) / 2, values)
    total = softmax_oracle(log_weights, values)[1]
    return fitted, lse - total - np.log(widths * np.sqrt(extended(2 * np.pi))).sum()


def score_rounding(q, k, scale):
    """The documented exception for each row: float64's own rounding of the scores."""
    norms = [np.linalg.norm(x.astype(float), axis=1) for x in (q, k)]
    return 2.0**-50 * abs(scale) * norms[0] * norms[1].max()


def assert_within(results, expected, v, eps, rounding=0.0):
    (output, lse), (want, want_lse) = results, expected
    allowed = eps + rounding + np.zeros(len(want_lse))
    assert (abs(output - want) <= allowed[:, None] * abs(v.astype(float)).max(axis=0)).all()
    has_key = want_lse > -np.inf
    assert (lse[~has_key] == -np.inf).all()
    error = abs(lse[has_key] - want_lse[has_key])
    assert (error <= allowed[has_key] + 2.0**-50 * abs(want_lse[has_key])).all(), error.max()


def telling_rows(q, count=24):
    """Some random rows, and those of the least and greatest queries."""
    order = np.linalg.norm(q, axis=1).argsort()
    return np.r_[np.random.default_rng(4).integers(len(q), size=count), order[:4], order[-4:]]
