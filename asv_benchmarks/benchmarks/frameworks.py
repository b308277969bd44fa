"""Calls through NumPy, PyTorch and JAX. With a cotangent, a call returns its arrays' gradients."""

import importlib
from functools import partial

import sfda_numba


def in_torch(function, arrays, cotangent=None):
    import torch

    tensors = [torch.from_numpy(x).requires_grad_(cotangent is not None) for x in arrays]
    if cotangent is None:
        return partial(function, *tensors)
    cotangent = torch.from_numpy(cotangent)
    return lambda: torch.autograd.grad(function(*tensors), tensors, cotangent)


def in_jax(function, arrays, cotangent=None):
    """Under `jit`."""
    import jax

    @jax.jit
    def step(arrays, cotangent):
        return function(*arrays) if cotangent is None else jax.vjp(function, *arrays)[1](cotangent)

    operands = jax.device_put((arrays, cotangent))
    return lambda: jax.block_until_ready(step(*operands))


def our_call(name, arrays, cotangent=None, through="numpy", **keywords):
    """A call of the library's function. Of `sfda`'s results, it returns only the output."""
    if through == "numpy" and cotangent is not None:
        vjp = partial(getattr(sfda_numba, f"{name}_vjp"), *arrays, **keywords)
        return lambda: list(vjp()[1](cotangent).values())[: len(arrays)]
    module = sfda_numba if through == "numpy" else importlib.import_module(f"sfda_numba.{through}")
    function = partial(getattr(module, name), **keywords)
    output = (lambda *x: function(*x)[0]) if name == "sfda" else function
    if through == "numpy":
        return partial(output, *arrays)
    return {"torch": in_torch, "jax": in_jax}[through](output, arrays, cotangent)
