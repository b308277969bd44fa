"""The CPU's dense kernels, which read values that nothing has checked."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sfda_numba
from sfda_numba import attention, attention_vjp, kernel_log_density, kernel_regression
from sfda_numba._cpu.runtime.machine import VECTOR_BYTES
from tests.autograd import assert_gradients, cotangents_for
from tests.softmax.cases import arrays, assert_within, cloud, gaussian_oracle, oracle

EPS = {"float32": 1e-5, "float64": 1e-8}
each_dtype = pytest.mark.parametrize("dtype", EPS)
few_and_many = pytest.mark.parametrize("n", [1, 4, 40])


def drawing(data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    return pick, np.random.default_rng(data.draw(st.integers(0, 2**16)))


@each_dtype
@settings(max_examples=100)
@given(data=st.data())
def test_gradients_match_the_reference(dtype, data):
    pick, rng = drawing(data)
    n, m = (pick(1, 2, 9, 16, 63, 65, 300) for _ in "nm")
    d, dv = pick(1, 3, 8, 17, 40), pick(0, 1, 8, 25)
    shapes = [(*pick((), (3,), (2, 1)), *x) for x in ((n, d), (m, d), (m, dv))]
    q, k, v = (np.asarray(rng.standard_normal(x), dtype, pick("C", "F")) for x in shapes)
    options = {
        "scale": pick(None, -1, 30),
        "bias": pick(None, 3 * rng.standard_normal(m)),
        "mask": pick(None, rng.random(m) < 0.5),
        "causal": pick(False, "upper_left", "lower_right"),
        "return_lse": True,
    }
    results, pullback = attention_vjp(q, k, v, method="dense", **options)
    cotangents = cotangents_for(results)
    expected = attention_vjp(q.astype(float), k, v, backend="reference", **options)[1](*cotangents)
    assert_gradients(pullback(*cotangents), expected, 100 * EPS[dtype], floor=0.1)


@each_dtype
@settings(max_examples=100)
@given(data=st.data())
def test_gaussians_match_the_oracle(dtype, data):
    pick, rng = drawing(data)
    n, m, d = pick(1, 3, 5, 70), pick(1, 9, 64, 200), pick(1, 2, 4, 7, 33)
    skips_own, offset = pick(False, True), pick(0, 1e4)
    n = m if skips_own else n
    q, p = ((offset + rng.standard_normal((count, d))).astype(dtype) for count in (n, m))
    v, widths = rng.standard_normal((m, pick(1, 4, 19))).astype(dtype), rng.uniform(1, 2, d)
    widths *= pick(1e-4, 0.05, 1, 10)
    logs = pick(np.zeros(m), np.where(np.arange(m) % 3 == 1, -np.inf, rng.normal(0, 3, m)))
    options = {"log_weights": logs, "leave_one_out": skips_own}
    with np.errstate(invalid="ignore"):
        want, density = gaussian_oracle(q, p, v, widths, logs, np.arange(n) if skips_own else None)
    fitted, has_none = kernel_regression(q, p, v, widths, **options), ~(density > -np.inf)
    assert np.isnan(fitted[has_none]).all()
    results = np.where(has_none[:, None], 0, fitted), kernel_log_density(q, p, widths, **options)
    assert_within(results, (want, density), v, EPS[dtype], 2.0**-50 * d * (8 / widths.min()) ** 2)


@few_and_many
@each_dtype
@pytest.mark.parametrize("causal", [False, "lower_right"])
def test_many_keys_are_cut_into_parts(n, dtype, causal):
    q, k, v = arrays("normal", n, 60_001, 5, dtype)
    bias = np.where(np.arange(len(k)) < 20_000, -np.inf, 0)  # whole parts have no key
    options = {"mask": bias == 0, "causal": causal, "return_lse": True, "method": "dense"}
    results = attention(q, k, v, scale=1, workers=1, **options)
    if causal:
        bias = np.where(np.tri(n, len(k), len(k) - n, bool), bias, -np.inf)
    assert_within(results, oracle(q, k, v, 1, bias), v, EPS[dtype])
    for x, y in zip(results, attention(q, k, v, scale=1, workers=3, **options), strict=True):
        np.testing.assert_array_equal(x, y)


@few_and_many
@pytest.mark.parametrize(("dtype", "most"), [("float32", 36), ("float64", 300)])
def test_values_that_grow_along_the_keys(n, dtype, most):
    q, k, v = arrays("normal", n, 700, 3, dtype)
    growth = np.logspace(-most, [most, 0, -most / 2], 700)
    v = (v * growth * (np.arange(700) > 100)[:, None]).astype(dtype)
    results = attention(q, k, v, scale=3, return_lse=True, method="dense")
    assert_within(results, oracle(q, k, v, 3), v, EPS[dtype])


@few_and_many
@pytest.mark.parametrize("size", [3, 300])
def test_a_late_key_that_single_precision_cannot_score(n, size):
    q, k, v = arrays("normal", n, 500, 64, "float32")
    k[-2:] = size * k[0], size * k[0] + 0.01 * k[1]
    results = attention(q, k, v, scale=1 / 8, return_lse=True, method="dense")
    assert_within(results, oracle(q, k, v, 1 / 8), v, 1e-5)


@few_and_many
@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("at", [0, 70, 129])
@pytest.mark.parametrize("causal", [False, "upper_left", "lower_right"])
def test_no_fault_goes_unseen(n, fault, at, causal):
    """Not in a key of no weight, in one that no query sees, or in a query that sees no key."""
    for name in "kv":
        given = dict(zip("qkv", np.ones((3, 130, 4), "f"), strict=True))
        given["q"], given[name][at, 1] = given["q"][:n], fault
        with pytest.raises(ValueError, match=rf"{name} isn't finite at key \[{at}\]"):
            attention(**given, bias=-1e4 * (np.arange(130) == at), causal=causal)
    q, k, v = arrays("normal", n, 2, 4, "float32")
    q[0, 0] = fault
    output = attention(q, k, v, causal=causal)
    assert np.isnan(output).any(axis=1).tolist() == [True] + [False] * (n - 1)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, "float32"),
        ({"scale": 50}, "float64"),
        ({"v": 1e4}, "float64"),
        ({"k": 1e3}, "float64"),
        ({"scale": 1e10}, None),
    ],
)
def test_the_backward_pass_takes_the_precision_that_it_needs(change, expected, plan):
    q, k, v = (cloud("normal", 400, 24, "float32", seed) for seed in range(3))
    k, v, scale = k + change.get("k", 0), v + change.get("v", 0), change.get("scale")
    got, want = (
        attention_vjp(x, k, v, scale=scale, backend=backend)[1](q)
        for x, backend in [(q, "cpu"), (q.astype(float), "reference")]
    )
    assert plan.backward_dtypes == [expected]
    assert_gradients(got, want, 1e-3, floor=1)


@pytest.mark.parametrize(
    ("d", "rank", "scale", "forward", "backward"),
    [
        (24, 2, 1, "halfspace", "dense"),
        (4, 4, 0.7, "dense", "dense"),
        (4, 4, 20, "halfspace", "halfspace"),
    ],
)
def test_each_pass_chooses_by_its_own_cost(d, rank, scale, forward, backward, plan):
    n = int(1800 * VECTOR_BYTES**0.5)  # a little past the switch, on any processor
    q, k = (cloud("normal", n, rank, "float32", seed) for seed in range(2))
    q, k, v = np.pad(q, [(0, 0), (0, d - rank)]), np.pad(k, [(0, 0), (0, d - rank)]), k[::-1]
    output, pullback = attention_vjp(q, k, np.tile(v, d // rank), scale=scale)
    assert [x.method for x in plan.choices] == [forward]
    pullback(output)
    assert [x.method for x in plan.choices[1:]] == ([] if backward == "dense" else [backward] * 2)
    assert len(plan.backward_dtypes) == (backward == "dense")


def test_gradients_do_not_depend_on_the_workers(plan):
    q, k, v = (cloud("normal", 1500, 12, "float32", seed) for seed in range(3))
    one, three = (attention_vjp(q, k, v, causal=True, workers=w)[1](q) for w in (1, 3))
    assert plan.backward_dtypes == ["float32"] * 2
    for name in one:
        np.testing.assert_array_equal(one[name], three[name])


@pytest.mark.parametrize("name", ["kernel_regression_vjp", "kernel_log_density_vjp"])
@pytest.mark.parametrize("d", [2, 12])
@pytest.mark.parametrize("bandwidth", [0.1, 2])
def test_gaussian_gradients(name, d, bandwidth, plan):
    given = [cloud("normal", 200, d, "float32", seed) for seed in range(2 + ("regr" in name))]
    vjp, weights = getattr(sfda_numba, name), np.geomspace(1e-6, 1, 200)
    result, pullback = vjp(*given, np.full(d, bandwidth), weights=weights)
    cotangents = cotangents_for([result])
    precise = (x.astype(float) for x in given)
    _, exact = vjp(*precise, np.full(d, bandwidth), weights=weights, backend="reference")
    assert_gradients(pullback(*cotangents), exact(*cotangents), 1e-3)
    assert plan.backward_dtypes[0]


@pytest.mark.parametrize("n", [1, 4, 5])
@pytest.mark.parametrize("m", [200, 100_000])
def test_a_bias_that_all_keys_share_changes_nothing(n, m):
    q, k, v = arrays("normal", n, m, 8, "float32")
    mask = np.arange(m) > m // 3
    output = attention(q, k, v, bias=np.full(m, np.finfo("f").min), mask=mask)
    assert (abs(output - attention(q, k, v, mask=mask)) <= 2e-5 * abs(v).max(axis=0)).all()


@pytest.mark.parametrize("n", [1, 5])
@pytest.mark.parametrize("score", [1e9, 1e13, 1e16, 1e20])
def test_ties_in_different_parts_average(n, score):
    k, v = np.zeros((200_000, 16), "f"), np.float32(np.arange(200_000) == 199_999)
    k[[0, 1, 2, -1]] = 1
    output = attention(np.ones((n, 16), "f"), k, v, scale=score / 16, method="dense")
    np.testing.assert_allclose(output, 0.25, atol=1e-5)


def test_gradients_through_many_equal_value_columns():
    q, k = np.float32([[0.001]]), np.float32([[-199], [199]])
    v = np.float32(1.2519741) * np.float32([[1], [1.0125]]).repeat(4096, axis=1)
    got = attention_vjp(q, k, v, scale=1, method="dense")[1](np.float32(1.4061601))["q"]
    np.testing.assert_allclose(got, 8622.6, rtol=1e-3)


def test_gradients_whose_terms_would_overflow():
    q, k = np.full((4000, 1), 5e11, "f"), np.float32([[1], [-1]])
    got = attention_vjp(q, k, 9e11 * k.repeat(8, axis=1), scale=2e-12, method="dense")[1](9e11)
    np.testing.assert_allclose(got["k"], 5.443e27 * k, rtol=1e-3)


def test_extended_precision():
    points, tiny = np.array([-1, 0.5, 2], "g"), np.longdouble(1e-200) ** 2
    gradient = sfda_numba.kernel_log_density_vjp([0.0], points, 1)[1](1)["queries"]
    np.testing.assert_allclose(gradient, 0.0649, atol=1e-4)
    with np.errstate(all="raise"):
        np.testing.assert_allclose(attention([1], tiny * points, points, bias=tiny * points), 0.5)
        assert np.isfinite(kernel_log_density([[0, 0]], [[0, 0]], covariance=1e-304 * np.eye(2)))
