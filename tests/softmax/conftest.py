import pytest

from sfda_numba._cpu.softmax import convolution, moments


@pytest.fixture
def by_moments(monkeypatch):
    """The number of queries of each cell that goes through moments."""
    sizes, solve = [], moments.solve

    def spy(cell, *arguments):
        sizes.append(len(cell.queries))
        solve(cell, *arguments)

    monkeypatch.setattr(moments, "solve", spy)
    return sizes


@pytest.fixture
def by_convolution(monkeypatch):
    """The number of queries that each Gaussian sum settles by one convolution."""
    sizes, solve = [], convolution.solve

    def spy(total, queries, keys):
        left = solve(total, queries, keys)
        sizes.append(len(queries) - len(left))
        return left

    monkeypatch.setattr(convolution, "solve", spy)
    return sizes
