"""Delta attention and softmax attention at any temperature, on NumPy arrays, with Numba."""

from .delta import sfda
from .softmax import attention, kernel_log_density, kernel_regression, merge_attention

__all__ = ["attention", "kernel_log_density", "kernel_regression", "merge_attention", "sfda"]
