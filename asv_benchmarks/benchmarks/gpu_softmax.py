"""`attention` on the GPU, in float32 with three value columns, on arrays that are already there.

A quadratic peer is timed on some of the pairs and scaled up. There are enough to fill the card.
"""

from functools import partial

from sfda_numba import attention, kernel_regression

from .gpu_measure import cuda_torch, gpu_times
from .measure import in_unit

# Our dense method gets more keys than PyTorch's, so that its fixed costs don't flatter the others.
_QUERIES, _OUR_KEYS, _TORCH_KEYS = 2**16, 10**6, 10**5


def setup(*_):
    """Without a GPU, skip each case before it imports anything."""
    cuda_torch()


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


def _quadratic_time(q, k, v, scale):
    """That of our dense method, or of PyTorch's if it is faster and meets the same error."""
    many, few = ((q[:_QUERIES], k[:m], v[:m]) for m in (_OUR_KEYS, _TORCH_KEYS))
    dense, fused = partial(attention, *many, scale=scale, method="dense"), sdpa(*few, scale)
    assert _error(dense(), *many, scale) <= 1e-5
    peers = {dense: _OUR_KEYS}
    if _error(fused(), *few, scale) <= 1e-5:
        peers[fused] = _TORCH_KEYS
    times = gpu_times(*peers, queued=1, rounds=0)
    pair_time = min(time / (_QUERIES * m) for time, m in zip(times, peers.values(), strict=True))
    return pair_time * len(q) * len(k)


class Million:
    param_names = ("d", "distribution", "scale")
    params = ([1, 2, 3], ["normal", "sphere", "cube"], [1, 10, 100, 1000, 10_000])
    n = 10**6

    def setup(self, d, distribution, scale):
        self.arrays = *inputs(distribution, self.n, d), scale
        ours = partial(attention, *self.arrays[:3], scale=scale)
        assert _error(ours(), *self.arrays) <= 1e-5
        (self.time,) = gpu_times(ours, queued=1, rounds=1)

    @in_unit("seconds")
    def track_time(self, *_):
        return self.time

    @in_unit("times the peer")
    def track_speedup(self, *_):
        """Against PyTorch, although its float32 scores miss our error at the larger scales."""
        q, k, v, scale = self.arrays
        peer = sdpa(q[:_QUERIES], k[:_TORCH_KEYS], v[:_TORCH_KEYS], scale)
        peer()
        (time,) = gpu_times(peer, queued=1, rounds=0)
        return time * self.n**2 / (_QUERIES * _TORCH_KEYS) / self.time

    @in_unit("times the peer")
    def track_speedup_over_dense(self, *_):
        return _quadratic_time(*self.arrays) / self.time


class TenMillion(Million):
    params = ([1, 2, 3], ["normal", "sphere", "cube"], [1, 100, 10_000])
    n = 10**7


class Dense:
    param_names = ("n", "d")
    params = ([50_000], [2, 4, 8, 64])

    def setup(self, n, d):
        arrays = *inputs("normal", n, d), d**-0.5
        self.ours, self.peer = partial(attention, *arrays[:3], method="dense"), sdpa(*arrays)
        assert max(_error(self.ours(), *arrays), _error(self.peer(), *arrays)) <= 1e-5

    @in_unit("seconds")
    def track_time(self, *_):
        return gpu_times(self.ours, queued=1)[0]

    @in_unit("times the peer")
    def track_speedup(self, *_):
        ours, peer = gpu_times(self.ours, self.peer, queued=1)
        return peer / ours


class Short(Dense):
    params = ([100, 3000], [2])


class Gaussian:
    """`kernel_regression` on a million normal points."""

    param_names = ("d", "bandwidth")
    params = ([1, 2, 3], [0.02, 0.2])
    n = 10**6

    def setup(self, d, bandwidth):
        q, k, v = inputs("normal", self.n, d)
        self.ours = partial(kernel_regression, q, k, v, bandwidth)
        scores = -0.5 * cuda_torch().cdist(q[:16].double(), k.double()).div(bandwidth).square()
        assert (self.ours()[:16] - scores.softmax(dim=1) @ v.double()).abs().max() <= 1e-5

    @in_unit("seconds")
    def track_time(self, *_):
        return gpu_times(self.ours, queued=1, rounds=1)[0]
