"""The convolution that turns spline moments into Gaussian sums, and a bound on its error."""

import functools
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..._core.problems import Array
from .splines import pieces

# Beyond this many bandwidths, the Gaussian is below 1e-31.
_FAR = 12
# Within one step on either side, the error is a polynomial of `_DEGREE`, to 1e-17. On `_SAMPLES`
# Chebyshev points, its maximum is found to within a known factor (Ehlich and Zeller).
_DEGREE, _SAMPLES = 15, 48
# An error is covered by the Gaussians at this many steps to either side.
_COVER = 2
#: The rounding of a grid's sums, relative to the greatest density.
ROUNDING = 2e-13


@functools.lru_cache(maxsize=64)
def stencil(order: int, step: float) -> tuple[Array, float]:
    """The taps for a grid of this step, in bandwidths, and the bound for one axis.

    With G the Gaussian, the kernel's error at a distance z is at most Σ cᵢ G(z − sᵢ) for some
    shifts sᵢ. The bound is Σ cᵢ, so a sum's error is at most that times the greatest density.
    """
    reach = math.ceil(_FAR / step)
    cycles = np.fft.rfftfreq(8 * reach)
    spectrum = np.exp(-0.5 * (math.tau * cycles / step) ** 2) / np.sinc(cycles) ** (2 * order)
    half = np.fft.irfft(spectrum)[:reach] * math.sqrt(math.tau) / step
    half = half[: np.flatnonzero(abs(half) > max(2 * (step / math.tau) ** order, 1e-15))[-1] + 1]
    taps = np.concatenate([half[:0:-1], half])

    # The error on each patch: a query in one step, and a key in the step `lag` before it.
    lags = np.arange(-reach - order, reach + order + 1)
    offsets = np.cos(np.pi * (np.arange(_SAMPLES) + 0.5) / _SAMPLES) / 2
    weights = np.polynomial.polynomial.polyval(offsets, pieces(order).T)
    nodes = lags[:, None, None] + np.subtract.outer(np.arange(order), np.arange(order))
    kernel = weights.T @ np.append(half, 0)[np.minimum(abs(nodes), len(half))] @ weights
    distances = step * (lags[:, None, None] + np.subtract.outer(offsets, offsets))
    errors = abs(kernel - np.exp(-0.5 * distances**2)).max(axis=(1, 2))
    errors /= math.cos(_DEGREE * math.pi / (2 * _SAMPLES)) ** 2

    heights = sliding_window_view(np.pad(errors, 2 * _COVER), 2 * _COVER + 1).max(axis=1)
    least_cover = np.exp(-0.5 * (step * (np.arange(-_COVER, _COVER + 1) + 1)) ** 2).sum()
    return taps, float(heights.sum() / least_cover) + ROUNDING


@functools.lru_cache(maxsize=256)
def step_for(order: int, bound: float) -> float | None:
    """A step whose bound is about this, as it goes with the step's power, or None if none is."""
    if bound < 10 * ROUNDING:
        return None
    usual = 0.4
    step = usual * (bound / stencil(order, usual)[1]) ** (1 / order)
    return float(min(2 ** (math.floor(16 * math.log2(step)) / 16), 0.5)) if step > 0.02 else None
