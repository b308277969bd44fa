"""`sfda` on the GPU, in bfloat16, against FLA's Triton kernels. Shapes are (B, T, H, d).

With a decay for each channel the peer is FLA's KDA, and with one for each head its Gated DeltaNet.
Both sides normalise the queries and keys, as the models do.
"""

import functools
import importlib
import importlib.util
import math
from functools import partial

from .gpu_measure import cuda_torch, device_time, gpu_times, host_time, limits
from .measure import in_unit

_SHAPES = [(4, 2048, 16, 128), (1, 8192, 96, 128), (1, 8192, 16, 128), (1, 32768, 4, 64)]
_RULES = {"channel": "kda", "head": "gated_delta_rule"}
# Each side may be within FLA's tolerance of the truth.
_FORWARD, _BACKWARD = 2 * 0.005, 2 * 0.02


def setup(*_):
    """Without a GPU, skip each case before it imports anything."""
    cuda_torch()


def inputs(shape, decay):
    torch = cuda_torch()
    torch.manual_seed(0)
    q, k, v = (torch.randn(shape, device="cuda").bfloat16() for _ in range(3))
    gates = torch.randn(shape if decay == "channel" else shape[:3], device="cuda")
    log_decay = torch.nn.functional.logsigmoid(gates)  # as in FLA's own benchmarks
    return q, k, v, log_decay, torch.rand(shape[:3], device="cuda")


def rule(side, method, decay):
    """Our drop-in, or FLA's function."""
    package = "sfda_numba.torch" if side == "ours" else f"fla.ops.{_RULES[decay]}"
    function = getattr(importlib.import_module(package), f"{method}_{_RULES[decay]}")

    def call(q, k, v, g, beta, use_qk_l2norm_in_kernel=True, **keywords):
        return function(
            q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, **keywords
        )

    return call


def realified(q, k, v, log_decay, beta, phase):
    """`delta_peers.realify` on tensors, for real values."""
    torch = cuda_torch()
    unwind = torch.exp(-1j * phase.double().cumsum(dim=1)).cfloat()
    q, k = (torch.nn.functional.normalize(x.float(), dim=3) * unwind for x in (q, k))

    def steps(first, second):
        return torch.stack([first, second], dim=2).flatten(1, 2)

    q, k = (torch.cat([x.real, x.imag], dim=3).bfloat16() for x in (steps(q, q), steps(k, 1j * k)))
    log_decay = log_decay.tile(2)
    return q, k, steps(v, 0 * v), steps(log_decay, 0 * log_decay), steps(beta, beta)


class _AgainstPeer:
    """`setup` provides `call`, which makes either side's function, and the `bytes` to move."""

    param_names = ("decay", "(B, T, H, d)")
    params = (list(_RULES), _SHAPES)
    tolerance = _FORWARD

    @functools.cached_property
    def ours(self):
        return self.call("ours")

    def comparable(self, ours, theirs):
        return zip(ours, theirs, strict=True)

    @in_unit("seconds")
    def track_time(self, *_):
        return gpu_times(self.ours)[0]

    @in_unit("times the peer")
    def track_speedup(self, *_):
        if not importlib.util.find_spec("fla"):
            return math.nan
        peer = self.call("peer")
        for ours, theirs in self.comparable(self.ours(), peer()):
            assert (ours.float() - theirs.float()).norm() <= self.tolerance * theirs.float().norm()
        ours, theirs = gpu_times(self.ours, peer)
        return theirs / ours

    @in_unit("%")
    def track_share_of_bandwidth(self, *_):
        return 100 * self.bytes / limits()[0] / self.track_time()


class Forward(_AgainstPeer):
    def setup(self, decay, shape):
        arguments = inputs(shape, decay)
        self.call = lambda side: partial(
            rule(side, "chunk", decay), *arguments, output_final_state=True
        )
        self.bytes = sum(x.nbytes for x in arguments) + arguments[2].nbytes


class Training(_AgainstPeer):
    tolerance = _BACKWARD

    def setup(self, decay, shape):
        torch, arguments = cuda_torch(), [x.requires_grad_() for x in inputs(shape, decay)]
        cotangent = torch.randn_like(arguments[2])

        def both_passes(function):
            return torch.autograd.grad(function(*arguments)[0], arguments, cotangent)

        self.call = lambda side: partial(both_passes, rule(side, "chunk", decay))
        self.bytes = 3 * sum(x.nbytes for x in arguments) + 2 * cotangent.nbytes


class Complex(_AgainstPeer):
    """With a phase. The peer is given the realified problem for free, and finds the real parts."""

    params = (["channel"], [_SHAPES[0], _SHAPES[3]])

    def setup(self, decay, shape):
        from sfda_numba.torch import sfda

        arguments = inputs(shape, decay)
        phase, scale = 3 * arguments[3], shape[3] ** -0.5

        def call(side):
            if side == "ours":
                return partial(sfda, *arguments, phase=phase, normalize=True, check_values=False)
            real, peer = realified(*arguments, phase), rule(side, "chunk", decay)
            return partial(peer, *real, use_qk_l2norm_in_kernel=False, scale=scale)

        self.call, self.bytes = call, 22 * math.prod(shape)

    def comparable(self, ours, theirs):
        return [(ours[0].real, theirs[0][:, 1::2])]


class Decoding(_AgainstPeer):
    params = (list(_RULES), [(1, 1, 16, 128), (64, 1, 16, 128), (64, 1, 96, 128), (64, 1, 4, 64)])

    def setup(self, decay, shape):
        arguments, (batch, _, heads, d) = inputs(shape, decay), shape
        state = cuda_torch().randn(batch, heads, d, d, device="cuda")
        keywords = {"initial_state": state, "output_final_state": True}
        self.call = lambda side: partial(
            rule(side, "fused_recurrent", decay), *arguments, **keywords
        )
        self.bytes = 2 * state.nbytes

    @in_unit("seconds")
    def track_host_time(self, *_):
        return host_time(self.ours)

    @in_unit("seconds")
    def track_time_in_a_graph(self, *_):
        return device_time(self.ours)

    @in_unit("times the peer")
    def track_speedup_in_a_graph(self, *_):
        if not importlib.util.find_spec("fla"):
            return math.nan
        return device_time(self.call("peer")) / device_time(self.ours)
