"""The forward pass that every family's delta layer shares.

Values aren't checked: NaN and overflow propagate as in the stock layers, which loss scaling needs.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional
from transformers.integrations.accelerate import force_accelerate_hooks

from ..torch import causal_conv1d, gated_rms_norm, sfda
from ..torch._decoding import Projections, Weights, try_decode
from ..torch._passes import at_least_single
from ._packing import document_bounds
from ._subclass import Accelerated


class GatedNorm(Accelerated):
    def forward(self: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
        return gated_rms_norm(
            hidden_states, gate, self.weight,
            activation=self.activation, eps=self.variance_epsilon, check_values=False,
        )  # fmt: skip


class DeltaLayer(Accelerated):
    """A family supplies `project`, and overrides what differs from Gated DeltaNet."""

    norm_name: ClassVar[str]
    output_name: ClassVar[str]
    # The stock layer has these.
    conv1d: Any
    activation: str
    layer_idx: int

    def project(self, x: Tensor) -> Projections:
        """Call the input projections as modules, so that their hooks and adapters apply."""
        raise NotImplementedError

    @property
    def largest_beta(self) -> float:
        return 1.0

    def sizes(self: Any) -> tuple[int, int, int, int]:
        """H, HV, d and dv."""
        return self.num_k_heads, self.num_v_heads, self.head_k_dim, self.head_v_dim

    def decay_parameters(self: Any) -> tuple[Tensor, Tensor] | None:
        """The log rate and the bias, unless the projected decay is a log decay already."""
        return self.A_log, self.dt_bias

    def norm_shape(self: Any, batch: int, length: int) -> tuple[int, ...]:
        """That of the arguments which the norm and its hooks see."""
        return -1, self.head_v_dim

    @force_accelerate_hooks("conv1d")
    def forward(
        self,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        cache = kwargs.get("cache_params", cache)  # its deprecated name
        bounds = document_bounds(hidden_states, cache, kwargs)
        if attention_mask is not None:
            hidden_states = (hidden_states * attention_mask[:, :, None]).to(hidden_states.dtype)
        projections = self.project(hidden_states)
        output = None
        if cache is not None and hidden_states.shape[1] == 1:
            output = self._try_decode(projections, cache)
        if output is None:
            output = self._mix(projections, cache, bounds)
        return getattr(self, self.output_name)(output)

    def _try_decode(self, projections: Projections, cache: Any) -> Tensor | None:
        """One token in one call, which passes over the norm's module and keeps no old state."""
        index, conv, norm = self.layer_idx, self.conv1d, getattr(self, self.norm_name)
        state = cache.get_recurrent_state(index)
        if state is None or cache.is_recording_past(index) or not _is_bare(norm):
            return None
        weights = Weights(
            self.sizes(), conv.weight, conv.bias, self.activation, self.decay_parameters(),
            self.largest_beta, norm.weight, norm.activation, norm.variance_epsilon,
        )  # fmt: skip
        output = try_decode(projections, weights, cache.get_conv_state(index), state)
        if output is not None:
            cache.increase_count(index, 0)
        return output

    def _mix(self, projections: Projections, cache: Any, bounds: Tensor | None) -> Any:
        """From the input projections to the output projection's argument."""
        (batch, length, _), (key_heads, heads, d, dv) = projections.qkv.shape, self.sizes()
        tokens = (batch, length) if bounds is None else (1, batch * length)
        # The cache says that it has no state until the convolution has been through it.
        state = None if cache is None else _kept(cache.get_recurrent_state(self.layer_idx))

        qkv = self._convolve(projections.qkv.reshape(*tokens, -1), cache, bounds)
        q, k, v = qkv.split([key_heads * d, key_heads * d, heads * dv], -1)
        q, k = (x.unflatten(2, (key_heads, d)) for x in (q, k))
        beta = self.largest_beta * at_least_single(projections.strength).sigmoid().reshape(
            *tokens, heads
        )
        if (parameters := self.decay_parameters()) is None:
            log_decay = projections.decay.reshape(*tokens, heads, d)
        else:
            (log_rate, bias), decay = (
                parameters,
                at_least_single(projections.decay).reshape(*tokens, heads),
            )
            log_decay = -at_least_single(log_rate).exp() * functional.softplus(decay + bias)
        operands = q, k, v.unflatten(2, (heads, dv)), log_decay, beta
        output = self._recur(operands, state, cache, bounds)

        shape, norm = self.norm_shape(batch, length), getattr(self, self.norm_name)
        output = norm(output.reshape(shape), projections.gate.reshape(shape))
        return output.reshape(batch, length, heads * dv)

    def _convolve(self, x: Tensor, cache: Any, bounds: Tensor | None) -> Tensor:
        """The cache has (B, C, width) inputs, or all of them while it is recording the past."""
        index, weight = self.layer_idx, self.conv1d.weight.squeeze(1)
        width, state = weight.shape[1], None
        if cache is not None and (past := cache.get_conv_state(index)) is not None:
            state = functional.pad(past, (width - 1 - past.shape[2], 0)).mT  # a copy, cut or padded
        output, _ = causal_conv1d(
            x, weight, self.conv1d.bias,
            activation=self.activation, initial_state=state, cu_seqlens=bounds, check_values=False,
        )  # fmt: skip
        if cache is not None:
            # It would transpose and copy all that it is given, to keep the last `width`.
            skipped = 0 if cache.is_recording_past(index) else max(x.shape[1] - width, 0)
            cache.update_conv_state(x[:, skipped:].mT, index, conv_kernel_size=width)
            cache.layers[index].cumulative_length_linear.add_(skipped)
        return output

    def _recur(
        self, operands: tuple[Tensor, ...], state: Tensor | None, cache: Any, bounds: Tensor | None
    ) -> Tensor:
        """Tokens that assisted generation may take back go one by one, so each has its state."""
        length, outputs, states = operands[0].shape[1], [], []
        singles = 0 if cache is None else cache.get_recurrent_states_to_keep(self.layer_idx)
        pieces: Any = [operands]
        if singles and length > 1:
            cuts = [*range(max(length - singles, 1), length)]
            pieces = zip(*(x.tensor_split(cuts, 1) for x in operands), strict=True)
        for q, k, v, log_decay, beta in pieces:
            output, state = sfda(
                q, k, v, log_decay, beta,
                normalize=True, initial_state=state, cu_seqlens=bounds, check_values=False,
            )  # fmt: skip
            outputs.append(output)
            states.append(state)
        if cache is not None:
            cache.update_recurrent_state(states, self.layer_idx)
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


def _kept(state: Tensor | None) -> Tensor | None:
    """The cache overwrites its state, which a backward pass would read."""
    return state.clone() if state is not None and torch.is_grad_enabled() else state


def _is_bare(norm: Any) -> bool:
    """Whether a call of the norm would run `GatedNorm.forward` and nothing else."""
    everywhere = torch.nn.modules.module
    return type(norm).forward is GatedNorm.forward and not (
        "forward" in vars(norm)
        or norm._forward_hooks
        or norm._forward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
    )
