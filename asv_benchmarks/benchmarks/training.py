"""Forward and backward passes together, through NumPy, PyTorch and JAX, in float32."""

import copy
from functools import partial

import numpy as np

from sfda_numba import sfda, sfda_vjp

from . import delta, softmax
from .delta_peers import fla_naive
from .errors import arrays_in, error
from .frameworks import in_torch, our_call
from .measure import best_time, in_unit, peak_memory, ratio_of_times, shortened
from .models import MODELS, small_model


class Delta:
    param_names = ("(B, T, H, d)",)
    params = (
        [
            (1, 4096, 16, 128),
            (1, 1024, 4, 128),
            (8, 512, 8, 64),
            (4, 1024, 8, 256),
            (3, 777, 5, 100),
            (1, 16384, 1, 128),
            "complex",
        ],
    )

    def setup(self, shape):
        if shape == "complex":
            arrays = delta.inputs(1, 4096, 16, 64, dtype=np.complex64)
        else:
            arrays = delta.inputs(*shape)
        options = {"phase": 30 * arrays[3]} if shape == "complex" else {}

        def both():
            results, pullback = sfda_vjp(*arrays, **options)
            return results, pullback(arrays[2])

        self.forward, self.both = partial(sfda, *arrays, **options), both

    @in_unit("seconds")
    def track_time(self, _):
        return best_time(self.both, rounds=3)

    @in_unit("times the forward pass")
    def track_cost(self, _):
        return ratio_of_times(self.both, self.forward, rounds=3)

    @in_unit("%")
    def track_extra_memory(self, _):
        """Beyond the results and gradients, as a share of the inputs."""
        results, gradients = (sum(x.nbytes for x in arrays_in(part)) for part in self.both())
        return 100 * (peak_memory(self.both) - results - gradients) / gradients


class AgainstAutograd:
    """The peer is flash-linear-attention's `naive_chunk_kda`, at (1, 1024, 4, 128)."""

    @in_unit("times the peer")
    def track_speedup(self):
        from sfda_numba.torch import chunk_kda

        arrays, naive = delta.inputs(1, 1024, 4, 128), fla_naive("kda").naive_chunk_kda
        ours = in_torch(lambda *x: chunk_kda(*x)[0], arrays, arrays[2])
        peer = in_torch(lambda *x: naive(*x)[0], arrays, arrays[2])
        assert all(error(x, y) <= 1e-3 for x, y in zip(ours(), peer(), strict=True))
        return ratio_of_times(peer, ours, rounds=2)


class Attention:
    """A million queries and keys, with three value columns."""

    param_names = ("d", "distribution", "scale")
    params = ([1, 2, 3], ["normal", "sphere", "cube"], [1, 100, 10_000])

    @in_unit("times the forward pass")
    def track_cost(self, d, distribution, scale):
        arrays = softmax.inputs(distribution, 10**6, d)
        both = our_call("attention", arrays, arrays[2][::-1].copy(), scale=scale)
        return ratio_of_times(both, our_call("attention", arrays, scale=scale), rounds=1)


class Frameworks:
    """The time through a framework, with JAX under `jit`, as a multiple of the NumPy call's."""

    param_names = ("framework", "function", "passes")
    params = (
        ["torch", "jax"],
        ["sfda, T = 1024", "sfda, T = 4096", "attention"],
        ["forward", "both"],
    )

    @in_unit("times the NumPy call")
    def track_cost(self, framework, function, passes):
        name, _, length = function.partition(", T = ")
        arrays = (
            delta.inputs(1, int(length), 16, 128) if length else softmax.inputs("normal", 10**5, 2)
        )
        call = partial(our_call, name, arrays, arrays[2] if passes == "both" else None)
        return ratio_of_times(call(through=framework), call())


class Transformers:
    """A model of width 512 with 4 heads, on 1024 tokens, against its own PyTorch fallback."""

    param_names = ("model", "work")
    params = (MODELS, ["prefill", "training step"])

    @in_unit("times the fallback")
    def track_speedup(self, name, work):
        import torch

        from sfda_numba.transformers import accelerate

        model, ids = small_model(name, heads=4, d=128), torch.randint(256, (1, shortened(1024, 64)))

        def run(model):
            with torch.set_grad_enabled(work != "prefill"):
                loss = model(ids, labels=ids, use_cache=work == "prefill").loss
            if loss.requires_grad:
                loss.backward()

        fast = accelerate(copy.deepcopy(model))
        return ratio_of_times(partial(run, model), partial(run, fast), rounds=2)
