import importlib
import zlib
from typing import NamedTuple

import pytest

from sfda_numba._cpu.runtime.machine import VECTOR_BYTES
from sfda_numba._cpu.softmax.costs import COSTS

# The simulator gets this many times fewer points.
_SHRINK = 12


class Fit(NamedTuple):
    """Fits a test to the machine that runs it. Only for the simulator does that change it."""

    shrink: int
    #: It differs from test to test, so that together they take every case of a sweep.
    turn: int

    def __call__(self, points):
        return points // self.shrink

    def spacing(self, d):
        """How much farther apart that leaves the points."""
        return self.shrink ** (1 / d)

    def some(self, cases, step, row):
        """One case in every `step` of a sweep's row. Row 0, which suits moments, stays whole."""
        return cases[(self.turn + row) % step :: step] if self.shrink > 1 and row else cases


@pytest.fixture
def fit(request):
    is_simulated = request.config.getoption("--gpu") == "simulated"
    return Fit(_SHRINK if is_simulated else 1, zlib.crc32(request.node.name.encode()))


@pytest.fixture(autouse=True)
def kernels(request, fit, monkeypatch):
    """The package of the backend under test.

    A GPU would sum most tests' inputs pair by pair, so it is given costs under which it takes the
    paths that a CPU with AVX2 does, whatever the host has. Tests for hardware keep its own costs.
    """
    if not request.node.get_closest_marker("gpu"):
        return "sfda_numba._cpu.softmax"
    if request.node.get_closest_marker("hardware"):
        return "sfda_numba._gpu.softmax"
    once = "grids", "small_cell", "tree", "small_gaussian", "pairs_per_visit"
    costs = COSTS._replace(
        term=COSTS.term * VECTOR_BYTES / 32 * fit.shrink,
        triangle=fit(4 * COSTS.triangle),
        **{name: getattr(COSTS, name) / fit.shrink for name in once},
    )
    monkeypatch.setattr("sfda_numba._gpu.softmax.costs.COSTS", costs)
    return "sfda_numba._gpu.softmax"


def _count(queries):
    """Those of one cell on the CPU, or of many lists on the GPU."""
    return queries.total if hasattr(queries, "total") else len(queries)


@pytest.fixture
def by_moments(kernels, monkeypatch):
    """The number of queries in each call of the moment method."""
    moments = importlib.import_module(f"{kernels}.moments")
    sizes, solve = [], moments.solve

    def spy(*arguments):
        sizes.append(_count(next(x.queries for x in arguments if hasattr(x, "queries"))))
        solve(*arguments)

    monkeypatch.setattr(moments, "solve", spy)
    return sizes


@pytest.fixture
def by_convolution(kernels, monkeypatch):
    """The number of queries that each Gaussian sum settles by one convolution."""
    convolution = importlib.import_module(f"{kernels}.convolution")
    sizes, solve = [], convolution.solve

    def spy(total, queries, keys):
        left = solve(total, queries, keys)
        sizes.append(_count(queries) - _count(left))
        return left

    monkeypatch.setattr(convolution, "solve", spy)
    return sizes
