"""The library's functions as differentiable PyTorch operators, with a layer and FLA's interface."""

from ._fla import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from ._functions import attention, kernel_log_density, kernel_regression, sfda
from ._layer import SFDALayer
from ._layer_parts import causal_conv1d, gated_rms_norm

__all__ = [
    "SFDALayer",
    "attention",
    "causal_conv1d",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "gated_rms_norm",
    "kernel_log_density",
    "kernel_regression",
    "sfda",
]
