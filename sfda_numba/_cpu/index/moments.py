"""Chebyshev moments of the keys in a box, which depend on neither the kernel nor its scale.

With x a key's coordinates when the box is mapped to [−1, 1] on each axis, they are

    moments[c, α] = Σ_j weight_j · channel_jc · Π_a T_α[a](x_ja)

Channel 0 is all ones, and the others are the columns of the values.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from ...softmax._planning.splines import AXES
from ..runtime.jit import inline, step
from ..runtime.scratch import aligned, padded
from ..simd import View, column_sum, fma, lanes, maximum, minimum, row_sums, span, spans, zeros

#: A block is this many terms whose degrees are consecutive on axis 0, and equal on the others.
BLOCK = 4
#: A series may stop after any multiple of this many terms.
GROUP = 4 * BLOCK
#: Keys are summed this many at a time.
KEYS = 64
#: The rows of a box.
LOW, HIGH = range(2)

# For each number of axes, the greatest degree: a constant, and a rate for each digit of eps. They
# minimise the time of a query, within what building may cost.
_DEGREES = (8, 1.5), (9, 1.5), (7, 1.1), (6, 0.6)
# Terms are ordered by this norm of their degrees, whose balls best match the coefficients' sizes.
_NORM = 1.5
# Interpolating at this many more points than there are degrees shows the first neglected terms.
_EXTRA_POINTS = 4
# A narrower box counts as a point, as the inverse of its width could overflow.
_LEAST_WIDTH = 1e-300


class Basis(NamedTuple):
    """The terms that are kept. Each comes after all those of lower degrees."""

    #: (blocks, AXES): the degrees of each block's first term.
    degrees: View
    #: (blocks, AXES): the block that is next below on each axis, or -1.
    below: View
    #: (AXES,): the term of degree 1 on each axis, and 0 on the others.
    means: View
    #: (points,): Chebyshev points of the first kind.
    points: View
    #: (points, points): from a function's values there to its interpolant's coefficients.
    transform: View

    @property
    def terms(self) -> int:
        return BLOCK * len(self.degrees)


def basis_for(d: int, eps: float) -> Basis:
    """The basis that suits this tolerance. Above `AXES` axes it has no terms."""
    if d > AXES:
        return basis_of_degree(1, 0)
    constant, rate = _DEGREES[d - 1]
    return basis_of_degree(d, round(constant + rate * max(-math.log10(eps), 2)))


@functools.cache
def basis_of_degree(d: int, degree: int) -> Basis:
    """The blocks whose degrees have a norm below `degree`, and the next that fill a `GROUP`."""
    steps = np.array([BLOCK, 1, 1, 1])
    grid = np.indices([degree + BLOCK if a < d else 1 for a in range(AXES)]).reshape(AXES, -1).T
    norms = np.linalg.norm(grid * steps, _NORM, axis=1)
    grid = grid[norms.argsort(kind="stable")[: padded(int((norms < degree).sum()), GROUP // BLOCK)]]
    numbers = np.full(grid.max(axis=0, initial=0) + 2, -1)  # an index of -1 finds -1
    numbers[tuple(grid.T)] = np.arange(len(grid))
    below = np.stack([numbers[tuple((grid - unit).T)] for unit in np.eye(AXES, dtype=int)], axis=1)
    means = np.array([1, *(BLOCK * numbers[tuple(unit)] for unit in np.eye(AXES, dtype=int)[1:])])

    count = padded(int((grid * steps).max(initial=0)) + 1, BLOCK) + _EXTRA_POINTS
    # The angles are reduced as integers, so that they are rounded only once.
    turns = np.outer(2 * np.arange(count) + 1, np.arange(count)) % (4 * count)
    cosines = np.cos(np.minimum(turns, 4 * count - turns) * (math.pi / (2 * count)))
    transform = cosines * np.where(np.arange(count), 2 / count, 1 / count)
    return Basis(np.ascontiguousarray(grid * steps), below, means, cosines[:, 1].copy(), transform)


class Workspace(NamedTuple):
    #: (d + dv, KEYS): the coordinates and then the values of some keys.
    keys: View
    #: (1 + dv, KEYS): their channels, times their weights.
    weighted: View
    #: (d, degrees, KEYS): T_n of their coordinates.
    polynomials: View
    #: (KEYS,): one block's product of those, over all axes but the first.
    product: View
    #: (degrees + 1, degrees): at [l, n], the coefficient of a child's T_l in its parent's T_n.
    shift: View
    #: (1 + dv, terms): a child's moments on their way to its parent.
    moved: View


def scratch(d: int, dv: int, points: int, terms: int) -> Workspace:
    degrees = points - _EXTRA_POINTS
    shapes = (d + dv, KEYS), (1 + dv, KEYS), (d, degrees, KEYS), (KEYS,), (degrees + 1, degrees)
    return Workspace(*(aligned(np.float64, *shape) for shape in (*shapes, (1 + dv, terms))))


@inline
def _inverse_half_width(box: View, axis: int) -> float:
    width: float = box[HIGH, axis] - box[LOW, axis]
    return 2 / width if width > _LEAST_WIDTH else 0.0


@step
def add_keys(count: int, box: View, basis: Basis, work: Workspace, moments: View) -> None:
    """Add the first `count` of `work.keys`, whose weights are `work.weighted[0]` and then zeros."""
    (d, degrees, _), width = work.polynomials.shape, lanes(moments, 2)
    for c in spans(count, width):
        for channel in range(1, moments.shape[0]):
            work.weighted[channel, c] = work.weighted[0, c] * work.keys[d + channel - 1, c]
    for axis in range(d):
        inverse, polynomials = _inverse_half_width(box, axis), work.polynomials[axis]
        for c in spans(count, lanes(moments, 4)):
            # Measured from a corner, since float64 may not hold the centre of a narrow box.
            x = fma(work.keys[axis, c] - box[LOW, axis], inverse, -1.0)
            x = minimum(maximum(x, -1.0), 1.0)
            before, current = x, zeros(moments, c) + 1.0
            for n in range(degrees):
                polynomials[n, c] = current
                before, current = current, fma(x + x, current, -before)

    for block in range(basis.degrees.shape[0]):
        alpha = basis.degrees[block]
        for c in spans(count, width):
            product = zeros(moments, c) + 1.0
            for axis in range(1, d):
                product *= work.polynomials[axis, alpha[axis], c]
            work.product[c] = product
        first_axis, rows = work.polynomials[0], span(alpha[0], BLOCK)
        for channel in range(moments.shape[0]):
            total, weighted = zeros(moments, (rows, span(0, width))), work.weighted[channel]
            for c in spans(count, width):
                total = fma(work.product[c] * weighted[c], first_axis[rows, c], total)
            moments[channel, span(BLOCK * block, BLOCK)] += row_sums(total)


@step
def add_child(
    child: View, inner: View, weight: float, box: View, basis: Basis, work: Workspace, moments: View
) -> None:
    """Add `weight` times the moments `child`, which are those of the box `inner`.

    This is exact, as each of the parent's polynomials is a sum of the child's of no greater degree.
    """
    (channels, terms), moved, shift = moments.shape, work.moved, work.shift
    for channel in range(channels):
        for c in spans(terms, GROUP):
            moved[channel, c] = weight * child[channel, c]
    for axis in range(work.polynomials.shape[0]):
        inverse = _inverse_half_width(box, axis)
        slope = (inner[HIGH, axis] - inner[LOW, axis]) / 2 * inverse
        _fill_shift(slope, (inner[LOW, axis] - box[LOW, axis]) * inverse + (slope - 1), shift)
        # In place, from the last block, which no other needs.
        for block in range(basis.degrees.shape[0] - 1, -1, -1):
            degree = basis.degrees[block, axis]
            for channel in range(channels):
                row, source = moved[channel], block
                total = zeros(moved, span(0, BLOCK))
                while source >= 0:
                    lower = basis.degrees[source, axis]
                    if axis:
                        total = fma(shift[lower, degree], row[span(BLOCK * source, BLOCK)], total)
                    else:
                        rows, columns = span(lower, BLOCK), span(degree, BLOCK)
                        column = row[span(BLOCK * source, BLOCK), None]
                        total += column_sum(column * shift[rows, columns])
                    source = basis.below[source, axis]
                row[span(BLOCK * block, BLOCK)] = total
    for channel in range(channels):
        for c in spans(terms, GROUP):
            moments[channel, c] += moved[channel, c]


@inline
def _fill_shift(slope: float, offset: float, shift: View) -> None:
    """The coefficients of ``T_n(slope·x + offset)``. Those of degrees above n stay zero."""
    shift[0, 0], shift[0, 1], shift[1, 1] = 1.0, offset, slope
    for n in range(1, shift.shape[1] - 1):
        # T_(n+1)(y) = 2y·T_n(y) − T_(n−1)(y), and 2x·T_l(x) = T_(l+1)(x) + T_|l−1|(x).
        left = 0.0
        for lower in range(n + 2):
            own, right = shift[lower, n], shift[lower + 1, n]
            shift[lower, n + 1] = slope * (left + right) + 2 * offset * own - shift[lower, n - 1]
            left = own if lower else 2 * own
