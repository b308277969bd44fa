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
def costs_like_a_cpu(request, fit, monkeypatch):
    """A GPU would sum most tests' inputs pair by pair, so it is given costs under which it takes
    the paths that a CPU with AVX2 does, whatever the host has. Tests for hardware keep its own.
    """
    if not request.node.get_closest_marker("gpu") or request.node.get_closest_marker("hardware"):
        return
    once = "grids", "small_cell", "tree", "small_gaussian", "pairs_per_visit"
    costs = COSTS._replace(
        term=COSTS.term * VECTOR_BYTES / 32 * fit.shrink,
        has_exponential_splines=False,
        triangle=fit(4 * COSTS.triangle),
        prefix_columns=0,
        **{name: getattr(COSTS, name) / fit.shrink for name in once},
    )
    monkeypatch.setattr("sfda_numba._gpu.softmax.costs.COSTS", costs)
