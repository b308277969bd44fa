"""Planning a Gauss transform's blocks, and adding up their products."""

import math
from typing import NamedTuple

import numpy as np

from ..._core.backend import Execution
from ..._core.problems import Array
from ..._core.progress import progress_bar
from ...softmax._planning.gauss_blocks import Block, Side, partition
from ...softmax._planning.gauss_costs import GaussBudget, Spline, grid_seconds
from ...softmax._planning.report import current_plan
from ..runtime.fork_join import ForkJoinPool
from .grid import GridBlock
from .pairs import PairBlock


class BlockSum(NamedTuple):
    """The CPU's `GaussOperator`."""

    shape: tuple[int, int]
    blocks: list[GridBlock | PairBlock]

    def transposed(self) -> "BlockSum":
        blocks = [x._replace(queries=x.points, points=x.queries) for x in self.blocks]  # type: ignore[arg-type]
        return BlockSum((self.shape[1], self.shape[0]), blocks)

    def apply(self, weights: Array, how: Execution) -> Array:
        sums = np.zeros((len(weights), self.shape[0]))
        total = len(weights) * sum(block.queries.size for block in self.blocks)
        with progress_bar(total, how.progress) as advance:
            pool = ForkJoinPool(how.workers, advance)
            for block in self.blocks:
                block.add(weights, sums, pool)
        return sums


def plan(queries: Array, points: Array, widths: Array, eps: float, how: Execution) -> BlockSum:
    """See `BackendProtocol.plan_gauss_transform`."""
    shape, pool = (len(queries), len(points)), ForkJoinPool(how.workers)
    budget = GaussBudget.split(eps, len(widths), max(shape))
    rows = _side(queries)
    with np.errstate(over="ignore", under="ignore"):
        blocks = partition(rows, rows if points is queries else _side(points), widths, budget)
    spline = _shared_spline([block for block in blocks if block.is_grid], widths, budget)

    def prepare(block: Block) -> GridBlock | PairBlock:
        if block.is_grid and spline:
            return GridBlock.of(block, widths, spline, budget.longest_sum)
        return PairBlock.of(block, widths, budget.reach)

    if report := current_plan():
        for block in blocks:
            report.add_cell("convolution" if block.is_grid else "pairs", block.queries.size)
    return BlockSum(shape, pool.map(prepare, blocks))


def _side(x: Array) -> Side:
    return Side.of(np.array(x.T, float, order="C"), np.arange(len(x)))


def _shared_spline(blocks: list[Block], widths: Array, budget: GaussBudget) -> Spline | None:
    """The quickest for all the grids. With several, their error bounds would add up."""

    def seconds(spline: Spline) -> float:
        return math.fsum(grid_seconds(x.lengths(widths), x.size, spline) for x in blocks)

    # The highest order comes first, to win a tie at infinity: its grids have the coarsest step.
    return min(reversed(budget.splines), key=seconds, default=None)
