"""Forward and backward passes together, through NumPy, PyTorch and JAX, in float32."""

import tracemalloc
from functools import partial

import numpy as np

import sfda_numba
from sfda_numba import attention, attention_vjp, sfda, sfda_vjp

from . import delta, softmax
from .delta_peers import fla_naive
from .measure import best_times, in_unit, ratio_of_times
from .models import MODELS, plugged_in, small_model


def _both_passes(vjp, cotangent, *arguments, **keywords):
    return vjp(*arguments, **keywords)[1](cotangent)


class Delta:
    param_names = ("shape",)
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
            self.arrays = delta.inputs(1, 4096, 16, 64, dtype=np.complex64)
        else:
            self.arrays = delta.inputs(*shape)
        options = {"phase": 30 * self.arrays[3]} if shape == "complex" else {}
        self.forward = partial(sfda, *self.arrays, **options)
        self.both = partial(_both_passes, sfda_vjp, self.arrays[2], *self.arrays, **options)

    def time_both_passes(self, _):
        self.both()

    @in_unit("times the forward pass")
    def track_cost(self, _):
        return ratio_of_times(self.both, self.forward)

    @in_unit("times the inputs")
    def track_extra_memory(self, _):
        self.both()
        tracemalloc.start()
        results, pullback = sfda_vjp(*self.forward.args, **self.forward.keywords)
        gradients = pullback(results[0])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        inputs = sum(x.nbytes for x in gradients.values())
        return (peak - inputs - sum(x.nbytes for x in results)) / inputs


class AgainstAutograd:
    """The peer is flash-linear-attention's `naive_chunk_kda`, at (1, 1024, 4, 128)."""

    @in_unit("times the peer")
    def track_speedup(self):
        import torch

        from sfda_numba.torch import chunk_kda

        tensors = [torch.from_numpy(x).requires_grad_() for x in delta.inputs(1, 1024, 4, 128)]

        def step(function):
            return torch.autograd.grad(function(*tensors)[0], tensors, tensors[2].detach())

        peer, ours = partial(step, fla_naive("kda").naive_chunk_kda), partial(step, chunk_kda)
        for x, y in zip(ours(), peer(), strict=True):
            assert (x - y).abs().max() <= 1e-3 * y.abs().max()
        return ratio_of_times(peer, ours)


class Attention:
    """A million queries and keys, with three value columns."""

    timeout = 600
    param_names = ("d", "distribution", "scale")
    params = ([1, 2, 3], ["normal", "sphere", "cube"], [1, 100, 10_000])

    @in_unit("times the forward pass")
    def track_cost(self, d, distribution, scale):
        arrays = softmax.inputs(distribution, 10**6, d)
        both = partial(_both_passes, attention_vjp, arrays[2][::-1].copy(), *arrays, scale=scale)
        both_time, forward_time = best_times(
            both, partial(attention, *arrays, scale=scale), rounds=1
        )
        return both_time / forward_time


class Frameworks:
    """The time through a framework, with JAX under `jit`, as a multiple of the NumPy call's."""

    param_names = ("framework", "function", "passes")
    params = (["torch", "jax"], ["sfda, T = 1024", "sfda, T = 4096", "attention"], [1, 2])

    @in_unit("times the NumPy call")
    def track_cost(self, framework, function, passes):
        name, _, length = function.partition(", T = ")
        arrays = (
            delta.inputs(1, int(length), 16, 128) if length else softmax.inputs("normal", 10**5, 2)
        )
        plain = partial(getattr(sfda_numba, name), *arrays)
        if passes == 2:
            plain = partial(_both_passes, getattr(sfda_numba, f"{name}_vjp"), arrays[2], *arrays)
        through = _through_torch if framework == "torch" else _through_jax
        return ratio_of_times(through(name, arrays, passes), plain)


def _output_of(module, name):
    function = getattr(module, name)
    return (lambda *arrays: function(*arrays)[0]) if name == "sfda" else function


def _through_torch(name, arrays, passes):
    import torch

    import sfda_numba.torch

    function = _output_of(sfda_numba.torch, name)
    tensors = [torch.from_numpy(x).requires_grad_(passes == 2) for x in arrays]
    if passes == 1:
        return partial(function, *tensors)
    return lambda: torch.autograd.grad(function(*tensors), tensors, tensors[2].detach())


def _through_jax(name, arrays, passes):
    import jax

    import sfda_numba.jax

    function, arrays = _output_of(sfda_numba.jax, name), jax.device_put(arrays)
    step = jax.jit(function if passes == 1 else lambda *x: jax.vjp(function, *x)[1](x[2]))
    return lambda: jax.block_until_ready(step(*arrays))


class Transformers:
    """A model of width 512 with 4 heads, on 1024 tokens, against its own PyTorch fallback."""

    timeout = 600
    param_names = ("model", "work")
    params = (MODELS, ["prefill", "training step"])

    @in_unit("times the fallback")
    def track_speedup(self, name, work):
        import torch

        model, ids = small_model(name, heads=4, d=128), torch.randint(256, (1, 1024))

        def fallback():
            with torch.set_grad_enabled(work != "prefill"):
                loss = model(ids, labels=ids, use_cache=work == "prefill").loss
            if loss.requires_grad:
                loss.backward()

        fallback_time, our_time = best_times(fallback, plugged_in(name)(fallback), rounds=3)
        return fallback_time / our_time
