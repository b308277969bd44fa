"""The chunk-WY method.

With λ the decays, e the erase keys and γ_t = λ_t ⋯ λ_1, a chunk takes the state S to

    u_t = β_t v_t* − (γ_t e_t)* S − Σ_{s<t} (e_t* y_ts) u_s     the writes, by substitution
    o_t* = (γ_t q_t)* S + Σ_{s≤t} (q_t* y_ts) u_s
    S ← γ S + Σ_s y_s u_s

where y_ts = λ_t ⋯ λ_{s+1} k_s is built in `factors`. No sum has a term for a later token, not even
one multiplied by zero, so a NaN can't reach an earlier token's output.
"""

from ..primitives.packing import copy, gather
from ..runtime.jit import inline, step
from ..simd import (
    Span,
    Tile,
    View,
    conj,
    fma,
    lanes,
    span,
    spans,
    zeros,
)
from .workspace import CHUNK, PANEL, ROWS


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
