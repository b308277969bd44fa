"""A padded batch as packed sequences, with shapes that don't depend on the mask."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._layer.convolution import packed_bounds
from ._operators import is_unobserved


class Unpadded(NamedTuple):
    """A batch's tokens end to end, followed by a zero for each token of padding."""

    x: Tensor  # (1, B * T, C)
    cu_seqlens: Tensor  # it ends where the zeros start
    order: Tensor  # where each token was in the flattened batch

    def padded(self, y: Tensor) -> Tensor:
        """Each token of `y`, which is (1, B * T, C), back at its place in the flattened batch."""
        return torch.empty_like(y).index_copy(1, self.order, y)


def unpadded(x: Tensor, mask: Tensor, cu_seqlens: Tensor | None) -> Unpadded:
    """Move the padding of `x`, which is (B, T, C), to the end. A GPU is never waited for."""
    _check(x, mask, cu_seqlens)
    batch, length, _ = x.shape
    count, is_kept = batch * length, mask.to(x.device).flatten() != 0
    places, order = torch.arange(count, device=x.device).where(is_kept, count).sort()
    if cu_seqlens is None:
        cu_seqlens = torch.arange(batch + 1, device=x.device) * length
    tokens = x.flatten(0, 1).where(is_kept[:, None], 0)  # a product would keep NaN
    bounds = torch.searchsorted(places, cu_seqlens.to(x.device).contiguous())
    return Unpadded(tokens.index_select(0, order)[None], bounds, order)


def _check(x: Tensor, mask: Tensor, cu_seqlens: Tensor | None) -> None:
    if mask.shape != x.shape[:2]:
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}; expected {tuple(x.shape[:2])}, with a "
            "column for each token of x and none for those that the state has seen"
        )
    if cu_seqlens is not None and x.shape[0] != 1:
        raise ValueError(f"cu_seqlens is given with B = {x.shape[0]}; expected B = 1")
    if x.is_cpu and is_unobserved([x, mask]):
        if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
            raise ValueError(
                "attention_mask has other values than 0 and 1; expected 1 for a token and 0 for "
                "padding"
            )
        if cu_seqlens is not None:
            packed_bounds(cu_seqlens.numpy(force=True), x.shape[1])
