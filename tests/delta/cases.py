"""Random problems for `sfda`, and comparison with the reference."""

import numpy as np
import pytest

from sfda_numba import sfda

DTYPES = ["float32", "float64", "complex64", "complex128"]
CONTROLS = [(), ("phase",), ("rotation",), ("permutation",), ("erase",), ("phase", "permutation")]
METHODS = [{"method": "chunk"}, {"method": "recurrent"}]
EVERY_WAY = [{**way, "backend": backend} for backend in ("cpu", "reference") for way in METHODS]
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def _name(value):
    return "-".join(value.values() if isinstance(value, dict) else value) or "plain"


def _ways(backend, *marks):
    return [pytest.param({**way, "backend": backend}, marks=marks) for way in METHODS]


def _each_way(*ways):
    return pytest.mark.parametrize("way", [*_ways("cpu"), *ways], ids=_name)


each_cpu_kernel = _each_way()
each_kernel = _each_way(*_ways("cuda", pytest.mark.gpu))
#: For inputs that are too large for the simulated GPU.
each_fast_kernel = _each_way(*_ways("cuda", pytest.mark.hardware))
every_way = _each_way(*_ways("cuda", pytest.mark.gpu), *_ways("reference"))
each_device = pytest.mark.parametrize("backend", ["cpu", CUDA])
each_backend = pytest.mark.parametrize("backend", ["cpu", CUDA, "reference"])
each_control = pytest.mark.parametrize("controls", CONTROLS, ids=_name)


def problem(
    T=20, d=6, dv=5, *, B=1, H=2, HV=None, N=None, dtype="float32", controls=(), decay=0.1, seed=0
):
    """Stable keyword arguments, with unit keys, beta in [0, 2) and an initial state."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    real, HV = np.finfo(dtype).dtype, HV or H

    def normal(*shape):
        x = rng.standard_normal(shape)
        return (x + 1j * rng.standard_normal(shape) if dtype.kind == "c" else x).astype(dtype)

    k = normal(B, T, H, d)
    k /= np.linalg.norm(k, axis=3, keepdims=True)
    gates = B, T, HV, d // 2 if "rotation" in controls else d
    arguments = {
        "q": normal(B, T, H, d),
        "k": k,
        "v": normal(B, T, HV, dv),
        "log_decay": -decay * rng.random(gates).astype(real),
        "beta": 2 * rng.random((B, T, HV)).astype(real),
        "initial_state": normal(B if N is None else N, HV, d, dv),
    }
    for name in {"phase", "rotation"} & set(controls):
        arguments[name] = rng.uniform(-4, 4, gates).astype(real)
    if "permutation" in controls:
        arguments["permutation"] = rng.random(gates).argsort()
    if "erase" in controls:
        arguments["erase"] = k.repeat(HV // H, axis=2) * rng.uniform(0.5, 1, (B, T, HV, d))
    return arguments


def tokens(arguments, index, **changes):
    """The arguments for some of the tokens."""
    cut = {name: x[:, index] for name, x in arguments.items() if name != "initial_state"}
    return {**arguments, **cut, **changes}


def assert_close(results, expected):
    """The documented accuracy, relative to each result's largest entry."""
    for got, want in zip(results, expected, strict=True):
        assert got.shape == want.shape
        tolerance = 1e-5 if got.dtype.char in "fF" else 1e-12
        assert np.isfinite(want).all()
        error, largest = abs(got - want).max(initial=0), abs(want).max(initial=0)
        flushed = np.finfo(got.dtype).smallest_normal  # the kernels round denormals to zero
        assert error <= tolerance * largest + flushed, f"{error=}, {largest=}, {got.shape=}"


def assert_identical(results, expected):
    for got, want in zip(results, expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def assert_matches_reference(arguments, **way):
    results, expected = sfda(**arguments, **way), sfda(**arguments, backend="reference")
    assert [x.dtype for x in results] == [x.dtype for x in expected]
    assert_close(results, expected)
