"""Inputs of the kinds that break delta-rule kernels."""

import itertools
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from sfda_numba import chunk_summary, sfda, sfda_vjp, wy_factors
from tests.delta.cases import (
    DTYPES,
    assert_close,
    assert_identical,
    assert_matches_reference,
    each_backend,
    each_control,
    each_cpu_kernel,
    each_device,
    each_fast_kernel,
    each_kernel,
    every_way,
    problem,
    tokens,
)


@every_way
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("value", "share"), [(-25, 1), (-1000, 0.2), (-np.inf, 0.2), (0, 1)])
def test_extreme_decay(way, dtype, value, share):
    arguments = problem(100, 20, 20, dtype=dtype)
    log_decay = arguments["log_decay"]
    log_decay[np.random.default_rng(1).random(log_decay.shape) < share] = value
    assert_matches_reference(arguments, **way)


@every_way
def test_a_reset_forgets_a_huge_state(way):
    arguments = problem(600, decay=0)
    arguments["log_decay"][:, 43] = -np.inf
    huge = {**arguments, "initial_state": 1e30 * arguments["initial_state"]}
    (output, state), (expected, expected_state) = sfda(**huge, **way), sfda(**arguments, **way)
    assert_close([output[:, 43:], state], [expected[:, 43:], expected_state])


@every_way
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("beta", [1, 2])
@pytest.mark.parametrize("d", [3, 64])
def test_identical_keys(way, dtype, beta, d):
    arguments = problem(64, d, 32, dtype=dtype) | {"log_decay": None, "beta": beta}
    arguments["k"][:] = arguments["k"][:, :1]
    assert_matches_reference(arguments, **way)


@every_way
@each_control
@pytest.mark.parametrize("value", [np.nan, np.inf, -0.25])
def test_a_change_reaches_only_later_tokens_of_its_own_head_and_sequence(way, controls, value):
    arguments = problem(45, 10, 18, H=3, N=3, controls=controls)
    way = {**way, "cu_seqlens": [0, 7, 30, 45]}
    output, state = sfda(**arguments, **way)
    for name in arguments.keys() - {"initial_state"}:
        changed = arguments[name].copy()
        if name == "permutation":
            changed[0, 19, 1] = changed[0, 19, 1, ::-1].copy()
        else:
            changed[0, 19, 1] = -abs(value) if name == "log_decay" else value
        new_output, new_state = sfda(**arguments | {name: changed}, **way)
        assert not np.array_equal(new_output[0, 19, 1], output[0, 19, 1])
        new_output[0, 19:30, 1], new_state[1, 1] = output[0, 19:30, 1], state[1, 1]
        assert_identical([new_output, new_state], [output, state])


@each_kernel
@pytest.mark.parametrize("T", [0, 1, 5, 6, 7, 8, 9, 15, 16, 17])
@pytest.mark.parametrize(("d", "dv"), [(1, 257), (3, 100), (60, 60), (100, 3), (257, 1)])
def test_awkward_sizes(way, T, d, dv):
    assert_matches_reference(problem(T, d, dv), **way)


@every_way
@pytest.mark.parametrize("empty", ["B", "T", "H", "d", "dv"])
def test_empty_axes(way, empty):
    sizes = {"B": 2, "T": 3, "H": 2, "d": 4, "dv": 5, empty: 0}
    B, T, H, d, dv = sizes.values()
    output, state = sfda(**problem(**sizes), **way)
    assert (output.shape, state.shape) == ((B, T, H, dv), (B, H, d, dv))
    assert not output.any()


@every_way
@each_control
@pytest.mark.parametrize("bounds", [[0, 0, 5, 5], [0, 0], [0, 0, 20, 20]])
def test_an_empty_sequence_passes_its_state_through(way, controls, bounds):
    arguments = problem(bounds[-1], N=len(bounds) - 1, controls=controls) | {"cu_seqlens": bounds}
    _, state = sfda(**arguments, **way)
    np.testing.assert_array_equal(state[::2], arguments["initial_state"][::2])
    assert_matches_reference(arguments, **way)


@each_kernel
@each_control
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ten_thousand_tokens_without_decay(way, controls, dtype):
    assert_matches_reference(
        problem(10**4, 16, 8, H=1, dtype=dtype, controls=controls, decay=0), **way
    )


@each_kernel
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("log_decay", "beta"), [(-1e-4, 0.01), (-1e-4, 0), (-5e-9, 0)])
def test_weak_decay_gathers_no_bias(way, dtype, log_decay, beta):
    arguments = problem(8192, 16, 16, H=1, dtype=dtype)
    arguments |= {"log_decay": np.full((1, 1, 1), log_decay), "beta": beta}
    assert_matches_reference(arguments, **way)


@each_kernel
@pytest.mark.parametrize("beta", [1e-8, 1e-7, 1e-6, 1e-5, 1e-3])
@pytest.mark.parametrize("log_decay", [0, -1e-5, -1e-3, -2.5e-3])
def test_steady_small_writes_gather_no_bias(way, beta, log_decay):
    arguments = tokens(problem(1, 20, 20, H=1), np.zeros(10**4, int))
    assert_matches_reference(arguments | {"beta": beta, "log_decay": [[[log_decay]]]}, **way)


@each_kernel
@pytest.mark.parametrize("step", [1e-3, 3.0, 1e9 + 0.1])
def test_a_constant_phase_gathers_no_bias(way, step):
    ones = np.ones((10**4, 1))
    arguments = {"q": ones, "k": ones, "v": ones, "log_decay": None, "beta": 0}
    assert_matches_reference(arguments | {"phase": [[step]], "initial_state": [[1]]}, **way)


@each_device
@pytest.mark.parametrize("controls", [(), ("phase",), ("rotation",)])
@pytest.mark.parametrize("step", [1, 8])
def test_decoding_gathers_no_bias(backend, controls, step):
    dtype = "complex64" if "phase" in controls else "float32"
    arguments = problem(4096, 16, 16, H=1, dtype=dtype, controls=controls)
    for name, value in {"log_decay": -1e-4, "beta": 0.01, **dict.fromkeys(controls, 0.3)}.items():
        arguments[name][:] = value
    state, way = arguments["initial_state"].copy(), {"overwrite_state": True, "backend": backend}
    outputs = [
        sfda(**tokens(arguments, slice(t, t + step), initial_state=state), **way)[0]
        for t in range(0, 4096, step)
    ]
    assert_close([np.concatenate(outputs, axis=1), state], sfda(**arguments, backend="reference"))


@each_fast_kernel
def test_a_counter_stays_exact_for_ten_million_tokens(way):
    steps = np.random.default_rng(0).integers(97, size=(10**7, 1))
    ones = np.broadcast_to(np.complex64(1), steps.shape)
    phase = 2 * np.pi / 97 * steps
    output, _ = sfda(ones, ones, ones, None, 0, phase=phase, initial_state=[[1]], **way)
    assert output.dtype == np.complex64
    roots = np.exp(-2j * np.pi / 97 * np.arange(97))
    assert abs(output - roots[steps.cumsum(axis=0) % 97]).max() < 1e-5


@every_way
@pytest.mark.parametrize(
    ("dtype", "size"), [("float32", 1e30), ("float32", 8e37), ("complex128", 1e300)]
)
def test_normalize_takes_huge_and_zero_rows(way, dtype, size):
    arguments = problem(dtype=dtype) | {"normalize": True}
    arguments["k"][:, 4] = arguments["q"][:, 7] = 0
    huge, large = ({name: x * arguments[name] for name in "qk"} for x in (size, 1e8))
    assert_close(sfda(**arguments | huge, **way), sfda(**arguments | large, backend="reference"))


@each_fast_kernel
def test_more_than_65535_heads(way):
    arguments = problem(2, 2, 2, B=7, H=10**4)
    assert_matches_reference(arguments, **way)


def test_offsets_beyond_32_bits(tmp_path):
    """The second batch entry starts 2³¹ elements into a sparse file."""
    arguments = problem(B=2)
    memory = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(2, 2**31 + 8))
    start = 0
    for name, array in dict(arguments).items():
        arguments[name] = memory[:, start : start + array[0].size].reshape(array.shape)
        arguments[name][:] = array
        start += array[0].size
    expected = sfda(**problem(B=2))
    assert_identical([np.asarray(x) for x in sfda(**arguments, overwrite_state=True)], expected)


@each_cpu_kernel
@each_control
def test_scratch_memory_does_not_grow_with_length(way, controls):
    arguments = problem(20000, 32, 32, controls=controls)
    arguments["log_decay"] = arguments["log_decay"].astype(np.float64)
    arguments["q"] = np.asfortranarray(arguments["q"])
    sfda(**arguments, **way)
    tracemalloc.start()
    try:
        output, _ = sfda(**arguments, **way)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - output.nbytes < 200_000


@every_way
@pytest.mark.parametrize("controls", [(), ("rotation",)])
@pytest.mark.parametrize("T", [2, 40])
def test_a_log_decay_that_rounding_made_positive_counts_as_zero(way, controls, T):
    arguments = problem(T, controls=controls)
    is_rounded = arguments["log_decay"] > -0.05

    def run(value):
        log_decay = np.where(is_rounded, np.float32(value), arguments["log_decay"])
        given = arguments | {"log_decay": log_decay} | way
        results, pullback = sfda_vjp(**given)
        in_place = sfda(**given | {"initial_state": results[1].copy()}, overwrite_state=True)
        return *results, *in_place, *pullback(1, 1).values()

    for value in 1e-6, 2**-16:
        assert_identical(run(value), run(0))
    with pytest.raises(ValueError, match="Was a decay passed"):
        run(2**-15)


@each_backend
def test_such_a_log_decay_in_the_other_functions(backend):
    arguments = problem(B=37) | {"initial_state": None, "backend": backend}

    def run(value):
        log_decay = np.full((37, 20, 2), value, np.float32)
        if backend == "cpu":  # many tiny heads have a kernel of their own
            yield from sfda(**arguments | {"log_decay": log_decay})
        k, v, beta = (arguments[name][:1] for name in ("k", "v", "beta"))
        yield wy_factors(k, log_decay[:1], beta, backend=backend).Y
        yield chunk_summary(k, v, log_decay[:1], beta, backend=backend).writes

    assert_identical(list(run(1e-6)), list(run(0)))


@each_backend
@pytest.mark.parametrize("check_values", [False, True])
@pytest.mark.parametrize("name", ["q", "k", "v", "log_decay", "erase"])
def test_an_overwritten_state_may_overlap_no_argument(backend, check_values, name):
    arguments = problem(4, 4, 4, H=1, controls=("erase",), dtype="float64")
    arguments["initial_state"] = arguments[name].reshape(1, 1, 4, 4)[:, :, ::-1]
    before = arguments[name].copy()
    with pytest.raises(ValueError, match=f"initial_state shares memory with {name};"):
        sfda(**arguments, overwrite_state=True, backend=backend, check_values=check_values)
    np.testing.assert_array_equal(arguments[name], before)


def test_an_overwritten_state_is_refused_only_if_it_overlaps_itself():
    arguments = problem(2, 3, 2, H=1, dtype="float64") | {"backend": "reference"}
    for strides in itertools.product(range(-3, 4), repeat=2):
        state = as_strided(np.ones(40)[20:], (1, 1, 3, 2), (0, 0, *np.multiply(strides, 8)))
        given = arguments | {"initial_state": state}
        if len({np.dot(strides, index) for index in np.ndindex(3, 2)}) == 6:
            expected = sfda(**given)
            assert_identical(sfda(**given, overwrite_state=True), expected)
        else:
            with pytest.raises(ValueError, match="initial_state overlaps itself"):
                sfda(**given, overwrite_state=True)


def test_an_overwritten_state_may_be_interleaved_with_an_argument():
    arguments, both = problem(4, 4, 4, H=1), np.empty((4, 8), np.float32)
    both[:, :4], both[:, 4:] = arguments["v"][0, :, 0], arguments["initial_state"][0, 0]
    views = {"v": both[None, :, None, :4], "initial_state": both[None, None, :, 4:]}
    assert_close(sfda(**arguments | views, overwrite_state=True), sfda(**arguments))
