"""Causal attention as sums without a mask: a triangle is two triangles and a rectangle."""

import math
from collections import defaultdict
from typing import NamedTuple

from .costs import Costs


class Block(NamedTuple):
    queries: slice
    keys: slice
    #: Whether its i-th query sees only its keys up to the i-th.
    is_triangle: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.queries.stop - self.queries.start, self.keys.stop - self.keys.start


def visits(n: int, costs: Costs) -> float:
    """About how many blocks a query takes part in, times `n`."""
    return n * (1 + math.ceil(math.log2(max(n / costs.triangle, 1))) / 2)


def cover(n: int, m: int, diagonal: int, costs: Costs) -> list[list[Block]]:
    """Layers of blocks that hold each pair once, when query i sees the keys up to i + diagonal.

    The blocks of a layer have no query in common. The triangles are the first layer, and the
    rectangles follow from the smallest to the largest.
    """
    triangles: list[Block] = []
    by_depth: dict[int, list[Block]] = defaultdict(list)

    def halve(first: int, last: int, depth: int) -> None:
        if last - first <= costs.triangle:
            keys = slice(first + diagonal, last + diagonal)
            triangles.append(Block(slice(first, last), keys, is_triangle=True))
            return
        middle = (first + last) // 2
        keys = slice(first + diagonal, middle + diagonal)
        by_depth[depth].append(Block(slice(middle, last), keys))
        halve(first, middle, depth + 1)
        halve(middle, last, depth + 1)

    # The queries before the triangle see no key, and those after it see them all.
    first, last = min(max(-diagonal, 0), n), min(max(m - diagonal, 0), n)
    by_depth[0] = [
        Block(slice(first, last), slice(0, first + diagonal)),
        Block(slice(last, n), slice(0, m)),
    ]
    halve(first, last, 1)
    layers = [triangles, *reversed(by_depth.values())]
    return [kept for layer in layers if (kept := [x for x in layer if min(x.shape) > 0])]


def enclose(blocks: list[Block]) -> tuple[Block, list[Block]]:
    """The least rectangle around some others, and those others counted from its corner."""
    top, left = min(x.queries.start for x in blocks), min(x.keys.start for x in blocks)
    bottom, right = max(x.queries.stop for x in blocks), max(x.keys.stop for x in blocks)
    moved = [Block(_shifted(x.queries, -top), _shifted(x.keys, -left)) for x in blocks]
    return Block(slice(top, bottom), slice(left, right)), moved


def _shifted(some: slice, offset: int) -> slice:
    return slice(some.start + offset, some.stop + offset)
