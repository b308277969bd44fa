"""The recurrent method: two sweeps over the state for each token.

A long sequence works on a double-precision copy of the state, because single precision would round
away steps that are small. A few tokens update the state in place, as decoding needs.

The two rows of `decay` have the state's precision. They hold each decay and its rounding error, so
that a sequence that comes a token at a time accumulates no bias.
"""

import numpy as np

from ..primitives.elementary import exp
from ..primitives.packing import is_finite
from ..runtime.jit import inline, step
from ..simd import Span, Tile, View, astype, clip, column_sum, conj, fma, lanes, span, spans, zeros
from .frame import checked
from .workspace import Tokens

# This many registers of independent sums hide the latency of a multiply-add.
_STRIP = 4
# A state in main memory is swept this many rows at a time, which reads it nearly in order.
_BAND = 8


@inline
def _tabulate_decay(log_decay: View, count: int, d: int, decay: View) -> None:
    width = lanes(decay, 1)
    for t in range(count):  # end to end, so that small heads fill their vectors
        for c in spans(d, width):
            decay[0, span(t * d + c.start, width)] = log_decay[t, c]
    for c in spans(count * d, width):
        decay[0, c] = exact = exp(astype(checked(decay[0, c]), np.float64))
        decay[1, c] = exact - decay[0, c]


@inline
def _add_product(state: View, rows: range, columns: Span, weights: View, total: Tile) -> Tile:
    for i in rows:
        total = fma(weights[i], state[i, columns], total)
    return total


@inline
def _update(
    state: View, rows: range, columns: Span, k: View, q: View, decay: View, write: Tile, read: Tile
) -> Tile:
    """Decay `rows` and add the write. Return `read` plus their product with the query."""
    for i in rows:
        old = state[i, columns]
        state[i, columns] = new = fma(k[i], write, fma(decay[0, i], old, decay[1, i] * old))
        read = fma(q[i].conjugate(), new, read)
    return read


@inline
def _apply_to_strip(
    state: View, j: Span, tokens: Tokens, count: int, decay: View, scale: float
) -> None:
    d = state.shape[0]
    for t in range(count):
        own = decay[:, t * d :]
        write = tokens.beta[t, 0] * conj(astype(tokens.v[t, j], state))
        for i in range(d):
            write = fma(-own[0, i] * tokens.erase[t, i].conjugate(), state[i, j], write)
        read = _update(state, range(d), j, tokens.k[t], tokens.q[t], own, write, zeros(state, j))
        tokens.output[t, j] = scale * conj(read)


@inline
def _apply_in_registers(
    state: View, rows: Span, j: Span, tokens: Tokens, count: int, decay: View, scale: float
) -> None:
    """`_apply_to_strip` for one or two rows, where storing and reloading them would dominate."""
    held = state[rows, j]
    for t in range(count):
        factors = decay[0, span(t * rows.stop, rows), None]
        reader = factors * conj(tokens.erase[t, rows, None])
        write = fma(
            tokens.beta[t, 0], conj(astype(tokens.v[t, j], held)), -column_sum(reader * held)
        )
        held = fma(tokens.k[t, rows, None], write, factors * held)
        tokens.output[t, j] = scale * conj(column_sum(conj(tokens.q[t, rows, None]) * held))
    state[rows, j] = held


@step
def apply_to_copy(
    state: View, size: int, tokens: Tokens, count: int, decay: View, scale: float
) -> None:
    """Advance `size` columns of a padded state through the staged tokens, and fill in outputs."""
    _tabulate_decay(tokens.log_decay, count, state.shape[0], decay)
    wide, narrow = lanes(state, _STRIP), lanes(state, 1)
    whole = size // wide * wide
    for j in spans(whole, wide):
        _apply_to_strip(state, j, tokens, count, decay, scale)
    for start in range(whole, size, narrow):
        last = span(start, narrow)
        if state.shape[0] == 1:
            _apply_in_registers(state, span(0, 1), last, tokens, count, decay, scale)
        elif state.shape[0] == 2:
            _apply_in_registers(state, span(0, 2), last, tokens, count, decay, scale)
        else:
            _apply_to_strip(state, last, tokens, count, decay, scale)


@step
def apply_directly(state: View, tokens: Tokens, count: int, decay: View, scale: float) -> bool:
    """Advance a state in the caller's memory. Return whether it was finite to begin with."""
    d, size = state.shape
    _tabulate_decay(tokens.log_decay, count, d, decay)
    wide, narrow = lanes(state, _STRIP), lanes(state, 1)
    whole = size // wide * wide
    was_finite = True
    for t in range(count):
        q, k, erase, own = tokens.q[t], tokens.k[t], tokens.erase[t], decay[:, t * d :]
        write, read = tokens.v[t], tokens.output[t]
        for c in spans(size, narrow):
            write[c], read[c] = tokens.beta[t, 0] * conj(write[c]), 0.0
        for c in spans(d, narrow):
            erase[c] = -own[0, c] * conj(erase[c])

        for first in range(0, d, _BAND):
            rows = range(first, min(first + _BAND, d))
            for j in spans(whole, wide):
                write[j] = _add_product(state, rows, j, erase, write[j])
            for start in range(whole, size, narrow):
                c = span(start, narrow)
                write[c] = _add_product(state, rows, clip(c, size), erase, write[c])

        if t == 0:  # a finite write implies a finite state, which saves a sweep to check it
            was_finite = is_finite(tokens.v[:1, :size]) or is_finite(state)

        for first in range(0, d, _BAND):
            rows = range(first, min(first + _BAND, d))
            for j in spans(whole, wide):
                read[j] = _update(state, rows, j, k, q, own, write[j], read[j])
            for start in range(whole, size, narrow):
                c = span(start, narrow)
                read[c] = _update(state, rows, clip(c, size), k, q, own, write[c], read[c])

        for c in spans(size, narrow):
            read[c] = scale * conj(read[c])
    return was_finite
