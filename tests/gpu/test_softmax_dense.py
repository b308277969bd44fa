"""The GPU's dense method, which reads the caller's arrays before anything has checked them."""

import cupy
import ml_dtypes
import numpy as np
import pytest

from sfda_numba import attention
from sfda_numba._gpu.softmax import dense
from tests.softmax.cases import arrays, assert_within, oracle

simulated, hardware = pytest.mark.simulated, pytest.mark.hardware


@pytest.fixture
def operations(monkeypatch):
    """The name of each function of CuPy that makes a new array, other than by allocating it."""
    from tests.gpu.simulator import functions

    names, run = [], functions._run

    def spy(name, compute, arguments, keywords):
        result = run(name, compute, arguments, keywords)
        if name not in ("reshape", "broadcast_to") or result._memory is not arguments[0]._memory:
            names.append(name)
        return result

    monkeypatch.setattr(functions, "_run", spy)
    return names


def batched(dtype, batch):
    """Arguments on the host, which broadcast in different ways."""
    rng, ones = np.random.default_rng(0), (1,) * len(batch)
    shapes = {
        "q": (*batch[1:], 70, 5),
        "k": (*batch[:1], *ones[1:], 600, 5),
        "v": (600, 6),
        "bias": (*ones[1:], *batch[-1:], 600),
    }
    given = {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
    return given | {"mask": rng.random(600) < 0.8}


def scattered(x):
    """On the device, transposed in memory, with gaps and with negative strides."""
    every_other = (slice(None, None, -2),) * x.ndim
    room = np.zeros([2 * size for size in x.T.shape], x.dtype)
    room[every_other] = x.T
    return cupy.asarray(room)[every_other].T


@pytest.mark.parametrize(
    ("dtype", "batch"),
    [
        (np.float32, ()),
        (np.float32, (2, 1, 3)),
        (np.float64, (2, 3)),
        (np.float16, (3,)),
        (ml_dtypes.bfloat16, (2, 3)),
    ],
)
def test_any_dtype_strides_and_batch(dtype, batch):
    given, options = batched(dtype, batch), {"causal": "lower_right", "return_lse": True}
    output, lse = attention(**{name: scattered(x) for name, x in given.items()}, **options)
    exact = {name: x if name == "mask" else x.astype(float) for name, x in given.items()}
    want, want_lse = attention(**exact, **options, backend="reference")
    assert output.shape == want.shape
    results = output.get().reshape(-1, 6), lse.get().ravel()
    eps = 1e-8 if dtype == np.float64 else 1e-5
    assert_within(results, (want.reshape(-1, 6), want_lse.ravel()), exact["v"][given["mask"]], eps)


@simulated
@pytest.mark.parametrize("check_values", [True, False])
@pytest.mark.parametrize(
    ("dtype", "batch", "method"),
    [(np.float32, (), "auto"), (np.float64, (2, 3), "dense"), (ml_dtypes.bfloat16, (2, 3), "auto")],
)
def test_two_launches_and_at_most_one_wait(gpu, operations, dtype, batch, method, check_values):
    given = {name: scattered(x) for name, x in batched(dtype, batch).items()}
    plain = {name: given[name] for name in "qkv"}
    for arguments in plain, given | {"causal": "upper_left", "return_lse": True}:
        gpu.reset()
        operations.clear()
        attention(**arguments, method=method, check_values=check_values)
        assert [launch.name for launch in gpu.launches] == ["stage_inputs", "attend_densely"]
        assert (len(gpu.waits), gpu.bytes_to_device, operations) == (check_values, 0, [])


def test_a_repeated_call_is_replayed_on_its_own_values(monkeypatch):
    planned, launch = [], dense._launch
    monkeypatch.setattr(dense, "_launch", lambda *given: planned.append(1) or launch(*given))
    q, k, v = arrays("normal", 70, 1300, 2, np.float32)
    mask, options = np.arange(len(k)) > 5, {"scale": 0.5, "return_lse": True, "backend": "cuda"}
    for factor in 1, 2, 100, 0.5:
        expected = oracle(factor * q, k[mask], v[mask], 0.5)
        assert_within(attention(factor * q, k, v, mask=mask, **options), expected, v, 1e-5)
    k[9, 0] = np.nan
    with pytest.raises(ValueError, match=r"k isn't finite at key \[9\]"):
        attention(q, k, v, mask=mask, **options)
    assert len(planned) == 2


@simulated
def test_grouped_heads_and_a_padding_mask_need_no_copy(gpu, operations):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((2, heads, 9, 4), np.float32) for heads in (4, 2, 2))
    mask = rng.random((2, 1, 1, 9)) < 0.7
    q, k, v, mask = map(scattered, (q, k, v, mask))
    for values in v, None:
        gpu.reset()
        operations.clear()
        attention(q, k, values, mask=mask, enable_gqa=True, return_lse=True, check_values=False)
        assert [launch.name for launch in gpu.launches] == ["stage_inputs", "attend_densely"]
        assert (len(gpu.waits), gpu.bytes_to_device, operations) == (0, 0, [])


@simulated
def test_only_the_queries_that_need_it_get_double_scores(gpu):
    q, k, v = arrays("sphere", 128, 500, 3, np.float32)
    work = []
    for large in 0, 32, 64, 128:
        stretch = np.where(np.arange(128) < large, 100, 1).astype(np.float32)[:, None]
        gpu.reset()
        results = attention(q * stretch, k, v, scale=1, return_lse=True, backend="cuda")
        assert_within(results, oracle(q * stretch, k, v, 1), v, 1e-5)
        work.append(gpu.launches[-1].instructions)
    assert work == sorted(set(work))


@pytest.mark.parametrize("causal", [False, "upper_left", "lower_right"])
@pytest.mark.parametrize(("name", "fault"), [("k", np.nan), ("v", -np.inf), ("bias", np.inf)])
@pytest.mark.parametrize("at", [0, 700, 1299])
def test_no_fault_goes_unseen(causal, name, fault, at):
    """Not in a key of no weight, or in one that no query sees. It spoils only its own entry."""
    given = dict(zip("qkv", np.ones((3, 2, 1300, 4), np.float32), strict=True))
    given |= {"q": given["q"][:, :40], "bias": np.zeros((2, 1300), np.float32)}
    given["bias"][1, at] = -1e4
    given[name][1, at] = fault
    options = {"causal": causal, "return_lse": True, "backend": "cuda"}
    with pytest.raises(
        ValueError, match=rf"^{name} (isn't finite at key \[1, {at}\]|has an entry)"
    ):
        attention(**given, **options)
    output, lse = attention(**given, **options, check_values=False)
    assert (output[0] == 1).all()
    assert np.isfinite(lse[0]).all()
    assert np.isnan(output[1]).all()
    assert np.isnan(lse[1]).all()
    output, _ = attention(**given, **options, mask=np.arange(1300) != at)
    assert (output[:, 1:] == 1).all()


def test_scores_near_the_limit():
    """The error is for the whole batch. Unchecked, only the rows that could overflow are NaN."""
    q, k, v = np.ones((3, 2, 3, 1))
    q[0, 0] = 1e200
    assert (attention(q, k, v, backend="cuda") == 1).all()
    k[1, 0] = 1e100
    with pytest.raises(ValueError, match=r"can reach 1e\+300"):
        attention(q, k, v, backend="cuda")
    output = attention(q[0], k[1], v[0], check_values=False, backend="cuda")
    np.testing.assert_array_equal(output[:, 0], [np.nan, 1, 1])


@pytest.mark.parametrize("causal", [False, "lower_right"])
@pytest.mark.parametrize("rise", [5, -50, 1e4])
@pytest.mark.parametrize(("dtype", "most", "eps"), [("f", 36, 1e-5), ("d", 300, 1e-8)])
def test_chunks_of_unlike_biases_and_values(causal, rise, dtype, most, eps):
    """Some are wholly masked, and so is a whole part."""
    q, k, v = arrays("normal", 300, 3000, 3, dtype)
    v = (v * np.logspace(-most, [most, 0, -most], len(k))).astype(dtype)
    bias = np.linspace(0, rise, len(k))
    bias[200:1300] = -np.inf
    options = {"causal": causal, "return_lse": True, "method": "dense", "backend": "cuda"}
    results = attention(q, k, v, scale=0.3, bias=bias, **options)
    if causal:
        bias = np.where(np.tri(len(q), len(k), len(k) - len(q), bool), bias, -np.inf)
    assert_within(results, oracle(q, k, v, 0.3, bias), v, eps)


@pytest.mark.parametrize("size", [3, 300])
def test_a_late_key_that_single_precision_cannot_score(size):
    q, k, v = arrays("sphere", 5, 70_001, 3, np.float32)
    k[-2:] = size * q[0], size * q[0] + 0.01 * q[1]
    results = attention(q, k, v, scale=3, return_lse=True, method="dense", backend="cuda")
    assert_within(results, oracle(q, k, v, 3), v, 1e-5)


@hardware
def test_a_graph_replays_it_on_new_values(torch_cuda):
    """The replay needs the other precision, and has parts that finish in any order."""
    q, k, v = arrays("normal", 3000, 20_000, 3, np.float32)
    given = [torch_cuda.tensor(x).cuda() for x in (q, k, v)]
    options = {"scale": 0.3, "return_lse": True, "method": "dense", "check_values": False}
    attention(*given, **options)
    with torch_cuda.cuda.graph(graph := torch_cuda.cuda.CUDAGraph()):
        results = attention(*given, **options)
    for factor in 1, 64:
        given[0].copy_(torch_cuda.tensor(factor * q))
        graph.replay()
        first = [x.cpu().numpy() for x in results]
        assert_within([x[::30] for x in first], oracle(factor * q[::30], k, v, 0.3), v, 1e-5)
        for _ in range(20):
            graph.replay()
            np.testing.assert_array_equal(results[0].cpu().numpy(), first[0])
