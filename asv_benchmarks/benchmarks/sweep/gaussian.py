"""The Gaussian functions, against their formulas in PyTorch. Shapes are (n, m, d, dv)."""

import math
from functools import partial

import numpy as np
import torch

from ..frameworks import in_torch, our_call
from ..measure import in_unit, shortened
from .cases import Case, normal, padded, speedup

# A peer is timed on at most this many pairs, and scaled up.
_MOST_PAIRS = 2 * 10**7


def _bias(x, h):
    return (x * x).sum(1) * (-0.5 / h**2)


def _scores(queries, points, h):
    return torch.addmm(_bias(points, h), queries, points.T, alpha=h**-2)


def _regression(queries, points, values, h):
    return _scores(queries, points, h).softmax(1) @ values


def _fused_regression(queries, points, values, h):
    head = (x[None, None] for x in (queries, points, values, _bias(points, h)[None]))
    return torch.nn.functional.scaled_dot_product_attention(*head, scale=h**-2)[0, 0]


def _log_density(queries, points, h):
    m, d = points.shape
    normalizer = math.log(m) + d / 2 * math.log(2 * math.pi * h**2)
    return _scores(queries, points, h).logsumexp(1) + _bias(queries, h) - normalizer


def _clustered(x):
    """In 40 clusters of very different widths, which are the same at every call."""
    rng = np.random.default_rng(1)
    centres, widths = rng.uniform(0, 30, (40, x.shape[1])), rng.lognormal(-1, 1, (40, 1))
    which = rng.integers(40, size=len(x))
    return (x * widths[which] + centres[which]).astype(x.dtype)


def _forward(shape, h, change=np.asarray, through="numpy", tolerance=1e-3):
    """Regression, or the log density if the shape has no dv."""
    n, m, d, *dv = map(shortened, shape)
    queries, points, *values = normal((n, d), (m, d), *((m, x) for x in dv))
    queries, *rest = change(queries), change(points), *values
    sample = queries[: _MOST_PAIRS // m], *rest
    peers = [in_torch(partial(_regression if dv else _log_density, h=h), sample)]
    if dv:
        wide = [padded(x, max(d, *dv)) for x in sample]
        peers.append(in_torch(partial(_fused_regression, h=h), wide))
    name = "kernel_regression" if dv else "kernel_log_density"
    ours = our_call(name, [queries, *rest], through=through, bandwidth=h)
    return speedup(ours, *peers, tolerance=tolerance) * n / len(sample[0])


def _both_passes(shape, h):
    n, m, d, *dv = shape
    *arrays, cotangent = normal((n, d), (m, d), *((m, x) for x in dv), (n, *dv))
    name, peer = ("kernel_regression", _regression) if dv else ("kernel_log_density", _log_density)
    ours = our_call(name, arrays, cotangent, bandwidth=h)
    return speedup(ours, in_torch(partial(peer, h=h), arrays, cotangent))


class Forward:
    param_names = ("case (n, m, d, dv)",)
    params = (
        [
            Case("tiny", (20, 20, 1, 1), h=0.3),
            Case("small", (200, 200, 2, 1), h=0.3),
            Case("medium", (2000, 2000, 2, 1), h=0.3),
            Case("8 dimensions", (5000, 5000, 8, 2), h=1),
            Case("40 dimensions", (3000, 3000, 40, 3), h=3),
            Case("three queries", (3, 10**6, 2, 1), h=0.1),
            Case("seven points", (10**6, 7, 3, 2), h=0.5),
            Case("wide values", (4000, 4000, 2, 200), h=0.2),
            # So far from the origin, the peers' scores lose digits.
            Case("clusters", (10**5, 10**5, 3, 3), h=0.3, change=_clustered, tolerance=0.01),
            Case("through PyTorch, medium", (2000, 2000, 2, 1), h=0.3, through="torch"),
            Case("density, 5 dimensions", (5000, 5000, 5), h=0.5),
            Case("density, one query", (1, 10**5, 20), h=2),
        ],
    )

    @in_unit("times the peer")
    def track_speedup(self, case):
        return _forward(case.shape, **case.options)


class BothPasses:
    param_names = ("case (n, m, d, dv)",)
    params = (
        [
            Case("small", (200, 200, 2, 1), h=0.3),
            Case("medium", (3000, 3000, 2, 3), h=0.3),
            Case("20 dimensions", (2000, 2000, 20, 2), h=2),
            Case("density, small", (200, 200, 2), h=0.3),
            Case("density, 5 dimensions", (3000, 3000, 5), h=0.5),
        ],
    )

    @in_unit("times the peer")
    def track_speedup(self, case):
        return _both_passes(case.shape, **case.options)
