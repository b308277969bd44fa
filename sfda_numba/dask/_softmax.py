"""Softmax attention over blocks: every block of queries meets every block of keys, then a merge."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import softmax
from .._core.arguments import finite_scalar, result_dtype
from .._core.signatures import Arguments, bind
from ..softmax._arguments import as_reals, tolerance
from ..softmax._attention_arguments import diagonal_of
from ..softmax._attention_shapes import aligned, check_has_result, no_values
from ._chunks import (
    Cuts,
    Operand,
    common_cuts,
    cut,
    cuts_of,
    operands,
    placeholders,
    with_whole_rows,
)
from ._graph import Graph, Index, Key, block, task_options
from ._softmax_tasks import attend_block, merge_parts, part_precision

_MATRICES, _PER_KEY = ("q", "k", "v"), ("bias", "mask")
# A merge holds this many parts at once. More would save tasks, and cost memory.
_FAN_IN = 4


def attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike | None, *, workers: int = 1, **keywords: Any
) -> Any:
    """`sfda_numba.attention` on arrays that are chunked along batch axes, queries or keys.

    Parameters
    ----------
    q, k, v
        As in `sfda_numba.attention`. Any array may be Dask's, with any chunks of known size.
    workers : int, optional
        The most threads for each task. The default is 1, as Dask runs a task on every core.
    **keywords
        Those of `sfda_numba.attention`, but `progress` must be False. `eps` bounds the error of
        the merged result.

    Returns
    -------
    output : dask.array.Array, shape (..., n, dv), or (..., n) if `v` is 1-D
        Its rows are cut as those of `q` are, and its batch axes wherever an argument's are, but
        never within a group of heads. It is None if `v` is.
    lse : dask.array.Array of float64, shape (..., n)
        Only if `return_lse` is True. The two share their tasks, so compute them together.

    Notes
    -----
    There is a task for each pair of blocks, except those that `causal` or a NumPy `mask` hides
    wholly. The fast methods gain only within a pair, so make chunks as large as memory allows.

    Examples
    --------
    >>> import dask.array as da
    >>> from sfda_numba.dask import attention
    >>> x = da.arange(4.0, chunks=2)
    >>> attention(x, x, 10 * x, scale=0, causal=True).compute().round(6)
    array([ 0.,  5., 10., 15.])
    """
    arguments = bind(softmax.attention, (q, k, v), keywords | {"workers": workers})
    options, arrays = task_options(arguments), operands(arguments, _MATRICES + _PER_KEY)
    if arguments["scale"] is not None:  # a lazy one mustn't be computed in every task
        arguments["scale"] = finite_scalar("scale", arguments["scale"])
    options |= {name: arguments[name] for name in ("scale", "method")}
    diagonal, dtype = _checked(arguments | placeholders(arrays))

    values = no_values(arrays["k"]) if v is None else arrays["v"]
    bias, mask = map(arrays.get, _PER_KEY)
    *views, batch, shape = aligned(
        arrays["q"], arrays["k"], values, bias, mask, arguments["enable_gqa"]
    )
    arrays = {
        name: with_whole_rows(x, x.ndim - 2) if name in _MATRICES else x
        for name, x in zip(_MATRICES + _PER_KEY, views, strict=True)
        if x is not None
    }
    entries, rows, keys = _grid(arrays, batch)
    kept = _kept_blocks(arrays.get("mask"), keys)
    leading = {name: x.ndim - 1 - (name in _MATRICES) for name, x in arrays.items()}
    blocked = {
        name: cut(x, [*entries[len(batch) - leading[name] :], rows if name == "q" else keys])
        for name, x in arrays.items()
    }
    options |= part_precision(tolerance(arguments["eps"], dtype), dtype, len(kept))
    graph = Graph("attention", blocked, diagonal, kept, options)

    def part(entry: Index, i: int, j: int) -> Key:
        inputs = {
            name: block(x, (*entry[len(batch) - leading[name] :], i if name == "q" else j))
            for name, x in blocked.items()
        }
        first = [cuts[b] for cuts, b in zip(entries, entry, strict=True)]
        return graph.add(
            "part", (*entry, i, j), attend_block, inputs,
            origin=f"key {[*first, keys[j]]}", diagonal=diagonal + rows[i] - keys[j], **options,
        )  # fmt: skip

    results = {}
    for index in np.ndindex(*(len(cuts) - 1 for cuts in (*entries, rows))):
        entry, i = index[:-1], index[-1]
        # Queries that see no key still need a part, which tells their zeros from their NaN.
        seen = [j for j in kept if keys[j] < rows[i + 1] + diagonal] or kept[:1]
        results[index] = _merged(graph, index, [part(entry, i, j) for j in seen], dtype)

    output = graph.array("output", results, 0, [*entries, rows, [0, arrays["v"].shape[-1]]], dtype)
    output = output.reshape((*shape, output.shape[-1]))
    output = output[..., 0] if values.ndim == 1 else output
    if not arguments["return_lse"]:
        return output
    lse = graph.array("lse", results, 1, [*entries, rows], np.dtype(float))
    return None if v is None else output, lse.reshape(shape)


def _checked(arguments: Arguments) -> tuple[int, np.dtype[Any]]:
    """The causal diagonal and the output's dtype, with no array read.

    The remaining options are checked by calling `attention` on empty arrays.
    """
    softmax.attention(
        [], [], [], **{x: arguments[x] for x in ("method", "return_lse", "enable_gqa")}
    )
    check_has_result(arguments["v"], arguments["return_lse"])
    q, k = (as_reals(name, arguments[name], np) for name in "qk")
    v, bias, mask = (
        None if arguments[name] is None else as_reals(name, arguments[name], np)
        for name in ("v", *_PER_KEY)
    )
    q, k, v, *_ = aligned(
        q, k, no_values(k) if v is None else v, bias, mask, arguments["enable_gqa"]
    )
    return diagonal_of(arguments["causal"], q.shape[-2], k.shape[-2]), result_dtype((q, k, v))


def _grid(arrays: dict[str, Operand], batch: tuple[int, ...]) -> tuple[list[Cuts], Cuts, Cuts]:
    """The cuts of each batch axis, of the queries and of the keys."""

    def along(size: int, axis: int, names: Iterable[str]) -> Cuts:
        """The axis counts back from that of the queries or keys, which is -1."""
        return common_cuts(size, *(cuts_of(arrays[x], axis - (x in _MATRICES)) for x in names))

    entries = [along(size, axis, arrays) for axis, size in enumerate(batch, -len(batch) - 1)]
    n, m = arrays["q"].shape[-2], arrays["k"].shape[-2]
    return entries, along(n, -1, ["q"]), along(m, -1, arrays.keys() - {"q"})


def _kept_blocks(mask: Operand, keys: Cuts) -> list[int]:
    """The blocks of keys that the mask isn't already known to hide, and at least one."""
    return [
        j
        for j, (start, stop) in enumerate(itertools.pairwise(keys))
        if not isinstance(mask, np.ndarray) or mask[..., start:stop].any()
    ] or [0]


def _merged(graph: Graph, index: Index, parts: list[Key], dtype: np.dtype[Any]) -> Key:
    """The root of a tree of merges. It alone rounds to the output's dtype."""
    numbers = itertools.count()
    while len(parts) > _FAN_IN:
        parts = [
            graph.add(
                "merge", (*index, next(numbers)), merge_parts, {"parts": parts[i : i + _FAN_IN]}
            )
            for i in range(0, len(parts), _FAN_IN)
        ]
    return graph.add("result", index, merge_parts, {"parts": parts}, dtype=dtype)
