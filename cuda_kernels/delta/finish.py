"""The parts of the gradients that are sums along a token's row, or over the heads that share it."""

from typing import NamedTuple

from numba import cuda

from ..control import warp_number
from ..jit import WARP, device, kernel
from ..tiles import TILE, Tile, conj, read, real_zeros, row_sums, write, zeros
from ..views import View
from .mode import Mode

WARPS = 4


class Keys(NamedTuple):
    """Of the queries or of the keys: as given, their `Slopes`, and their gradient."""

    given: View
    slopes: View
    gradient: View


class Values(NamedTuple):
    given: View
    #: It comes holding the cotangent of βV.
    gradient: View
    beta: View
    beta_slopes: View
    beta_gradient: View


@device
def _summed(mode: Mode, slopes: View, c: int) -> Tile:
    total = zeros(mode, TILE, TILE)
    for h in range(slopes.shape[1]):
        total += read(mode, slopes[:, h, c:], TILE, TILE)
    return total


@device
def _finish_keys(
    mode: Mode, keys: Keys, norms: View, normalize: bool, b: int, t: int, h: int, group: int
) -> None:
    given, slopes = keys.given[b, t:, h], keys.slopes[b, t:, h * group : (h + 1) * group]
    gradient, factors = keys.gradient[b, t:, h], read(mode, norms, TILE, 1)
    products = real_zeros(mode, TILE, TILE)
    for c in range(0, gradient.shape[1] * normalize, TILE):
        unit = factors * read(mode, given[:, c:], TILE, TILE)
        products += (conj(unit) * _summed(mode, slopes, c)).real
    along = row_sums(products)
    for c in range(0, gradient.shape[1], TILE):
        slope = _summed(mode, slopes, c)
        if normalize:
            slope = factors * (slope - along * (factors * read(mode, given[:, c:], TILE, TILE)))
        write(gradient[:, c:], slope)


@device
def _finish_values(mode: Mode, values: Values, has_erase: bool, b: int, t: int, h: int) -> None:
    given, gradient, slopes = (
        values.given[b, t:, h],
        values.gradient[b, t:, h],
        values.beta_slopes[b, t:, h],
    )
    beta, total = read(mode, values.beta[b, t:, h], TILE, 1), real_zeros(mode, TILE, TILE)
    for c in range(0, 0 if has_erase else slopes.shape[1], TILE):
        total += read(mode, slopes[:, c:], TILE, TILE)
    for c in range(0, given.shape[1], TILE):
        slope = read(mode, gradient[:, c:], TILE, TILE)
        total += (conj(slope) * read(mode, given[:, c:], TILE, TILE)).real
        write(gradient[:, c:], beta * slope)
    write(values.beta_gradient[b, t:, h], row_sums(total))


@kernel(threads=WARP * WARPS, blocks=4)
def finish(
    mode: Mode, q: Keys, k: Keys, values: Values, norms: View, normalize: bool, has_erase: bool
) -> None:
    """A warp has 16 tokens of one key head. Keys whose slopes are final have an empty gradient."""
    batch, length, heads, _ = k.given.shape
    job, h = divmod(cuda.blockIdx.x * WARPS + warp_number(), heads)
    b, chunk = divmod(job, (length + TILE - 1) // TILE)
    if b < batch:
        t, group = TILE * chunk, norms.shape[2] // heads
        _finish_keys(mode, q, norms[b, t:, h * group], normalize, b, t, h, group)
        _finish_keys(mode, k, norms[b, t:, h * group, 1:], normalize, b, t, h, group)
        for member in range(h * group, (h + 1) * group):
            _finish_values(mode, values, has_erase, b, t, member)
