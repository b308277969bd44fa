"""The plan that a call took, for tests and for tuning. Nothing is recorded unless someone asks.

>>> from sfda_numba import attention
>>> with recording() as plan:
...     _ = attention([[1, 2], [2, 4]], [[1, 0], [0, 1], [3, 3]], [1, 2, 3], method="halfspace")
>>> plan.choices
[Choice(method='halfspace', entries=1, rank=1)]
>>> plan.queries("pairs"), plan.queries("moments")
(2, 0)
"""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

#: What became of a cell. Only a backward pass recentres one, to sum it about an origin of its own.
Kind: TypeAlias = Literal[
    "pairs", "moments", "prefix", "convolution", "split", "peeled", "rotated", "recentred"
]


class Choice(NamedTuple):
    """The method for some batch entries."""

    method: str
    entries: int
    #: The number of axes that it was given, after any rank reduction.
    rank: int


class CellRecord(NamedTuple):
    kind: Kind
    #: For a convolution, only the queries that it settled.
    queries: int


@dataclass
class Plan:
    """Threads append to these lists in any order."""

    choices: list[Choice] = field(default_factory=list)
    cells: list[CellRecord] = field(default_factory=list)
    #: On the GPU, the number of cells in each level of the tree.
    levels: list[int] = field(default_factory=list)
    #: For each use of the dense backward kernel, the precision that sufficed, or None if none did.
    backward_dtypes: list[np.dtype[Any] | None] = field(default_factory=list)

    def add_cell(self, kind: Kind, queries: int) -> None:
        self.cells.append(CellRecord(kind, int(queries)))

    def queries(self, *kinds: Kind) -> int:
        """The number of queries in all the cells of these kinds."""
        return sum(cell.queries for cell in self.cells if cell.kind in kinds)


_PLAN: contextvars.ContextVar[Plan | None] = contextvars.ContextVar("plan", default=None)

#: The plan that is being recorded, if any. Worker threads don't see it, so it is passed to them.
current_plan = _PLAN.get


@contextlib.contextmanager
def recording() -> Iterator[Plan]:
    """Collect the plans of the softmax calls that this thread makes in the block."""
    token = _PLAN.set(plan := Plan())
    try:
        yield plan
    finally:
        _PLAN.reset(token)
