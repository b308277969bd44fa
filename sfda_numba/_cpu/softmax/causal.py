"""Causal attention as sums without a mask: a triangle is two triangles and a rectangle."""

import math
from collections.abc import Callable

import numpy as np

from ..._merging import merge
from ..._problems import Array
from ..team import Team

#: Sums some queries over some keys. The flags ask for a causal mask and for `lse`.
Block = Callable[[slice, slice, bool, bool], tuple[Array, Array]]

# A triangle with up to this many queries is summed densely.
_SMALLEST = 1024


def visits(n: int) -> float:
    """About how many blocks a query takes part in, times `n`."""
    return n * (1 + math.ceil(math.log2(max(n / _SMALLEST, 1))) / 2)


def solve(
    n: int, m: int, columns: int, diagonal: int, block: Block, team: Team
) -> tuple[Array, Array]:
    """The outputs and `lse` when query i sees the keys up to i + diagonal."""
    output, lse = np.zeros((n, columns)), np.full(n, -np.inf)

    def add(rows: slice, keys: slice, is_triangle: bool) -> None:
        if rows.start < rows.stop and keys.start < keys.stop:
            part, part_lse = block(rows, keys, is_triangle, True)
            output[rows], lse[rows] = merge([output[rows], part], [lse[rows], part_lse])

    def triangle(rows: slice) -> None:
        first, last = rows.start, rows.stop
        if last - first <= _SMALLEST:
            return add(rows, slice(first + diagonal, last + diagonal), True)
        middle = (first + last) // 2
        team.map(triangle, [slice(first, middle), slice(middle, last)])
        return add(slice(middle, last), slice(first + diagonal, middle + diagonal), False)

    # The queries before the triangle see no key, and those after it see them all.
    first, last = min(max(-diagonal, 0), n), min(max(m - diagonal, 0), n)
    triangle(slice(first, last))
    add(slice(first, last), slice(0, first + diagonal), False)
    add(slice(last, n), slice(0, m), False)
    return output, lse
