"""How each family projects a token, and what it calls its parts."""

from typing import Any

import torch
from torch import Tensor

from ..torch._decoding import Projections
from ._layer import DeltaLayer


class QwenLayer(DeltaLayer):
    norm_name, output_name = "norm", "out_proj"

    def project(self: Any, x: Tensor) -> Projections:
        qkv, gate = self.in_proj_qkv(x), self.in_proj_z(x)
        return Projections(qkv, gate, self.in_proj_b(x), self.in_proj_a(x))


class QwenNextLayer(QwenLayer):
    """Its projections are fused, and grouped by key head."""

    def project(self: Any, x: Tensor) -> Projections:
        fused = self.in_proj_qkvz(x), self.in_proj_ba(x)
        *qkv, gate, strength, decay = self.fix_query_key_value_ordering(*fused)
        return Projections(torch.cat([part.flatten(2) for part in qkv], -1), gate, strength, decay)


class OlmoLayer(DeltaLayer):
    norm_name, output_name = "o_norm", "o_proj"

    @property
    def largest_beta(self) -> float:
        return 2.0 if self.allow_neg_eigval else 1.0

    def project(self: Any, x: Tensor) -> Projections:
        qkv, strength, decay = _joined_qkv(self, x), self.b_proj(x), self.a_proj(x)
        return Projections(qkv, self.g_proj(x), strength, decay)


class KimiLayer(DeltaLayer):
    """Kimi Delta Attention. A module of its own gives a log decay for each channel."""

    norm_name, output_name = "o_norm", "o_proj"

    def sizes(self: Any) -> tuple[int, int, int, int]:
        return self.num_heads, self.num_heads, self.head_dim, self.head_dim

    def decay_parameters(self) -> None:
        return None

    def norm_shape(self: Any, batch: int, length: int) -> tuple[int, ...]:
        return batch, length, self.num_heads, self.head_dim

    def project(self: Any, x: Tensor) -> Projections:
        qkv, decay, strength = _joined_qkv(self, x), self.forget_gate(x), self.b_proj(x)
        return Projections(qkv, self.output_gate(x), strength, decay)

    def output_gate(self: Any, x: Tensor) -> Any:
        return self.g_b_proj(self.g_a_proj(x))


class BailingLayer(KimiLayer):
    def output_gate(self: Any, x: Tensor) -> Any:
        return self.g_proj(x)


def _joined_qkv(layer: Any, x: Tensor) -> Tensor:
    return torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], -1)


#: The mixin for each of transformers' delta layers.
LAYERS: dict[str, type[DeltaLayer]] = {
    "Qwen3NextGatedDeltaNet": QwenNextLayer,
    "Qwen3_5GatedDeltaNet": QwenLayer,
    "Qwen3_5MoeGatedDeltaNet": QwenLayer,
    "Qwen4TextGatedDeltaNet": QwenLayer,
    "Qwen4MoeTextGatedDeltaNet": QwenLayer,
    "Qwen4ExpTextGatedDeltaNet": QwenLayer,
    "LaraMiniGatedDeltaNet": QwenLayer,
    "OlmoHybridGatedDeltaNet": OlmoLayer,
    "KimiLinearDeltaAttention": KimiLayer,
    "Glm5NextTextLinearAttention": KimiLayer,
    "BailingHybridDeltaAttention": BailingLayer,
}
