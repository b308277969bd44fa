"""Softmax attention and Gaussian kernels: the public functions, and their checks."""

from ._attention import attention, merge_attention
from ._gaussian import kernel_log_density, kernel_regression

__all__ = ["attention", "kernel_log_density", "kernel_regression", "merge_attention"]
