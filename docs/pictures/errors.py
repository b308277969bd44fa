"""The error that the softmax functions achieve, against the `eps` that was asked for."""

import itertools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.special import logsumexp, softmax

from sfda_numba import attention, kernel_log_density, kernel_regression

REQUESTS = {"float32": [1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 3e-7], "float64": 0.01 ** np.arange(1, 7)}
LABELS = "attention", "lse", "kernel_regression", "kernel_log_density"


def errors(n, d, scale, dtype):
    """A row of the greatest errors for each eps, against dense float64 sums for 200 queries."""
    q, k = np.random.default_rng(0).standard_normal((2, n, d)).astype(dtype)
    v = np.sign(np.cos(9 * k[:, 0]))  # its errors don't average out, and max|v| = 1
    rows = np.r_[:180, np.linalg.norm(q, axis=1).argsort()[-20:]]  # with the outermost ones
    x, y, bandwidth = q[rows].astype(float), k.astype(float), scale**-0.5
    dots, gaps = scale * x @ y.T, -scale / 2 * np.square(x[:, None] - y).sum(axis=2)
    log_pdf = logsumexp(gaps, axis=1) - np.log(n) - d / 2 * np.log(2 * np.pi / scale)
    exact = softmax(dots, axis=1) @ v, logsumexp(dots, axis=1), softmax(gaps, axis=1) @ v, log_pdf
    for eps in REQUESTS[dtype]:
        results = (
            *attention(q, k, v, scale=scale, eps=eps, return_lse=True),
            kernel_regression(q, k, v, bandwidth, eps=eps),
            kernel_log_density(q, k, bandwidth, eps=eps),
        )
        yield [abs(got[rows] - want).max() for got, want in zip(results, exact, strict=True)]


def draw(path, n=20_000, dimensions=(1, 2, 3), scales=(1, 10, 100)):
    """Write the picture, and return the greatest ratio of an error to its request."""
    figure, worst = Figure(figsize=(9, 4), layout="constrained"), 0
    for axes, (dtype, requests) in zip(figure.subplots(1, 2), REQUESTS.items(), strict=True):
        cases = itertools.product(dimensions, scales)
        achieved = np.max([list(errors(n, d, scale, dtype)) for d, scale in cases], axis=0)
        worst = max(worst, (achieved.T / requests).max())
        axes.loglog(requests, requests, "k--", label="The guarantee")
        axes.loglog(requests, achieved, ".-", label=LABELS)
        axes.set(title=dtype, xlabel="Requested eps", ylabel="Greatest error")
    figure.legend(handles=axes.lines, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=90)
    return worst


if __name__ == "__main__":
    print(f"The greatest error is {draw(Path(__file__).with_suffix('.png')):.2f} of its eps")
