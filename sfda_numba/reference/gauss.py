"""The Gauss transform over every pair, in double precision, a block of queries at a time."""

from typing import NamedTuple

import numpy as np

from .._core.backend import Execution
from .._core.blas import serial_blas
from .._core.problems import Array
from .progress import counted

# The most entries of the matrix held at once.
_BLOCK = 2**20


class DenseGauss(NamedTuple):
    """The reference's `GaussOperator`."""

    queries: Array
    points: Array
    widths: Array

    def transposed(self) -> "DenseGauss":
        return DenseGauss(self.points, self.queries, self.widths)

    def apply(self, weights: Array, how: Execution) -> Array:
        sums = np.empty((len(weights), len(self.queries)))
        size = max(1, _BLOCK // max(self.points.size, 1))
        with serial_blas(), np.errstate(over="ignore", under="ignore"):
            for start in counted(range(0, len(self.queries), size), "block", how.progress):
                gaps = (self.queries[start : start + size] - self.points[:, None]) / self.widths
                sums[:, start : start + size] = weights @ np.exp(-(gaps**2).sum(axis=2) / 2)
        return sums


def plan(queries: Array, points: Array, widths: Array, eps: float, how: Execution) -> DenseGauss:
    return DenseGauss(queries.astype(float), points.astype(float), widths)
