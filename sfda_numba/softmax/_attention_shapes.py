"""The shapes of attention's arrays. Nothing here reads an entry, so they may be Dask's too."""

import numpy as np

from .._core.problems import Array
from ._arguments import with_columns

_Shape = tuple[int, ...]


def aligned(
    q: Array, k: Array, v: Array, bias: Array | None, mask: Array | None, enable_gqa: bool
) -> tuple[Array, Array, Array, Array | None, Array | None, _Shape, _Shape]:
    """Views whose leading axes broadcast to a batch; that batch; and the shape of `lse`.

    The views are (..., n, d), (..., m, d), (..., m, dv), and (..., m) twice. Grouped heads take two
    axes of the batch: the key head, and the query head within its group.
    """
    q, k, v = with_columns("q", q), with_columns("k", k), with_columns("v", v)
    groups = _group_count(q, k, v) if enable_gqa else None
    batch = _batch_shape(q, k, v, groups)
    if bias is not None:
        bias = _per_key("bias", bias, batch, k.shape[-2])
    if mask is not None:
        mask = _per_key("mask", mask, batch, k.shape[-2])
    rows = *batch, q.shape[-2]
    if groups:
        q, k, v = (_grouped(x, -3, groups) for x in (q, k, v))
        bias, mask = (None if x is None else _grouped(x, -2, groups) for x in (bias, mask))
        batch = *batch[:-1], groups, batch[-1] // groups
    return q, k, v, bias, mask, batch, rows


def no_values(k: Array) -> Array:
    """Values with no columns, for a call that only wants `lse`."""
    return with_columns("k", k)[..., :0]


def check_has_result(v: object, return_lse: bool) -> None:
    if v is None and not return_lse:
        raise TypeError("v is None; expected real numbers, or return_lse=True for lse alone")


def _group_count(q: Array, k: Array, v: Array) -> int | None:
    """The number of key heads, or None if the heads broadcast without being grouped."""
    heads, *others = (x.shape[-3] if x.ndim > 2 else 1 for x in (q, k, v))
    shared = set(others) - {1, heads}
    if len(shared) > 1 or any(not count or heads % count for count in shared):
        raise ValueError(
            f"q, k and v have {heads}, {others[0]} and {others[1]} heads; with enable_gqa, "
            "expected k and v to have the same number, and that to divide the number in q"
        )
    return shared.pop() if shared else None


def _grouped(x: Array, axis: int, groups: int) -> Array:
    """With the axis of heads split in two, which is a view for any strides."""
    if x.ndim < -axis:
        return x
    split = (1, 1) if x.shape[axis] == 1 else (groups, x.shape[axis] // groups)
    return x.reshape((*x.shape[:axis], *split, *x.shape[axis + 1 :]))


def _batch_shape(q: Array, k: Array, v: Array, groups: int | None) -> _Shape:
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"k has shape {k.shape}; expected d = {q.shape[-1]} columns, as in q")
    if v.shape[-2] != k.shape[-2]:
        raise ValueError(f"v has shape {v.shape}; expected m = {k.shape[-2]} rows, as in k")
    if q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return q.shape[:-2]
    others = [(*x.shape[:-3], 1) if groups else x.shape[:-2] for x in (k, v)]
    try:
        return np.broadcast_shapes(q.shape[:-2], *others)
    except ValueError:
        cure = "" if groups else ", or enable_gqa=True if groups of query heads share a key head"
        raise ValueError(
            f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}; expected leading axes "
            f"that broadcast{cure}"
        ) from None


def _per_key(name: str, given: Array, batch: _Shape, m: int) -> Array:
    """The "bias" or the "mask", less any axis for the queries."""
    if name == "bias" and given.dtype == bool:
        raise TypeError("bias has dtype bool; expected real numbers. Pass it as mask instead")
    if name == "mask" and given.dtype != bool and given.size:
        raise TypeError(
            f"mask has dtype {given.dtype}; expected bool, with True for the keys to keep. "
            "Pass an additive mask as bias"
        )
    if given.shape == (m,):
        return given
    # Only the number of axes tells the forms apart, so that no coincidence of sizes changes one.
    has_query_axis = given.ndim > 1 and given.ndim != len(batch) + 1
    array = given[..., 0, :] if has_query_axis and given.shape[-2] == 1 else given
    sizes = zip(array.shape[-2::-1], batch[::-1], strict=False)
    if (
        array.shape[-1:] != (m,)
        or (has_query_axis and array is given)
        or array.ndim > len(batch) + 1
        or not all(have in (1, want) for have, want in sizes)
    ):
        shapes = " or ".join(dict.fromkeys(map(str, [(m,), (*batch, m), (*batch, 1, m)])))
        raise ValueError(
            f"{name} has shape {given.shape}; expected one entry for each key, {shapes}, where a "
            f"batch axis may have size 1. Add any that are missing, as in {name}[None], and pass "
            "causal=True for a triangular mask"
        )
    return array
