"""Arguments that aren't a framework's own arrays mean what they do to the NumPy functions."""

import dask
import dask.array as da
import jax
import numpy as np
import pandas as pd
import pytest
import torch

import sfda_numba
import sfda_numba.dask
import sfda_numba.jax
import sfda_numba.torch

MASKED = np.ma.masked_equal([[1.0, -999, 3], [4, 5, 6]], -999)
NESTINGS = {
    "array": MASKED,
    "list": list(MASKED),
    "tuple": (MASKED[1].tolist(), MASKED[0]),
    "deep": [[np.ones(3), MASKED[0]]],
}
each_nesting = pytest.mark.parametrize("masked", NESTINGS.values(), ids=NESTINGS)
ADAPTERS = [sfda_numba, sfda_numba.torch, sfda_numba.jax, sfda_numba.dask]


@each_nesting
@pytest.mark.parametrize("module", ADAPTERS, ids=lambda x: x.__name__)
def test_masked_entries_are_refused(module, masked):
    x = np.ones(np.shape(masked))
    with pytest.raises(ValueError, match="v has masked entries"):
        module.attention(x, x, masked)
    with pytest.raises(ValueError, match="v has masked entries"):
        module.sfda(x, x, masked, None, 0.5)


@each_nesting
def test_masked_entries_are_refused_under_torch_compile(masked):
    torch.compiler.reset()
    x = torch.ones(np.shape(masked), dtype=torch.float64)
    with pytest.raises(ValueError, match="v has masked entries"):
        torch.compile(lambda x: sfda_numba.torch.attention(x, x, masked), backend="eager")(x)


@pytest.mark.filterwarnings("ignore:.*converting a masked element")
@pytest.mark.parametrize("module", ADAPTERS, ids=lambda x: x.__name__)
@pytest.mark.parametrize("number", [1.0, 1, True, 1j, np.float32(1)], ids=repr)
@pytest.mark.parametrize("length", [2, 200])
def test_masked_scalars_are_refused(module, number, length):
    """As a query, NaN would raise nothing."""
    flat, x = [number] * length + [np.ma.array(number, mask=True)], np.ones(3)
    for q in flat, [[entry] for entry in flat]:
        with pytest.raises(ValueError, match="q has masked entries"):
            module.attention(q, x, x)


@pytest.mark.parametrize("module", ADAPTERS[:3], ids=lambda x: x.__name__)
def test_an_object_that_converts_to_a_masked_array_is_refused(module):
    class Variable:
        def __array__(self, dtype=None, copy=None):
            return MASKED

    for v in Variable(), [Variable()]:
        with pytest.raises(ValueError, match="v has masked entries"):
            module.attention(MASKED.data, MASKED.data, v)


def test_masked_chunks_are_refused():
    x, chunked = np.ones((2, 3)), da.from_array(MASKED, chunks=1)
    with pytest.raises(ValueError, match="v has masked entries"):
        sfda_numba.dask.attention(x, x, chunked).compute()
    with pytest.raises(ValueError, match="v has masked entries"):
        dask.compute(sfda_numba.dask.sfda(x, x, chunked, None, 0.5))


@pytest.mark.parametrize("module", ADAPTERS[:3], ids=lambda x: x.__name__)
def test_masked_chunks_are_refused_when_computed_at_once(module):
    x, chunked = np.ones((2, 3)), da.from_array(MASKED, chunks=1)
    mislabelled = da.from_array(MASKED.data).map_blocks(np.ma.masked_less, 0, meta=x)
    for v in chunked, mislabelled, list(chunked):
        with pytest.raises(ValueError, match="v has masked entries"):
            module.attention(x, x, v)
        with pytest.raises(ValueError, match="points has masked entries"):
            module.kernel_log_density(x, v, 1.0)
    unmasked = da.ma.masked_less(da.from_array(x), 0)
    np.testing.assert_allclose(module.attention(x, x, unmasked), x)


def test_lse_alone():
    q, k = np.random.default_rng(0).standard_normal((2, 6, 2), np.float32)
    (_, want), pullback = sfda_numba.attention_vjp(q, k, None, return_lse=True)
    d_q = pullback(None, 1)["q"]

    def lse_of(module, q, k):
        output, lse = module.attention(q, k, None, return_lse=True)
        assert output is None
        return lse

    np.testing.assert_allclose(lse_of(sfda_numba.dask, q, da.from_array(k, 2)), want, atol=1e-5)
    np.testing.assert_allclose(lse_of(sfda_numba.jax, q, k), want, atol=1e-5)
    got = jax.jit(jax.grad(lambda q: lse_of(sfda_numba.jax, q, k).sum()))(q)
    np.testing.assert_allclose(got, d_q, atol=1e-5)
    for function in lse_of, torch.compile(lse_of, backend="aot_eager", fullgraph=True):
        x = torch.tensor(q, requires_grad=True)
        function(sfda_numba.torch, x, torch.tensor(k)).sum().backward()
        np.testing.assert_allclose(x.grad, d_q, atol=1e-5)


@pytest.mark.parametrize("chunks", [1, 3, -1])
@pytest.mark.parametrize("n", [0, 4])
def test_grouped_heads_and_a_padding_mask_on_dask(chunks, n):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((2, *shape, 2)) for shape in [(4, n), (2, 5), (2, 5)])
    options = {"mask": rng.random((2, 1, 1, 5)) < 0.7, "enable_gqa": True, "return_lse": True}
    bias = rng.standard_normal((1, 4, 1, 5))
    want = sfda_numba.attention(q, k, v, bias=bias, **options)
    q, k, bias = (da.from_array(x, (-1, chunks, 3, -1)) for x in (q, k, bias))
    got = dask.compute(*sfda_numba.dask.attention(q, k, v, bias=bias, **options))
    for x, y in zip(got, want, strict=True):
        np.testing.assert_allclose(x, y, atol=1e-8, strict=True)


@pytest.mark.skipif(np.finfo("g").nmant < 63, reason="a long double can't hold an int64")
def test_large_integers_beside_floats_are_exact_or_refused():
    rows, weights = [[2**60 + i, 0.5] for i in range(3)], np.ones(3, np.float32)
    want = sfda_numba.kernel_log_density(np.arange(3), np.arange(3), 1) - np.log(2 * np.pi) / 2
    torch.compiler.reset()
    for x in rows, pd.DataFrame(rows):
        got = jax.jit(lambda w, x=x: sfda_numba.jax.kernel_log_density(x, x, 1, weights=w))(weights)
        np.testing.assert_allclose(got, want, rtol=1e-6)
        with pytest.raises(ValueError, match="queries has integers above 2⁵³"):
            sfda_numba.torch.kernel_log_density(x, x, 1)
    with pytest.raises(ValueError, match="queries has integers above 2⁵³"):
        torch.compile(lambda: sfda_numba.torch.kernel_log_density(rows, rows, 1), backend="eager")()
    got = sfda_numba.torch.kernel_log_density(2**60 + 1, torch.arange(3) + 2**60, 1)
    np.testing.assert_allclose(got, want[1] + np.log(2 * np.pi) / 2, atol=1e-8)


def test_zero_weights_that_have_gradients_excuse_distant_times():
    times = np.r_[np.arange(3), 17 * 10**17 + 1001 * np.arange(1, 9)].view("M8[ns]")
    weights, given = np.float32(np.arange(11) < 3), (times[:3], times, np.timedelta64(2, "ns"))
    want = sfda_numba.kernel_log_density(*given, weights=weights).sum()
    tensor = torch.tensor(weights, requires_grad=True)
    got = sfda_numba.torch.kernel_log_density(*given, weights=tensor).sum().item()
    total = jax.value_and_grad(lambda w: sfda_numba.jax.kernel_log_density(*given, weights=w).sum())
    np.testing.assert_allclose([got, total(weights)[0]], want, rtol=1e-6)
    with pytest.raises(ValueError, match="float64 rounds their differences"):
        jax.jit(total)(weights)


def test_gradients_reach_the_entries_of_a_list():
    x, widths = np.random.default_rng(0).standard_normal((5, 3)), [0.5, 2.0, 1.0]
    want = sfda_numba.kernel_log_density_vjp(x, x, widths)[1](1)["bandwidth"]
    gradient = jax.grad(lambda widths: sfda_numba.jax.kernel_log_density(x, x, widths).sum())
    for function in gradient, jax.jit(gradient):
        np.testing.assert_allclose(function(widths), want, rtol=1e-5)
    got = jax.grad(lambda a: sfda_numba.jax.attention([a, 1.0], [0, 1], [0, 4], scale=1)[0])(0.0)
    np.testing.assert_allclose(got, 1, rtol=1e-5)

    def total(first):
        return sfda_numba.torch.kernel_log_density(x, x, [first, *widths[1:]]).sum()

    torch.compiler.reset()
    for function in total, torch.compile(total, backend="aot_eager"):
        first = torch.tensor(widths[0], requires_grad=True)
        function(first).backward()
        np.testing.assert_allclose(first.grad, want[0], rtol=1e-5)


def test_times_and_missing_values():
    times, width = pd.date_range("2024-01-01", periods=5, tz="Asia/Tokyo"), pd.Timedelta(days=2)
    weights = np.arange(1, 6, dtype=np.float32)
    want, pullback = sfda_numba.kernel_log_density_vjp(times, times, width, weights=weights)
    d_weights = pullback(1)["weights"]

    tensor = torch.tensor(weights, requires_grad=True)
    got = sfda_numba.torch.kernel_log_density(times, times, width, weights=tensor)
    got.sum().backward()
    np.testing.assert_allclose(got.detach(), want, rtol=1e-12)
    np.testing.assert_allclose(tensor.grad, d_weights, atol=1e-6)

    def total(weights):
        return sfda_numba.jax.kernel_log_density(times, times, width, weights=weights).sum()

    got, gradient = jax.jit(jax.value_and_grad(total))(weights)
    np.testing.assert_allclose(got, want.sum(), rtol=1e-6)
    np.testing.assert_allclose(gradient, d_weights, atol=1e-6)

    frame = pd.DataFrame({"a": [0.5, None], "b": [1, 2]}).convert_dtypes()
    for module in sfda_numba.torch, sfda_numba.jax:
        fitted = module.kernel_regression([0, 0], frame, [7, 9], 1.0, weights=[1, 0])
        np.testing.assert_allclose(fitted, np.float64(7), rtol=1e-6)
        assert fitted.shape == ()


@pytest.mark.parametrize("bandwidth", [np.float64(0.5), np.array([0.5, 2]), [0.5, 2]])
def test_a_numpy_bandwidth_compiles_in_one_graph(bandwidth):
    torch.compiler.reset()
    x = torch.arange(6.0).reshape(3, 2)

    def log_pdf(x):
        return sfda_numba.torch.kernel_log_density(x, x, bandwidth)

    assert torch.equal(torch.compile(log_pdf, backend="eager", fullgraph=True)(x), log_pdf(x))


@pytest.mark.parametrize("bandwidth", [np.timedelta64(2, "D"), pd.Timedelta(days=2)])
def test_times_under_torch_compile(bandwidth):
    torch.compiler.reset()
    times, values = np.datetime64("2024-01-01") + np.arange(4), torch.arange(4.0)

    def total(values):
        fitted = sfda_numba.torch.kernel_regression(times, times, values, bandwidth)
        return fitted + sfda_numba.torch.kernel_log_density(times, times, bandwidth, weights=values)

    assert torch.equal(torch.compile(total, backend="eager")(values), total(values))
