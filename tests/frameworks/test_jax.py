import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import sfda_numba
import sfda_numba.jax as ours
from tests.frameworks.cases import as_tuple, each_call, split


def as_function(name, arguments):
    variables, others = split(arguments, jnp.asarray)
    return lambda variables: as_tuple(getattr(ours, name)(**variables, **others)), variables


def gradient_of(function):
    return jax.grad(lambda variables: sum((x * x).real.sum() for x in function(variables)))


def assert_trees_close(got, want, tolerance):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert x.shape == y.shape
        assert abs(np.asarray(x, complex) - y).max() <= tolerance * abs(np.asarray(y)).max()


@pytest.fixture
def x64():
    """For the whole process, as callbacks run on other threads."""
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@each_call
@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_results_and_finite_differences(name, arguments, wrap, x64):
    function, variables = as_function(name, arguments)
    expected = as_tuple(getattr(sfda_numba, name)(**arguments))
    for got, want in zip(wrap(function)(variables), expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    check_grads(wrap(function), (variables,), order=1, modes=["rev"], eps=1e-6)


@each_call
def test_only_needed_gradients_are_found(name, arguments, asked_for, x64):
    function, variables = as_function(name, arguments)
    key, expected = list(variables)[1], gradient_of(function)(variables)
    found = jax.jit(gradient_of(lambda x: function(variables | x)))({key: variables[key]})
    assert_trees_close(found, {key: expected[key]}, 1e-9)
    assert asked_for == [set(variables), {key}]


@each_call
def test_vmap_of_grad_in_single_precision(name, arguments):
    function, variables = as_function(name, arguments)
    assert all(x.dtype.char in "fF" for x in function(variables))
    first, *_ = variables
    batch = jnp.stack([variables[first], variables[first] / 2])

    def gradient(x):
        return gradient_of(function)(variables | {first: x})

    expected = jax.tree.map(lambda *x: np.stack(x), *map(gradient, batch))
    assert_trees_close(jax.jit(jax.vmap(gradient))(batch), expected, 1e-6)


@each_call
def test_bfloat16(name, arguments):
    function, variables = as_function(name, arguments)
    halves = {
        key: x if jnp.iscomplexobj(x) else x.astype("bfloat16") for key, x in variables.items()
    }
    singles = {key: x.astype(variables[key].dtype) for key, x in halves.items()}
    output = jax.jit(function)(halves)[0]
    assert (output.dtype == "bfloat16") == (
        name != "kernel_log_density" and "phase" not in variables
    )
    gradients = jax.jit(gradient_of(function))(halves)
    assert all(gradients[key].dtype == x.dtype for key, x in halves.items())
    assert_trees_close(gradients, gradient_of(function)(singles), 0.05)


def test_a_numpy_phase_keeps_its_precision():
    ones, phase = jnp.ones((10**5, 1)), np.full((10**5, 1), 2 * np.pi / 5)
    state = jax.jit(lambda x: ours.sfda(x, x, x, None, 0, phase=phase, initial_state=[[1]]))(ones)[
        1
    ]
    assert abs(state[0, 0] - 1) < 1e-6


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_double_precision_arguments_without_x64(wrap):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 200, 2, 64))
    q = q.astype(np.float32)
    expected = sfda_numba.sfda_vjp(q, k, v, None, 0.5, normalize=True)[1](1)["q"]
    gradient = jax.grad(lambda q: ours.sfda(q, k, v, None, 0.5, normalize=True)[0].sum())
    np.testing.assert_array_equal(wrap(gradient)(jnp.asarray(q)), expected)


def test_errors():
    x = jnp.ones((3, 2))
    with pytest.raises(ValueError, match="Was a decay passed"):
        ours.sfda(x, x, x, x, 0.1)
    with pytest.raises(ValueError, match="q is the scalar"):
        ours.attention(x[0, 0], x, x)
    with pytest.raises(TypeError, match="k is None"):
        ours.sfda(x, None, x, None, 0.1)
    with pytest.raises(ValueError, match="immutable"):
        ours.sfda(x, x, x, None, 0.1, initial_state=x[:2], overwrite_state=True)
    with pytest.raises(TypeError, match="scale is traced"):
        jax.jit(ours.attention)(x, x, x, scale=2.0)
    with pytest.raises(Exception, match="Was a decay passed"):
        jax.block_until_ready(jax.jit(ours.sfda)(x, x, x, x, 0.1))


def test_the_numpy_functions_take_arrays_on_the_cpu():
    x = np.eye(2, dtype=np.float32)
    given = [jnp.asarray(x)] * 3
    np.testing.assert_array_equal(sfda_numba.attention(*given), sfda_numba.attention(x, x, x))


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
@pytest.mark.parametrize(("name", "last"), [("kernel_log_density", "bandwidth"), ("sfda", "beta")])
def test_the_gradient_of_a_python_float(name, last, wrap):
    x = np.random.default_rng(0).random((20, 2), np.float32)
    given = (x, x, x, None) if name == "sfda" else (x, x)
    gradient = jax.grad(lambda value: as_tuple(getattr(ours, name)(*given, value))[0].sum())
    expected = getattr(sfda_numba, f"{name}_vjp")(*given, 0.25)[1](1)[last]
    np.testing.assert_allclose(wrap(gradient)(0.25), expected, rtol=1e-6)


def test_a_numpy_argument_may_change_before_the_pullback():
    q, k, v = np.random.default_rng(0).random((3, 5, 2), np.float32)
    output, pullback = jax.vjp(lambda q: ours.sfda(q, k, v, None, 0.5)[0], jnp.array(q))
    expected = np.array(pullback(output)[0])
    v += 1
    np.testing.assert_array_equal(pullback(output)[0], expected)


def test_an_output_that_overflows_float16():
    x = jnp.full((1, 1), 41, jnp.float16)  # its cube is 68,921
    with pytest.raises(OverflowError, match="68921, which overflows float16"):
        ours.sfda(x, x, x, None, 1)
    with pytest.raises(Exception, match="overflows float16"):
        jax.block_until_ready(jax.jit(lambda x: ours.sfda(x, x, x, None, 1))(x))
    assert ours.sfda(x, x, x, None, 1, check_values=False)[0].item() == np.inf
