"""The gated delta rule in bfloat16, through PyTorch. Shapes are (B, T, H, HV, d).

vLLM's CPU kernels need AVX-512. They are timed if ``SFDA_VLLM`` names its library, ``_C.abi3.so``.
"""

import os
from functools import partial

from .errors import error
from .measure import in_unit, ratio_of_times, shortened

PREFILL = [(1, 256, 16, 16, 128), (1, 1024, 16, 32, 128), (1, 4096, 16, 16, 128)]
PREFILL += [(1, 2048, 8, 8, 64)]


def inputs(batch, length, key_heads, heads, d):
    import torch

    torch.manual_seed(0)
    tokens = batch, shortened(length, 128)
    q, k = torch.randn(2, *tokens, key_heads, d).bfloat16()
    v, beta = torch.randn(*tokens, heads, d).bfloat16(), torch.rand(*tokens, heads).bfloat16()
    return q, k, v, -0.1 * torch.rand(*tokens, heads), beta


def output(*arguments, **options):
    from sfda_numba.torch import sfda

    return sfda(*arguments, normalize=True, **options)[0]


def vllm():
    import torch

    if "SFDA_VLLM" not in os.environ:
        raise NotImplementedError  # asv's word for a skip
    torch.ops.load_library(os.environ["SFDA_VLLM"])
    return torch.ops._C


class AgainstFloat32:
    param_names = ("(B, T, H, HV, d)", "passes")
    params = (PREFILL, ["forward", "both"])

    @in_unit("times float32")
    def track_gain(self, shape, passes):
        import torch

        def call(tensors):
            if passes == "forward":
                return partial(output, *tensors)
            leaves = [x.detach().requires_grad_() for x in tensors]
            return lambda: torch.autograd.grad(output(*leaves), leaves, tensors[2])

        halves = inputs(*shape)
        return ratio_of_times(call([x.float() for x in halves]), call(halves))


class Prefill:
    param_names = ("(B, T, H, HV, d)",)
    params = (PREFILL,)

    def setup(self, shape):
        import torch

        kernel, tensors = vllm().chunk_gated_delta_rule_cpu, inputs(*shape)
        _, length, heads, d = tensors[2].shape
        state, slots = torch.zeros(1, heads, d, d), torch.zeros(1, dtype=torch.int32)
        rest = True, torch.tensor([0, length], dtype=torch.int32), False, True, slots, 1e-6
        self.peer = lambda: kernel(*tensors, state.zero_(), *rest)[0]
        self.ours = partial(output, *tensors)
        assert error(self.ours().float().numpy(), self.peer().float().numpy()) < 0.03

    @in_unit("times the peer")
    def track_speedup(self, shape):
        return ratio_of_times(self.peer, self.ours)


class Decoding:
    """16 heads of 128, in place. vLLM's kernel computes its gates too, so only times compare."""

    param_names = ("B",)
    params = ([1, 8, 32],)

    def setup(self, batch):
        import torch

        kernel = vllm().fused_sigmoid_gating_delta_rule_update_cpu
        tensors, states = inputs(batch, 1, 16, 16, 128), torch.zeros(2, batch, 16, 128, 128)
        rates = torch.zeros(16), torch.zeros(16).bfloat16()
        tokens, gates = (x.transpose(0, 1) for x in tensors[:3]), torch.zeros(2, batch, 16)
        bounds = torch.arange(batch + 1, dtype=torch.int32)
        rest = states[0], bounds[:-1], bounds, True, 1.0, 20.0
        self.peer = partial(kernel, *rates, *tokens, *gates.bfloat16(), *rest)
        self.ours = partial(output, *tensors, initial_state=states[1], overwrite_state=True)

    @in_unit("times the peer")
    def track_speedup(self, batch):
        return ratio_of_times(self.peer, self.ours)
