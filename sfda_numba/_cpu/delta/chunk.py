"""The chunk-WY method.

With λ the decays, e the erase keys and γ_t = λ_t ⋯ λ_1, a chunk takes the state S to

    u_t = β_t v_t* − (γ_t e_t)* S − Σ_{s<t} (e_t* y_ts) u_s     the writes, by substitution
    o_t* = (γ_t q_t)* S + Σ_{s≤t} (q_t* y_ts) u_s
    S ← γ S + Σ_s y_s u_s

where y_ts = λ_t ⋯ λ_{s+1} k_s comes from the paper's recursion Y_t = [λ_t Y_{t−1}, k_t]. That takes
products alone, so no decay is too strong. No sum has a term for a later token, not even one
multiplied by zero, so a NaN can't reach an earlier token's output.
"""

import math

from ..primitives.elementary import exp
from ..primitives.packing import copy, gather
from ..runtime.jit import inline, step
from ..simd import (
    Span,
    Tile,
    View,
    conj,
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
from .frame import checked, defer_decay
from .workspace import CHUNK, PANEL, ROWS, Factors, Frame, Tokens


@inline
def to_panels(state: View, panels: View) -> None:
    """Copy a state of any dtype into panels, with zeros in any columns that it lacks."""
    width = panels.shape[2]
    for p in range(-(-state.shape[1] // width)):
        gather(state[:, p * width :], panels[p])


@inline
def from_panels(panels: View, state: View) -> None:
    (d, size), width = state.shape, panels.shape[2]
    for p in range(-(-size // width)):
        copy(panels[p, :d], state[:, p * width : (p + 1) * width])


@step
def build_readers(
    tokens: Tokens, count: int, d: int, frame: Frame, factors: Factors, is_last: bool
) -> float:
    """Decay the erase keys and queries from the chunk's start. `tokens.log_decay` becomes λ.

    Return the log decay over the chunk of whichever of the first `d` channels decays least.
    """
    decay, readers, deferred = tokens.log_decay, factors.readers, frame.deferred
    channels, width = decay.shape[1], lanes(decay, 1)
    weakest = zeros(decay, span(0, width)) - math.inf
    for c in spans(channels, width):
        log_gamma = zeros(decay, c)
        for t in range(count):
            log_gamma += checked(decay[t, c])
        factors.gamma[0, c] = log_gamma
        weakest = maximum(where(positions(c) < d, log_gamma, -math.inf), weakest)
    for rows in spans(count, 4):  # several rows at once, for the exponential's long latency
        for c in spans(channels, width):
            decay[rows, c] = exp(checked(decay[rows, c]))
    for c in spans(channels, width):
        gamma = deferred[c]
        for t in range(count):
            gamma *= decay[t, c]
            readers[t, c] = gamma * conj(tokens.erase[t, c])
            readers[CHUNK + t, c] = gamma * conj(tokens.q[t, c])
    for c in spans(channels, width):
        defer_decay(frame, c, factors.gamma[0, c], factors.gamma, is_last)
    return lane_max(weakest)


@step
def build_writers(tokens: Tokens, count: int, deferred: View, factors: Factors) -> None:
    """Run the recursion for Y, and take its products with each erase key and query on the way."""
    writers, overlaps, decay = factors.writers, factors.overlaps, tokens.log_decay
    channels, width = writers.shape[1], lanes(writers, 1)
    for t in range(count):
        for earlier in spans(t, 4):
            with_erase = with_query = zeros(writers, (earlier, span(0, width)))
            for c in spans(channels, width):
                writers[earlier, c] = y = decay[t, c] * writers[earlier, c]
                with_erase = fma(conj(tokens.erase[t, c]), y, with_erase)
                with_query = fma(conj(tokens.q[t, c]), y, with_query)
            overlaps[t, earlier] = row_sums(with_erase)
            overlaps[CHUNK + t, earlier] = row_sums(with_query)
        own = zeros(writers, span(0, width))
        for c in spans(channels, width):
            writers[t, c] = k = tokens.k[t, c]
            own = fma(conj(tokens.q[t, c]), k, own)
        overlaps[CHUNK + t, t] = lane_sum(own)
    for c in spans(channels, width):
        inverse = 1.0 / deferred[c]
        for t in range(count):
            writers[t, c] *= inverse


@step
def read_state(panel: View, readers: View, reads: View) -> None:
    """Multiply the readers by one panel of the state."""
    columns = span(0, lanes(panel, PANEL))
    for rows in spans(readers.shape[0], ROWS):
        total = zeros(panel, (rows, columns))
        for i in range(panel.shape[0]):
            total = fma(readers[rows, i, None], panel[i, columns], total)
        reads[rows, columns] = total


@step
def solve_writes(v: View, beta: View, overlaps: View, reads: View, scale: float, out: View) -> None:
    """Find the outputs for one panel of values, and leave the writes in the first rows of `reads`.

    Rows past the end of a short chunk are computed from stale data, and never used.
    """
    columns = span(0, lanes(reads, PANEL))
    for t in range(CHUNK):
        write = beta[t, 0] * conj(v[t, columns]) - reads[t, columns]
        output = reads[CHUNK + t, columns]
        for s in range(t):
            earlier = reads[s, columns]
            write = fma(-overlaps[t, s], earlier, write)
            output = fma(overlaps[CHUNK + t, s], earlier, output)
        reads[t, columns] = write
        out[t, columns] = scale * conj(fma(overlaps[CHUNK + t, t], write, output))


@inline
def _add_writes(total: Tile, rows: Span, writers: View, writes: View) -> Tile:
    columns = span(0, lanes(writes, PANEL))
    for t in range(writers.shape[0]):
        total = fma(writers[t, rows, None], writes[t, columns], total)
    return total


@step
def update_state(
    panel: View, target: View, writers: View, writes: View, gamma: View, is_last: bool
) -> None:
    """Decay one panel of the state and add the writes, summed first so as to round once."""
    columns = span(0, lanes(panel, PANEL))
    for rows in spans(panel.shape[0], ROWS):
        total = _add_writes(zeros(panel, (rows, columns)), rows, writers, writes)
        if is_last:
            total = fma(gamma[1, rows, None], panel[rows, columns], total)
        target[rows, columns] = fma(gamma[0, rows, None], panel[rows, columns], total)


@step
def update_compensated(panel: View, errors: View, writers: View, writes: View, gamma: View) -> None:
    """`update_state` with Kahan summation: each addition's rounding error goes into the next.

    Where little decays, steady small writes would otherwise lose the same part of every chunk.
    """
    columns = span(0, lanes(panel, PANEL))
    for rows in spans(panel.shape[0], ROWS):
        total = _add_writes(gamma[0, rows, None] * errors[rows, columns], rows, writers, writes)
        old = gamma[0, rows, None] * panel[rows, columns]
        panel[rows, columns] = new = old + total
        errors[rows, columns] = total - (new - old)
