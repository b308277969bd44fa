"""Keeping the documents of a packed batch apart, in every layer of a model.

A collator marks them by `position_ids`, `seq_idx` or `cu_seq_lens_q`, and each kind of layer reads
only one of those. So a hook on the text model derives all three from any that it is given.
"""

import inspect
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional

from .._layer.convolution import packed_bounds
from ._subclass import Accelerated

_MARKS = "position_ids", "seq_idx", "cu_seq_lens_q"
_CACHED = (
    "the batch packs several documents in a row, but a cache has one state for each row; pass "
    "use_cache=False and no cache, or pad the batch instead"
)


def mark_documents(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A text model's forward pre-hook. It leaves a batch that isn't packed as it is."""
    names = inspect.signature(model.forward).parameters if args else ()
    given = dict(zip(names, args, strict=False), **kwargs)
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if tokens is None or tokens.shape[1] < 2 or all(given.get(name) is None for name in _MARKS):
        return None
    marked = _marked(model, given, tokens)
    return None if marked is None else ((), marked)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _marked(model: Any, given: dict[str, Any], tokens: Tensor) -> dict[str, Any] | None:
    """The arguments of a packed batch, with every mark, and neither a mask nor a cache."""
    has_cache = given.get("cache") is not None or given.get("past_key_values") is not None
    if (starts := _starts(given, tokens, has_cache)) is None:
        return None

    if has_cache or given.get("use_cache"):
        raise ValueError(_CACHED)
    if len(tokens) > 1 and "indexed_attention" in model.config.layer_types:
        raise NotImplementedError(
            f"the batch is packed in {len(tokens)} rows, which this model's indexed attention "
            "can't take; pack it into one row"
        )
    if _is_padding_mask(mask := given.get("attention_mask")):
        if not mask.all():
            raise ValueError(
                "the batch is packed, and attention_mask has padding too; leave the mask out, and "
                "mark the padding as a document"
            )
        given["attention_mask"] = None  # with a mask, softmax layers don't look for documents
    bounds, documents = _bounds(starts), starts.flatten().cumsum(0) - 1
    if given.get("position_ids") is None:
        positions = torch.arange(starts.numel(), device=starts.device) - bounds[documents]
        given["position_ids"] = positions.view(starts.shape)
    given |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], bounds.int())
    given |= dict.fromkeys(["max_length_q", "max_length_k"], int(bounds.diff().max()))
    return given | {"seq_idx": documents.view(starts.shape).int(), "use_cache": False}


def document_bounds(x: Tensor, cache: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """A layer's `cu_seqlens`, counting through the batch, or None if each row is one document."""
    bounds: Tensor | None = kwargs.get("cu_seq_lens_q")
    if bounds is None and kwargs.get("seq_idx") is not None:
        bounds = _bounds(_with_first(kwargs["seq_idx"].expand(x.shape[:2]).diff() != 0))
    if bounds is None or len(bounds) == len(x) + 1 == 2:
        return None
    if cache is not None:
        if len(bounds) != len(x) + 1 or (bounds.diff() != x.shape[1]).any():
            raise ValueError(_CACHED)
        return None
    return bounds


class DilatedConvolution(Accelerated):
    """The per-layer embedding of Qwen4, whose convolution on the CPU runs documents together."""

    def _short_conv(self: Any, hidden_states: Tensor, cache: Any, **kwargs: Any) -> Any:
        if (bounds := document_bounds(hidden_states, cache, kwargs)) is None:
            return self.stock._short_conv(self, hidden_states, cache, **kwargs)
        # Between documents go as many zeros as the convolution reaches back.
        x, gap = hidden_states.flatten(0, 1), self.short_conv_state_len
        tokens = torch.arange(len(x), device=x.device)
        places = tokens + gap * torch.searchsorted(bounds[1:].to(tokens), tokens, right=True)
        spaced = x.new_zeros(len(x) + gap * len(bounds), x.shape[1]).index_copy(0, places, x)
        return self.stock._short_conv(self, spaced[None], None)[0, places].view_as(hidden_states)


def _is_padding_mask(mask: object) -> TypeGuard[Tensor]:
    return isinstance(mask, Tensor) and mask.ndim == 2


def _with_first(is_later_start: Tensor) -> Tensor:
    return functional.pad(is_later_start, (1, 0), value=True)


def _bounds(starts: Tensor) -> Tensor:
    return functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]


def _starts(given: dict[str, Any], tokens: Tensor, has_cache: bool) -> Tensor | None:
    """(B, T): the first token of each document, or None if each row is one document."""
    shape, found = tokens.shape[:2], {}
    if (bounds := given.get("cu_seq_lens_q")) is not None:
        checked = packed_bounds(bounds.cpu(), shape.numel(), "cu_seq_lens_q")
        starts = torch.zeros(shape.numel() + 1, dtype=torch.bool, device=tokens.device)
        starts[checked] = True
        found["cu_seq_lens_q"] = _with_first(starts[:-1].view(shape)[:, 1:])
    if given.get("seq_idx") is not None:
        found["seq_idx"] = _with_first(given["seq_idx"].expand(shape).diff() != 0)
    if given.get("position_ids") is not None:
        restarts = _restarts(given["position_ids"], given.get("attention_mask"), has_cache)
        found["position_ids"] = _with_first(restarts.expand(shape[0], -1))

    packed = next((name for name, starts in found.items() if starts[:, 1:].any()), None)
    if packed is None:
        return None
    for name, starts in found.items():
        if not torch.equal(starts, found[packed]):
            raise ValueError(
                f"{name} and {packed} mark different documents; expected them to agree"
            )
    return found[packed]


def _restarts(positions: Tensor, mask: object, has_cache: bool) -> Tensor:
    """Where a text position is no greater than the last, except in padding."""
    # Multimodal positions have three rows that may repeat, after a row of text positions or none.
    has_text = positions.ndim == 2 or len(positions) != 3
    restarts = (positions if positions.ndim == 2 else positions[0]).diff() <= 0
    if _is_padding_mask(mask):
        is_real = mask[:, -positions.shape[-1] :].bool()
        return restarts & is_real[:, 1:] & is_real[:, :-1] & has_text
    # For a static cache, `generate` has hidden the padding in prepared masks.
    return restarts & (has_text and not (has_cache and mask is not None))
