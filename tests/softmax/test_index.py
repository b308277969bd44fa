"""The key index's arguments, appends, pickles and threads."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sfda_numba import KeyIndex, attention, kernel_log_density, kernel_regression
from sfda_numba._cpu.index import tree
from sfda_numba.softmax import _index
from tests.softmax.cases import arrays, assert_within, gaussian_oracle, oracle

Q, K, V = arrays("normal", 5, 3000, 2)
BIAS = np.random.default_rng(0).standard_normal(len(K))
#: Written by release 0.1.0: some arrays, and three indexes of them. Never rewrite it.
STORED = Path(__file__).with_name("stored_indexes.pkl")


def assert_answers(index, k, v, bias=0.0, q=Q, eps=1e-8):
    assert len(index) == len(k)
    assert_within(index.attention(q, scale=5, return_lse=True), oracle(q, k, v, 5, bias), v, eps)
    results = index.kernel_regression(q, 0.2), index.kernel_log_density(q, 0.2)
    assert_within(results, gaussian_oracle(q, k, v, 0.2, bias), v, eps)


@pytest.mark.parametrize(
    ("keys", "values", "queries", "shape"),
    [
        (K, V, Q[0], (3,)),
        (K, V[:, 0], Q[0], ()),
        (K, V, Q[:4].reshape(2, 2, 2), (2, 2, 3)),
        (K, V, Q[:0], (0, 3)),
        (K[:, 0], V[:, 0], Q[:, 0], (5,)),
        (K[:, :1], V[:, :1], 0.5, (1,)),
    ],
)
def test_results_have_the_leading_shape_of_the_queries(keys, values, queries, shape):
    index, rows = KeyIndex(keys, values), np.reshape(queries, (-1, keys.size // len(keys)))
    for got, expected in [
        (index.attention(queries), attention(rows, keys, values).reshape(shape)),
        (index.kernel_regression(queries, 0.3), kernel_regression(queries, keys, values, 0.3)),
        (index.kernel_log_density(queries, 0.3), kernel_log_density(queries, keys, 0.3)),
    ]:
        np.testing.assert_allclose(got, expected, atol=1e-6, strict=True)


def test_precision_follows_the_inputs():
    q, k, v = (x.astype(np.float32) for x in (Q, K, V))
    index = KeyIndex(k, v)
    assert index.attention(q).dtype == index.kernel_regression(q, 1).dtype == np.float32
    assert_answers(index, k, v, q=q, eps=1e-5)
    assert_answers(index, k, v, eps=1e-8)
    index.append(K[:9], V[:9])
    assert index.attention(q).dtype == np.float64
    assert_answers(index, np.r_[k, K[:9]], np.r_[v, V[:9]], q=q)
    with pytest.raises(ValueError, match="floor in float32"):
        KeyIndex(k, v, eps=1e-9).attention(q)


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        pd.DataFrame,
        np.asfortranarray,
        lambda x: x.astype(">f8"),
        lambda x: x.astype(np.int64),
        lambda x: x.astype(np.longdouble),
        lambda x: np.broadcast_to(x.repeat(2, axis=1)[:, ::2], x.shape),
    ],
)
def test_arrays_of_any_form(form):
    q, k, v = (np.round(4 * x) for x in (Q, K, V))
    got = KeyIndex(form(k), form(v)).attention(form(q), scale=0.1)
    np.testing.assert_array_equal(got, KeyIndex(k, v).attention(q, scale=0.1), strict=True)


def test_it_owns_its_data():
    k, v, bias = K.copy(), V.copy(), BIAS.copy()
    index = KeyIndex(k, v, bias=bias)
    k[:], v[:], bias[:] = 0, 0, 0
    assert_answers(index, K, V, BIAS)


@pytest.mark.parametrize("masked", [0, 3, 500])
def test_no_keys(masked):
    index = KeyIndex(K[:masked], V[:masked], bias=np.full(masked, -np.inf))
    output, lse = index.attention(Q, return_lse=True)
    assert not output.any()
    assert (lse == -np.inf).all()
    if masked:
        with pytest.raises(ValueError, match="weight of zero"):
            index.kernel_regression(Q, 1)
    else:
        assert np.isnan(index.kernel_regression(Q, 1)).all()
        assert (index.kernel_log_density(Q, 1) == -np.inf).all()


def test_no_values():
    index = KeyIndex(K)
    output, lse = index.attention(Q, scale=5, return_lse=True)
    assert output is None
    assert abs(lse - oracle(Q, K, V, 5)[1]).max() < 1e-8
    assert abs(index.kernel_log_density(Q, 0.2) - gaussian_oracle(Q, K, V, 0.2)[1]).max() < 1e-8
    with pytest.raises(ValueError, match="no values"):
        index.kernel_regression(Q, 1)
    with pytest.raises(ValueError, match="no values"):
        index.attention(Q)


def test_masked_keys_may_hold_anything_and_bad_queries_give_nan():
    bias = np.where(BIAS > 0, BIAS, -np.inf)
    k, v = (np.where(BIAS[:, None] > 0, x, np.nan) for x in (K, V))
    index = KeyIndex(k[:-50], v[:-50], bias=bias[:-50])
    index.attention(Q)
    index.append(k[-50:], v[-50:], bias=bias[-50:])
    assert_answers(index, K, np.nan_to_num(v), bias)
    output, lse = index.attention([[np.inf, 0], Q[0], [0, np.nan]], return_lse=True)
    assert np.isnan(np.c_[output, lse]).tolist() == [[True] * 4, [False] * 4, [True] * 4]


@pytest.mark.parametrize("fill", [np.int64(2**63 - 1), np.finfo(np.longdouble).max])
def test_a_masked_key_need_not_fit_in_float64(fill):
    assert KeyIndex(np.array([1, fill]), [3, 4], bias=[0, -np.inf]).attention(1) == 3


@pytest.mark.parametrize("unit", [1e-310, 1e-200, 1e306])
def test_extreme_values(unit):
    assert_answers(KeyIndex(K, V * unit), K, V * unit)


def test_extreme_coordinates():
    expected = KeyIndex(K, V).kernel_regression(Q, 0.25)
    for unit in 2.0**-900, 2.0**-200, 2.0**200, 2.0**900:
        got = KeyIndex(K * unit, V).kernel_regression(Q * unit, unit / 4)
        np.testing.assert_allclose(got, expected, atol=1e-6)
    with pytest.raises(ValueError, match="can reach"):
        KeyIndex(K, V).attention(Q * 1e200, scale=1e200)
    greatest = np.full(len(K), np.finfo(np.float32).max)
    assert np.isfinite(KeyIndex(K.astype("f"), greatest).attention(Q.astype("f"))).all()


@pytest.mark.parametrize(
    ("keys", "values", "bias", "message"),
    [
        ([0, np.nan], [1, 2, 3], None, "keys isn't finite in row 0"),
        (K[:2], [[1, 2, 3], [1, 2, np.inf]], None, "values isn't finite in row 1"),
        (K[:2], V[:2], [0, np.inf], "bias has an entry"),
        (K[:2], V[:2], [0], "bias has shape"),
        (K[:2], V[:3], None, "values has shape"),
        (K[:2], None, None, "values is missing"),
        (V[:2], V[:2], None, "keys has shape"),
        (K[None], V[None], None, "no batch axes"),
        ([2**60 + 1, 0], [1, 2, 3], None, "would round"),
    ],
)
def test_a_refused_append_changes_nothing(keys, values, bias, message):
    index = KeyIndex(K[:-1], V[:-1])
    index.append(K[-1], V[-1])
    before = index.attention(Q)
    with pytest.raises(ValueError, match=message):
        index.append(keys, values, bias=bias)
    assert len(index) == len(K)
    np.testing.assert_array_equal(index.attention(Q), before)


def test_other_refusals():
    with pytest.raises(ValueError, match="backend is 'cuda'"):
        KeyIndex(K, backend="cuda")
    with pytest.raises(TypeError, match="times as numbers"):
        KeyIndex(np.arange(3).astype("datetime64[D]"))
    with pytest.raises(TypeError, match="bias has dtype bool"):
        KeyIndex(K, V, bias=BIAS > 0)
    with pytest.raises(ValueError, match="q has shape"):
        KeyIndex(K, V).attention(V)
    with pytest.raises(ValueError, match="bandwidth"):
        KeyIndex(K, V).kernel_regression(Q, -1)
    assert np.isnan(KeyIndex([0, np.nan], [1, 2], check_values=False).attention([1, 2])).all()


def test_an_interrupted_build_changes_nothing(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    index = KeyIndex(K, V)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(tree, "with_moments", interrupt)
        index.attention(Q[0])
    assert_answers(index, K, V)


@pytest.mark.parametrize("duplicate", [lambda x: pickle.loads(pickle.dumps(x)), copy.copy])
def test_a_copy_holds_the_data_and_is_independent(duplicate):
    index = KeyIndex(K[:-2], V[:-2], bias=BIAS[:-2], eps=1e-11)
    index.append(K[-2], V[-2], bias=BIAS[-2])
    index.attention(Q)
    assert len(pickle.dumps(index)) < K.nbytes + V.nbytes + BIAS.nbytes + 1000
    other = duplicate(index)
    other.append(K[-1], V[-1], bias=BIAS[-1])
    index.append(Q[0], V[0])
    assert_answers(other, K, V, BIAS, eps=1e-11)


def test_stored_indexes_open():
    (q, k, v, bias), (full, single, empty) = pickle.loads(STORED.read_bytes())
    assert_answers(full, k, v, bias, q, eps=1e-11)
    assert single.attention(q.astype(np.float32)).dtype == np.float32
    np.testing.assert_allclose(single.attention(q, scale=5), oracle(q, k, v, 5)[0][:, 0], atol=1e-5)
    empty.append(k)
    assert abs(empty.kernel_log_density(q, 0.2) - gaussian_oracle(q, k, v, 0.2)[1]).max() < 1e-8


def test_a_pickle_names_no_private_module_and_a_later_format_is_refused():
    index = KeyIndex(K, V)
    assert b"sfda_numba." not in pickle.dumps(index)
    with pytest.raises(ValueError, match="upgrade"):
        index.__setstate__(index.__getstate__() | {"format": 2})


def test_threads_query_while_another_appends():
    # At scale 0, lse tells how many keys a query saw, and the output must be their mean.
    index, means = KeyIndex(K[:1], V[:1]), V.cumsum(axis=0) / np.arange(1, len(V) + 1)[:, None]

    def work(thread):
        for start in range(1, len(K), 10):
            if thread == 0:
                index.append(K[start : start + 10], V[start : start + 10])
            output, lse = index.attention(Q[0], scale=0, return_lse=True)
            np.testing.assert_allclose(output, means[round(np.exp(lse)) - 1], atol=1e-9)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert_answers(index, K, V)


def test_an_append_changes_the_precision_under_a_query(monkeypatch):
    q, k, v = (x.astype(np.float32) for x in (Q, K, V))
    index = KeyIndex(k, v)

    def append_meanwhile(*_):
        index.append(K, V * 1e60)
        return np.inf

    monkeypatch.setattr(_index, "rival_seconds", append_meanwhile)
    results, values = index.attention(q, scale=5, return_lse=True), np.r_[v, V * 1e60]
    assert_within(results, oracle(q, np.r_[k, K], values, 5), values, 1e-8)


@pytest.mark.parametrize(("n", "d"), [(300, 2), (30_000, 1), (5, 12)])
def test_batches_of_any_size_and_any_workers(n, d):
    q, k, v = arrays("normal", n, 30_000, d)
    first, second = (KeyIndex(k, v, workers=x).kernel_regression(q, 0.3) for x in (1, 3))
    np.testing.assert_array_equal(first, second)
    assert (abs(first - kernel_regression(q, k, v, 0.3)) <= 2e-8 * abs(v).max(axis=0)).all()


def test_one_row_of_a_line_can_be_appended():
    keys, values = np.zeros((2, 1)), np.eye(2)
    index = KeyIndex(keys[:1], values[:1])
    index.append(keys[1], values[1])
    np.testing.assert_allclose(index.attention([[1.0]]), [[0.5, 0.5]])
