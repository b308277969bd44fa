"""Dates and durations as coordinates of the Gaussian functions, on any framework's arrays."""

import contextlib
import datetime
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from .._core.arguments import as_array, convert
from .._core.differentiation import Gradients
from .._core.problems import Array
from .._core.signatures import Arguments
from ._arguments import tolerance, with_columns
from ._coordinates import Split, as_coordinates, centred
from ._gaussian_arguments import as_rows, bandwidths, check_coordinates, query_shape

_F = TypeVar("_F", bound=Callable[..., Any])

_DURATIONS = datetime.timedelta, np.timedelta64
_PLAIN = float, int, type(None)
_SECOND = np.timedelta64(1, "s")
_KINDS = {"M": "dates", "m": "durations"}


def accepts_times(
    function: _F,
    is_numeric: Callable[[Any], bool] = lambda _: False,
    untraced: Callable[[Any], Any] = lambda function: function,
) -> _F:
    """Let a Gaussian function, or its ``*_vjp``, take times beside a bandwidth that is a duration.

    It gets them as counts of their finest unit, which are exact where seconds wouldn't be. Its
    densities and gradients are then converted to be per second.

    The last two parameters serve a compiler that traces NumPy. `is_numeric` recognises a numeric
    bandwidth without reading its dtype, and `untraced` hides a function from the compiler.
    """
    names = list(inspect.signature(function).parameters)
    position, is_density = names.index("bandwidth"), "values" not in names
    names = names[: position + 1]

    @functools.wraps(function)
    def wrapper(*positional: Any, **keywords: Any) -> Any:
        width = positional[position] if len(positional) > position else keywords.get("bandwidth")
        if type(width) in _PLAIN or is_numeric(width) or not _has_durations(width):
            return function(*positional, **keywords)
        given = dict(zip(names, positional, strict=False), **keywords)
        if len(given) < len(positional) + len(keywords) or not given.keys() >= {*names}:
            return function(*positional, **keywords)  # it raises its own TypeError
        ticks, rates = untraced(_in_ticks)(given)
        found = function(**given | ticks)
        result, *pullbacks = found if isinstance(found, tuple) else [found]
        if is_density:
            result = result + float(np.log(rates).sum())
        return (result, functools.partial(_per_second, *pullbacks, rates)) if pullbacks else result

    return cast(_F, wrapper)


def without_times(
    queries: Any, points: Any, bandwidth: Any, eps: float | None, share: float
) -> tuple[Any, ...]:
    """The first three, with any times as counts of one unit. That leaves the kernel as it was."""
    if not _has_durations(bandwidth):
        return queries, points, bandwidth
    given = {"queries": queries, "points": points, "bandwidth": bandwidth, "eps": eps}
    ticks, _ = _in_ticks(given, share)
    return tuple(ticks.values())


def _has_durations(bandwidth: Any) -> bool:
    if isinstance(bandwidth, list | tuple):
        return any(map(_has_durations, bandwidth))
    if isinstance(bandwidth, _DURATIONS):
        return True
    kind = getattr(getattr(bandwidth, "dtype", None), "kind", None)
    return kind == "m" or (kind == "O" and _has_durations(np.ravel(bandwidth).tolist()))


def _per_second(
    pullback: Callable[..., Gradients], rates: Array, *cotangents: Any, wrt: Any = None
) -> Gradients:
    gradients = pullback(*cotangents, wrt=wrt)
    for name in gradients.keys() & {"queries", "points", "bandwidth"}:
        x = gradients[name]
        x *= rates if x.ndim and x.shape[-1] == len(rates) else rates[0]
    return gradients


def _in_ticks(given: Arguments, share: float = 1) -> tuple[dict[str, Array], Array]:
    """The queries, points and bandwidth in float64, and each axis's ticks in a second, or 1.

    They may be rounded by this `share` of `eps`, in bandwidths.
    """
    queries, points = _table("queries", given["queries"]), _table("points", given["points"])
    bandwidth = given["bandwidth"]
    x, p = (
        as_rows(queries, query_shape(queries.shape, points.shape)),
        with_columns("points", points),
    )
    check_coordinates(x, p, queries.shape)
    spans = np.array(bandwidth, object) if isinstance(bandwidth, list | tuple) else bandwidth
    spans, d = convert("bandwidth", spans), p.shape[1]
    bandwidths(np.ones(spans.shape), d)
    names = "queries", "points", "bandwidth"
    tables = x, p, np.broadcast_to(spans, (1, d))
    axes = [list(map(_column, names, (table[:, a] for table in tables))) for a in range(d)]
    # A single bandwidth stays single, so all axes share a unit.
    units = [_unit(*axis) for axis in axes]
    unit = np.result_type("m8[s]", *(x for x in units if x is not None))
    rate = _SECOND / np.ones((), unit)
    x_split, p_split, widths = (
        Split(*np.stack([_counts(name, axis[i], unit) for axis in axes], axis=-1))
        for i, name in enumerate(names)
    )
    width = bandwidths((widths.high + widths.low)[0], d)
    eps = share * tolerance(given.get("eps"), np.dtype(float))
    skips_own = bool(given.get("leave_one_out"))
    try:
        x, p = centred(x_split, p_split, width, eps, skips_own)
    except ValueError:  # the weights are read only now, as that may wait for a GPU
        x, p = centred(x_split, p_split, width, eps, skips_own, _has_weight(given, len(p)))
    arrays = x.reshape(queries.shape), p.reshape(points.shape), width if spans.ndim else width[0]
    rates = np.array([1.0 if x is None else rate for x in units])
    return dict(zip(names, arrays, strict=True)), rates


def _has_weight(given: Arguments, m: int) -> Array | bool:
    """True for each point of nonzero weight, or for all if weights are absent, bad or traced."""
    for name, zero in ("weights", 0), ("log_weights", -np.inf):
        weights: Any = given.get(name)
        with contextlib.suppress(TypeError, ValueError):
            if hasattr(weights, "copy_to_host"):  # Numba's device arrays have no operators
                weights = weights.copy_to_host()
            weights = weights if hasattr(weights, "tolist") else as_array(name, weights)
            return np.array((weights != zero).tolist(), bool).reshape(m)
    return True


def _table(name: str, value: Any) -> Array:
    """An array, of objects if its columns differ. pandas' zoned times have UTC as their base."""
    dtype = getattr(value, "dtype", None)
    if hasattr(dtype, "tz"):
        return np.asarray(value, cast(Any, dtype).base)
    array = convert(name, value)
    if isinstance(value, list | tuple) and array.size and array.dtype.kind in _KINDS:
        return _in_one_unit(name, _flattened(value)).reshape(array.shape)
    return array


def _flattened(value: Any) -> list[Any]:
    """The entries of nested lists and arrays, each in its own unit."""
    if isinstance(value, list | tuple):
        return [x for part in value for x in _flattened(part)]
    return [value] if np.isscalar(value) else list(np.ravel(value))


def _column(name: str, column: Array) -> Array:
    """With a dtype of NumPy's, for times or for numbers."""
    if column.dtype.kind == "O" and (entries := list(map(_as_numpy_time, column))):
        kinds = {
            type(x) for x in entries if isinstance(x, np.datetime64 | np.timedelta64) and x == x
        }
        if kinds in ({np.datetime64}, {np.timedelta64}):
            missing = kinds.pop()("NaT")
            column = _in_one_unit(name, [missing if x is None or x != x else x for x in entries])
        elif all(isinstance(x, np.datetime64 | np.timedelta64) for x in entries):
            column = np.array(entries)
    return column if column.dtype.kind in _KINDS else as_coordinates(name, column)


def _in_one_unit(name: str, times: list[Any]) -> Array:
    """Raise on overflow, where NumPy would wrap around, as for the year 9999 in nanoseconds."""
    for x in times:
        if not isinstance(x, np.datetime64 | np.timedelta64):
            raise TypeError(f"{name} has {x!r} among its times; expected a time, NaT or None")
    column = np.array(times)
    for dtype in {x.dtype for x in times} - {column.dtype}:
        _in_dtype(name, np.array([x for x in times if x.dtype == dtype]), column.dtype)
    return column


def _in_dtype(name: str, times: Array, dtype: np.dtype[Any] | str) -> Array:
    converted = times.astype(dtype)
    if not (np.isnat(times) | (converted.astype(times.dtype) == times)).all():
        raise ValueError(
            f"{name} has times that {converted.dtype} can't hold; expected queries and points in a "
            "coarser unit"
        )
    return converted


def _as_numpy_time(x: Any) -> Any:
    """Python's and pandas' times as NumPy's, in UTC if they have a zone. `pd.NA` becomes NaN."""
    if (pandas := sys.modules.get("pandas")) and x is pandas.NA:
        return np.nan
    if not isinstance(x, datetime.date | datetime.timedelta):
        return x
    if hasattr(x, "asm8"):  # pandas' own conversion keeps nanoseconds
        return x.asm8
    if isinstance(x, datetime.timedelta):
        return np.timedelta64(x)
    if isinstance(x, datetime.datetime) and x.tzinfo:
        x = x.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(x)


def _unit(queries: Array, points: Array, bandwidth: Array) -> np.dtype[Any] | None:
    """The finest unit of one axis's coordinates, or None if they are numbers."""
    kinds = {_KINDS.get(x.dtype.kind, "numbers") for x in (queries, points) if x.size}
    is_time = bandwidth.dtype.kind == "m"
    if len(kinds) > 1 or kinds == {"numbers"} if is_time else kinds - {"numbers"}:
        raise TypeError(
            f"queries, points and bandwidth have the dtypes {queries.dtype}, {points.dtype} and "
            f"{bandwidth.dtype} on one axis; expected numbers throughout, or a duration beside "
            "coordinates that are both dates or both durations"
        )
    if not is_time:
        return None
    for name, x in ("queries", queries), ("points", points), ("bandwidth", bandwidth):
        unit = np.datetime_data(x.dtype)[0] if x.dtype.kind == "m" else None
        if unit in ("Y", "M", "generic") and not np.isnat(x).all():
            raise ValueError(
                f"{name} has the unit {unit!r}, which has no fixed length; expected weeks, days or "
                "less"
            )
    dtypes = (x.dtype.str.replace("m8", "M8") for x in (queries, points) if x.dtype.kind in _KINDS)
    return np.dtype(np.result_type("M8[s]", *dtypes).str.replace("M", "m", 1))


def _counts(name: str, column: Array, unit: np.dtype[Any]) -> Split:
    """Times as multiples of the unit, with NaN for NaT. Numbers stay as they are."""
    if column.dtype.kind not in _KINDS:
        return Split.of(column)
    if name == "bandwidth":  # it needn't be a whole multiple
        return Split.of(column / _SECOND * (_SECOND / np.ones((), unit)))
    counts = _in_dtype(name, column, unit.str.replace("m", column.dtype.kind, 1))
    high, low = Split.of(counts.astype(np.int64))
    return Split(np.where(np.isnat(column), np.nan, high), low)
