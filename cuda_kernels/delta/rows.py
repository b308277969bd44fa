"""The steps of the gradients that need a token's whole row, for the tokens of one chunk."""

from ..control import rolled, unrolled
from ..jit import device
from ..tiles import TILE, Tile, conj, read, real_zeros, row_sums, write
from ..views import View
from .mode import Mode
from .tokens import LOADS


@device
def remove_radial(mode: Mode, given: View, factors: Tile, grads: View) -> None:
    """A row that is normalised, by these factors, has no gradient along itself."""
    products = real_zeros(mode, TILE, TILE)
    for first in rolled(0, given.shape[1], TILE * LOADS):
        for c in unrolled(LOADS):
            unit = factors * read(mode, given[:, first:][:, TILE * c :], TILE, TILE)
            grad = read(mode, grads[:, first:][:, TILE * c :], TILE, TILE)
            products += (conj(unit) * grad).real
    along = row_sums(products)
    upcoming = read(mode, given, TILE, TILE), read(mode, grads, TILE, TILE)
    for c in rolled(0, given.shape[1], TILE):
        x, old = upcoming
        upcoming = (
            read(mode, given[:, c + TILE :], TILE, TILE),
            read(mode, grads[:, c + TILE :], TILE, TILE),
        )
        write(grads[:, c:], old - along * (factors * x))


@device
def sum_slabs(mode: Mode, parts: View, total: View) -> None:
    sums = real_zeros(mode, TILE, TILE)
    for c in rolled(0, parts.shape[1], TILE):
        sums += read(mode, parts[:, c:], TILE, TILE)
    write(total, row_sums(sums))
