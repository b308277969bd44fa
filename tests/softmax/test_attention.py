"""The interface of `attention`, and inputs of the kinds that break it."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sfda_numba import attention, merge_attention
from tests.softmax.cases import (
    arrays,
    assert_within,
    each_compiled,
    every_host_way,
    every_way,
    oracle,
    score_rounding,
)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@each_compiled
@settings(max_examples=150)
@given(data=st.data())
def test_matches_the_reference(dtype, backend, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    rng = np.random.default_rng(data.draw(st.integers(0, 2**16)))
    n, m = (pick(1, 2, 15, 63, 64, 65, 255, 257, 600) for _ in "nm")
    d, dv = pick(0, 1, 2, 3, 5, 33, 70), pick(0, 1, 3, 4, 5, 17)
    shapes = [(*pick((), (3,), (2, 1), (2, 3)), *x) for x in ((n, d), (m, d), (m, dv))]
    q, k, v = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
    keys = pick((m,), (*np.broadcast_shapes(*(shape[:-2] for shape in shapes)), m))
    options = {
        "scale": pick(None, 0, -1, 100),
        "bias": pick(None, 5 * rng.standard_normal(keys), -1e4 * rng.integers(2, size=keys)),
        "mask": pick(None, rng.random(keys) < 0.5, rng.random(keys) < 0.01),
        "causal": pick(False, "upper_left", "lower_right"),
        "return_lse": True,
    }
    method = pick("auto", "dense", "halfspace")
    output, lse = attention(q, k, v, method=method, backend=backend, **options)
    want, want_lse = attention(q.astype(float), k, v, backend="reference", **options)
    eps = 1e-5 if dtype == "float32" else 1e-8
    assert (output.dtype, output.shape, lse.dtype) == (dtype, want.shape, np.float64)
    assert (abs(output - want) <= eps * abs(v).max(axis=-2, keepdims=True)).all()
    np.testing.assert_allclose(lse, want_lse, rtol=0, atol=eps)


@every_way
@pytest.mark.parametrize("causal", [False, True])
def test_agrees_with_pytorch(way, causal):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 3, 200, 8))
    tensors = map(torch.from_numpy, (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=causal)
    np.testing.assert_allclose(attention(q, k, v, causal=causal, **way), expected, atol=1e-8)


@every_way
def test_tied_keys_average_at_a_score_of_a_billion(way):
    k = np.float32([[1, 0], [0, 1], [0.5, 0.49]])
    output = attention(np.ones((300, 2), np.float32), k, np.float32([2, 4, 100]), scale=1e9, **way)
    np.testing.assert_allclose(output, 3, atol=1e-5)


@every_way
@pytest.mark.parametrize("size", [1e-40, 1e-20, 1e20, 3e38])
def test_values_and_coordinates_of_any_size(way, size, fit):
    q, k, v = arrays("cube", fit(3000), fit(3000), 2, np.float32)
    v = (v.astype(float) / 50 * size).astype(np.float32)
    q, k = (q * np.float32(size), k) if size < 1 else (q, k * np.float32(size))
    output, lse = attention(q, k, v, scale=1 / size, return_lse=True, **way)
    want, want_lse = oracle(q[:50], k, v, 1 / size)
    assert (abs(output[:50] - want) <= 1e-5 * abs(v.astype(float)).max(axis=0) + 1e-45).all()
    assert abs(lse[:50] - want_lse).max() <= 1e-5


@every_way
@pytest.mark.parametrize("shape", ["two points", "one point", "collinear", "offset"])
@pytest.mark.parametrize("scale", [1, 1e4])
def test_degenerate_points(way, shape, scale, fit):
    q, k, v = arrays("normal", fit(2000), fit(20_000), 3, np.float32)
    match shape:
        case "two points":
            q, k = q[np.arange(len(q)) % 2], k[np.arange(len(k)) % 2]
        case "one point":
            q[:], k[:] = q[0], k[0]
        case "collinear":
            k = k[:, :1] * np.float32([1, 2, -4])
        case "offset":
            k += 1e4
    results = attention(q, k, v, scale=scale, return_lse=True, **way)
    expected, rounding = oracle(q[:20], k, v, scale), score_rounding(q[:20], k, scale)
    assert_within([x[:20] for x in results], expected, v, 1e-5, rounding)


@pytest.mark.parametrize("method", ["prefix", "halfspace"])
@each_compiled
def test_queries_and_keys_over_a_hundred_orders_of_magnitude(method, backend, fit):
    rng, n = np.random.default_rng(0), fit(20_000)
    q, k = rng.choice([-1, 1], (2, n, 1)) * 10.0 ** rng.uniform(-50, 50, (2, n, 1))
    k, v = -abs(k), rng.uniform(-1, 1, (n, 2))
    output = attention(abs(q), k, v, scale=1, method=method, backend=backend)
    assert abs(output[:100] - oracle(abs(q[:100]), k, v, 1)[0]).max() <= 1e-8


@every_way
@pytest.mark.parametrize("junk", [np.nan, np.inf, 1e300])
@pytest.mark.parametrize("how", ["mask", "bias"])
def test_a_masked_key_has_no_effect(way, junk, how):
    q, k, v = arrays()
    keep = np.arange(len(k)) % 100 >= 70
    expected = oracle(q, k[keep], v[keep], 1)
    k[~keep], v[~keep] = junk, junk
    option = {"mask": keep} if how == "mask" else {"bias": np.where(keep, 0, -np.inf)}
    results = attention(q, k, v, scale=1, return_lse=True, **option, **way)
    assert_within(results, expected, v[keep], 1e-8)


@every_way
@pytest.mark.parametrize("m", [0, 5])
def test_no_key_gives_zeros(way, m):
    q, k, v = arrays(m=m)
    output, lse = attention(q, k, v, mask=np.zeros(m, bool), return_lse=True, **way)
    assert output.shape == (300, 3)
    assert not output.any()
    assert (lse == -np.inf).all()


@every_way
def test_empty_queries_and_batches(way):
    q, k, v = arrays()
    assert attention(q[:0], k, v, **way).shape == (0, 3)
    assert attention(np.empty((0, 7, 2)), k, v[:, 0], **way).shape == (0, 7)


@every_way
def test_a_bad_query_affects_only_its_row(way):
    q, k, v = arrays()
    q[9] = 0
    expected = oracle(q, k, v, 1)
    q[3, 0], q[4, 1] = np.nan, -np.inf
    results = attention(q, k, v, scale=1, return_lse=True, **way)
    assert all(np.isnan(x[3:5]).all() for x in results)
    assert_within(
        *([np.delete(x, [3, 4], 0) for x in pair] for pair in (results, expected)), v, 1e-8
    )


@every_way
def test_layout_and_dtype_do_not_matter(way):
    q, k, v = (np.rint(4 * x) for x in arrays())
    expected = attention(q, k, v, **way)
    for form in (
        np.asfortranarray,
        np.ndarray.tolist,
        lambda x: x.astype(">f8"),
        lambda x: x.astype(np.int16),
        lambda x: np.broadcast_to(x.repeat(2, axis=1), (len(x), 2 * x.shape[1]))[:, ::2],
    ):
        np.testing.assert_array_equal(attention(form(q), form(k), form(v), **way), expected)


@pytest.mark.parametrize(("method", "d"), [("dense", 9), ("halfspace", 3), ("prefix", 1)])
@pytest.mark.parametrize("scale", [1, 100])
def test_workers_do_not_change_a_bit(method, d, scale):
    q, k, v = arrays("normal", 3000 if method == "dense" else 60_000, 60_000, d, np.float32)
    alone = attention(q, k, v, scale=scale, method=method, workers=1)
    for workers in (2, 7):
        together = attention(q, k, v, scale=scale, method=method, workers=workers)
        np.testing.assert_array_equal(together, alone)


@every_host_way
def test_no_array_of_pairs(way):
    q, k, v = arrays(n=4000, m=20_000)
    attention(q[:2000], k[:2000], v[:2000], **way)
    tracemalloc.start()
    try:
        attention(q, k, v, **way)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(q) * len(k)


@each_compiled
def test_prefix_takes_rank_one_in_any_dimension(backend):
    q, k, v = arrays(d=5)
    k = k[:, :1] * np.arange(5) + 3
    results = attention(q, k, v, scale=1, method="prefix", return_lse=True, backend=backend)
    assert_within(results, oracle(q, k, v, 1), v, 1e-8)


@each_compiled
def test_merging_equals_one_call(backend):
    q, k, v = arrays()
    parts = [slice(0, 100), slice(100, 100), slice(100, None)]
    results = [attention(q, k[part], v[part], scale=1e3, return_lse=True) for part in parts]
    merged = merge_attention(*zip(*results, strict=True), backend=backend)
    assert_within(merged, oracle(q, k, v, 1e3), v, 1e-8)
    output, lse = merge_attention([np.float32([np.nan])] * 2, [[-np.inf]] * 2, backend=backend)
    assert (output.tolist(), output.dtype, lse.tolist()) == ([0], np.float32, [-np.inf])
    with pytest.raises(ValueError, match="2 outputs and 1 lses"):
        merge_attention([v, v], [v[:, 0]], backend=backend)
    with pytest.raises(ValueError, match="shapes"):
        merge_attention([v], [v[0]], backend=backend)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_merging_overflows_only_where_a_part_has(backend):
    row = [np.finfo(float).max, np.finfo(float).min, np.inf, np.nan]
    outputs, lses = np.broadcast_to(row, (7, 100, 4)), np.random.default_rng(0).random((7, 100))
    output, _ = merge_attention(outputs, lses, backend=backend)
    np.testing.assert_allclose(output, outputs[0], rtol=1e-14)


ONES = np.ones((2, 3, 5, 2))
INVALID = np.where(np.arange(2)[:, None, None, None], np.nan, ONES)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": ONES[..., :1]}, ValueError, "k has shape .* d = 2"),
        ({"v": ONES[..., 1:, :]}, ValueError, "v has shape .* m = 5"),
        ({"v": ONES[:, :2]}, ValueError, "broadcast"),
        ({"q": 1}, ValueError, "q is the scalar"),
        ({"q": 1j * ONES}, TypeError, "q has dtype complex128"),
        ({"k": INVALID}, ValueError, r"k isn't finite at key \[1, 0, 0\]"),
        ({"v": INVALID}, ValueError, "v isn't finite"),
        ({"q": 1e200 * ONES, "k": 1e200 * ONES}, ValueError, "can reach inf"),
        ({"bias": np.ones(5, bool)}, TypeError, "as mask"),
        ({"bias": np.ones((5, 5))}, ValueError, "causal=True"),
        ({"bias": np.ones((2, 1, 5, 5))}, ValueError, r"\(2, 3, 1, 5\).*causal=True"),
        ({"bias": np.ones((3, 1, 5))}, ValueError, r"bias\[None\]"),
        ({"bias": np.ones((1, 2, 3, 1, 5))}, ValueError, "one entry for each key"),
        ({"v": None}, TypeError, "return_lse=True"),
        ({"k": ONES[:, :2], "enable_gqa": True}, ValueError, "3, 2 and 3 heads"),
        ({"enable_gqa": "yes"}, TypeError, "enable_gqa is 'yes'"),
        ({"bias": np.ones((2, 4, 5))}, ValueError, r"\(5,\) or \(2, 3, 5\)"),
        ({"bias": np.full(5, np.inf)}, ValueError, "NaN or .inf"),
        ({"bias": np.full(5, np.nan)}, ValueError, "NaN or .inf"),
        ({"mask": np.ones(5)}, TypeError, "as bias"),
        ({"q": ONES[..., :2, :], "causal": True}, ValueError, "upper_left.*lower_right"),
        ({"causal": "left"}, ValueError, "causal is 'left'"),
        ({"eps": 1e-13}, ValueError, "at least 1e-12"),
        (dict.fromkeys("qkv", ONES.astype("f")) | {"eps": 1e-8}, ValueError, "at least 3e-07"),
        ({"scale": np.inf}, ValueError, "scale is inf"),
        ({"method": "prefix", "bias": np.arange(5)}, ValueError, "bias has finite entries"),
        (dict.fromkeys("qk", np.eye(5)) | {"method": "prefix"}, ValueError, "rank one"),
    ],
)
@each_compiled
def test_bad_arguments(changes, error, message, backend):
    with pytest.raises(error, match=message):
        attention(**dict.fromkeys("qkv", ONES) | changes, backend=backend)


@every_way
def test_unchecked_bad_keys_invalidate_their_batch_entry(way):
    output = attention(ONES, INVALID, ONES, check_values=False, **way)
    np.testing.assert_allclose(output, INVALID)


@every_way
@pytest.mark.parametrize("huge", [1e9, 1e18, np.finfo(float).max])
def test_a_bias_that_a_row_never_sees_has_no_effect(way, huge):
    options = {"causal": True, "return_lse": True, **way}
    output, lse = attention([0, 0, 0], [0, 0, 0], [1, 2, 3], bias=[0, 5, huge], **options)
    np.testing.assert_allclose(output, [1, 2 - 1 / (1 + np.exp(5)), 3], rtol=1e-8)
    np.testing.assert_allclose(lse[:2], [0, np.logaddexp(0, 5)], atol=1e-8)
    output, lse = attention([0, 0], [0, 0], [1, 2], bias=[-0.9 * huge, 0], **options)
    np.testing.assert_allclose([output, lse], [[1, 2], [-0.9 * huge, 0]], atol=1e-8)


@every_way
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_largest_values_and_masked_keys(way, dtype):
    q, k, v = arrays(dtype=dtype)
    k[0] = v[:] = np.finfo(dtype).max
    for scale in (0, 1):
        output = attention(q, k, v, scale=scale, mask=np.arange(len(k)) > 0, **way)
        np.testing.assert_allclose(output / v[0], 1, rtol=1e-6)
