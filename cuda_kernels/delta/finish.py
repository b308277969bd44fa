"""The parts of the gradients that are sums along a token's row, or over the heads that share it."""

from typing import NamedTuple

from numba import cuda

from ..control import rolled, split, warp_number
from ..jit import WARP, device, kernel
from ..tiles import TILE, Tile, conj, like, prefetch, read, real_zeros, row_sums, write
from ..views import View
from .mode import Mode

WARPS = 4


class Keys(NamedTuple):
    """Of the queries or of the keys: as given, their `Slopes`, and their gradient."""

    given: View
    slopes: View
    gradient: View


class Gate(NamedTuple):
    """Of beta or a decay for each head: parts of the gradient, and room for their sum."""

    slopes: View
    gradient: View


@device
def _summed(mode: Mode, slopes: View, c: int) -> Tile:
    total = like(mode, read(mode, slopes[:, 0, c:], TILE, TILE))
    for h in rolled(1, slopes.shape[1]):
        total += read(mode, slopes[:, h, c:], TILE, TILE)
    return total


@device
def _finish_keys(
    mode: Mode, keys: Keys, norms: View, normalize: bool, b: int, t: int, h: int, group: int
) -> None:
    given, slopes = keys.given[b, t:, h], keys.slopes[b, t:, h * group : (h + 1) * group]
    gradient, factors = keys.gradient[b, t:, h], read(mode, norms, TILE, 1)
    products = real_zeros(mode, TILE, TILE)
    prefetch(given[:, : gradient.shape[1] * normalize])
    prefetch(slopes[:, 0, : gradient.shape[1]])
    for c in rolled(0, gradient.shape[1] * normalize, TILE):
        unit = factors * read(mode, given[:, c:], TILE, TILE)
        products += (conj(unit) * _summed(mode, slopes, c)).real
    along = row_sums(products)
    for c in rolled(0, gradient.shape[1], TILE):
        slope = _summed(mode, slopes, c)
        if normalize:
            slope = factors * (slope - along * (factors * read(mode, given[:, c:], TILE, TILE)))
        write(gradient[:, c:], slope)


@device
def _finish_gate(mode: Mode, gate: Gate, b: int, t: int, h: int) -> None:
    slopes, total = gate.slopes[b, t:, h], real_zeros(mode, TILE, TILE)
    for c in rolled(0, slopes.shape[1] * gate.gradient.shape[3], TILE):
        total += read(mode, slopes[:, c:], TILE, TILE)
    write(gate.gradient[b, t:, h], row_sums(total))


@kernel(threads=WARP * WARPS, blocks=8)
def finish(
    mode: Mode, q: Keys, k: Keys, beta: Gate, log_decay: Gate, norms: View, normalize: bool
) -> None:
    """A warp has 16 tokens of one key head. Slopes that are final have an empty gradient."""
    batch, length, heads, _ = k.given.shape
    job, h = split(cuda.blockIdx.x * WARPS + warp_number(), heads)
    b, chunk = split(job, split(length + TILE - 1, TILE)[0])
    if b < batch:
        t, group = TILE * chunk, split(norms.shape[2], heads)[0]
        _finish_keys(mode, q, norms[b, t:, h * group], normalize, b, t, h, group)
        _finish_keys(mode, k, norms[b, t:, h * group, 1:], normalize, b, t, h, group)
        for member in rolled(h * group, (h + 1) * group):
            _finish_gate(mode, beta, b, t, member)
            _finish_gate(mode, log_decay, b, t, member)
