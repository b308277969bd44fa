"""The cardinal B-splines of even order, in which moments are taken."""

import functools
import math
from fractions import Fraction

import numpy as np

from ..._core.problems import Array

#: The most axes of a grid.
AXES = 4


@functools.cache
def pieces(order: int) -> Array:
    """Row z: node z's weight as a polynomial in the offset from the middle of the point's step."""

    def coefficient(node: int, power: int) -> Fraction:
        knots = range(order - node)  # the truncated powers that have begun
        terms = (
            (-1) ** n
            * math.comb(order, n)
            * (order - node - n - Fraction(1, 2)) ** (order - 1 - power)
            for n in knots
        )
        return Fraction(sum(terms)) * math.comb(order - 1, power) / math.factorial(order - 1)

    return np.array([[coefficient(z, p) for p in range(order)] for z in range(order)], float)


@functools.cache
def pieces_and_derivatives(order: int) -> Array:
    derivatives = np.roll(pieces(order) * np.arange(order), -1, axis=1)
    return np.stack([pieces(order), derivatives])
