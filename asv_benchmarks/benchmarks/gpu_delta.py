"""`sfda` on the GPU, in bfloat16, against FLA's Triton kernels. Shapes are (B, T, H, d)."""

import math
from functools import partial

from .delta_peers import realify
from .gpu_measure import cuda_torch, gpu_times, limits
from .measure import in_unit

_SHAPES = [(4, 2048, 16, 128), (1, 8192, 96, 128), (1, 32768, 4, 64)]
# Each side may be within FLA's tolerance of the truth.
_FORWARD, _BACKWARD = 2 * 0.005, 2 * 0.02


def setup(*_):
    """Without a GPU, skip each case before it imports anything."""
    cuda_torch()


def inputs(shape):
    torch = cuda_torch()
    torch.manual_seed(0)
    q, k, v = (torch.randn(shape, device="cuda") for _ in range(3))
    log_decay = -0.1 * torch.rand(shape, device="cuda")
    beta = torch.rand(shape[:3], device="cuda")
    k = torch.nn.functional.normalize(k, dim=3)
    return q.bfloat16(), k.bfloat16(), v.bfloat16(), log_decay, beta


def _peer(name):
    from fla.ops import kda

    return getattr(kda, name)


def _check(ours, theirs, tolerance):
    assert (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm()


class _AgainstPeer:
    """`setup` provides the calls `ours` and `peer`, the `bytes` to move and the state's `flop`."""

    param_names = ("shape",)
    params = (_SHAPES,)

    @in_unit("seconds")
    def track_time(self, _):
        return gpu_times(self.ours)[0]

    @in_unit("times the peer")
    def track_speedup(self, _):
        ours, peer = gpu_times(self.ours, self.peer)
        return peer / ours

    @in_unit("%")
    def track_share_of_bandwidth(self, shape):
        return 100 * self.bytes / limits()[0] / self.track_time(shape)

    @in_unit("%")
    def track_share_of_peak(self, shape):
        return 100 * self.flop / limits()[1] / self.track_time(shape)


class Forward(_AgainstPeer):
    def setup(self, shape):
        from sfda_numba.torch import chunk_kda

        arguments = inputs(shape)
        self.ours, self.peer = (partial(f, *arguments) for f in (chunk_kda, _peer("chunk_kda")))
        self.bytes, self.flop = 12 * math.prod(shape), 6 * math.prod(shape) * shape[3]
        _check(self.ours()[0], self.peer()[0], _FORWARD)


class Training(_AgainstPeer):
    def setup(self, shape):
        from sfda_numba.torch import chunk_kda

        torch, arguments = cuda_torch(), [x.requires_grad_() for x in inputs(shape)]
        cotangent = torch.randn_like(arguments[2])

        def both_passes(function):
            return torch.autograd.grad(function(*arguments)[0], arguments, cotangent)

        self.ours, self.peer = (partial(both_passes, f) for f in (chunk_kda, _peer("chunk_kda")))
        self.bytes, self.flop = 34 * math.prod(shape), 18 * math.prod(shape) * shape[3]
        for pair in zip(self.ours(), self.peer(), strict=True):
            _check(*pair, _BACKWARD)


class Complex(_AgainstPeer):
    """With a phase. The peer is given the realified problem for free, and finds the real parts."""

    def setup(self, shape):
        from sfda_numba.torch import sfda

        arguments = inputs(shape)
        phase, scale = 30 * arguments[3], shape[3] ** -0.5
        self.ours = partial(sfda, *arguments, phase=phase, check_values=False)
        q, k, v, log_decay, beta, phase = (x.float().cpu().numpy() for x in (*arguments, phase))
        real = realify(q, k, v.astype("F"), log_decay, beta, phase)
        like = zip(real, arguments, strict=True)
        real = [cuda_torch().as_tensor(x).to(model).contiguous() for x, model in like]
        self.peer = partial(_peer("chunk_kda"), *real, scale=scale)
        self.bytes, self.flop = 22 * math.prod(shape), 24 * math.prod(shape) * shape[3]
        _check(self.ours()[0].real, self.peer()[0][:, 1::2], _FORWARD)


class Decoding(_AgainstPeer):
    params = ([(64, 1, 16, 128), (64, 1, 96, 128), (64, 1, 4, 64)],)

    def setup(self, shape):
        from sfda_numba.torch import fused_recurrent_kda

        arguments, (batch, _, heads, d) = inputs(shape), shape
        state = cuda_torch().randn(batch, heads, d, d, device="cuda")
        self.ours, self.peer = (
            partial(f, *arguments, initial_state=state, output_final_state=True)
            for f in (fused_recurrent_kda, _peer("fused_recurrent_kda"))
        )
        self.bytes, self.flop = 2 * state.nbytes, 6 * state.numel()
        for pair in zip(self.ours(), self.peer(), strict=True):
            _check(*pair, _FORWARD)
