"""A token-mixing layer around `sfda`."""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .._core.arguments import check_choice
from ._functions import padded_sfda, sfda
from ._layer_parts import causal_conv1d
from ._layer_state import StateLayout
from ._masking import unpadded
from ._passes import at_least_single
from ._rounding import rounded

# The shortest and longest memory of a head's channels at initialisation, in tokens.
_SHORTEST_MEMORY, _LONGEST_MEMORY = 4, 1000
# The initial angles over those of `nn.Linear`, which scramble a key before it is recalled.
# docs/experiments/initial_angle.py compares 0, 0.1 and 1.
_ANGLE_SCALE = 0.1


class _Decay(nn.Linear):
    """The map to the decays. It sets its own bias, as modules may be reset in any order."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        # Where softplus is small it is the exponential, so this spreads the memories evenly in log.
        nn.init.uniform_(self.bias, -math.log(_LONGEST_MEMORY), -math.log(_SHORTEST_MEMORY))


class _Angle(nn.Linear):
    """The map to the angles."""

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        for parameter in self.weight, self.bias:
            parameter.mul_(_ANGLE_SCALE)


class _ShortConvolution(nn.Module):
    """A causal filter for each channel. With no bias or activation, it can be the identity."""

    def __init__(self, channels: int, width: int, **factory: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, width, **factory))
        self.reset_parameters()

    def identity(self, like: Tensor) -> Tensor:
        channels, width = self.weight.shape
        return functional.pad(like.new_ones(channels, 1), (width - 1, 0))

    def reset_parameters(self) -> None:
        # As in `nn.Conv1d`. From the identity, associative recall is learned far more slowly.
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(
        self, x: Tensor, history: Tensor | None, cu_seqlens: Tensor | None, is_padded: bool
    ) -> tuple[Tensor, Tensor]:
        if is_padded and cu_seqlens is not None:  # the padding is one more sequence
            cu_seqlens = torch.cat([cu_seqlens, cu_seqlens.new_full((1,), x.shape[1])])
            history = None if history is None else functional.pad(history, (0, 0, 0, 0, 0, 1))
        y, history = causal_conv1d(x, self.weight, initial_state=history, cu_seqlens=cu_seqlens)
        return y, history[:-1] if is_padded else history


class SFDALayer(nn.Module):
    """Delta attention with its convolution, projections and gates, to stand in for self-attention.

    A short convolution mixes each token with those just before it. Linear maps then give a query, a
    key, a value, a decay, a write strength and an angle. The heads' outputs are normalised, gated
    and mapped back. The layer is causal.

    Parameters
    ----------
    hidden_size : int
        The width of the inputs and outputs.
    num_heads : int
    head_dim, value_dim : int, optional
        ``d`` and ``dv``. The defaults are ``hidden_size // num_heads`` and ``d``.
    control : {'phase', 'rotation', 'none'}, optional
        'phase' is SFDA, with complex queries, keys, values and state. 'rotation' is its real model,
        at a quarter of the arithmetic. 'none' is Kimi Delta Attention.
    conv_size : int, optional
        The tokens that the convolution spans, or 1 for no convolution. Loading weights that have
        none makes it the identity, so they give the outputs that they did.
    max_beta : float, optional
        The bound on the write strength, at most 2. Above 1 a write can reflect the state, as with
        ``allow_neg_eigval`` in flash-linear-attention. It isn't stored with the weights.
    device, dtype : optional
        Those of the parameters.

    Examples
    --------
    Decoding carries the state from call to call.

    >>> import torch
    >>> from sfda_numba.torch import SFDALayer
    >>> layer, x = SFDALayer(64, num_heads=4), torch.randn(2, 10, 64)
    >>> _, state = layer(x[:, :9])
    >>> last, state = layer(x[:, 9:], state)
    >>> torch.allclose(last, layer(x)[0][:, 9:], atol=1e-5)
    True
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int | None = None,
        value_dim: int | None = None,
        control: Literal["phase", "rotation", "none"] = "phase",
        *,
        conv_size: int = 4,
        max_beta: float = 1.0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("control", control, ("phase", "rotation", "none"))
        d = hidden_size // num_heads if head_dim is None else head_dim
        dv = d if value_dim is None else value_dim
        if min(d, dv) < 1 or (control == "rotation" and d % 2):
            raise ValueError(
                f"head_dim is {d} and value_dim {dv}; expected both to be positive, and head_dim "
                "to be even for a rotation"
            )
        if conv_size < 1:
            raise ValueError(f"conv_size is {conv_size}; expected at least 1, which is for none")
        if not 0 < max_beta <= 2:
            raise ValueError(f"max_beta is {max_beta}; expected it in (0, 2], as more is unstable")
        self.num_heads, self.control, self.max_beta = num_heads, control, max_beta
        parts, decays = 2 if control == "phase" else 1, d // 2 if control == "rotation" else d
        factory: dict[str, Any] = {"device": device, "dtype": dtype}

        def to_heads(size: int, bias: bool, kind: type[nn.Linear] = nn.Linear) -> nn.Linear:
            return kind(hidden_size, num_heads * size, bias=bias, **factory)

        self.query, self.key = to_heads(parts * d, False), to_heads(parts * d, False)
        self.value, self.gate = to_heads(parts * dv, False), to_heads(parts * dv, True)
        self.decay, self.beta = to_heads(decays, True, _Decay), to_heads(1, True)
        self.angle = None if control == "none" else to_heads(decays, True, _Angle)
        self.norm = nn.RMSNorm(parts * dv, eps=1e-5, **factory)
        self.output = nn.Linear(num_heads * parts * dv, hidden_size, bias=False, **factory)
        self.convolution = (
            _ShortConvolution(hidden_size, conv_size, **factory) if conv_size > 1 else None
        )
        self._version = 1 if self.convolution is None else 2  # `state_dict` records it
        self._layout = StateLayout(num_heads, d, dv, parts, conv_size - 1, hidden_size)

    def forward(
        self,
        x: Tensor,
        state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Mix the tokens of `x`, and return the new state too.

        Parameters
        ----------
        x : Tensor, shape (B, T, hidden_size)
        state : Tensor, shape (N, num_heads, d + r, dv) or (N, num_heads, d, dv), optional
            The first ``d`` rows are `initial_state` in `sfda`. The other ``r`` hold the last
            ``conv_size - 1`` inputs. Whatever is left out is zero.
        cu_seqlens : Tensor of int, shape (N + 1,), optional
            As in `sfda`. On the GPU the layer never waits, so bad ones give NaN and no error.
        attention_mask : Tensor, shape (B, T), optional
            1 for a token, and 0 for padding, which may be anywhere and hold anything. The results
            are those of the sequences without it, and its own outputs are zero.

        Returns
        -------
        y : Tensor, shape (B, T, hidden_size)
        state : Tensor, shape (N, num_heads, d + r, dv)
            In single or double precision, and complex for a phase.
        """
        if x.ndim != 3:
            raise ValueError(f"x has shape {tuple(x.shape)}; expected (B, T, hidden_size)")
        if cu_seqlens is not None and not isinstance(cu_seqlens, Tensor):
            cu_seqlens = torch.tensor(cu_seqlens)
        if attention_mask is None:
            return self._mix(x, state, cu_seqlens, is_padded=False)
        packed = unpadded(x, torch.as_tensor(attention_mask), cu_seqlens)
        y, state = self._mix(packed.x, state, packed.cu_seqlens, is_padded=True)
        return packed.padded(y).view(x.shape), state

    def _mix(
        self, x: Tensor, state: Tensor | None, cu_seqlens: Tensor | None, is_padded: bool
    ) -> tuple[Tensor, Tensor]:
        """If `is_padded`, `cu_seqlens` may end before T."""
        if self.convolution is None:
            return self._attend(x, state, cu_seqlens, is_padded)
        if x.shape[2] != (size := self._layout.channels):
            raise ValueError(f"x has {x.shape[2]} channels; expected hidden_size, which is {size}")
        if state is not None and not isinstance(state, Tensor):  # as `sfda` takes it
            state = torch.as_tensor(np.array(state) if isinstance(state, list) else state)
        sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.numel() - 1
        memory, history = self._layout.split(state, sequences)
        x, history = self.convolution(x, history, cu_seqlens, is_padded)
        y, memory = self._attend(x, memory, cu_seqlens, is_padded)
        return y, self._layout.join(memory, history)

    def _attend(
        self, x: Tensor, memory: Tensor | None, cu_seqlens: Tensor | None, is_padded: bool
    ) -> tuple[Tensor, Tensor]:
        def heads(projection: nn.Linear, may_be_half: bool = False) -> Tensor:
            y: Tensor = projection(x).unflatten(2, (self.num_heads, -1))
            return y if may_be_half else at_least_single(y)

        has_half_kernels = x.is_cuda and self.control != "phase"

        q, k, v = (heads(linear, has_half_kernels) for linear in (self.query, self.key, self.value))
        if self.control == "phase":
            q, k, v = (torch.view_as_complex(torch.unflatten(y, 3, (-1, 2))) for y in (q, k, v))
        log_decay = -functional.softplus(heads(self.decay))
        beta = self.max_beta * heads(self.beta)[..., 0].sigmoid()
        angles: dict[str, Any] = {} if self.angle is None else {self.control: heads(self.angle)}
        mixed, memory = (padded_sfda if is_padded else sfda)(
            q, k, v, log_decay, beta,
            **angles, normalize=True, initial_state=memory, cu_seqlens=cu_seqlens,
            check_values=not x.is_cuda,
        )  # fmt: skip
        if self.control == "phase":
            mixed = torch.view_as_real(mixed).flatten(3)
        mixed = self.norm(rounded(mixed, self.norm.weight.dtype)).flatten(2)
        return self.output(mixed * self.gate(x).sigmoid()), memory

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any
    ) -> None:
        """Give the identity to weights that were trained with no convolution.

        Plain dicts have no version. A whole layer's weights then count as such, but a part of
        them, such as an adapter's, must leave a trained convolution alone.
        """
        if (
            self.convolution is not None
            and (key := prefix + "convolution.weight") not in state_dict
        ):
            names = {prefix + name for name, _ in self.named_parameters()} - {key}
            found, version = names & state_dict.keys(), metadata.get("version")
            if (found and version == 1) or (found == names and version is None):
                # `assign` keeps its device and dtype.
                like = state_dict.get(prefix + "norm.weight", self.convolution.weight)
                state_dict[key] = self.convolution.identity(like)
        super()._load_from_state_dict(state_dict, prefix, metadata, *others)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A layer that was pickled at version 1 stays as it was."""
        old = {"max_beta": 1.0, "convolution": None, "_version": 1}
        super().__setstate__(state if "max_beta" in state else state | old)
