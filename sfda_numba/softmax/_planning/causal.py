"""Causal attention as sums without a mask: a triangle is two triangles and a rectangle."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .costs import Costs


class Block(NamedTuple):
    queries: slice
    keys: slice
    #: Whether its i-th query sees only its keys up to the i-th.
    is_triangle: bool
    #: Blocks of one layer have no query in common. The triangles are layer 0.
    layer: int


def visits(n: int, costs: Costs) -> float:
    """About how many blocks a query takes part in, times `n`."""
    return n * (1 + math.ceil(math.log2(max(n / costs.triangle, 1))) / 2)


def cover(
    n: int,
    m: int,
    diagonal: int,
    costs: Costs,
    add: Callable[[Block], None],
    each: Callable[[Callable[[slice], None], list[slice]], Any],
) -> None:
    """Call `add` on blocks that hold each pair once, when query i sees the keys up to i + diagonal.

    `each` calls a function on every item of a list. Their blocks have no query in common.
    """

    def add_any(queries: slice, keys: slice, layer: int) -> None:
        if queries.start < queries.stop and keys.start < keys.stop:
            add(Block(queries, keys, layer == 0, layer))

    def triangle(queries: slice, layer: int) -> None:
        first, last = queries.start, queries.stop
        if last - first <= costs.triangle:
            return add_any(queries, slice(first + diagonal, last + diagonal), 0)
        middle = (first + last) // 2
        each(lambda half: triangle(half, layer + 1), [slice(first, middle), slice(middle, last)])
        return add_any(slice(middle, last), slice(first + diagonal, middle + diagonal), layer)

    # The queries before the triangle see no key, and those after it see them all.
    first, last = min(max(-diagonal, 0), n), min(max(m - diagonal, 0), n)
    triangle(slice(first, last), 2)
    add_any(slice(first, last), slice(0, first + diagonal), 1)
    add_any(slice(last, n), slice(0, m), 1)
