"""Gaussian-process regression on 100,000 points, by conjugate gradients."""

import numpy as np
from scipy.sparse import eye_array
from scipy.sparse.linalg import aslinearoperator, cg

from sfda_numba import GaussTransform

LENGTH_SCALE, NOISE = 0.05, 0.5


def truth(x):
    return np.sin(12 * x[:, 0] * x[:, 1]) + np.cos(15 * x[:, 1])


def observations(n):
    rng = np.random.default_rng(0)
    x = rng.random((n, 2))
    return x, truth(x) + NOISE * rng.standard_normal(n)


def posterior_mean(queries, x, y):
    """K(queries, x) (K(x, x) + noise² I)⁻¹ y."""
    K = GaussTransform(x, x, LENGTH_SCALE)
    coefficients, info = cg(K + aslinearoperator(NOISE**2 * eye_array(len(x))), y, rtol=1e-6)
    if info:
        raise RuntimeError("conjugate gradients did not converge")
    return GaussTransform(queries, x, LENGTH_SCALE) @ coefficients


if __name__ == "__main__":
    queries = np.random.default_rng(1).random((10_000, 2))
    errors = posterior_mean(queries, *observations(100_000)) - truth(queries)
    print(f"RMS error {np.sqrt(np.mean(errors**2)):.3f}, from noise of {NOISE}")
