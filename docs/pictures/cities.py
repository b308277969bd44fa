"""A map of the density of the world's cities, from GeoNames."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from docs.examples.bandwidth import cities, in_space
from sfda_numba import kernel_log_density

BANDWIDTH = 60  # km, as docs/examples/bandwidth.py chooses


def draw(path, pixels_per_degree=3):
    """Write the picture, and return the number of cities that the map adds up to."""
    step, points = 1 / pixels_per_degree, cities()
    east, north = np.meshgrid(
        np.arange(step / 2 - 180, 180, step), np.arange(step / 2 - 60, 80, step)
    )
    log_pdf = kernel_log_density(in_space(east.ravel(), north.ravel()), points, BANDWIDTH, eps=1e-3)
    per_km2 = len(points) * np.sqrt(2 * np.pi) * BANDWIDTH * np.exp(log_pdf).reshape(east.shape)

    figure = Figure(figsize=(10, 3.7), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(
        np.maximum(1e4 * per_km2, 0.01),
        colormaps["magma"].resampled(16),
        LogNorm(0.01, 100),
        origin="lower",
        extent=(-180, 180, -60, 80),
        interpolation="nearest",
    )
    axes.set_axis_off()
    axes.text(-178, -57, "Data: GeoNames", color="white", size=8)
    figure.colorbar(image, label="Cities in 10,000 km²", shrink=0.9, pad=0.01)
    figure.savefig(path)
    return (per_km2 * np.cos(np.radians(north))).sum() * (6371 * np.radians(step)) ** 2


if __name__ == "__main__":
    print(f"The map holds {draw(Path(__file__).with_suffix('.png')):,.0f} cities")
