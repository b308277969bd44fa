import pytest

from sfda_numba._cpu.softmax import grids


@pytest.fixture
def by_moments(monkeypatch):
    """The number of queries of each cell that goes through moments."""
    sizes, solve = [], grids.solve

    def spy(cell, *arguments):
        sizes.append(len(cell.queries))
        solve(cell, *arguments)

    monkeypatch.setattr(grids, "solve", spy)
    return sizes
