"""Naming a case, and racing it against its peers."""

import numpy as np

from ..errors import arrays_in, error
from ..measure import best_times


class Case:
    def __init__(self, name, shape, **options):
        self.name, self.shape, self.options = name, shape, options

    def __repr__(self):
        """What asv calls the case, and so what ``-b`` matches."""
        return f"{self.name} {self.shape}"


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def padded(x, width):
    """PyTorch's fused kernel needs equal widths. It is given them for free."""
    missing = width - x.shape[-1]
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x


def speedup(ours, *peers, tolerance=1e-3):
    """The fastest peer's time over ours, if they all agree with us.

    They are compared where they overlap, as a peer may pad the columns or take only the first rows.
    """
    expected = arrays_in(ours())
    for peer in peers:
        for x, y in zip(arrays_in(peer()), expected, strict=True):
            overlap = tuple(slice(min(sizes)) for sizes in zip(x.shape, y.shape, strict=True))
            assert error(x[overlap], y[overlap]) <= tolerance
    our_time, *times = best_times(ours, *peers, rounds=3)
    return min(times) / our_time
