import functools
import math

import numpy as np
import pytest
from scipy.special import logsumexp

from sfda_numba import attention, reductions
from sfda_numba.reductions import (
    has_orthogonal,
    log_row_sums,
    max_inner_products,
    orthogonal_parities,
    parity_test,
)

BOOLEAN = [has_orthogonal, orthogonal_parities, functools.partial(parity_test, rng=0)]


@pytest.fixture(params=["cpu", "worst"])
def calls(request, monkeypatch):
    """Records the calls to `attention`. The worst one is off by nearly all of `eps`, either way."""
    made, rng = [], np.random.default_rng(0)

    def oracle(q, k, v, *, eps, **options):
        made.append(eps)
        if request.param == "cpu":
            return attention(q, k, v, eps=eps, **options)
        exact = attention(q, k, v, eps=eps, **options | {"backend": "reference"})
        return exact + 0.99 * eps * rng.choice([-1, 1], len(q))

    monkeypatch.setattr(reductions, "attention", oracle)
    return made


def bits(n, m, d, density):
    rng = np.random.default_rng(0)
    a, b = rng.random((n, d)) < density, rng.random((m, d)) < density
    return a, b, (a.astype(int) @ b.T == 0).sum(axis=1)


@pytest.mark.parametrize("d", [1, 2, 9])
@pytest.mark.parametrize(
    ("scale", "eps"), [(0, 1e-8), (1, 1.6e-11), (-30, 1e-8), (1e4, 1e-8), (1e9, 1e-3), (3, 100)]
)
def test_row_sums(calls, d, scale, eps):
    rng = np.random.default_rng(d)
    q, k = rng.standard_normal((150, d)), rng.standard_normal((200, d))
    q[0] = 0
    sums = log_row_sums(q, k, scale=scale, eps=eps)
    assert abs(sums - logsumexp(scale * (q @ k.T), axis=1)).max() <= eps
    assert len(calls) <= 4 + math.log2(1 + abs(scale) * 30)


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_row_sums_of_unbalanced_vectors(size):
    q, k = np.random.default_rng(0).standard_normal((2, 30, 3))
    assert abs(log_row_sums(q * size, k / size) - logsumexp(q @ k.T, axis=1)).max() <= 1e-8


def test_row_sums_of_single_precision_are_double():
    q, k = np.random.default_rng(0).standard_normal((2, 30, 3), np.float32)
    assert abs(log_row_sums(q, k) - logsumexp(q.astype(float) @ k.T, axis=1)).max() <= 1e-8


def test_unchecked_row_sums():
    sums = log_row_sums([[1], [np.nan], [np.inf], [1e9]], [[2]], check_values=False)
    np.testing.assert_allclose(sums, [2, np.nan, np.nan, np.nan], rtol=0, atol=1e-8)
    assert np.isnan(log_row_sums([[0], [1]], [[1], [np.inf]], check_values=False)).all()
    with pytest.raises(ValueError, match="eps is 1e-11"):
        log_row_sums([[1]], [[1]], eps=1e-11, check_values=False)


@pytest.mark.parametrize(("d", "size"), [(1, 3), (2, 1), (2, 10**6), (3, 1000), (20, 10**5)])
def test_max_inner_products(calls, d, size):
    rng = np.random.default_rng(d)
    a, b = (rng.integers(-size, size + 1, (rows, d)) for rows in (200, 300))
    np.testing.assert_array_equal(max_inner_products(a, b), (a @ b.T).max(axis=1), strict=True)


@pytest.mark.parametrize("ties", [1, 500])
def test_maxima_at_the_limit(calls, ties):
    """Inner products of 8e12 that differ by 1, with the fewest and the most keys at the top."""
    size = 2_900_000
    a = np.column_stack([np.arange(size - 99, size + 1), np.ones(100, int)])
    a, b = np.vstack([a, -a]), np.column_stack([np.full(500, size), np.arange(500) < ties])
    np.testing.assert_array_equal(max_inner_products(a, b), (a @ b.T).max(axis=1))
    with pytest.raises(ValueError, match=r"greatest norms .* is 1.68e\+13; expected at most 8.57e"):
        max_inner_products(a, 2 * b)


@pytest.mark.parametrize(("d", "size"), [(1, 2_400_000), (2, 1_700_000), (3, 1000)])
def test_maxima_of_many_points(d, size):
    """There are enough for the subquadratic methods."""
    a, b = np.random.default_rng(d).integers(-size, size, (2, 20_000, d))
    np.testing.assert_array_equal(max_inner_products(a, b)[::40], (a[::40] @ b.T).max(axis=1))


@pytest.mark.parametrize(("m", "d", "density"), [(1, 6, 0.5), (200, 20, 0.5), (99, 900, 0.07)])
def test_orthogonal_pairs_take_one_call(calls, m, d, density):
    a, b, counts = bits(150, m, d, density)
    assert 0 < np.count_nonzero(counts) < 150
    np.testing.assert_array_equal(has_orthogonal(a, b), counts > 0, strict=True)
    assert len(calls) == 1


def test_orthogonal_pairs_at_the_thresholds(calls):
    """The least sum with a pair, and the greatest without."""
    a, b = np.zeros((2, 40)), np.ones((1000, 40))
    a[0, 1:], a[1, 0], b[0, 1:] = 1, 1, 0
    assert has_orthogonal(np.tile(a, (20, 1)), b).tolist() == [True, False] * 20


@pytest.mark.parametrize(("m", "d", "density"), [(1, 6, 0.5), (200, 20, 0.5), (99, 900, 0.07)])
def test_parities(calls, m, d, density):
    a, b, counts = bits(150, m, d, density)
    np.testing.assert_array_equal(orthogonal_parities(a, b), counts % 2 == 1, strict=True)


@pytest.mark.parametrize("function", BOOLEAN[1:])
@pytest.mark.parametrize("count", [0, 1])
def test_parity_at_the_limit(calls, function, count):
    a, b = np.ones((20, 35)), np.ones((1 + count, 35))
    b[1:] = 0
    assert function(a[:, 1:], b[:, 1:]).tolist() == [bool(count)] * 20
    with pytest.raises(ValueError, match=r"about 2 \*\* 35.0; expected at most 2 \*\* 34.5"):
        function(a, b)


def test_parity_test_finds_even_counts(calls):
    a, b, _ = bits(150, 100, 20, 0.5)
    np.testing.assert_array_equal(
        parity_test(a, np.vstack([b, b]), rng=0), (a.astype(int) @ b.T == 0).any(axis=1)
    )


def test_one_round_finds_half_and_invents_none():
    # Row i of `a` is orthogonal to two rows of `b` that are its own, and the last to none.
    b = np.eye(400).repeat(2, axis=0)
    a = np.vstack([1 - np.eye(400), np.ones(400)])
    is_found = parity_test(a, b, rounds=1, rng=0)
    assert 160 < is_found.sum() < 240  # four standard deviations
    assert not is_found[-1]


@pytest.mark.parametrize("function", [log_row_sums, max_inner_products, *BOOLEAN])
def test_no_rows_and_options(function):
    a, b, _ = bits(9, 7, 4, 0.5)
    a.flags.writeable = b.flags.writeable = False
    assert function(a[:0], b).shape == function(a[:0], b[:0]).shape == (0,)
    other = function(a.tolist(), np.asfortranarray(b), backend="reference", workers=1)
    np.testing.assert_allclose(other.astype(float), function(a, b), rtol=0, atol=2e-8)
    with pytest.raises(ValueError, match="backend is 'gpu'"):
        function(a[:0], b, backend="gpu")


def test_no_keys_or_no_coordinates():
    a, none, points = np.ones((2, 3)), np.ones((0, 3)), np.ones((3, 0))
    assert log_row_sums(a, none).tolist() == [-np.inf] * 2
    assert log_row_sums(points, points).tolist() == [math.log(3)] * 3
    assert max_inner_products(points, points).tolist() == [0] * 3
    for function in BOOLEAN:
        assert function(a, none).tolist() == [False] * 2
        assert function(points, points).tolist() == [True] * 3


@pytest.mark.parametrize(
    ("function", "a", "b", "options", "message"),
    [
        (log_row_sums, [[1]], [[1]], {"eps": 1e-11}, "eps is 1e-11; expected at least 1.6e-11"),
        (log_row_sums, [[1e4]], [[1e4]], {}, "eps is 1e-08; expected at least 7.1e-07"),
        (log_row_sums, [[1e300]], [[1e300]], {}, "expected at least inf"),
        (log_row_sums, [[1]], [[1]], {"scale": np.inf}, "scale is inf"),
        (log_row_sums, [[np.nan]], [[1]], {}, "q has the entry nan; expected finite numbers"),
        (log_row_sums, [1], [[1]], {}, r"q has shape \(1,\); expected \(rows, d\)"),
        (log_row_sums, [[1]], [[1, 2]], {}, r"k has shape \(1, 2\); expected \(rows, 1\)"),
        (max_inner_products, [[1]], [[1.5]], {}, "b has the entry 1.5; expected whole numbers"),
        (max_inner_products, [[np.inf]], [[1]], {}, "a has the entry inf"),
        (max_inner_products, [[2**62 + 1]], [[1]], {}, "for an exact answer"),
        (max_inner_products, [[1]], np.ones((0, 1)), {}, "expected at least one row"),
        (has_orthogonal, [[1]], [[-1]], {}, "b has the entry -1; expected zeros and ones"),
        (orthogonal_parities, [[2]], [[1]], {}, "a has the entry 2; expected zeros and ones"),
        (orthogonal_parities, [[1] * 2000], [[1] * 2000], {}, r"about 2 \*\* 2000"),
        (parity_test, [[1]], [[1]], {"rounds": 0}, "rounds is 0; expected a positive integer"),
    ],
)
def test_refusals(function, a, b, options, message):
    with pytest.raises(ValueError, match=message):
        function(a, b, **options)
