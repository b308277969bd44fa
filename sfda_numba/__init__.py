"""Delta attention and softmax attention at any temperature, on NumPy arrays, with Numba."""

from .delta import sfda, sfda_vjp
from .softmax import (
    attention,
    attention_loss_gradient,
    attention_vjp,
    kernel_log_density,
    kernel_log_density_vjp,
    kernel_regression,
    kernel_regression_vjp,
    merge_attention,
)

__all__ = [
    "attention",
    "attention_loss_gradient",
    "attention_vjp",
    "kernel_log_density",
    "kernel_log_density_vjp",
    "kernel_regression",
    "kernel_regression_vjp",
    "merge_attention",
    "sfda",
    "sfda_vjp",
]
