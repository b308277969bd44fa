"""`attention` on the GPU, in float32 with three value columns, on arrays that are already there.

A quadratic peer is timed on some of the pairs and scaled up. There are enough to fill the card.
"""

import itertools
import math
from functools import partial

from sfda_numba import attention

from .gpu_measure import cuda_torch, gpu_times
from .measure import in_unit

_CASES = list(itertools.product([1, 2, 3], ["normal", "sphere", "cube"]))
_SCALES = 1, 10, 100, 1000, 10_000
# Our dense method gets more keys than PyTorch's, so that its fixed costs don't flatter the others.
_QUERIES, _OUR_KEYS, _TORCH_KEYS = 2**16, 10**6, 10**5


def inputs(distribution, n, d):
    torch = cuda_torch()
    torch.manual_seed(0)
    points = torch.randn(2, n, d, device="cuda")
    if distribution == "cube":
        points.uniform_(-1, 1)
    if distribution == "sphere":
        points = torch.nn.functional.normalize(points, dim=2)
    return *points, torch.empty(n, 3, device="cuda").uniform_(-1, 1)


def sdpa(q, k, v, scale):
    """PyTorch's fused attention, which needs equal widths of a multiple of 4, and so padding."""
    torch = cuda_torch()
    functional, width = torch.nn.functional, -(-max(q.shape[1], v.shape[1]) // 4) * 4
    padded = [functional.pad(x, (0, width - x.shape[1]))[None, None] for x in (q, k, v)]

    def run():
        fused = torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION
        with torch.nn.attention.sdpa_kernel(fused):
            return functional.scaled_dot_product_attention(*padded, scale=scale)[0, 0, :, :3]

    return run


def _error(output, q, k, v, scale):
    """In the first rows, against float64."""
    exact = (scale * q[:16].double() @ k.double().T).softmax(dim=1) @ v.double()
    return (output[:16] - exact).abs().max().item()


def _speedup(q, k, v, scale):
    """Against our dense method, or PyTorch's if that is faster and meets the same error."""
    many, few = ((q[:_QUERIES], k[:m], v[:m]) for m in (_OUR_KEYS, _TORCH_KEYS))
    ours = partial(attention, q, k, v, scale=scale)
    dense, fused = partial(attention, *many, scale=scale, method="dense"), sdpa(*few, scale)
    assert _error(ours(), q, k, v, scale) <= 1e-5
    assert _error(dense(), *many, scale) <= 1e-5
    peers = {dense: _OUR_KEYS}
    if _error(fused(), *few, scale) <= 1e-5:
        peers[fused] = _TORCH_KEYS
    our_time, *times = gpu_times(ours, *peers, queued=1, rounds=1)
    pair_time = min(time / (_QUERIES * m) for time, m in zip(times, peers.values(), strict=True))
    return pair_time * len(q) * len(k) / our_time


class Million:
    """Every case is timed in one process, since each process has to load PyTorch and CuPy."""

    timeout = 600
    n = 10**6

    def setup_cache(self):
        try:
            return {
                (d, distribution, scale): _speedup(*inputs(distribution, self.n, d), scale)
                for d, distribution in _CASES
                for scale in _SCALES
            }
        except NotImplementedError:
            return {}

    def setup(self, speedups):
        if not speedups:
            raise NotImplementedError("there is no GPU")

    @in_unit("times the peer")
    def track_geometric_mean(self, speedups):
        return math.prod(speedups.values()) ** (1 / len(speedups))

    @in_unit("times the peer")
    def track_worst(self, speedups):
        return min(speedups.values())


class TenMillion(Million):
    n = 10**7

    def setup_cache(self):  # asv tells caches apart by where this is defined
        return super().setup_cache()


class Dense:
    param_names = ("d",)
    params = ([2, 4, 8],)

    def setup(self, d):
        arrays = *inputs("normal", 50_000, d), d**-0.5
        self.ours, self.peer = partial(attention, *arrays[:3], method="dense"), sdpa(*arrays)
        assert max(_error(self.ours(), *arrays), _error(self.peer(), *arrays)) <= 1e-5

    @in_unit("times the peer")
    def track_speedup(self, _):
        ours, peer = gpu_times(self.ours, self.peer, queued=1)
        return peer / ours
