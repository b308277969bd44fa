"""One token through the middle of a delta layer, in one call that updates both states in place."""

from collections.abc import Hashable
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from .._cpu.layer import decoding
from .._cpu.layer.elementwise import CODES
from ._operators import is_unobserved, profiled
from ._passes import to_array, to_tensor
from ._replay import replayed
from ._threads import default_workers

_ABSENT = np.empty((1, 0), np.float32)
# The dtype of the recurrent state, for each that the inputs may have.
_STATE_TYPES = dict.fromkeys([torch.bfloat16, torch.float16, torch.float32], torch.float32)
_STATE_TYPES[torch.float64] = torch.float64


class Projections(NamedTuple):
    """What a layer's input projections give. Each is (B, T, ...)."""

    #: The queries, keys and values, before the convolution.
    qkv: Tensor
    #: The norm's.
    gate: Tensor
    #: The logits of beta.
    strength: Tensor
    decay: Tensor


class Weights(NamedTuple):
    """All of a layer that lies between its projections."""

    #: H, HV, d and dv.
    sizes: tuple[int, int, int, int]
    conv_weight: Tensor  # (C, 1, width)
    conv_bias: Tensor | None
    conv_activation: str | None
    #: With these, a head's log decay is ``-exp(log_rate) * softplus(decay + bias)``. Without them,
    #: the projections have the log decay of each channel.
    decay: tuple[Tensor, Tensor] | None
    largest_beta: float
    norm_weight: Tensor
    norm_activation: str | None
    eps: float

    def tensors(self) -> list[Tensor]:
        given = self.conv_weight, self.conv_bias, *(self.decay or ()), self.norm_weight
        return [x for x in given if x is not None]

    def options(self) -> Hashable:
        """All that the `tensors` don't tell."""
        activations = self.conv_activation, self.norm_activation
        absent = self.conv_bias is None, self.decay is None
        return self.sizes, activations, absent, self.largest_beta, self.eps


def try_decode(
    projections: Projections, weights: Weights, conv_state: Tensor, state: Tensor
) -> Tensor | None:
    """The norm's output, (B, 1, HV · dv), or None if the step needs the separate operators.

    That is so unless it runs eagerly on the CPU with no gradients, and the states are contiguous
    and of the expected sizes: (B, C, width) and (B, HV, d, dv).
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return None
    arguments = projections, weights, conv_state, state
    tensors = *projections, *weights.tensors(), conv_state, state
    results = replayed(weights.options(), tensors, lambda: _checked(*arguments))
    return None if results is None else cast(Tensor, results[0])


def _checked(
    projections: Projections, weights: Weights, conv_state: Tensor, state: Tensor
) -> tuple[Tensor, Tensor, Tensor] | None:
    qkv, conv_weight = projections.qkv, weights.conv_weight
    key_heads, heads, d, dv = weights.sizes
    batch, channels = qkv.shape[0], 2 * key_heads * d + heads * dv
    if (
        not is_unobserved((*projections, *weights.tensors(), conv_state, state))
        or not (qkv.is_cpu and state.is_contiguous() and conv_state.is_contiguous())
        or state.dtype is not _STATE_TYPES.get(qkv.dtype)
        or conv_state.dtype is not qkv.dtype
        or state.shape != (batch, heads, d, dv)
        or conv_state.shape != (batch, channels, conv_weight.shape[2])
        or (qkv.shape[2], projections.gate.numel()) != (channels, batch * heads * dv)
        or not batch
    ):
        return None
    return profiled("decode", _decode, projections, weights, conv_state, state), conv_state, state


def _decode(
    projections: Projections, weights: Weights, conv_state: Tensor, state: Tensor
) -> Tensor:
    batch, (log_rate, decay_bias) = state.shape[0], weights.decay or (None, None)
    operands = decoding.Operands(
        qkv=_as_rows(projections.qkv, batch),
        gate=_as_rows(projections.gate, batch),
        strength=_as_rows(projections.strength, batch),
        decay=_as_rows(projections.decay, batch),
        log_rate=_as_rows(log_rate),
        decay_bias=_as_rows(decay_bias),
        conv_weight=_as_rows(weights.conv_weight),
        conv_bias=_as_rows(weights.conv_bias),
        norm_weight=_as_rows(weights.norm_weight),
        conv_state=_as_rows(conv_state, batch),
    )
    codes = CODES[weights.conv_activation], CODES[weights.norm_activation]
    options = decoding.Options(*codes, weights.eps, weights.largest_beta)
    output = decoding.decode(operands, to_array(state), options, default_workers())
    torch.autograd.graph.increment_version((conv_state, state))
    return to_tensor(output[:, None])


def _as_rows(x: Tensor | None, rows: int = 1) -> Any:
    return _ABSENT if x is None else to_array(x).reshape(rows, -1)
