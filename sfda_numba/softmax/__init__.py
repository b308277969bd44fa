"""Softmax attention and Gaussian kernels, which are one kind of sum with different scores.

A public function parses its arguments into `_inputs`. `_forward` and `_backward` then serve every
score: they run `_validation`, and give a backend a `_problem`, which `_driver` solves.
"""

from ._attention import attention
from ._attention_vjp import attention_vjp
from ._gauss_transform import GaussTransform
from ._gaussian import kernel_log_density, kernel_regression
from ._gaussian_vjp import kernel_log_density_vjp, kernel_regression_vjp
from ._index import KeyIndex
from ._loss import attention_loss_gradient
from ._merge_attention import merge_attention

__all__ = [
    "GaussTransform",
    "KeyIndex",
    "attention",
    "attention_loss_gradient",
    "attention_vjp",
    "kernel_log_density",
    "kernel_log_density_vjp",
    "kernel_regression",
    "kernel_regression_vjp",
    "merge_attention",
]
