"""The constants in which the backends' plans differ. They affect time, and never the error."""

from typing import NamedTuple

from .._budget import Budget

#: Value columns are padded to a multiple of this.
CHANNELS = 4


def channels_for(dv: int) -> int:
    """The padded width of `dv` value columns and a column of ones."""
    return (dv // CHANNELS + 1) * CHANNELS


class Costs(NamedTuple):
    """Rough times in seconds, and sizes."""

    #: One term of one pair, for each byte of its weight.
    term: float
    #: Spreading or interpolating a point: once, and for each unit of its arithmetic.
    point: float
    stencil: float
    #: A cell's grids: once, and for each product with `CHANNELS` entries in their transform.
    grids: float
    product: float
    #: The most bytes in a cell's grid, for each number of axes.
    grid_bytes: tuple[int, ...]
    #: Whether its splines are exponential ones, rather than cardinal.
    has_exponential_splines: bool

    #: Pruning a key or partitioning a query, in one cell.
    visit: float
    #: In a leaf, pruning and staging a key cost as much as this many of its pairs.
    pairs_per_visit: float
    #: A cell that takes less than this by pairs isn't worth planning in Python.
    small_cell: float
    #: The tree at best: once, and for each coordinate and value of a query or key.
    tree: float
    tree_entry: float

    #: The forecast of pruning, which runs on the host, reads at most this many queries.
    forecast_queries: int
    #: Looking for a low rank, for each query or key and each pair of axes.
    basis: float
    #: One more column of one query or key.
    column: float
    #: A causal triangle with up to this many queries is summed densely.
    triangle: int

    #: A Gaussian sum that takes less than this by pairs isn't worth a convolution.
    small_gaussian: float
    #: An entry of the convolution's grid: once, on each axis, and for each step in a bandwidth.
    node: tuple[float, float, float]
    convolution_bytes: int
    #: What the tree would take in its place, for each point and axis.
    gaussian_tree: float

    #: On a line, the prefix method beats the tree if there are fewer value columns than this.
    prefix_columns: int = 0

    def pair_seconds(self, d: int, columns: int, budget: Budget) -> float:
        return (d + max(columns, 4) + 8) * budget.dtype.itemsize * self.term

    def point_seconds(self, order: int, d: int, channels: int) -> float:
        units = 8 * d - 4 + 0.6 * order * d + channels / CHANNELS * (3 + 0.6 * order**d)
        return float(self.point + self.stencil * units)
