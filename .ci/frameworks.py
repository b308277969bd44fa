"""Each adapter's gradients against NumPy's, eagerly and transformed. No kernel is compiled."""

from functools import partial

import jax
import numpy as np
import torch

import sfda_numba
import sfda_numba.jax
import sfda_numba.torch

jax.config.update("jax_enable_x64", True)
x, k, v = np.random.default_rng(0).standard_normal((3, 6, 2))
OTHERS = {
    "sfda": (k, v, None, 0.5),
    "attention": (k, v),
    "kernel_regression": (k, v, 0.7),
    "kernel_log_density": (k, 0.7),
}


def total(adapter, name, others, first):
    results = getattr(adapter, name)(first, *others, backend="reference")
    return (results[0] if name == "sfda" else results).sum()


def torch_gradient(function):
    tensor = torch.tensor(x, requires_grad=True)
    return torch.autograd.grad(function(tensor), tensor)[0]


for name, others in OTHERS.items():
    _, pullback = getattr(sfda_numba, f"{name}_vjp")(x, *others, backend="reference")
    expected = pullback(1.0)["queries" if name.startswith("kernel") else "q"]
    tensors = [torch.tensor(y) if isinstance(y, np.ndarray) else y for y in others]
    in_torch = partial(total, sfda_numba.torch, name, tensors)
    in_jax = jax.grad(partial(total, sfda_numba.jax, name, others))
    for found in (
        torch_gradient(in_torch),
        torch_gradient(torch.compile(in_torch, fullgraph=True, backend="aot_eager")),
        torch.vmap(torch.func.grad(in_torch))(torch.tensor(x[None]))[0],
        in_jax(x),
        jax.jit(jax.vmap(in_jax))(x[None])[0],
    ):
        np.testing.assert_allclose(
            np.asarray(found), expected, rtol=1e-12, atol=1e-12, err_msg=name
        )
