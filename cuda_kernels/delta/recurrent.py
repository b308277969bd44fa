"""The recurrent method: a token at a time, with the state in registers."""

from numba import cuda

from ..control import split, unrolled, warp_number
from ..jit import WARP, device, kernel
from ..tiles import (
    TILE,
    Stack,
    Tile,
    coarse,
    read,
    registers,
    row_sums,
    stack,
    workspace,
    write,
    zeros,
)
from ..views import View
from .mode import Mode
from .sequences import WHOLE, Sequences, piece_at
from .state import (
    SplitDecay,
    State,
    finish_update,
    load_state,
    split_decay,
    start_update,
    store_state,
)
from .tokens import Tokens, head_of, read_slab, rows_of, squared_norms, valid, weighted, weights_at

#: The most warps that share the channels of a state.
WARPS = 8


@device
def _over_channels(products: Tile, exchange: Stack) -> Tile:
    """Sum along the rows, and then over the block's warps."""
    total = row_sums(products)
    if cuda.blockDim.x > WARP:
        cuda.syncthreads()
        exchange[warp_number()] = total
        cuda.syncthreads()
        total = exchange[0]
        for warp in range(1, cuda.blockDim.x >> 5):
            total += exchange[warp]
    return total


@kernel(threads=WARP * WARPS)
def recurrent(
    mode: Mode,
    sequences: Sequences,
    tokens: Tokens,
    values: View,
    output: View,
    initial: View,
    final: View,
) -> None:
    """A block has 16 value columns of one state, and each of its warps has some of the channels."""
    job, j = split(cuda.blockIdx.x, split(final.shape[3] + TILE - 1, TILE)[0])
    n, h = split(job, final.shape[1])
    piece, first = piece_at(sequences, n, WHOLE), warp_number() * TILE * mode.slabs
    head, columns = head_of(tokens, piece, h), slice(TILE * j, TILE * (j + 1))
    v, out = rows_of(values, piece, h)[:, columns], rows_of(output, piece, h)[:, columns]

    blank, row = zeros(mode, TILE, TILE), zeros(mode, 1, TILE)
    state = State(registers(blank, mode.slabs), registers(coarse(blank), mode.slabs))
    queries, keys = registers(row, mode.slabs), registers(row, mode.slabs)
    wholes, rests = registers(row.real, mode.slabs), registers(row.real, mode.slabs)
    exchange = stack(workspace(mode), zeros(mode, TILE, 1))

    load_state(mode, state, initial[n, h, first:, columns])
    for t in range(piece.stop - piece.start):
        weights = weights_at(mode, head, t, squared_norms(mode, head.q[t:], head.k[t:], 1.0))
        value, erased = read(mode, v[t:].T, TILE, 1), blank
        for c in unrolled(mode.slabs):
            x = weighted(mode, head, read_slab(mode, head, t, first + TILE * c), weights)
            gamma = split_decay(mode, valid(x.log_decay))
            queries[c], keys[c], wholes[c], rests[c] = x.q, x.k, gamma.whole, gamma.rest
            erased += state.values[c] * (x.erase * (gamma.whole + gamma.rest))
        written, seen = weights.beta * value - _over_channels(erased, exchange), blank
        for c in unrolled(mode.slabs):
            gamma = SplitDecay(wholes[c], rests[c])
            change = start_update(mode, state, c, gamma) + written * keys[c]
            finish_update(mode, state, c, gamma, change)
            seen += state.values[c] * queries[c]
        result = _over_channels(seen, exchange)
        if first == 0:
            write(out[t:].T, result)
    store_state(mode, state, final[n, h, first:, columns])
