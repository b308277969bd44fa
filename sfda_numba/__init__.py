"""Delta attention and softmax attention at any temperature, on NumPy arrays, with Numba."""

from . import softmax as softmax  # first, as the backends import its budget and planning
from .delta import chunk_summary, prefix_factors, prefix_outputs, sfda, sfda_vjp, wy_factors
from .softmax import (
    GaussTransform,
    KeyIndex,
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
    "GaussTransform",
    "KeyIndex",
    "attention",
    "attention_loss_gradient",
    "attention_vjp",
    "chunk_summary",
    "kernel_log_density",
    "kernel_log_density_vjp",
    "kernel_regression",
    "kernel_regression_vjp",
    "merge_attention",
    "prefix_factors",
    "prefix_outputs",
    "sfda",
    "sfda_vjp",
    "wy_factors",
]

# Pickles then name the package, and don't depend on where the class is defined.
KeyIndex.__module__ = __name__
