"""The keys of an index, in the order and the layout in which the one-shot functions take them."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._core.problems import Array
from ..runtime.jit import REAL_DTYPES, kernel
from ..simd import View

#: Trees take coordinates, gains and values up to this size, so that no product overflows. The
#: greatest of a column of values must also be above its inverse, or zero.
MODERATE = 1e70


class Store(NamedTuple):
    """The first `length` rows of the arrays. Those never change, so any thread may read them."""

    keys: Array  # (capacity, d)
    values: Array  # (capacity, dv), of the same dtype
    bias: Array  # (capacity,)
    length: int
    has_bias: bool
    #: (d + dv + 1, 2): the least and the greatest unmasked entry of each column, and of the bias.
    ranges: Array
    #: Whether every unmasked key is finite, with a bias below inf; and whether there are some,
    #: and all are `MODERATE`.
    is_valid: bool
    is_moderate: bool

    @classmethod
    def empty(cls, d: int, dv: int, dtype: np.dtype[Any]) -> "Store":
        keys, values = np.empty((0, d), dtype), np.empty((0, dv), dtype)
        ranges = np.array([(math.inf, -math.inf)] * (d + dv + 1))
        return cls(keys, values, np.empty(0), 0, False, ranges, True, False)

    def arrays(self) -> tuple[Array, Array, Array | None]:
        """The keys, the values and any bias."""
        m = self.length
        return self.keys[:m], self.values[:m], self.bias[:m] if self.has_bias else None

    def common_bias(self) -> float:
        """The number in the range of the bias that is nearest to zero."""
        low, high = self.ranges.item(-1, 0), self.ranges.item(-1, 1)
        return float(min(max(low, 0), high))

    def extended(self, k: Array, v: Array, b: Array | None, dtype: np.dtype[Any]) -> "Store":
        """With these rows too, in this dtype. It may share its arrays with this store."""
        keys, values, bias, start, has_bias, ranges, is_valid, _ = self
        stop = start + len(k)
        if stop > len(keys) or dtype != keys.dtype:
            capacity = max(stop, start + start // 2)
            keys, values = (_resized(x[:start], capacity, dtype) for x in (keys, values))
            bias = _resized(bias[:start], capacity, bias.dtype)
        keys[start:stop], values[start:stop], bias[start:stop] = k, v, 0 if b is None else b
        ranges = ranges.copy()
        are_valid, is_moderate = _measure(keys, values, bias, start, stop, ranges)
        has_bias, is_valid = has_bias or b is not None, is_valid and are_valid
        return Store(keys, values, bias, stop, has_bias, ranges, is_valid, is_valid and is_moderate)


def _resized(rows: Array, capacity: int, dtype: np.dtype[Any]) -> Array:
    array = np.empty((capacity, *rows.shape[1:]), dtype)
    array[: len(rows)] = rows
    return array


@kernel(key=lambda keys, *_: keys.dtype, variants=REAL_DTYPES)
def _measure(
    keys: View, values: View, bias: View, start: int, stop: int, ranges: View
) -> tuple[bool, bool]:
    """Clear the masked rows, widen `ranges`, and return whether all is valid, and moderate."""
    d, last, is_valid, is_moderate = keys.shape[1], ranges.shape[0] - 1, True, True
    for j in range(start, stop):
        is_valid &= bias[j] < math.inf
        if bias[j] > -math.inf:
            ranges[last, 0] = min(ranges[last, 0], bias[j])
            ranges[last, 1] = max(ranges[last, 1], bias[j])
        for column in range(last):
            row, c = (keys[j], column) if column < d else (values[j], column - d)
            if bias[j] == -math.inf:
                row[c] = 0
            elif not ranges[column, 0] <= row[c] <= ranges[column, 1]:
                is_valid &= abs(row[c]) < math.inf
                ranges[column, 0] = min(ranges[column, 0], row[c])
                ranges[column, 1] = max(ranges[column, 1], row[c])
    for column in range(last):
        size = max(-ranges[column, 0], ranges[column, 1])
        is_moderate &= 0 <= size < MODERATE and (column < d or size == 0 or size > 1 / MODERATE)
    return is_valid, is_moderate
