"""Each program of docs/examples, at a size where a dense method can check it."""

import re

import numpy as np
import pytest
from PIL import Image
from scipy.cluster.hierarchy import fclusterdata
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from sklearn.datasets import load_sample_image
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.metrics import adjusted_rand_score

from docs.examples import bandwidth, decoding, gaussian_process, lookup, mean_shift, sinkhorn
from sfda_numba import sfda
from tests.processes import python


def test_quickstart():
    printed = python("docs/examples/quickstart.py")
    assert float(re.search(r"largest output: (\S+)", printed)[1]) < 1e-5
    with_phase, with_decay = map(float, printed.split()[-2:])
    assert with_phase == 1
    assert with_decay < 0.21


def test_bandwidth(tmp_path):
    points = bandwidth.cities()[::40]
    best, score = bandwidth.main(points, tmp_path / "picture.png")
    squares = cdist(points, points, "sqeuclidean")
    np.fill_diagonal(squares, np.inf)

    def dense(h):
        sums = logsumexp(-squares / (2 * h**2), axis=1)
        return sums.mean() - np.log(2 * np.pi * h**2 * (len(points) - 1))

    assert score == pytest.approx(dense(best), abs=1e-6)
    assert all(dense(h) < score for h in [0.99 * best, 1.01 * best, *np.geomspace(10, 3000, 9)])


def test_mean_shift(tmp_path):
    photograph = load_sample_image("china.jpg")[::16, ::16]
    labels = mean_shift.main(photograph, tmp_path / "picture.jpg").ravel()
    pixels = np.asarray(Image.fromarray(photograph).convert("YCbCr"), float).reshape(-1, 3)
    modes = pixels = pixels / mean_shift.BANDWIDTH
    for _ in range(150):
        modes = softmax(-cdist(modes, pixels, "sqeuclidean") / 2, axis=1) @ pixels
    expected = fclusterdata(modes, 0.5, "distance")
    assert len(set(expected)) > 5
    assert adjusted_rand_score(expected, labels) > 0.99


def test_sinkhorn(tmp_path):
    n, temperature = 1500, 0.003
    f, g, destinations = sinkhorn.main(n, temperature, tmp_path / "picture.jpg")
    x, y = sinkhorn.clouds(n)
    # A plan of this form is the optimal one if it has the right marginals.
    plan = np.exp((x @ y.T + f[:, None] + g) / temperature) / n**2
    assert abs(n * plan.sum(axis=1) - 1).max() < 2e-5
    assert abs(plan.sum(axis=0) - 1 / n).sum() < 1e-3
    np.testing.assert_allclose(destinations, n * plan @ y, atol=5e-5)
    costs = cdist(x, y, "sqeuclidean") / 2
    assert 0 < (plan * costs).sum() - costs[linear_sum_assignment(costs)].mean() < 2 * temperature


def test_lookup():
    tokens, last_use = lookup.main(5000), {}
    for now, token in enumerate(tokens[:-1]):
        assert tokens[now + 1] == now - last_use.get(token, now)
        last_use[token] = now
    assert tokens[:10] == [0, 0, 1, 0, 2, 0, 2, 2, 1, 6]


def test_gaussian_process():
    (x, y), queries = gaussian_process.observations(1500), np.random.default_rng(1).random((99, 2))
    kernel = RBF(gaussian_process.LENGTH_SCALE)
    peer = GaussianProcessRegressor(kernel, alpha=gaussian_process.NOISE**2, optimizer=None)
    mean = gaussian_process.posterior_mean(queries, x, y)
    np.testing.assert_allclose(mean, peer.fit(x, y).predict(queries), atol=1e-4)


def test_decoding(capsys):
    recited, state = decoding.main()
    assert capsys.readouterr().out.encode().splitlines() == decoding.TEXTS
    for text, row, carried in zip(decoding.TEXTS, recited, state, strict=True):
        whole = decoding.project(decoding.windows_of(text + row.tobytes())[None])
        _, (expected,) = sfda(*whole, None, 1, normalize=True, backend="reference")
        np.testing.assert_allclose(carried, expected, atol=1e-5)
