"""What is particular to delta attention on the GPU. The tests in `delta` run there too."""

import itertools

import cupy
import numpy as np
import pytest
from numba import cuda

from sfda_numba import chunk_summary, prefix_outputs, sfda, sfda_vjp, wy_factors
from tests.autograd import assert_gradients, cotangents_for
from tests.delta.cases import (
    METHODS,
    assert_close,
    assert_identical,
    assert_matches_reference,
    each_control,
    problem,
)

each_method = pytest.mark.parametrize("way", METHODS, ids=lambda way: way["method"])


def sent(arguments, send=cupy.asarray):
    return {name: send(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()}


def fetched(arrays):
    return [cupy.asarray(x).get() for x in arrays]


def assert_gradients_match(arguments):
    results, pullback = sfda_vjp(**arguments, backend="cuda")
    expected, exact = sfda_vjp(**arguments, backend="reference")
    assert_close(results, expected)
    cotangents = cotangents_for(results)
    tolerance = 1e-4 if results[0].dtype.char in "fF" else 1e-11
    assert_gradients(pullback(*cotangents), exact(*cotangents), tolerance)


def relative_rms(got, want):
    want = want.astype(np.promote_types(want.dtype, float)).ravel()
    return np.linalg.norm(got.get().astype(want.dtype).ravel() - want) / np.linalg.norm(want)


def in_half(arguments, dtype="bfloat16"):
    return arguments | {name: arguments[name].astype(dtype) for name in "qkv"}


def assert_within_the_tolerances_of_fla(arguments, size=1.0):
    """With cotangents of this size."""
    expected, exact = sfda_vjp(**arguments, backend="reference")
    results, pullback = sfda_vjp(**sent(arguments))
    for got, want in zip(
        [*results, *sfda(**sent(arguments), method="recurrent")], expected * 2, strict=True
    ):
        assert got.dtype == want.dtype
        rounded = got if got.dtype.kind == "c" else got.astype(arguments["v"].dtype)
        assert relative_rms(rounded, want) <= 0.005
    cotangents = [size * x for x in cotangents_for(expected)]
    gradients = pullback(*map(cupy.asarray, cotangents))
    for name, want in exact(*cotangents).items():
        is_gate = name in ("log_decay", "beta", "phase", "rotation")
        assert relative_rms(gradients[name], want) <= (0.02 if is_gate else 0.008), name


DECAYS = [0, 1e-3, 0.1, 5, 40]


@pytest.mark.parametrize(
    ("dtype", "controls", "decay"),
    [
        *itertools.product(["bfloat16", "float16"], [()], DECAYS),
        *itertools.product(["bfloat16"], [("phase", "permutation"), ("rotation", "erase")], [0]),
    ],
)
def test_half_precision_is_within_the_tolerances_of_fla(dtype, controls, decay):
    arguments = problem(700, 128, 32, H=1, controls=controls, decay=decay) | {"normalize": True}
    assert_within_the_tolerances_of_fla(in_half(arguments, dtype))


@pytest.mark.parametrize("decay", DECAYS)
def test_half_precision_with_a_decay_for_each_head(decay):
    arguments = problem(700, 128, 32, H=1, decay=decay) | {"normalize": True}
    arguments["log_decay"] = arguments["log_decay"][..., 0]
    assert_within_the_tolerances_of_fla(in_half(arguments))


@pytest.mark.parametrize("by_head", [False, True])
def test_half_precision_with_grouped_heads_resets_and_packed_sequences(by_head):
    arguments = problem(150, 120, 36, H=1, HV=2, N=3, decay=1) | {"normalize": True}
    arguments["log_decay"][:, 30::41, 1, ::7] = -np.inf
    arguments["log_decay"] = arguments["log_decay"][..., 0 if by_head else slice(None)]
    assert_within_the_tolerances_of_fla(in_half(arguments) | {"cu_seqlens": [0, 67, 67, 150]})


@pytest.mark.parametrize("by_head", [False, True])
@pytest.mark.parametrize("step", [-7, -45, -np.inf])
def test_half_precision_gives_a_steep_step_its_own_small_gradient(by_head, step):
    arguments = problem(64, 128, 32, H=1) | {"normalize": True}
    arguments["log_decay"][:, 5::16] = step
    arguments["log_decay"] = arguments["log_decay"][..., 0 if by_head else slice(None)]
    got, want = (
        sfda_vjp(**given, **way)[1](1)["log_decay"][:, 5::16]
        for given, way in [
            (sent(in_half(arguments)), {}),
            (in_half(arguments), {"backend": "reference"}),
        ]
    )
    error = got.get().astype(float) - want
    assert np.linalg.norm(error.ravel()) <= 0.02 * np.linalg.norm(want.astype(float).ravel())


@pytest.mark.parametrize("size", [1e-30, 1e-13, 1e11, 1e30])
def test_half_precision_takes_cotangents_of_any_size(size):
    arguments = problem(64, 128, 32, H=1) | {"normalize": True}
    arguments["log_decay"] -= 3.3  # all but as steep as a decay that is divided by can be
    assert_within_the_tolerances_of_fla(in_half(arguments), size)


@pytest.mark.parametrize("name", ["q", "k", "scale"])
def test_rows_near_the_limits_of_float32_beside_a_strong_decay(name):
    arguments = problem(48, 32, 32, H=1) | {"scale": 1.0}
    arguments["log_decay"][:, ::16] = -50
    if name == "k":
        arguments["k"][:, 5::8], arguments["beta"][:, 5::8] = 1e30, 0
    else:
        arguments[name] *= 1e-30
    assert_matches_reference(arguments, backend="cuda")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("name", "value"), [("log_decay", -100), ("q", 0), ("k", 1e-20)])
def test_a_token_that_needs_other_arithmetic_changes_no_earlier_bit(dtype, name, value):
    arguments = in_half(problem(40, 128, 32, H=1, decay=1), dtype)
    clean = sfda(**sent(arguments))[0].get()
    arguments[name][0, 27] = value
    assert_identical([sfda(**sent(arguments))[0].get()[:, :27]], [clean[:, :27]])


@each_method
def test_a_nan_in_half_precision_reaches_no_earlier_token(way):
    arguments = in_half(problem(40, 8, 8))
    clean = sfda(**sent(arguments), **way)[0].get()
    for name in "k", "v", "log_decay", "beta":
        changed = arguments[name].copy()
        changed[0, 21] = np.nan
        output = sfda(**sent(arguments | {name: changed}), **way)[0].get()
        assert_identical([output[:, :21]], [clean[:, :21]])
        assert np.isnan(output[:, 21:]).all()


def test_denormal_numbers_survive_widening():
    arguments = problem(dtype="float64") | {"initial_state": None}
    arguments["v"] = (1e-40 * arguments["v"]).astype(np.float32)
    found, expected = fetched(sfda(**sent(arguments))), sfda(**arguments, backend="reference")
    assert_close([1e40 * x for x in found], [1e40 * x for x in expected])


VIEWS = {
    "every other batch entry": lambda x: x.repeat(2, axis=0)[::2],
    "every other channel": lambda x: x.repeat(2, axis=-1)[..., ::2],
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "Fortran": cupy.asfortranarray,
    "off its alignment": lambda x: cupy.concatenate([x[..., :1], x, x[..., [0, 0, 0]]], axis=-1)[
        ..., 1:-3
    ],
}


@each_method
@pytest.mark.parametrize("view", VIEWS)
def test_views_on_the_device(way, view):
    arguments = sent(problem(19, 16, 20, B=2, controls=("erase",)))
    views = {name: VIEWS[view](x) for name, x in arguments.items()}
    (got, pull_views), (want, pull) = (sfda_vjp(**x, **way) for x in (views, arguments))
    assert_close(fetched(got), fetched(want))
    assert_close(
        fetched(pull_views(VIEWS[view](want[0])).values()), fetched(pull(want[0]).values())
    )


@pytest.mark.parametrize("library", ["cupy", "numba", "torch"])
def test_each_kind_of_array_comes_back(library, request):
    if library == "torch":
        torch = request.getfixturevalue("torch_cuda")
        send, fetch = lambda x: torch.from_numpy(x).cuda(), lambda x: x.cpu().numpy()
    else:
        send, fetch = (
            cupy.asarray if library == "cupy" else cuda.to_device,
            lambda x: fetched([x])[0],
        )

    def everything(q, k, v, log_decay, initial_state, phase):
        keywords = {"log_decay": log_decay, "beta": np.float32(0.5), "phase": phase}
        results, pullback = sfda_vjp(q, k, v, **keywords, initial_state=initial_state)
        factors, summary = wy_factors(k, **keywords), chunk_summary(k, v, **keywords)
        composed = [(factors @ factors).dense(), (summary @ summary).apply(initial_state)]
        others = [
            factors.Y,
            factors.apply_adjoint(initial_state),
            prefix_outputs(q, k, v, **keywords),
        ]
        return [*results, *pullback(*results).values(), *composed, *others]

    arguments = problem(7, 16, 4, controls=("phase",))
    del arguments["beta"]
    found = everything(**sent(arguments, send))
    assert {type(x) for x in found} == {type(send(arguments["q"]))}
    assert_close(map(fetch, found), everything(**arguments))


@each_method
@each_control
@pytest.mark.parametrize("check_values", [False, True])
def test_a_state_on_the_device_is_overwritten(way, controls, check_values):
    arguments = problem(3, dtype="complex64", controls=controls)
    given = sent(arguments)
    results = sfda(**given, **way, overwrite_state=True, check_values=check_values)
    assert results[1] is given["initial_state"]
    assert_close(fetched(results), sfda(**arguments, backend="reference"))


@each_method
@pytest.mark.parametrize("bounds", [[0, 9, 5, 20], [1, 5, 9, 20], [0, 5, 9, 2**40], [0, -7, 3, 20]])
def test_bad_bounds_on_the_device(way, bounds):
    arguments = sent(problem(N=3, controls=("phase",)) | {"cu_seqlens": np.array(bounds)})
    with pytest.raises(ValueError, match="cu_seqlens"):
        sfda(**arguments, **way)
    (output, _), pullback = sfda_vjp(**arguments, **way, check_values=False)
    assert np.isnan(output.get()).all()
    assert np.isnan(pullback(1)["v"].get()).all()


@each_control
@pytest.mark.parametrize("bounds", [None, [0, 0, 3, 1030, 1030, 1300]])
def test_long_sequences_in_pieces(controls, bounds):
    arguments = problem(1300, 20, 8, H=1, N=5 if bounds else 1, controls=controls, decay=0.01)
    assert_gradients_match(arguments | {"cu_seqlens": bounds})


@pytest.mark.parametrize("name", ["q", "k", "v", "log_decay", "beta"])
def test_a_nan_reaches_no_earlier_piece(name):
    arguments = problem(1100, H=1)
    clean, _ = sfda(**arguments, backend="cuda")
    arguments[name][0, 600] = np.nan
    output, _ = sfda(**arguments, backend="cuda")
    assert_identical([output[:, :600]], [clean[:, :600]])
    assert np.isnan(output[:, 600 : 601 if name == "q" else None]).all()


def test_a_counter_stays_exact_across_pieces():
    steps = np.random.default_rng(0).integers(97, size=(2 * 10**4, 1))
    ones, phase = np.ones(steps.shape, np.complex64), 2 * np.pi / 97 * steps
    output, _ = sfda(ones, ones, ones, None, 0, phase=phase, initial_state=[[1]], backend="cuda")
    assert abs(output - np.exp(-2j * np.pi / 97 * (steps.cumsum(axis=0) % 97))).max() < 1e-6


@each_method
def test_wide_heads(way):
    assert_matches_reference(problem(18, 1100, 17, H=1), **way, backend="cuda")


@pytest.mark.hardware
def test_more_than_two_to_the_31_elements():
    one = sent(problem(4096, 128, 128, H=16) | {"initial_state": None})
    one |= {name: one[name].astype("bfloat16") for name in "qkv"}
    many = {name: x if x is None else x.repeat(260, axis=0) for name, x in one.items()}
    assert many["q"].size > 2**31
    for got, want in zip(sfda(**many), sfda(**one), strict=True):
        assert relative_rms(got[-1:], want.get()) <= 0.005


@pytest.mark.simulated
class TestLaunches:
    @each_control
    @pytest.mark.parametrize("T", [2, 900])
    def test_an_unchecked_call_neither_waits_nor_copies(self, gpu, controls, T):
        arguments = sent(problem(T, N=2, controls=controls) | {"cu_seqlens": np.array([0, 1, T])})
        gpu.reset()
        results, pullback = sfda_vjp(**arguments | {"beta": 0.5}, check_values=False)
        pullback(results[0])
        assert (gpu.waits, gpu.bytes_to_host, gpu.bytes_to_device) == ([], 0, 0)

    def test_a_checked_call_waits_once(self, gpu):
        sfda(**sent(problem()))
        assert (len(gpu.waits), gpu.bytes_to_host) == (1, 1)

    @pytest.mark.parametrize(("T", "name"), [(1, "recurrent"), (300, "chunked")])
    def test_one_kernel_and_no_copy(self, gpu, T, name):
        arguments = sent(problem(T, 32, 32))
        gpu.reset()
        before = gpu.used_bytes
        results = sfda(**arguments, normalize=True, check_values=False)
        assert [launch.name for launch in gpu.launches] == [name]
        scratch = gpu.peak_bytes - before - sum(x.nbytes for x in results)
        assert scratch <= 4 * results[1].nbytes * (name == "chunked")  # for the rounding errors

    def test_few_heads_still_fill_the_card(self, gpu):
        assert_matches_reference(problem(16384, 16, 16, H=4), backend="cuda")
        busy = [launch.blocks for launch in gpu.launches if launch.name == "chunked"]
        assert len(busy) == 2
        assert min(busy) > 0.9 * gpu.multiprocessors

    @pytest.mark.parametrize("shared_bytes", [12_000, 101_376])
    def test_a_smaller_card(self, gpu, monkeypatch, shared_bytes):
        monkeypatch.setattr(gpu, "shared_bytes", shared_bytes)
        monkeypatch.setattr(gpu, "multiprocessors", 2)
        assert_gradients_match(problem(150, 24, 200, H=3))

    def test_a_control_too_wide_for_shared_memory(self, gpu, monkeypatch):
        monkeypatch.setattr(gpu, "shared_bytes", 280)
        with pytest.raises(ValueError, match="d is 11; expected at most 10"):
            sfda(**problem(d=11, controls=("phase",)), backend="cuda")


def test_arrays_on_the_device_may_change_before_the_pullback():
    given = sent(problem())
    given["beta"] = cupy.broadcast_to(beta := given["beta"][:, :1], given["beta"].shape)
    (output, _), pullback = sfda_vjp(**given, check_values=False)
    expected = fetched(pullback(1).values())
    given["v"] += output
    beta[...] = 0
    assert_identical(fetched(pullback(1).values()), expected)
