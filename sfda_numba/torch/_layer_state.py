"""A layer's two states in one plain tensor, so that it can be indexed, moved and saved as one."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ._passes import at_least_single


@dataclass(frozen=True)
class StateLayout:
    """Each head has the `d` rows of its memory, and then a share of the convolution's history.

    The memory is (N, heads, d, dv), with `parts` real numbers in an entry. The history is
    (N, tokens, channels), and is padded with zeros to fill its rows.
    """

    heads: int
    d: int
    dv: int
    parts: int
    tokens: int
    channels: int

    @property
    def rows(self) -> int:
        return -(-self.tokens * self.channels // (self.heads * self.dv * self.parts))

    def split(self, state: Tensor | None, sequences: int) -> tuple[Tensor | None, Tensor | None]:
        """The memory and the history, or None for one that isn't given."""
        if state is None:
            return None, None
        short, full = ((sequences, self.heads, self.d + n, self.dv) for n in (0, self.rows))
        if state.shape == short:
            return state, None
        if state.shape != full:
            raise ValueError(f"state has shape {tuple(state.shape)}; expected {full} or {short}")
        memory, rest = state.split([self.d, self.rows], dim=2)
        if self.parts == 2:
            rest = at_least_single(rest) + 0j  # it may be real, or lazily conjugated
            rest = torch.view_as_real(rest)
        history = rest.flatten(1)[:, : self.tokens * self.channels]
        return memory, history.unflatten(1, (self.tokens, self.channels))

    def join(self, memory: Tensor, history: Tensor) -> Tensor:
        shape = self.heads, self.rows, self.dv, self.parts
        spare = self.heads * self.rows * self.dv * self.parts - self.tokens * self.channels
        rest = functional.pad(at_least_single(history).flatten(1), (0, spare)).unflatten(1, shape)
        return torch.cat(
            [memory, torch.view_as_complex(rest) if self.parts == 2 else rest[..., 0]], 2
        )
