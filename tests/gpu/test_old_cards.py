"""A T4 runs every kernel that needs no tensor core for bfloat16. Each is assembled for sm_75."""

import cupy
import ml_dtypes
import numpy as np
import pytest

import sfda_numba.torch as ours
from sfda_numba import attention, chunk_summary, kernel_log_density, sfda, sfda_vjp
from sfda_numba._cuda import casts, jit
from tests.delta.cases import problem

pytestmark = pytest.mark.simulated


@pytest.fixture
def t4(gpu, monkeypatch):
    for name, value in {"capability": "75", "multiprocessors": 40, "shared_bytes": 65536}.items():
        monkeypatch.setattr(gpu, name, value)
    return gpu


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_rounding_to_half_precision(t4, dtype):
    """Every sign and exponent, with ties, their neighbours, denormal numbers and NaNs."""
    lows = [0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
    x = np.add.outer(np.arange(2**16) << 16, lows).astype(np.uint32).view(np.float32).ravel()
    found = cupy.empty(x.shape, dtype)
    casts.copy[casts.grid(x.size)](cupy.asarray(x), found)
    assert ".target sm_75" in t4.launches[0].ptx.read_text()
    with np.errstate(all="ignore"):
        found, expected, is_nan = found.get(), x.astype(dtype), np.isnan(x)
        assert np.isnan(found[is_nan]).all()
    np.testing.assert_array_equal(found[~is_nan].view(np.uint16), expected[~is_nan].view(np.uint16))


@pytest.mark.parametrize(
    "kind",
    [{}, {"dtype": "float64"}, {"controls": ("phase", "permutation"), "N": 2}],
    ids=["single", "double", "controls"],
)
def test_auto_is_recurrent(t4, kind):
    arguments = problem(100, **kind) | ({"cu_seqlens": [0, 30, 100]} if "N" in kind else {})
    pairs = zip(sfda(**arguments, backend="cuda"), sfda(**arguments, backend="cpu"), strict=True)
    for found, expected in pairs:
        assert abs(found - expected).max() <= 100 * np.finfo(found.dtype).eps * abs(expected).max()
    assert "recurrent" in [launch.name for launch in t4.launches]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_drop_in(t4, torch_cuda, dtype):
    q, k, v = torch_cuda.randn(3, 1, 20, 1, 128).to(getattr(torch_cuda, dtype))
    tensors = q, k, v, -torch_cuda.rand(q.shape), torch_cuda.rand(q.shape[:3])
    found, expected = (
        ours.chunk_kda(*(x.to(device) for x in tensors), use_qk_l2norm_in_kernel=True)[0].float()
        for device in ("cuda", "cpu")
    )
    assert (found.cpu() - expected).norm() <= 0.005 * expected.norm()


@pytest.mark.parametrize("length", [4, 20], ids=["factors", "dense"])
def test_summaries(t4, length):
    arguments = problem(length, dtype="float64")
    given = [arguments[name] for name in ("k", "v", "log_decay", "beta")]
    found = chunk_summary(*given, backend="cuda").apply(arguments["initial_state"])
    np.testing.assert_allclose(found, sfda(**arguments, backend="reference")[1], atol=1e-12)


def test_what_needs_tensor_cores_says_so(t4):
    cause = r"needs tensor cores for bfloat16, but this GPU has compute capability 7\.5; .*"
    with pytest.raises(NotImplementedError, match=f"method='chunk' {cause}'recurrent'"):
        sfda(**problem(), method="chunk", backend="cuda")
    _, pullback = sfda_vjp(**problem(), backend="cuda")
    with pytest.raises(NotImplementedError, match=f"backward pass {cause}backend='cpu'"):
        pullback(1)


def test_softmax(t4):
    q, k, v = np.random.default_rng(0).standard_normal((3, 200, 64), np.float32)
    for function, arrays in (attention, (q, k, v)), (kernel_log_density, (q[:, :2], k[:, :2], 1)):
        found, expected = (function(*arrays, backend=x) for x in ("cuda", "reference"))
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_cache_tells_toolkits_apart(gpu, monkeypatch):
    versions = jit._tool_versions()
    assert all("release 1" in text for text in versions[1:])
    before = jit._build_digest()
    monkeypatch.setattr(jit, "_tool_versions", lambda: [x.replace("V1", "V2") for x in versions])
    assert jit._build_digest.__wrapped__() != before
