"""Changes of coordinates that round, and the check that they keep nearby points apart."""

from typing import Any, NamedTuple

import numpy as np

from .._core.arguments import REAL, as_operand
from .._core.arrays import computed, namespace, to_device, to_host
from .._core.forks import importing
from .._core.problems import Array
from ._validation import extremes, greatest_size, size_of

#: The arguments that hold coordinates.
COORDINATES = "queries", "points"

# The centre is found from about this many points.
_SAMPLE_SIZE = 32
# Points this many bandwidths apart have a kernel of zero in float64.
_KERNEL_RADIUS = 40
# For points further apart, a rounding error matters if it exceeds this share of their distance.
_TAIL_ROUNDING = 2.0**-40
_UNIT_ROUNDOFF = 2.0**-53
_LONG_DOUBLE_HOLDS_INT64 = np.finfo(np.longdouble).nmant >= 63


class Split(NamedTuple):
    """Coordinates that float64 can't hold, each as the sum of two numbers that it can."""

    high: Array
    low: Array

    @classmethod
    def of(cls, x: Array) -> "Split":
        if x.dtype.kind in "iu" and x.itemsize == 8:
            return cls((x >> 32).astype(float) * 2.0**32, (x & 0xFFFFFFFF).astype(float))
        high = x.astype(float)
        with np.errstate(invalid="ignore"):
            return cls(high, (x - high).astype(float))


def exceeds_double(x: Array) -> bool:
    """Whether float64 could round these coordinates, as it does times in nanoseconds."""
    return x.itemsize > 8 if x.dtype.kind == "f" else x.itemsize == 8 and greatest_size(x) > 2**53


def as_coordinates(name: str, value: Any) -> Array:
    """A real array, of long doubles if a float or `pd.NA` beside its integers would round them."""
    array = as_operand(name, value := computed(value), REAL)
    # The default isn't None, which NumPy would take for float64.
    if array is value or array.dtype != float or getattr(value, "dtype", object) == array.dtype:
        return array
    if not (is_large := abs(array) >= 2**53).any():
        return array
    entries = value.to_numpy(object) if hasattr(value, "iloc") else np.array(value, object)
    large = entries[is_large]
    if all(int(x) == float(x) for x in large if isinstance(x, int | np.integer)):
        return array
    if not _LONG_DOUBLE_HOLDS_INT64:
        raise inexact_integers(name)
    exact = array.astype(np.longdouble)
    exact[is_large] = large
    return exact


def inexact_integers(name: str) -> ValueError:
    return ValueError(
        f"{name} has integers above 2⁵³ beside floats or missing values, which float64 would "
        "round; subtract an offset from the queries and the points first"
    )


def centre_of(points: Array, is_kept: Array) -> Array:
    """On each axis, the median of the kept points' distinct coordinates. Ties go towards zero.

    A fill value then counts once, wherever and however often it occurs.
    """
    (kept,) = is_kept.nonzero()
    sample, medians = to_host(points.take(kept[:: 1 + len(kept) // _SAMPLE_SIZE], 0)), []
    for axis, column in enumerate(sample.T.tolist()):
        distinct = set(column)
        if len(distinct) < 3 and len(sample) < len(kept):  # the sample may hold only fill values
            every = np.unique(to_host(points[kept, axis]))
            distinct = set(every[:: 1 + len(every) // _SAMPLE_SIZE].tolist())
        medians.append(sorted(distinct, key=abs)[(len(distinct) - 1) // 2])
    centre: Array = to_device(np.array(medians, float), namespace(points))
    return centre


@np.errstate(under="ignore", over="ignore")
def as_doubles(
    queries: Array, points: Array, widths: Array, eps: float, skips_own: bool, is_kept: Array
) -> tuple[Array, Array]:
    """As `centred`, with an exact shortcut for integers that span no more than 2⁵³."""
    if queries.dtype == points.dtype and points.dtype.kind != "f" and queries.size and points.size:
        low, high = min(queries.min(), points.min()), max(queries.max(), points.max())
        if int(high) - int(low) <= 2**53:
            return (queries - low).astype(float), (points - low).astype(float)
    return centred(Split.of(queries), Split.of(points), widths, eps, skips_own, is_kept)


@np.errstate(all="ignore")
def centred(
    queries: Split,
    points: Split,
    widths: Array,
    eps: float,
    skips_own: bool,
    is_kept: Array | bool = True,
) -> tuple[Array, Array]:
    """Both less a central point, in float64. `widths` are the bandwidths."""
    rounded = points.high + points.low
    is_kept = np.isfinite(rounded).all(axis=1) & is_kept
    if not is_kept.any():
        return queries.high + queries.low, rounded
    centre = centre_of(rounded, is_kept)
    (x, x_errors), (p, p_errors) = _difference(queries, centre), _difference(points, centre)
    # Each axis rounds by itself, so rows that share a fill value on one may differ on the others.
    for axis, width in enumerate(widths):
        sides = (x[:, axis], x_errors[:, axis]), (p[:, axis], p_errors[:, axis])
        if any((abs(errors) > eps * width).any() for _, errors in sides):
            x_rows, p_rows = (
                _RoundedRows(np.c_[column, errors], column[:, None] / width, abs(errors) / width)
                for column, errors in sides
            )
            is_finite = np.isfinite(x / widths).all(axis=1)
            _check_resolved(x_rows.take(is_finite), p_rows.take(is_kept), eps, skips_own)
    return x, p


def _difference(x: Split, centre: Array) -> tuple[Array, Array]:
    """The difference in float64, and its rounding error."""
    high, error = _two_sum(x.high, -centre)
    return _two_sum(high, error + x.low)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Knuth's sum with its exact rounding error."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def whitened(
    queries: Array,
    points: Array,
    factor: Array,
    centre: Array,
    is_kept: Array,
    eps: float,
    skips_own: bool,
) -> tuple[Array, Array, float]:
    """Coordinates about this centre in which the kernel is the standard normal, and their size."""
    inverse = np.linalg.inv(factor)
    matrix = to_device(inverse.T, namespace(points))
    x, p = (queries - centre) @ matrix, (points - centre) @ matrix
    size = max(map(size_of, extremes(x, p)))
    condition = max(map(sum, (abs(inverse) @ abs(factor)).tolist()))
    if size * condition * _UNIT_ROUNDOFF > eps:
        sides = []
        for given, result in (queries, x), (points, p):
            gaps = given - centre
            errors = (abs(gaps) @ abs(matrix)).max(axis=1) * _UNIT_ROUNDOFF
            # Equal rows must stay equal, but how a matrix product rounds depends on the position.
            is_far = errors > eps
            result[is_far] = sum(gaps[is_far, a, None] * matrix[a] for a in range(len(factor)))
            sides.append(_RoundedRows(*map(to_host, (given, result, errors))))
        _check_resolved(sides[0], sides[1].take(to_host(is_kept)), eps, skips_own)
    return x, p, size


class _RoundedRows(NamedTuple):
    #: Equal only for rows that were given equal.
    exact: Array
    #: The rounded coordinates and a bound on that rounding, both in bandwidths.
    scaled: Array
    errors: Array

    def take(self, rows: Any) -> "_RoundedRows":
        return _RoundedRows(*(x[rows] for x in self))


def _check_resolved(
    queries: _RoundedRows, points: _RoundedRows, eps: float, skips_own: bool
) -> None:
    """Refuse a rounding above `eps` in a query or a point that is near a different one."""
    with importing:
        from scipy.spatial import KDTree  # it is slow to import

    for coarse, others in (queries, points), (points, queries):
        coarse = coarse.take((coarse.errors > eps) & np.isfinite(coarse.scaled).all(axis=1))
        if not len(coarse.errors):
            continue
        is_far = abs(others.scaled).max(axis=1) > abs(coarse.scaled).max(axis=1).min() / 2
        others = others.take(is_far & np.isfinite(others.scaled).all(axis=1))
        others = others.take(np.unique(others.exact, axis=0, return_index=True)[1])
        distances, nearest = KDTree(others.scaled).query(coarse.scaled, k=2, p=np.inf)
        # A query with no point of its own depends on its nearest ones, however far they are.
        is_alone = skips_own | (distances[:, 0] > 0)
        radii = np.maximum(is_alone * coarse.errors / _TAIL_ROUNDING, _KERNEL_RADIUS)
        rows, ranks = np.nonzero(distances < radii[:, None])
        differ = (coarse.exact[rows] != others.exact[nearest[rows, ranks]]).any(axis=1)
        if differ.any():
            worst = coarse.take(rows[differ])
            raise ValueError(
                f"some queries and points are near each other, but {abs(worst.scaled).max():.0e} "
                "bandwidths from the middle of the points, where float64 rounds their differences "
                f"by {worst.errors.max():.1e} of a bandwidth; expected at most {eps:g}. Raise eps, "
                "pass distant groups separately, or drop fill values or give them a weight of zero"
            )
