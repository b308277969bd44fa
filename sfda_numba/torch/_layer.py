"""A token-mixing layer around `sfda`."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._core.arguments import check_choice
from ._functions import sfda
from ._passes import at_least_single
from ._rounding import rounded

# The shortest and longest memory of a head's channels at initialisation, in tokens.
_SHORTEST_MEMORY, _LONGEST_MEMORY = 4, 1000


class _Decay(nn.Linear):
    """The map to the decays. It sets its own bias, as modules may be reset in any order."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        # Where softplus is small it is the exponential, so this spreads the memories evenly in log.
        nn.init.uniform_(self.bias, -math.log(_LONGEST_MEMORY), -math.log(_SHORTEST_MEMORY))


class SFDALayer(nn.Module):
    """Delta attention with its projections and gates, to stand where self-attention would.

    Each token gives a query, a key, a value, a decay, a write strength and a phase by linear maps.
    The heads' outputs are normalised, gated and mapped back. The layer is causal.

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
        self.num_heads, self.control = num_heads, control
        parts, decays = 2 if control == "phase" else 1, d // 2 if control == "rotation" else d

        def to_heads(size: int, bias: bool) -> nn.Linear:
            return nn.Linear(hidden_size, num_heads * size, bias=bias)

        self.query, self.key = to_heads(parts * d, False), to_heads(parts * d, False)
        self.value, self.gate = to_heads(parts * dv, False), to_heads(parts * dv, True)
        self.decay, self.beta = _Decay(hidden_size, num_heads * decays), to_heads(1, True)
        self.angle = None if control == "none" else to_heads(decays, True)
        self.norm = nn.RMSNorm(parts * dv, eps=1e-5)
        self.output = nn.Linear(num_heads * parts * dv, hidden_size, bias=False)

    def forward(
        self, x: Tensor, state: Tensor | None = None, cu_seqlens: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Mix the tokens of `x`, which is (B, T, hidden_size), and return the new state too.

        `state` and `cu_seqlens` are as `initial_state` and `cu_seqlens` in `sfda`. On the GPU the
        layer never waits, so bad `cu_seqlens` give NaN and no error.
        """
        if x.ndim != 3:
            raise ValueError(f"x has shape {tuple(x.shape)}; expected (B, T, hidden_size)")

        def heads(projection: nn.Linear, may_be_half: bool = False) -> Tensor:
            y: Tensor = projection(x).unflatten(2, (self.num_heads, -1))
            return y if may_be_half else at_least_single(y)

        has_half_kernels = x.is_cuda and self.control != "phase"

        q, k, v = (heads(linear, has_half_kernels) for linear in (self.query, self.key, self.value))
        if self.control == "phase":
            q, k, v = (torch.view_as_complex(torch.unflatten(y, 3, (-1, 2))) for y in (q, k, v))
        log_decay, beta = (
            -functional.softplus(heads(self.decay)),
            heads(self.beta)[..., 0].sigmoid(),
        )
        angles: dict[str, Any] = {} if self.angle is None else {self.control: heads(self.angle)}
        mixed, state = sfda(
            q, k, v, log_decay, beta,
            **angles, normalize=True, initial_state=state, cu_seqlens=cu_seqlens,
            check_values=not x.is_cuda,
        )  # fmt: skip
        if self.control == "phase":
            mixed = torch.view_as_real(mixed).flatten(3)
        mixed = self.norm(rounded(mixed, self.norm.weight.dtype)).flatten(2)
        return self.output(mixed * self.gate(x).sigmoid()), state
