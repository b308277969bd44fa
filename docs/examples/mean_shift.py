"""Segment a photograph: each pixel's colour climbs to a mode of the density of all the colours."""

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import fclusterdata
from sklearn.datasets import load_sample_image

from sfda_numba import kernel_regression

BANDWIDTH = np.float32([8, 2.5, 2.5])  # brightness counts for less than the two axes of hue


def climb(colours, counts, most_steps=1000):
    """The modes, and which each colour reaches by moving to the mean of those around it."""
    places, place_of = colours, np.arange(len(colours))
    for _ in range(most_steps):
        means = kernel_regression(places, colours, colours, BANDWIDTH, weights=counts)
        if abs((means - places) / BANDWIDTH).max() < 1e-3:
            break
        # Paths that have met go on as one.
        cells = np.rint(20 * means / BANDWIDTH)
        _, kept, merged = np.unique(cells, axis=0, return_index=True, return_inverse=True)
        places, place_of = means[kept], merged[place_of]
    return places, place_of


def main(photograph, picture="mean_shift.jpg"):
    pixels = np.asarray(Image.fromarray(photograph).convert("YCbCr"), np.float32).reshape(-1, 3)
    colours, colour_of, counts = np.unique(pixels, axis=0, return_inverse=True, return_counts=True)
    modes, mode_of = climb(colours, counts)
    labels = fclusterdata(modes / BANDWIDTH, 0.5, "distance")[mode_of][colour_of] - 1
    print(f"{len(pixels):,} pixels of {len(colours):,} colours: {labels.max() + 1} segments")

    labels, painted = labels.reshape(photograph.shape[:2]), photograph.copy()
    for label in range(labels.max() + 1):
        painted[labels == label] = photograph[labels == label].mean(axis=0)
    Image.fromarray(np.hstack([photograph, painted])).save(picture)
    return labels


if __name__ == "__main__":
    main(load_sample_image("china.jpg"))
