"""The check of a softmax sum's values, which is the same for every score."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._core.arrays import compact, is_on_gpu, to_host, widened, without_bfloat16
from .._core.problems import Array
from ._budget import GREATEST_SCORE
from ._inputs import SoftmaxInputs

# Up to this many entries, `argmax` is quicker than a reduction, even if it has to copy them.
_SHORT = 256


class Sizes(NamedTuple):
    """The greatest absolute entries of the queries, the keys and the values."""

    q: float
    k: float
    v: float


class Sanitized(NamedTuple):
    """Inputs whose values are finite, and a record of what was replaced to make them so."""

    inputs: SoftmaxInputs
    sizes: Sizes
    #: (..., n): any queries that weren't finite. Their results are NaN.
    invalid_queries: Array | None
    #: (..., m), for each of "bias", "k" and "v" that is invalid at an unmasked key. Either that is
    #: an error, or the results of its batch entry are NaN.
    invalid_keys: dict[str, Array]
    #: (..., m): any keys, masked or not, whose coordinates or values were replaced.
    replaced_keys: Array | None

    def invalid_rows(self) -> Array | None:
        """The `invalid_queries` as (batch, n)."""
        return self._by_entry(self.invalid_queries)

    def invalid_entries(self) -> Array | None:
        """(batch,): any batch entries that have `invalid_keys`."""
        if not self.invalid_keys:
            return None
        each: list[Any] = [x.any(axis=-1, keepdims=True) for x in self.invalid_keys.values()]
        flags = self._by_entry(either(*each))
        return None if flags is None else flags[:, 0]

    def _by_entry(self, flags: Array | None) -> Array | None:
        if flags is None:
            return None
        size = flags.shape[-1]
        return np.broadcast_to(flags, (*self.inputs.batch, size)).reshape(self.inputs.entries, size)


#: A score's own check. It calls `sanitize`, raises for invalid keys if the flag `check_values` is
#: set, and keeps the scores within float64.
Validate: TypeAlias = Callable[[SoftmaxInputs, bool], Sanitized]


def sanitize(inputs: SoftmaxInputs) -> Sanitized:
    """Replace what isn't finite by zeros, and fold the mask into the bias."""
    arrays = [widened(without_bfloat16(x)) for x in (inputs.q, inputs.k, inputs.v)]
    bias = inputs.masked_bias()
    *ranges, (_, greatest_bias) = extremes(*arrays, bias)
    (q, bad_q, q_size), (k, bad_k, k_size), (v, bad_v, v_size) = map(
        zero_non_finite_rows, arrays, ranges
    )
    invalid_keys = {}
    for name, is_bad in ("k", bad_k), ("v", bad_v):
        if is_bad is not None and (is_bad := is_bad & (bias > -np.inf)).any():
            invalid_keys[name] = is_bad
    if not greatest_bias < np.inf:
        invalid_keys["bias"] = is_bad = ~(bias < np.inf)
        bias = np.where(is_bad, 0, bias)
    if not (q is inputs.q and k is inputs.k and v is inputs.v and bias is inputs.bias):
        inputs = inputs._replace(q=q, k=k, v=v, bias=bias, mask=None)
    sizes = Sizes(q_size, k_size, v_size)
    return Sanitized(inputs, sizes, bad_q, invalid_keys, either(bad_k, bad_v))


def either(*flags: Array | None) -> Array | None:
    """The elementwise "or" of flags, where None stands for all False."""
    union = None
    for x in flags:
        if x is not None:
            union = x if union is None else union | x
    return union


def extremes(*arrays: Array) -> list[tuple[float, float]]:
    """The least and the greatest of each one's entries and zero. On the GPU, this waits once."""
    if not is_on_gpu(arrays[0]):
        return list(map(_host_extremes, arrays))
    arrays = tuple(map(compact, arrays))  # CuPy gives a strided reduction only one block
    ends = [end for x in arrays for end in ((x.min(), x.max()) if x.size else [x.sum()] * 2)]
    return extremes(*to_host(np.stack([end.astype(float) for end in ends])).reshape(-1, 2))


def _host_extremes(x: Array) -> tuple[float, float]:
    if 0 < x.size <= _SHORT:  # both find any NaN, which `min` and `max` keep as it comes first
        return float(min(x.item(x.argmin()), 0)), float(max(x.item(x.argmax()), 0))
    least, most = np.minimum.reduce(x, None, initial=0), np.maximum.reduce(x, None, initial=0)
    return float(least), float(most)


def greatest_size(array: Array) -> float:
    """``abs(array).max()``, with no copy."""
    return size_of(extremes(array)[0])


def size_of(ends: tuple[float, float]) -> float:
    return max(ends[1], -ends[0])


def zero_non_finite_rows(
    array: Array, ends: tuple[float, float]
) -> tuple[Array, Array | None, float]:
    """The array with zeros in its rows that aren't finite; those rows; its greatest size.

    `ends` are its `extremes`.
    """
    size = size_of(ends)
    if size < np.inf:
        return array, None, size
    with np.errstate(over="ignore"):
        is_bad: Any = ~np.isfinite(array.astype(np.float64, copy=False)).all(axis=-1)
    array = np.where(is_bad[..., None], 0, array)
    return array, is_bad, greatest_size(array)


def check_score(bound: float, cause: str) -> None:
    """Refuse inputs whose scores could leave float64."""
    if not bound < GREATEST_SCORE:
        raise ValueError(f"{cause} can reach {bound:g}; expected less than {GREATEST_SCORE:g}")
