"""What the four ``*_vjp`` functions have in common."""

import copy
import tracemalloc

import ml_dtypes
import numpy as np

import sfda_numba
from tests.delta.cases import each_backend, each_device
from tests.frameworks.cases import as_tuple, each_call, split


def assert_same_gradients(found, expected):
    assert found.keys() == expected.keys()
    for name, gradient in found.items():
        np.testing.assert_array_equal(gradient, expected[name], strict=True)


@each_call
@each_backend
def test_arguments_and_results_may_change_before_the_pullback(name, arguments, backend):
    given = copy.deepcopy(arguments)
    results, pullback = getattr(sfda_numba, f"{name}_vjp")(**given, backend=backend)
    cotangents = [x.copy() for x in as_tuple(results)]
    expected = pullback(*cotangents)
    for x in *given.values(), *as_tuple(results):
        if isinstance(x, np.ndarray):
            x[...] = 1
    assert_same_gradients(pullback(*cotangents), expected)


def test_lists_and_arrays_for_numbers_may_change_too():
    k, v, scale = [[-1.0], [2.0]], memoryview(np.array([3.0, 5.0])), np.array(0.5)
    _, pullback = sfda_numba.attention_vjp([[1.0]], k, v, scale=scale, backend="reference")
    expected = pullback(1)
    k[0][0] = v[0] = scale[...] = 7.0
    assert_same_gradients(pullback(1), expected)


def test_repeated_entries_and_arrays_are_kept_once():
    k = np.broadcast_to(np.full((1, 40, 1, 64), 0.1), (1, 40, 16, 64))
    v = np.ones((1, 40, 16, 1))
    sfda_numba.sfda_vjp(k, k, v, None, 0.5, backend="reference")
    tracemalloc.start()
    _, pullback = sfda_numba.sfda_vjp(k, k, v, None, 0.5, backend="reference")
    traces = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/_arrays.py")])
    tracemalloc.stop()
    assert 0 < sum(x.size for x in traces.traces) < 1.5 * k[:, :, 0].nbytes + v.nbytes
    assert pullback(1)["k"].shape == k.shape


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
