"""What the four ``*_vjp`` functions have in common."""

import contextlib
import copy

import ml_dtypes
import numpy as np
import pytest

import sfda_numba
from tests.delta.cases import each_backend, each_device
from tests.frameworks.cases import as_tuple, each_call, split


def assert_same_gradients(found, expected):
    assert found.keys() == expected.keys()
    for name, gradient in found.items():
        np.testing.assert_array_equal(gradient, expected[name], strict=True)


@each_call
@each_backend
def test_a_change_before_the_pullback_raises_or_has_no_effect(name, arguments, backend):
    given = copy.deepcopy(arguments)
    results, pullback = getattr(sfda_numba, f"{name}_vjp")(**given, backend=backend)
    cotangents = [x.copy() for x in as_tuple(results)]
    expected = pullback(*cotangents)
    for x in as_tuple(results):
        x[...] = 1
    for key, x in given.items():
        if isinstance(x, np.ndarray):
            x[...] = 1
            if backend == "cuda" and name != "sfda":  # most arrays were copied to the GPU
                with contextlib.suppress(RuntimeError):
                    assert_same_gradients(pullback(*cotangents), expected)
            else:
                with pytest.raises(RuntimeError, match=f"^{key} has changed since"):
                    pullback(*cotangents)
            x[...] = arguments[key]
    assert_same_gradients(pullback(*cotangents), expected)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32, ">f8"])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[::-2, 1:],
        lambda x: np.broadcast_to(x[:, :1], x.shape),
    ],
    ids=["dense", "transposed", "strided", "broadcast"],
)
def test_changes_to_a_large_array_are_noticed(dtype, view):
    original = np.random.default_rng(0).standard_normal((301, 203)).astype(dtype)
    memory = original.copy()
    k = view(memory)
    _, pullback = sfda_numba.attention_vjp(k[:1].copy(), k, np.ones(len(k)), backend="reference")
    for rows, changed in [
        (0, -original[0]),
        (-1, -original[-1]),
        ([2, 4], original[[4, 2]]),
        (slice(None), -original),
    ]:
        memory[rows] = changed
        with pytest.raises(RuntimeError, match="k has changed"):
            pullback(1)
        memory[...] = original
    assert pullback(1)["k"].shape == k.shape


def test_other_arguments_are_copied():
    k, v = [[-1.0], [2.0]], memoryview(np.array([3.0, 5.0]))
    _, pullback = sfda_numba.attention_vjp([[1.0]], k, v, backend="reference")
    expected = pullback(1)
    k[0][0] = v[0] = 7.0
    assert_same_gradients(pullback(1), expected)


@each_call
@each_device
def test_bfloat16_arrays_give_the_results_of_float32(name, arguments, backend):
    def run(dtype):
        def convert(x):
            if x.dtype.kind == "f":
                return x.astype(ml_dtypes.bfloat16).astype(dtype)
            return x.astype(np.complex64) if x.dtype.kind == "c" else x

        variables, others = split(arguments, convert)
        vjp = getattr(sfda_numba, f"{name}_vjp")
        results, pullback = vjp(**variables, **others, backend=backend)
        return dict(enumerate(as_tuple(results))) | pullback(1)

    found = run(ml_dtypes.bfloat16)
    assert found[0].dtype.char in ("d" if name == "kernel_log_density" else "fF")
    assert_same_gradients(found, run(np.float32))


@each_call
def test_only_the_gradients_that_are_asked_for(name, arguments):
    results, pullback = getattr(sfda_numba, f"{name}_vjp")(**arguments)
    cotangents = as_tuple(results)
    every = pullback(*cotangents)
    for key, gradient in every.items():
        ((found, alone),) = pullback(*cotangents, wrt=key).items()
        assert found == key
        np.testing.assert_allclose(alone, gradient, atol=1e-10 * abs(gradient).max(), strict=True)
    assert_same_gradients(pullback(*cotangents, wrt=iter(every)), every)
    assert pullback(*cotangents, wrt=[]) == {}
    for wrong in "eps", [0], 0:
        with pytest.raises(ValueError, match=r"wrt has .*; expected the names of arguments"):
            pullback(*cotangents, wrt=wrong)
