"""What a worker does with blocks of softmax attention. No task writes to its inputs."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._core.problems import Array
from .._core.signatures import Arguments
from ..softmax import attention, merge_attention
from ..softmax._budget import LEAST_EPS
from ._graph import located


def part_precision(eps: float, dtype: np.dtype[Any], parts: int) -> Arguments:
    """What to ask of each part, for the merged result to be within `eps`.

    A part is the exact sum with weights that are slightly off, and a merge in float64 keeps their
    bounds. So all that it adds is a second rounding to float32, which is taken out of `eps`. Where
    that would leave less than the floor, the parts are float64.
    """
    if parts > 1 and dtype == np.float32:
        eps -= float(np.finfo(dtype).eps)
    return {"eps": eps, "in_double": eps < LEAST_EPS[dtype.itemsize]}


def attend_block(
    q: Array,
    k: Array,
    v: Array,
    diagonal: int,
    in_double: bool,
    origin: str,
    bias: Array | None = None,
    mask: Array | None = None,
    **options: Any,
) -> tuple[Array, Array]:
    """The output and `lse` when query i sees the keys up to i + diagonal."""
    q = q.astype(np.float64) if in_double else q
    n, m = q.shape[-2], k.shape[-2]
    options["return_lse"] = True

    def attend(rows: slice, count: int, causal: Any) -> Any:
        """Some queries, on this many of the first keys."""
        per_key = {"bias": bias, "mask": mask}
        terms: Arguments = {name: x[..., :count] for name, x in per_key.items() if x is not None}
        keys, values = k[..., :count, :], v[..., :count, :]
        with located(origin):
            return attention(q[..., rows, :], keys, values, causal=causal, **terms, **options)

    # The rows before `corner` have a lower-right causal mask, and the rest see every key.
    corner = min(max(m - diagonal, 0), n)
    below: tuple[Array, Array] = attend(slice(corner, n), m, False)
    if not corner:
        return below
    above = attend(slice(corner), max(corner + diagonal, 0), "lower_right")
    return np.concatenate([above[0], below[0]], -2), np.concatenate([above[1], below[1]], -1)


@np.errstate(under="ignore")
def merge_parts(parts: list[tuple[Array, Array]], dtype: DTypeLike = float) -> tuple[Array, Array]:
    """Merge in float64, and then round the output to this dtype."""
    output, lse = parts[0]
    if len(parts) > 1:
        outputs = (x.astype(np.float64, copy=False) for x, _ in parts)
        output, lse = merge_attention(outputs, (x for _, x in parts))
    return output.astype(dtype, copy=False), lse
