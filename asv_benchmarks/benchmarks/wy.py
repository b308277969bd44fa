"""WY factors and summaries, in float32 or with a phase in complex64."""

from functools import partial

import numpy as np

from sfda_numba import chunk_summary, sfda, wy_factors

from .delta import inputs
from .measure import best_time, in_unit, ratio_of_times


def _arguments(shape, kind):
    q, k, v, log_decay, beta = inputs(*shape, dtype=np.float32 if kind == "real" else np.complex64)
    gates = {"log_decay": log_decay, "beta": beta}
    return q, k, v, gates if kind == "real" else gates | {"phase": 30 * log_decay}


class Chunks:
    """64 chunks of 64 tokens at d = 64, against the NumPy reference, which takes all at once."""

    param_names = ("function", "kind")
    params = (["wy_factors", "chunk_summary"], ["real", "complex"])

    def setup(self, function, kind):
        _, k, v, gates = _arguments((8, 64, 8, 64), kind)
        self.ours = partial(wy_factors, k, **gates)
        if function == "chunk_summary":
            self.ours = partial(chunk_summary, k, v, **gates)

    @in_unit("seconds")
    def track_time(self, *_):
        return best_time(self.ours)

    @in_unit("times the reference")
    def track_speedup(self, *_):
        return ratio_of_times(partial(self.ours, backend="reference"), self.ours)


class LongSummary:
    param_names = ("(B, T, H, d, dv)", "kind")
    params = (
        [(1, 65536, 2, 64), (1, 4096, 16, 128), (1, 10**6, 1, 16), (1, 16384, 2, 96, 32)],
        ["real", "complex"],
    )

    @in_unit("times sfda")
    def track_cost(self, shape, kind):
        q, k, v, gates = _arguments(shape, kind)
        summary, whole = partial(chunk_summary, k, v, **gates), partial(sfda, q, k, v, **gates)
        return ratio_of_times(summary, whole, rounds=3)
