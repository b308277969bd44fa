"""Keeping the documents of a packed batch apart, in every layer of a model.

A collator marks them by `position_ids`, `seq_idx` or `cu_seq_lens_q`, and each kind of layer reads
only one of those. So the text model's `forward` derives all three from any that it is given.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._layer.convolution import packed_bounds
from ._subclass import Accelerated

_MARKS = "position_ids", "seq_idx", "cu_seq_lens_q"
_CACHED = (
    "the batch packs several documents in a row, but a cache has one state for each row; pass "
    "use_cache=False and no cache, or pad the batch, with an attention_mask of shape (B, T)"
)


class TextModel(Accelerated):
    """It overrides `forward`, as a hook would miss callers such as PEFT, which call that itself."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "stock" not in vars(cls):
            return
        names = _parameter_names(cls.stock)

        @functools.wraps(cls.stock.forward)  # `generate` and `Trainer` read the signature
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            given = dict(zip(names, args, strict=False), **kwargs)
            ids = given.get("input_ids")
            tokens = given.get("inputs_embeds") if ids is None else ids
            has_marks = any(given.get(name) is not None for name in _MARKS)
            if has_marks and tokens is not None and tokens.shape[1] > 1:
                marked = _marked(self, given, tokens)
                args, kwargs = (args, kwargs) if marked is None else ((), marked)
            return cls.stock.forward(self, *args, **kwargs)

        cls.forward = forward


def _parameter_names(model: type) -> list[str]:
    """Those of its `forward`. One that takes ``*args`` is taken to pass them on to its parent's."""
    names: dict[str, None] = {}
    for forward in (vars(x)["forward"] for x in model.__mro__ if "forward" in vars(x)):
        for x in [*inspect.signature(forward).parameters.values()][1:]:
            if x.kind == x.VAR_POSITIONAL:
                break
            names[x.name] = None
        else:
            break
    return [*names]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _marked(model: Any, given: dict[str, Any], tokens: Tensor) -> dict[str, Any] | None:
    """The arguments of a packed batch, with every mark, and neither a mask nor a cache."""
    if (starts := _starts(given, tokens)) is None:
        return None

    has_cache = given.get("cache") is not None or given.get("past_key_values") is not None
    if has_cache or given.get("use_cache"):
        raise ValueError(_CACHED)
    if len(tokens) > 1 and "indexed_attention" in model.config.layer_types:
        raise NotImplementedError(
            f"the batch is packed in {len(tokens)} rows, which this model's indexed attention "
            "can't take; pack it into one row"
        )
    if (mask := _padding_mask(given)) is not None:
        if not mask.all():
            raise ValueError(
                "the batch is packed, and attention_mask has padding too; leave the mask out, and "
                "mark the padding as a document"
            )
        given["attention_mask"] = None  # with a mask, softmax layers don't look for documents
    bounds, documents = _bounds(starts), starts.flatten().cumsum(0) - 1
    text = (torch.arange(starts.numel(), device=starts.device) - bounds[documents]).view_as(starts)
    if (positions := given.get("position_ids")) is None:
        given["position_ids"] = text
    elif _lacks_text_row(positions):  # softmax layers look for documents in that row
        given["position_ids"] = torch.cat([text[None], positions.expand(3, *text.shape)])
    given |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], bounds.int())
    given |= dict.fromkeys(["max_length_q", "max_length_k"], int(bounds.diff().max()))
    return given | {"seq_idx": documents.view(starts.shape).int(), "use_cache": False}


def document_bounds(x: Tensor, cache: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """A layer's `cu_seqlens`, counting through the batch, or None if each row is one document."""
    bounds: Tensor | None = kwargs.get("cu_seq_lens_q")
    if bounds is None and kwargs.get("seq_idx") is not None:
        bounds = _bounds(_starts_by_index(kwargs["seq_idx"], x.shape[:2]))
    elif bounds is not None and len(x) > 1:  # no document goes on into the next row
        bounds = _bounds(_starts_by_bounds(bounds, x.shape[:2]))
    if bounds is None or len(bounds) == len(x) + 1:
        return None
    if cache is not None:
        raise ValueError(_CACHED)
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


def _padding_mask(given: dict[str, Any]) -> Tensor | None:
    """For a static cache, `generate` prepares a mask for each kind of layer."""
    mask = given.get("attention_mask")
    mask = mask.get("linear_attention") if isinstance(mask, dict) else mask
    return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None


def _with_first(is_later_start: Tensor) -> Tensor:
    return functional.pad(is_later_start, (1, 0), value=True)


def _bounds(starts: Tensor) -> Tensor:
    return functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]


def _starts_by_bounds(cu_seq_lens: Tensor, shape: torch.Size) -> Tensor:
    starts = cu_seq_lens.new_zeros(shape.numel() + 1, dtype=torch.bool)
    starts[packed_bounds(cu_seq_lens.cpu(), shape.numel(), "cu_seq_lens_q")] = True
    return _with_first(starts[:-1].view(shape)[:, 1:])


def _starts_by_index(seq_idx: Tensor, shape: torch.Size) -> Tensor:
    return _with_first(seq_idx.expand(shape).diff() != 0)


def _starts(given: dict[str, Any], tokens: Tensor) -> Tensor | None:
    """(B, T): the first token of each document, or None if each row is one document."""
    shape, found = tokens.shape[:2], {}
    if (bounds := given.get("cu_seq_lens_q")) is not None:
        found["cu_seq_lens_q"] = _starts_by_bounds(bounds, shape).to(tokens.device)
    if given.get("seq_idx") is not None:
        found["seq_idx"] = _starts_by_index(given["seq_idx"], shape)
    if given.get("position_ids") is not None:
        restarts = _restarts(given["position_ids"], _padding_mask(given))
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


def _restarts(positions: Tensor, mask: Tensor | None) -> Tensor:
    """Where a position is no greater than the last, except for those that padding makes up."""
    if _lacks_text_row(positions):  # an image's positions repeat, but only a first token's are 0
        is_zero = (positions[..., 1:] == 0).all(0)
        restarts = is_zero & (positions[0].diff() <= 0)
    else:
        text = positions if positions.ndim == 2 else positions[0]
        is_zero, restarts = text[:, 1:] == 0, text.diff() <= 0
    if mask is None:
        return restarts
    is_real = mask[:, -positions.shape[-1] :].bool()
    has_begun = is_real[:, :-1].cumsum(1) > 0
    return restarts & is_real[:, 1:] & (is_real[:, :-1] | (is_zero & has_begun))


def _lacks_text_row(positions: Tensor) -> bool:
    """Multimodal positions have rows of time, height and width, after one for the text or none."""
    return positions.ndim == 3 and len(positions) == 3
