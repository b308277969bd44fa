"""`sfda`, against a plain Numba loop and, in float32, onnxruntime."""

import numpy as np

from ..delta import inputs
from ..delta_peers import onnxruntime_kda, plain_loop
from ..frameworks import our_call
from ..measure import THREADS, in_unit
from .cases import Case, speedup


def _heads_first(x):
    return np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2)


def _speedup(shape, dtype=np.float32, layout=None, through="numpy"):
    arrays = [x.astype(dtype) for x in inputs(*shape)]
    peers = [] if layout else [lambda: plain_loop(*arrays)[0]]
    if dtype == np.float32:
        onnxruntime = onnxruntime_kda(*arrays, threads=THREADS, spins=True)
        peers.append(lambda: onnxruntime()[0])
    arrays = list(map(layout, arrays)) if layout else arrays
    return speedup(our_call("sfda", arrays, through=through), *peers)


class Sfda:
    param_names = ("case (B, T, H, d, dv)",)
    params = (
        [
            Case("odd sizes", (3, 211, 7, 45, 29)),
            Case("many short sequences", (5000, 7, 2, 8)),
            Case("many sequences of three", (4096, 3, 1, 16)),
            Case("many single tokens", (3000, 1, 4, 32)),
            Case("many short and narrow", (2000, 20, 3, 2)),
            Case("wide values", (1, 700, 2, 24, 1500)),
            Case("tiny", (1, 5, 1, 4)),
            Case("small", (1, 40, 2, 32)),
            Case("one value column", (2, 3000, 4, 96, 1)),
            Case("one key column", (2, 3000, 4, 1, 96)),
            Case("scalar heads", (4, 8192, 8, 1)),
            Case("narrow heads", (4, 8192, 8, 2)),
            Case("one long narrow head", (1, 200_000, 1, 3)),
            Case("one long scalar head", (1, 200_000, 1, 1)),
            Case("two tokens", (1, 2, 8, 200)),
            Case("six tokens", (1, 6, 8, 128)),
            Case("float64, odd sizes", (3, 211, 7, 45, 29), dtype=np.float64),
            Case("float64, many short sequences", (5000, 7, 2, 8), dtype=np.float64),
            Case("float64, narrow heads", (4, 8192, 8, 2), dtype=np.float64),
            Case("float64, wide heads", (1, 3000, 2, 128), dtype=np.float64),
            Case("heads before tokens in memory", (2, 901, 6, 72), layout=_heads_first),
            Case("Fortran order", (2, 901, 6, 72), layout=np.asfortranarray),
            Case("through PyTorch, odd sizes", (3, 211, 7, 45, 29), through="torch"),
            Case("through JAX, odd sizes", (3, 211, 7, 45, 29), through="jax"),
        ],
    )

    @in_unit("times the peer")
    def track_speedup(self, case):
        return _speedup(case.shape, **case.options)
