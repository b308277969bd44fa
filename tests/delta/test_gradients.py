"""`sfda_vjp` against PyTorch's autograd through a plain loop."""

import inspect
import itertools
import tracemalloc

import numpy as np
import pytest

from sfda_numba import sfda, sfda_vjp
from tests import autograd
from tests.autograd import assert_gradients, cotangents_for
from tests.delta.cases import (
    DTYPES,
    assert_identical,
    each_backend,
    each_control,
    each_device,
    problem,
    tokens,
)


def check(arguments, cotangents=None, oracle="autograd", **way):
    results, pullback = sfda_vjp(**arguments, **way)
    assert_identical(results, sfda(**arguments, **way))
    cotangents = cotangents or cotangents_for(results)
    if oracle == "autograd":
        expected = autograd.gradients(autograd.sfda, arguments, cotangents)
    else:
        expected = sfda_vjp(**arguments, backend="reference")[1](*cotangents)
    gradients = pullback(*cotangents)
    assert_gradients(gradients, expected, 1e-4 if results[0].dtype.char in "fF" else 1e-11)
    return gradients


@each_backend
@each_control
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("normalize", [False, True])
def test_every_option(backend, controls, dtype, normalize):
    arguments = problem(75, 10, 19, B=2, H=2, HV=4, dtype=dtype, controls=controls)
    gradients = check({**arguments, "normalize": normalize, "scale": 0.7}, backend=backend)
    assert gradients.keys() == arguments.keys() - {"permutation"}
    assert all(x.dtype == arguments[name].dtype for name, x in gradients.items())


@each_device
@each_control
@pytest.mark.parametrize("method", ["chunk", "recurrent"])
def test_checkpoints_from_either_method(backend, controls, method):
    check(
        problem(200, 4, 3, controls=(*controls, "erase"), decay=0.01),
        method=method,
        backend=backend,
    )


@each_device
@pytest.mark.parametrize("T", [1, 2, 7, 8, 9, 63, 64, 65, 129])
@pytest.mark.parametrize(("d", "dv"), [(1, 1), (3, 60), (100, 3), (257, 17)])
def test_ragged_sizes(backend, T, d, dv):
    check(
        problem(T, d, dv, H=1, controls=("phase", "permutation") if T % 2 else ()), backend=backend
    )


@each_backend
@pytest.mark.parametrize("control", ["phase", "rotation"])
@pytest.mark.parametrize("axes", [(), (0,), (1, 2), (3,), (0, 1, 2, 3)])
@pytest.mark.parametrize("is_per_head", [False, True])
def test_broadcast_gates(backend, control, axes, is_per_head):
    arguments = problem(B=2, controls=(control, "erase"))
    arguments["erase"] /= 4
    if is_per_head:
        arguments["log_decay"] = arguments["log_decay"][..., 0]
    for name in "log_decay", "beta", control, "erase":
        index = tuple(slice(1 if a in axes else None) for a in range(arguments[name].ndim))
        arguments[name] = arguments[name][index]
    check(arguments, backend=backend)


@each_backend
def test_absent_scalar_and_bare_arguments(backend):
    full = {**problem(H=1), "log_decay": None, "beta": np.array(0.5), "initial_state": None}
    expected = check(full, [1.0, 2.0], backend=backend)
    assert expected.keys() == {"q", "k", "v", "beta"}
    _, pullback = sfda_vjp(*(full[name][0, :, 0] for name in "qkv"), None, 0.5, backend=backend)
    for name, gradient in pullback(1, 2).items():
        np.testing.assert_array_equal(gradient, np.squeeze(expected[name]))


@each_device
@pytest.mark.parametrize("controls", [("phase",), ("rotation",)])
@pytest.mark.parametrize("case", ["-25", "-20", "-1000", "-inf", "0"])
def test_extreme_decay(backend, controls, case):
    """Near -20 the gradients of the gates are about 1e-9, and must be right beside that."""
    arguments = problem(150, controls=controls)
    decay = arguments["log_decay"]
    if case in ("-1000", "-inf"):
        decay[np.random.default_rng(0).random(decay.shape) < 0.1] = float(case)
    else:
        decay[:] = float(case) * (1 - decay)
    check(arguments, backend=backend)


@each_device
@pytest.mark.parametrize("T", [1, 2])
@each_control
def test_a_loss_on_the_final_state_alone(backend, T, controls):
    arguments = problem(T, controls=controls)
    check(arguments, [None, cotangents_for(sfda(**arguments))[1]], backend=backend)


@each_device
@pytest.mark.parametrize("beta", [1, 2])
def test_identical_keys(backend, beta):
    arguments = problem(64)
    arguments["k"][:], arguments["beta"][:] = np.float32([0.5, 0.5, 0.5, 0.5, 0, 0]), beta
    check({**arguments, "log_decay": None}, backend=backend)


@each_device
@pytest.mark.parametrize(("decay", "beta"), [(1e-4, 0.01), (1e-6, 1e-5), (0, 0)])
@pytest.mark.parametrize("is_steady", [False, True])
def test_long_memory(backend, decay, beta, is_steady):
    arguments = problem(8192, 4, 4, H=1)
    arguments["log_decay"][:], arguments["beta"][:] = -decay, beta
    if is_steady:
        for name in "qkv":
            arguments[name][:] = arguments[name][:, :1]
    check(arguments, [0.3, None] if is_steady else None, oracle="reference", backend=backend)


@each_backend
@each_control
def test_packed_sequences_are_independent(backend, controls):
    bounds = [0, 0, 70, 70, 73, 210]
    arguments = problem(210, N=5, controls=controls)
    results, pullback = sfda_vjp(**arguments, cu_seqlens=bounds, backend=backend)
    d_output, d_state = cotangents_for(results)
    packed = pullback(d_output, d_state)
    for n, (start, stop) in enumerate(itertools.pairwise(bounds)):
        own, times = slice(n, n + 1), slice(start, stop)
        part = tokens(arguments, times, initial_state=arguments["initial_state"][own])
        alone = sfda_vjp(**part, backend=backend)[1](d_output[:, times], d_state[own])
        cut = tokens(packed, times, initial_state=packed["initial_state"][own])
        assert_identical(cut.values(), alone.values())


@each_device
@each_control
def test_a_nan_stays_in_its_head_and_sequence(backend, controls):
    arguments = problem(77, B=2, controls=controls)
    clean = sfda_vjp(**arguments, workers=1, backend=backend)[1](1, 1)
    for name in arguments.keys() - {"permutation"}:
        arguments[name][0, (0 if name == "initial_state" else np.s_[:]), 0] = np.nan
    for name, gradient in sfda_vjp(**arguments, workers=1, backend=backend)[1](1, 1).items():
        other_head = np.s_[0, 1] if name == "initial_state" else np.s_[0, :, 1]
        assert_identical(
            [gradient[1], gradient[other_head]], [clean[name][1], clean[name][other_head]]
        )


def test_workers_views_and_repeated_calls_change_nothing():
    arguments = problem(300, 32, 48, B=2, H=3, HV=6)
    results, pullback = sfda_vjp(**arguments, workers=1)
    cotangents = cotangents_for(results)
    expected = pullback(*cotangents)
    assert_identical(pullback(*cotangents).values(), expected.values())
    views = {name: np.asfortranarray(x) for name, x in arguments.items()}
    pullback = sfda_vjp(**views, workers=3)[1]
    swapped = [x.astype(">f4") for x in cotangents]
    assert_identical(pullback(*swapped).values(), expected.values())


@each_control
@pytest.mark.parametrize("bounds", [[0, 4200], [0, 1, 4200]])
def test_one_head_on_several_threads(controls, bounds):
    arguments = problem(4200, 32, 40, H=1, HV=2, N=len(bounds) - 1, controls=controls, decay=0.01)
    one, *others = (sfda_vjp(**arguments, cu_seqlens=bounds, workers=w)[1](1, 1) for w in (1, 2, 7))
    for gradients in others:
        assert_identical(gradients.values(), one.values())


@each_device
@pytest.mark.parametrize("T", [3, 100])
def test_an_overwritten_state(backend, T):
    arguments = problem(T)
    expected = sfda_vjp(**arguments, backend=backend)[1](1)
    (_, state), pullback = sfda_vjp(**arguments, overwrite_state=True, backend=backend)
    assert state is arguments["initial_state"]
    assert_identical(pullback(1).values(), expected.values())


@each_backend
@pytest.mark.parametrize("empty", ["T", "d", "dv", "B"])
def test_empty_inputs(backend, empty):
    arguments = problem(**{empty: 0})
    gradients = sfda_vjp(**arguments, backend=backend)[1](1, 2)
    for name, gradient in gradients.items():
        expected = np.full_like(arguments[name], 2 * (name == "initial_state"))
        np.testing.assert_array_equal(gradient, expected, strict=True)


def test_bad_cotangents():
    _, pullback = sfda_vjp(**problem())
    with pytest.raises(ValueError, match=r"cotangent of output has shape \(5,\)"):
        pullback(np.ones(5))
    with pytest.raises(TypeError, match="cotangent of state has dtype complex"):
        pullback(1, 1j)
    with pytest.raises(TypeError, match="got 3 cotangents"):
        pullback(1, 1, 1)
    assert inspect.signature(sfda_vjp).parameters == inspect.signature(sfda).parameters


@pytest.mark.parametrize(("H", "d"), [(1, 16), (1, 128), (4, 64), (2, 256)])
def test_memory_is_at_most_that_of_the_inputs(H, d):
    sfda_vjp(**problem(1000))[1](1)  # long enough to compile the checksum too
    arguments = problem(4096, d, d, H=H)
    tracemalloc.start()
    results, pullback = sfda_vjp(**arguments)
    gradients = pullback(results[0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    extra = peak - sum(x.nbytes for x in (*results, *gradients.values()))
    assert extra <= sum(x.nbytes for x in arguments.values())
