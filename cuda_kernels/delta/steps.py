"""One chunk, applied to a warp's part of the state, in the notation of `factors`."""

import math

from ..control import unrolled
from ..jit import device
from ..tiles import (
    TILE,
    Stack,
    Tile,
    column_numbers,
    dot,
    everywhere,
    is_finite,
    real_zeros,
    rounded,
    row_numbers,
    where,
    zeros,
)
from .factors import Factors, gamma_at
from .mode import Mode
from .state import State, finish_update, no_decay, start_update


@device
def _causal(mode: Mode, x: Tile, triangle: Tile, start: Tile) -> Tile:
    """`dot`, except that a NaN can't travel back in time through the zeros of the triangle."""
    is_good = is_finite(x)
    if everywhere(is_good):
        return dot(x, triangle, start)
    ones = real_zeros(mode, TILE, TILE) + 1
    faults = dot(where(is_good, 0, ones), where(row_numbers() >= column_numbers(), ones, 0))
    return where(faults > 0, math.nan, dot(where(is_good, x, 0), triangle, start))


@device
def _has_slab(mode: Mode, factors: Factors, c: int) -> bool:
    """A slab of padding may be taken or not.

    Beside a large state, the branch keeps the assembler from loading far ahead and then spilling.
    """
    return not mode.has_large_state or TILE * c < factors.channels


@device
def _write(
    mode: Mode, state: State, factors: Factors, columns: Tile, rows: Stack, decays: bool
) -> None:
    """Add a product to the state, which first `decays` or doesn't."""
    remainder = rounded(columns - rounded(columns))
    for c in unrolled(mode.slabs):
        if _has_slab(mode, factors, c):
            gamma = gamma_at(factors, c) if decays else no_decay(mode)
            change = dot(columns, rows[c], start_update(mode, state, c, gamma))
            if mode.is_half and decays != mode.is_reverse:  # these are the rows with remainders
                change = dot(columns, factors.remainders[c], dot(remainder, rows[c], change))
            finish_update(mode, state, c, gamma, change)


@device
def advance(mode: Mode, state: State, factors: Factors, values: Tile) -> Tile:
    """Return O, or if the mode `records`, U."""
    residuals, seen = values, zeros(mode, TILE, TILE)
    for c in unrolled(mode.slabs):
        if _has_slab(mode, factors, c):
            residuals = dot(state.values[c], factors.erasers[c], residuals)
            seen = dot(state.values[c], factors.queries[c], seen)
    writes = _causal(mode, residuals, factors.triangles[0], residuals)
    result = writes if mode.records else _causal(mode, writes, factors.triangles[1], seen)
    _write(mode, state, factors, writes, factors.writers, True)
    return result


@device
def retreat(mode: Mode, state: State, factors: Factors, d_outputs: Tile) -> Tile:
    """The transpose of `advance`. Return the cotangent of βV."""
    d_writes = dot(d_outputs, factors.triangles[1])
    for c in unrolled(mode.slabs):
        if _has_slab(mode, factors, c):
            d_writes = dot(state.values[c], factors.writers[c], d_writes)
    _write(mode, state, factors, d_outputs, factors.queries, True)
    d_residuals = dot(d_writes, factors.triangles[0], d_writes)
    _write(mode, state, factors, d_residuals, factors.erasers, False)
    return d_residuals
