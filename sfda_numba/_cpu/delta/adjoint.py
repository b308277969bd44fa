"""The gradients of one chunk, in the frame. The notation is that of `chunk`.

Let D be the cotangent of the chunk's last state, ρ_t that of the read q_t* S_t, and w_t that of the
write u_t. The rows −w and ρ are `d_reads`, the cotangents of the reads by e and q:

    w_s = y_s* D + Σ_{t≥s} (y_ts* q_t) ρ_t − Σ_{t>s} (y_ts* e_t) w_t     by substitution, backwards
    D ← γ D + Σ_t γ_t (q_t ρ_t − e_t w_t)

Every other gradient is a sum over paths from a source, which is the first state or a write, to a
sink, which is a read or D. A step's decay gets just the paths that cross it. Those all carry that
decay, so its gradient has a small relative error, where a running sum over tokens would cancel.
"""

from ..runtime.jit import complex_step, inline, step
from ..simd import (
    Span,
    Tile,
    View,
    conj,
    fma,
    imag,
    lanes,
    quarter_turn,
    real,
    row_sums,
    span,
    spans,
    zeros,
)
from .tape import ChunkGradients, Products
from .workspace import CHUNK, PANEL, ROWS, Tokens


@complex_step
def conjugate(block: View) -> None:
    for t in range(block.shape[0]):
        for c in spans(block.shape[1], lanes(block, 1)):
            block[t, c] = conj(block[t, c])


@step
def solve_d_reads(cotangent: View, overlaps: View, d_reads: View, scale: float) -> None:
    """Find one panel of `d_reads`, whose first rows hold y* D on entry.

    The outputs' cotangent is replaced by conj(w).
    """
    columns = span(0, lanes(d_reads, PANEL))
    for s in range(CHUNK - 1, -1, -1):
        d_reads[CHUNK + s, columns] = read = scale * conj(cotangent[s, columns])
        write = fma(overlaps[CHUNK + s, s].conjugate(), read, d_reads[s, columns])
        through_reads = zeros(d_reads, columns)
        for t in range(s + 1, CHUNK):
            write = fma(overlaps[t, s].conjugate(), d_reads[t, columns], write)
            overlap = overlaps[CHUNK + t, s].conjugate()
            through_reads = fma(overlap, d_reads[CHUNK + t, columns], through_reads)
        write += through_reads
        d_reads[s, columns], cotangent[s, columns] = -write, conj(write)


@step
def contract(panels: View, tokens: View, target: View) -> None:
    """``target[t, i] = Σ_j panels[i, j] · conj(tokens[t, j])``, for j through all the panels."""
    width = lanes(panels, 1)
    left, right = span(0, width), span(width, width)
    for rows in spans(target.shape[1], ROWS):
        for t in range(0, target.shape[0], 2):
            first = second = zeros(panels, (rows, left))
            for p in range(panels.shape[0]):
                block = panels[p, rows, left]
                first = fma(conj(tokens[p, t, left]), block, first)
                second = fma(conj(tokens[p, t + 1, left]), block, second)
                block = panels[p, rows, right]
                first = fma(conj(tokens[p, t, right]), block, first)
                second = fma(conj(tokens[p, t + 1, right]), block, second)
            target[t, rows], target[t + 1, rows] = row_sums(first), row_sums(second)


@step
def _match_rows(state: View, cotangent: View, target: View) -> None:
    columns = span(0, lanes(state, PANEL))
    for rows in spans(target.shape[0], ROWS):
        total = zeros(state, (rows, columns))
        for p in range(state.shape[0]):
            total = fma(conj(state[p, rows, columns]), cotangent[p, rows, columns], total)
        target[rows] = row_sums(total)


@inline
def direct_paths(state: View, cotangent: View, carried: View, rotates: bool) -> None:
    """The paths from the first state straight to the last, without their decay."""
    _match_rows(state, cotangent, carried[0])
    if rotates:  # only the sum over each pair of rows matters
        _match_rows(state, cotangent[:, 1:], carried[1])
        _match_rows(state[:, 1:], cotangent, carried[2])
        for i in range(0, carried.shape[1], 2):
            carried[1, i + 1] = -carried[2, i]


@step
def follow_paths(
    tokens: Tokens, products: Products, gradients: ChunkGradients, rotates: bool
) -> None:
    """Fill in all the gradients but that of beta. `tokens.log_decay` holds λ."""
    for c in spans(gradients.q.shape[1], lanes(gradients.phase, 1)):
        _from_sources(tokens, products, gradients, c)
        if rotates:
            _from_sinks(tokens, products, gradients, c, True)
        _from_sinks(tokens, products, gradients, c, False)


@inline
def _from_sources(tokens: Tokens, products: Products, gradients: ChunkGradients, c: Span) -> None:
    """Decay the sources forward in time, which gives the readers' gradients."""
    keys, pairs, lane = products.keys, products.pairs, span(0, c)
    gamma = zeros(products.gammas, c) + 1.0
    for t in range(CHUNK):
        decay, k = tokens.log_decay[t, c], tokens.k[t, c]
        products.gammas[t, lane] = gamma = gamma * decay
        keys[t, t, lane] = k
        erase = gamma * products.read[t, c]
        q = fma(pairs[CHUNK + t, t], k, gamma * products.read[CHUNK + t, c])
        for s in range(t):
            keys[t, s, lane] = y = decay * keys[t - 1, s, lane]
            erase, q = fma(pairs[t, s], y, erase), fma(pairs[CHUNK + t, s], y, q)
        gradients.erase[t, c], gradients.q[t, c] = erase, q


@inline
def _rotated(source: Tile, is_rotated: bool) -> Tile:
    return conj(quarter_turn(source) if is_rotated else source)


@inline
def _from_sinks(
    tokens: Tokens, products: Products, gradients: ChunkGradients, c: Span, is_rotated: bool
) -> None:
    """Decay the sinks back in time, which gives the keys' gradients.

    Their products with the sources give the decay's gradient. With the sources rotated by a right
    angle, they give the rotation's instead.
    """
    pairs, read, lane = products.pairs, products.read, span(0, c)
    for s in range(CHUNK):
        gradients.k[s, c] = products.written[s, c]
    carried = products.carried[int(is_rotated), c]
    for t in range(CHUNK - 1, -1, -1):
        q, erase, decay = tokens.q[t, c], tokens.erase[t, c], tokens.log_decay[t, c]
        carried = fma(q, _rotated(read[CHUNK + t, c], is_rotated), carried)
        carried = fma(erase, _rotated(read[t, c], is_rotated), carried)
        crossing, carried = products.gammas[t, lane] * carried, decay * carried
        for s in range(t):
            sinks = fma(pairs[t, s].conjugate(), erase, gradients.k[s, c])
            sinks = fma(pairs[CHUNK + t, s].conjugate(), q, sinks)
            crossing = fma(_rotated(products.keys[t, s, lane], is_rotated), sinks, crossing)
            gradients.k[s, c] = decay * sinks
        gradients.k[t, c] = fma(pairs[CHUNK + t, t].conjugate(), q, gradients.k[t, c])
        if is_rotated:
            gradients.rotation[t, c] = real(crossing)
        else:
            gradients.log_decay[t, c], gradients.phase[t, c] = real(crossing), imag(crossing)
