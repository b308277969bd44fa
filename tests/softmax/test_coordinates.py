"""What the Gaussian functions take as coordinates: their shapes, their dtypes, and fill values."""

import datetime
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from scipy.stats import gaussian_kde

from sfda_numba import (
    kernel_log_density,
    kernel_log_density_vjp,
    kernel_regression,
    kernel_regression_vjp,
)
from tests.softmax.cases import arrays, assert_within, each_backend, gaussian_oracle

COVARIANCE = np.array([[0.3, 0.1], [0.1, 0.2]])
DAY = 86_400
DAYS = np.array([0, 1, 3, 4, 8, 9, 13])
DATES = np.datetime64("2024-03-25") + DAYS.astype("m8[D]")
VALUES = np.cos(DAYS)[:, None]


def both(queries, points, values, *arguments, **options):
    return (
        kernel_regression(queries, points, values, *arguments, **options),
        kernel_log_density(queries, points, *arguments, **options),
    )


def covariance_oracle(queries, points, values):
    inverse = np.linalg.inv(np.linalg.cholesky(COVARIANCE)).T
    fitted, log_pdf = gaussian_oracle(queries @ inverse, points @ inverse, values, 1)
    return fitted, log_pdf + np.log(inverse.diagonal()).sum()


@each_backend
@pytest.mark.parametrize("fill", [1e20, -9.97e36])
@pytest.mark.parametrize("where", [np.s_[0], np.s_[0, 0], np.s_[-1], np.s_[:380], np.s_[::13, 1]])
def test_fill_values_beside_a_covariance(backend, fill, where):
    queries, points, values = arrays(n=30)
    points[where] = fill
    results = both(queries, points, values, covariance=COVARIANCE, backend=backend)
    assert_within(results, covariance_oracle(queries, points, values), values, 1e-8)


@each_backend
def test_a_fill_value_among_the_queries_too(backend):
    _, points, values = arrays(m=50)
    points[:2] = 1e20
    for rows in np.s_[:], np.s_[:1]:
        results = both(points[rows], points, values, covariance=COVARIANCE, backend=backend)
        expected = covariance_oracle(points, points, values)
        assert_within(results, [x[rows] for x in expected], values, 1e-8)


@each_backend
def test_a_fill_value_of_zero_among_offset_points(backend):
    queries, points, values = arrays(n=30)
    queries, points = queries + 1e12, points + 1e12
    points[:300] = 0
    results = both(queries, points, values, covariance=COVARIANCE, backend=backend)
    assert_within(results, covariance_oracle(queries - 1e12, points - 1e12, values), values, 1e-8)


@each_backend
def test_groups_too_far_apart_for_float64(backend):
    _, points, _ = arrays(m=50)
    points[:10] += 1e13
    times = np.r_[np.arange(40), 17 * 10**17 + np.arange(10)]
    for x, kernel in (points, {"covariance": COVARIANCE}), (times, {"bandwidth": 2}):
        with pytest.raises(ValueError, match="float64 rounds their differences"):
            kernel_log_density(x, x, **kernel, backend=backend)


@pytest.mark.parametrize("gap", [100, 1000])
def test_a_far_pair_that_is_many_bandwidths_apart(gap):
    """Their rounding matters only to a query that has no point of its own."""
    _, points, _ = arrays(m=42)
    points[-2:] = 1e13 + np.array([[0, 0], [gap, 3]])
    ticks = np.r_[np.arange(40), 17 * 10**17, 17 * 10**17 + gap]
    for x, kernel in [
        (points, {"covariance": COVARIANCE}),
        (ticks, {"bandwidth": 2}),
        (ticks.view("M8[ns]"), {"bandwidth": np.timedelta64(2, "ns")}),
    ]:
        kernel["backend"] = "reference"
        with pytest.raises(ValueError, match="float64 rounds their differences"):
            kernel_log_density(x, x, leave_one_out=True, **kernel)
        with pytest.raises(ValueError, match="float64 rounds their differences"):
            kernel_log_density(x[-1:], x[:-1], **kernel)
        if gap == 1000:
            got = kernel_regression(x, x, np.arange(42), **kernel)
            np.testing.assert_allclose(got[-2:], [40, 41], atol=1e-8)


@pytest.mark.parametrize("fill", [2**63 - 1, -(2**63), 10**18])
def test_rows_that_share_a_fill_value_on_one_axis(fill):
    points = np.random.default_rng(0).integers(1, 30, (40, 2))
    points[::7, 1], values = fill, np.cos(points[:, :1])
    expected = gaussian_oracle(*[points.clip(-1000, 1000)] * 2, values, 3)
    assert_within(both(points, points, values, 3, backend="reference"), expected, values, 1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(40))
def test_a_singular_covariance_is_refused(seed, dtype):
    a, b = np.random.default_rng(seed).normal(15, 8, (2, 500))
    for p in np.c_[a, 1.8 * a + 32], np.c_[a, a + 1e-4 * b, b]:
        with pytest.raises(ValueError, match="singular"):
            kernel_log_density(p, p, covariance=np.cov(p.T, dtype=dtype) / 4)


@pytest.mark.parametrize(
    ("dtype", "mean"), [(np.float32, 0), (np.float32, 300), (np.float64, 1e11)]
)
def test_a_covariance_that_only_the_points_rounding_keeps_regular(dtype, mean):
    for seed in range(40):
        a, b = np.random.default_rng(seed).normal(mean, 1, (2, 200)).astype(dtype)
        p = np.c_[a, 1.8 * a + 32]
        with pytest.raises(ValueError, match="singular"):
            kernel_log_density(p, p, covariance=np.cov(p.T) / 4)
        p[:, 1] += max(1e-3, 1e-13 * mean) * (b - mean)
        got = kernel_log_density(p[:2], p, covariance=np.cov(p.T) / 4, backend="reference")
        assert np.isfinite(got).all()


def test_points_of_weight_zero_cannot_make_a_covariance_singular():
    points = np.r_[np.zeros((1, 2)), 1e20 * np.arange(1, 9).repeat(2).reshape(8, 2)]
    options = {"covariance": [[1, 1 - 1e-8], [1 - 1e-8, 1]], "backend": "reference"}
    got = kernel_log_density([0, 0], points, weights=np.arange(9) == 0, **options)
    np.testing.assert_allclose(got, kernel_log_density([0, 0], points[:1], **options), atol=1e-8)


def test_a_nearly_singular_covariance_keeps_the_guarantee():
    a, b, c = 0.7, 0.7 * 1.8, 0.7 * 1.8**2 * (1 + 1e-11)
    x, y = 0.5, 0.9 + 8e-6
    got = kernel_log_density([x, y], [[0, 0]], covariance=[[a, b], [b, c]])
    a, b, c, x, y = map(Fraction, (a, b, c, x, y))
    determinant = a * c - b * b
    square = (c * x * x - 2 * b * x * y + a * y * y) / determinant
    assert abs(got + float(square) / 2 + np.log(2 * np.pi * float(determinant) ** 0.5)) < 1e-8


def test_a_covariance_in_any_units():
    queries, points, _ = arrays(n=30)
    units = np.array([1e-9, 1e9])
    kde = gaussian_kde(points.T)
    covariance = kde.covariance * np.outer(units, units)
    got = kernel_log_density(queries * units, points * units, covariance=covariance)
    np.testing.assert_allclose(got, kde.logpdf(queries.T), rtol=0, atol=1e-8)


@each_backend
@pytest.mark.parametrize("first", [0, -17 * 10**17])
@pytest.mark.parametrize(
    "dtypes", [("g", "g"), ("q", "q"), ("g", "q"), ("q", "d"), ("d", "q"), ("Q", "g")]
)
def test_coordinates_that_float64_cannot_hold(backend, dtypes, first):
    """The first point may be a fill value. Each side is compared as its own dtype holds it."""
    start, steps = 17 * 10**17, 7 * np.arange(200)
    points = (start + np.r_[first, steps[1:]]).astype(dtypes[1])
    queries, values = (start + steps[::5] + 3).astype(dtypes[0]), np.cos(steps)[:, None]
    gaps = [np.array([[int(x) - start] for x in side], float) for side in (queries, points)]
    results = both(queries, points, values, 20, backend=backend)
    assert_within(results, gaussian_oracle(*gaps, values, 20), values, 1e-8)


ZONED = pd.DatetimeIndex(DATES, tz="UTC").tz_convert("Europe/Paris")  # the clocks go forward
TIMES = {
    "days": DATES,
    "nanoseconds": DATES.astype("M8[ns]"),
    "series": pd.Series(DATES),
    "zoned index": ZONED,
    "zoned series": pd.Series(ZONED),
    "zoned frame": pd.DataFrame({"time": ZONED}),
    "timestamps": list(ZONED),
    "datetimes": list(ZONED.to_pydatetime()),
    "dates": DATES.tolist(),
}
TWO_DAYS = [np.timedelta64(2, "D"), pd.Timedelta(hours=48), datetime.timedelta(2)]


@each_backend
@pytest.mark.parametrize("times", TIMES.values(), ids=TIMES)
def test_times(backend, times):
    expected = gaussian_oracle(DAY * DAYS[:, None], DAY * DAYS[:, None], VALUES, 2 * DAY)
    for bandwidth in TWO_DAYS:
        assert_within(
            both(times, DATES, VALUES, bandwidth, backend=backend), expected, VALUES, 1e-8
        )
        assert_within(
            both(DATES, times, VALUES, bandwidth, backend=backend), expected, VALUES, 1e-8
        )


def test_durations_single_times_and_missing_ones():
    want = kernel_regression(DAYS, DAYS, VALUES, 2)
    spans = DATES - DATES[0]
    np.testing.assert_allclose(
        kernel_regression(spans, spans, VALUES, TWO_DAYS[0]), want, atol=1e-8
    )
    for query in DATES[2], ZONED[2]:
        got = kernel_regression(query, ZONED, VALUES, TWO_DAYS[1])
        np.testing.assert_allclose(got, want[2], atol=1e-8, strict=True)
    values, weights = np.r_[[[9]], VALUES], np.arange(8) > 0
    for times in (
        np.r_[np.datetime64("NaT", "D"), DATES],
        ZONED.insert(0, pd.NaT),
        [pd.NaT, *ZONED],
        [pd.NA, *ZONED],
        [None, *ZONED],
        [None, *DATES],
    ):
        got = kernel_regression(times, times, values, TWO_DAYS[0], weights=weights)
        np.testing.assert_allclose(got, np.r_[[[np.nan]], want], atol=1e-8)
        with pytest.raises(ValueError, match="points isn't finite in row 0"):
            kernel_regression(times, times, values, TWO_DAYS[0])


@pytest.mark.parametrize("name", ["weights", "log_weights"])
def test_times_of_weight_zero_may_be_too_far_to_resolve(name):
    ticks = np.r_[np.arange(8), 17 * 10**17 + 1001 * np.arange(1, 20)]
    is_kept, values = ticks < 8, np.cos(np.arange(27))
    weights = is_kept.tolist() if name == "weights" else np.where(is_kept, 0, -np.inf)
    times, width = ticks.view("M8[ns]"), np.timedelta64(2, "ns")
    got = kernel_regression(times[:8], times, values, width, backend="reference", **{name: weights})
    want = kernel_regression(ticks[:8], ticks[:8], values[:8], 2, backend="reference")
    np.testing.assert_allclose(got, want, atol=1e-8)
    with pytest.raises(ValueError, match="float64 rounds their differences"):
        kernel_regression(times[:8], times, values, width, backend="reference")


def test_nanoseconds_stay_exact_over_months():
    ticks = np.r_[np.arange(0, 50, 7), 90 * DAY * 10**9 + np.arange(0, 50, 7)]
    times, values = np.datetime64("2024-01-01", "ns") + ticks, np.arange(16.0)[:, None]
    fitted, log_pdf = both(times, times, values, np.timedelta64(9, "ns"))
    expected = gaussian_oracle(ticks[:, None], ticks[:, None], values, 9)
    assert_within((fitted, log_pdf - np.log(1e9)), expected, values, 1e-8)


@each_backend
def test_a_time_beside_a_number_with_gradients(backend):
    frame = pd.DataFrame({"time": ZONED.as_unit("ns"), "x": np.sin(DAYS)})
    numbers = np.c_[DAY * DAYS, frame.x]
    for function, more in (kernel_regression_vjp, [VALUES]), (kernel_log_density_vjp, []):
        got, pullback = function(frame, frame, *more, [TWO_DAYS[1], 0.5], backend=backend)
        want, expected = function(numbers, numbers, *more, [2 * DAY, 0.5], backend="reference")
        np.testing.assert_allclose(got, want, atol=1e-8)
        for (name, x), y in zip(pullback(want).items(), expected(want).values(), strict=True):
            assert (abs(x - y) <= 1e-6 * abs(np.atleast_2d(y)).max(axis=0)).all(), name


@pytest.mark.parametrize(
    ("queries", "points", "bandwidth", "error", "message"),
    [
        (DATES, DATES, 2, TypeError, "bandwidth that is a timedelta"),
        (ZONED, ZONED, 2.0, TypeError, "bandwidth that is a timedelta"),
        (DAYS, DAYS, TWO_DAYS[0], TypeError, "numbers throughout"),
        (DATES - DATES[0], DATES, TWO_DAYS[0], TypeError, "both dates or both durations"),
        ([ZONED[0], "2024"], DATES, TWO_DAYS[0], TypeError, "'2024' among its times"),
        ([TWO_DAYS[0], 5], DATES - DATES[0], TWO_DAYS[0], TypeError, "5 among its times"),
        (DATES, DATES, np.timedelta64(1, "M"), ValueError, "no fixed length"),
        (DATES, DATES, -TWO_DAYS[0], ValueError, "positive"),
        (DATES, DATES, TWO_DAYS, ValueError, "bandwidth has shape"),
        ([datetime.date.max, ZONED[0].as_unit("ns")], DATES, TWO_DAYS[0], ValueError, "can't hold"),
        (
            [np.datetime64("9999"), DATES[0].astype("M8[ns]")],
            DATES,
            TWO_DAYS[0],
            ValueError,
            "can't hold",
        ),
        (
            [[np.datetime64("9999")], DATES[:1].astype("M8[ns]")],
            DATES,
            TWO_DAYS[0],
            ValueError,
            "can't hold",
        ),
        (
            DATES.astype("M8[ns]"),
            DATES + np.timedelta64(10**6, "D"),
            TWO_DAYS[0],
            ValueError,
            "can't hold",
        ),
    ],
)
def test_bad_times(queries, points, bandwidth, error, message):
    with pytest.raises(error, match=message):
        kernel_log_density(queries, points, bandwidth)


@pytest.mark.skipif(np.finfo("g").nmant < 63, reason="a long double can't hold an int64")
@pytest.mark.parametrize(
    "form",
    ["beside floats", "nullable frame", "nullable series", "rows", "list", "objects", "arrays"],
)
def test_large_integers_in_a_table(form):
    def table(start):
        rows = [[start + day, float(np.sin(day))] for day in DAYS.tolist()]
        if form in ("rows", "objects"):
            return rows if form == "rows" else np.array(rows, object)
        if form in ("list", "arrays"):
            ticks = [np.nan, *(start + DAYS[1:]).tolist()]
            return ticks if form == "list" else [np.array([x]) for x in ticks]
        if form == "beside floats":
            return pd.DataFrame({"tick": start + DAYS, "x": np.sin(DAYS)})
        ticks = pd.Series([None, *(start + DAYS[1:])], dtype="Int64")
        return ticks if "series" in form else pd.DataFrame({"tick": ticks, "x": np.sin(DAYS)})

    (got, pullback), (want, expected) = (
        kernel_regression_vjp(x, x, VALUES, 2, weights=DAYS, backend="reference")
        for x in (table(17 * 10**17), table(0))
    )
    np.testing.assert_allclose(got, want, atol=1e-8)
    np.testing.assert_allclose(pullback(1)["points"], expected(1)["points"], atol=1e-8)


def test_large_integers_are_refused_where_nothing_holds_them(monkeypatch):
    monkeypatch.setattr("sfda_numba.softmax._coordinates._LONG_DOUBLE_HOLDS_INT64", False)
    with pytest.raises(ValueError, match="points has integers above 2⁵³"):
        kernel_log_density(0, [2**60 + 1, 0.5], 1)
    assert kernel_log_density(2**60, [2**60, 1e30], 1, backend="reference") > -2


@pytest.mark.skipif(np.finfo("g").nmant < 63, reason="a long double can't hold an int64")
def test_large_integers_beside_times():
    got, want = (
        kernel_log_density(x, x, [TWO_DAYS[0], 2], weights=DAYS, backend="reference")
        for start in (17 * 10**17, 0)
        for ticks in [pd.array([None, *(start + DAYS[1:])], "Int64")]
        for x in [pd.DataFrame({"time": DATES, "tick": ticks})]
    )
    np.testing.assert_allclose(got, want, atol=1e-8)


def test_missing_values_in_a_frame():
    _, points, values = arrays(m=20)
    weights = np.arange(20) % 3
    points[0, 1] = values[3, 0] = np.nan
    x, y = (pd.DataFrame(array).convert_dtypes() for array in (points, values))
    assert x.iloc[0, 1] is pd.NA
    want = both(points, points, values, 1, weights=weights)
    np.testing.assert_allclose(np.c_[both(x, x, y, 1, weights=weights)], np.c_[want], atol=1e-8)
    with pytest.raises(ValueError, match="points isn't finite in row 0"):
        kernel_log_density(x, x, 1)


@each_backend
@pytest.mark.parametrize(
    ("shape", "axes", "rows"),
    [
        ((), (), ()),
        ((), (1,), ()),
        ((1,), (1,), (1,)),
        ((2, 3, 1), (), (2, 3)),
        ((2,), (2,), ()),
        ((4, 3, 2), (2,), (4, 3)),
        ((4, 0, 2), (2,), (4, 0)),
    ],
)
def test_results_have_the_queries_leading_shape(backend, shape, axes, rows):
    rng = np.random.default_rng(0)
    queries, points, values = rng.random(shape), rng.random((9, *axes)), rng.random((9, 3))
    flat = np.reshape(queries, (-1, *(axes or [1])))
    for function, more in (kernel_regression_vjp, [values]), (kernel_log_density_vjp, []):
        got, pullback = function(queries, points, *more, 0.5, backend=backend)
        want, expected = function(flat, points, *more, 0.5, backend=backend)
        np.testing.assert_array_equal(got, want.reshape(rows + want.shape[1:]), strict=True)
        gradients, wanted = pullback(got), expected(want)
        wanted["queries"] = wanted["queries"].reshape(shape)
        for name, x in wanted.items():
            np.testing.assert_allclose(gradients[name], x, rtol=1e-12, strict=True)


@each_backend
def test_a_fill_value_leaves_the_gradients_alone(backend):
    queries, points, values = arrays(n=30, m=40)
    points[0] = 1e20
    options = {"covariance": COVARIANCE, "backend": backend}
    got, want = (
        kernel_regression_vjp(queries, points[first:], values[first:], **options)[1](1)
        for first in (0, 1)
    )
    for name in "points", "values":
        want[name] = np.insert(want[name], 0, 0, axis=0)
    for name, x in want.items():
        np.testing.assert_allclose(got[name], x, rtol=0, atol=1e-6 * abs(x).max())
