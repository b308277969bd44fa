"""Bounds on the entries and norms of staged blocks. They are NaN if an entry isn't finite."""

import math

from ...runtime.jit import inline, step
from ...simd import (
    Span,
    Tile,
    View,
    any_lane,
    astype,
    clip,
    fma,
    lane_max,
    lane_sum,
    lanes,
    maximum,
    positions,
    row_sums,
    span,
    spans,
    where,
    zeros,
)

#: The rows that are read at once. Blocks are padded to a multiple of this.
GROUP = 8
# What a norm in single precision can lose to underflow.
_LOST_NORM = 1e-15


@step
def bias_range(bias: View) -> tuple[float, float]:
    """The least and the greatest bias of an unmasked key, or zeros if there is none."""
    m, width = bias.shape[0], lanes(bias, 1)
    high = negated_low = zeros(bias, span(0, width)) - math.inf
    for c in spans(m, width):
        terms = where(positions(c) < m, bias[clip(c, m)], -math.inf)
        high = maximum(terms, high)
        negated_low = maximum(where(terms > -math.inf, -terms, terms), negated_low)
    return (-lane_max(negated_low), lane_max(high)) if any_lane(high > -math.inf) else (0.0, 0.0)


@step
def clear_masked(block: View, columns: int, bias: View) -> None:
    """Put zeros in the rows of masked keys, whatever they hold, and in those left over."""
    count = bias.shape[0]
    for rows in spans(count, GROUP):
        if rows.stop > count or any_lane(bias[rows] == -math.inf):
            for j in range(rows.start, rows.stop):
                if j >= count or bias[j] == -math.inf:
                    for c in spans(columns, lanes(block, 1)):
                        block[j, c] = 0.0


@inline
def squared_norms(block: View, rows: Span) -> Tile:
    total = zeros(block, (rows, span(0, lanes(block, 1))))
    for c in spans(block.shape[1], lanes(block, 1)):
        total = fma(block[rows, c], block[rows, c], total)
    return row_sums(total)


@step
def greatest_norm(block: View, count: int) -> float:
    largest = non_finite = zeros(block, span(0, GROUP))
    for rows in spans(count, GROUP):
        squares = squared_norms(block, rows)
        if rows.stop > count:
            squares = astype(where(positions(rows) < count, squares, 0.0), block)
        largest, non_finite = maximum(squares, largest), non_finite + (squares - squares)
    return math.sqrt(lane_max(largest) + lane_sum(non_finite)) + _LOST_NORM


@step
def greatest_entry(block: View) -> float:
    """The rows are padded with zeros to whole vectors."""
    largest = non_finite = zeros(block, span(0, lanes(block, 1)))
    for row in range(block.shape[0]):
        for c in spans(block.shape[1], lanes(block, 1)):
            x = block[row, c]
            largest, non_finite = maximum(abs(x), largest), non_finite + (x - x)
    return lane_max(largest) + lane_sum(non_finite)
