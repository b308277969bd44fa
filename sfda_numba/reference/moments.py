"""The two algorithms of the paper as it prints them, in exact arithmetic, for small inputs.

"Subquadratic Algorithms and Hardness for Attention with Any Temperature", arXiv:2505.14840, expands
a polynomial about the origin. In floating point its terms cancel ruinously once scores pass a few
dozen, so everything here is a `Fraction`. Scores are ``q @ k.T``, and each output is within
``7 * eta * max|v|`` of the truth.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._core.problems import Array

_exact = np.vectorize(lambda x: Fraction(float(x)), otypes=[object])


def exponential_polynomial(width: float, eta: float) -> list[Fraction]:
    """The coefficients of a P with ``|P(x) − eˣ| ≤ eta · eˣ`` on [0, width]: Taylor's."""
    # The relative remainder after degree g is the chance that a Poisson(x) variable exceeds g.
    coefficients, term = [Fraction(1)], math.exp(-width)
    remainder = 1 - term
    while remainder > eta:
        term *= width / len(coefficients)
        remainder -= term
        coefficients.append(coefficients[-1] / len(coefficients))
    return coefficients


def shifted(coefficients: Sequence[Fraction], c: Fraction) -> list[Fraction]:
    """The coefficients of P(x − c)."""
    return [
        sum(
            (a * math.comb(n, b) * (-c) ** (n - b) for n, a in enumerate(coefficients) if n >= b),
            Fraction(),
        )
        for b in range(len(coefficients))
    ]


def _with_ones(v: ArrayLike) -> Array:
    return np.asarray(_exact(np.column_stack([v, np.ones(np.shape(v)[0])])))


def sorted_prefix_attention(q: ArrayLike, k: ArrayLike, v: ArrayLike, eta: float) -> Array:
    """Algorithm 1, for q (n,), k (m,) and v (m, dv): prefix sums of kᵇv along the sorted keys."""
    order = np.argsort(k)
    keys, values = _exact(k)[order], _with_ones(v)[order]
    window = Fraction(math.log(len(keys) / eta))
    polynomial = exponential_polynomial(float(window), eta)
    moments = np.array([keys[:, None] ** b * values for b in range(len(polynomial))])
    prefixes = np.insert(moments.cumsum(axis=1), 0, 0, axis=1)

    rows = []
    for query in _exact(q):
        cut = max(query * keys[0], query * keys[-1]) - window
        first = bisect.bisect_left(keys, cut / query) if query > 0 else 0
        last = bisect.bisect_right(keys, cut / query) if query < 0 else len(keys)
        factors = [a * query**b for b, a in enumerate(shifted(polynomial, cut))]
        sums = np.array(factors) @ (prefixes[:, last] - prefixes[:, first])
        rows.append(sums[:-1] / sums[-1])
    return np.array(rows, float)


class RangeTree:
    """Sums of weights over the points in a halfspace.

    It is a k-d tree, which stands in for the paper's partition tree: the answers are the same, but
    a halfspace in general position may cross more of its boxes.
    """

    def __init__(self, points: Array, weights: Array, axis: int = 0) -> None:
        self.low, self.high = points.min(axis=0), points.max(axis=0)
        self.children: list[RangeTree] = []
        if len(points) > 1:
            halves = np.array_split(points[:, axis].argsort(), 2)
            after = (axis + 1) % points.shape[1]
            self.children = [RangeTree(points[half], weights[half], after) for half in halves]
        self.total: Any = sum(x.total for x in self.children) if self.children else weights[0]

    def inside(self, normal: Array, level: Fraction) -> Iterator[Array]:
        """The totals of the boxes that make up {x : normal · x ≥ level}."""
        ends = normal * self.low, normal * self.high
        if np.minimum(*ends).sum() >= level:
            yield self.total
        elif np.maximum(*ends).sum() >= level:
            for child in self.children:
                yield from child.inside(normal, level)


def halfspace_attention(q: ArrayLike, k: ArrayLike, v: ArrayLike, eta: float) -> Array:
    """Section 3.2, for q (n, d), k (m, d) and v (m, dv): range queries over the moments k^α v."""
    keys, values = _exact(k), _with_ones(v)
    window, unit = Fraction(math.log(len(keys) / eta)), Fraction(math.log1p(eta))
    polynomial = exponential_polynomial(float(window + unit), eta)
    every_power = itertools.product(range(len(polynomial)), repeat=keys.shape[1])
    powers = np.array([alpha for alpha in every_power if sum(alpha) < len(polynomial)], object)
    ways = [math.factorial(sum(alpha)) // math.prod(map(math.factorial, alpha)) for alpha in powers]
    tree = RangeTree(keys, (keys[:, None] ** powers).prod(axis=2)[..., None] * values[:, None])

    rows = []
    for query in _exact(q):
        # The greatest score, rounded down to a multiple of the unit, by bisection on emptiness.
        reach = int(abs(query) @ abs(keys).max(axis=0) / unit) + 1
        steps = range(-reach, reach + 1)
        is_empty = lambda s, query=query: next(tree.inside(query, s * unit), None) is None  # noqa: E731
        cut = steps[bisect.bisect_left(steps, True, key=is_empty) - 1] * unit - window

        by_degree = np.array(shifted(polynomial, cut))[powers.sum(axis=1).astype(int)]
        factors = by_degree * np.array(ways, object) * (query**powers).prod(axis=1)
        sums = factors @ sum(tree.inside(query, cut))
        rows.append(sums[:-1] / sums[-1])
    return np.array(rows, float)
