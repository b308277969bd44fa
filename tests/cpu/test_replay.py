"""A call that repeats gives what a first call would, whatever has changed in between."""

import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import sfda_numba.torch as ours
from sfda_numba import attention, sfda
from sfda_numba._cpu.runtime import mailbox, recording, replay, threads
from tests.delta.cases import assert_identical, problem


@pytest.fixture
def replays(monkeypatch):
    """An entry for each call that was replayed."""
    found, run = [], recording.Recording.run
    monkeypatch.setattr(recording.Recording, "run", lambda *x: found.append(1) or run(*x))
    return found


def delta(seed, T=1, d=6, H=2, **options):
    return problem(T, d, d, H=H, seed=seed, **options)


def softmax(seed, shape=(2, 9, 4), dtype="f"):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape).astype(dtype) for name in "qkv"}


def fused(seed):
    q, k, v = np.split(np.random.default_rng(seed).random((1, 3, 2, 12), "f") / 4, 3, axis=3)
    return {"q": q, "k": k, "v": v[..., ::-1], "log_decay": None, "beta": 0.5}


def in_place(seed, **options):
    return delta(seed, **options) | {"overwrite_state": True}


def own_keys(seed):
    return dict.fromkeys("qkv", softmax(seed)["q"])


def own_bias(seed):
    return dict.fromkeys(["q", "k", "v", "bias"], softmax(seed, 9)["q"])


def with_mask(seed):
    return softmax(seed) | {"mask": np.arange(9) != seed}


def packed(seed):
    return delta(seed, T=9, N=2) | {"cu_seqlens": np.array([0, seed, 9])}


#: A function, its arguments for each seed, and whether such calls can be replayed.
CASES = {
    "chunks": (sfda, lambda seed: delta(seed, T=40, dtype="F", controls=("phase",)), True),
    "threads": (sfda, lambda seed: in_place(seed, d=128, H=64) | {"workers": 3}, True),
    "fused": (sfda, fused, True),
    "in place": (sfda, in_place, True),
    "in place with a control": (sfda, lambda seed: in_place(seed, controls=("rotation",)), False),
    "state copied back": (sfda, lambda seed: in_place(seed, T=20), False),
    "swapped bytes": (sfda, lambda seed: (x := delta(seed)) | {"v": x["v"].astype(">f")}, False),
    "packed": (sfda, packed, False),
    "attention": (attention, softmax, True),
    "lse": (attention, lambda seed: softmax(seed) | {"return_lse": True, "causal": True}, True),
    "bias": (attention, lambda seed: softmax(seed) | {"bias": np.arange(9.0) * seed}, True),
    "own keys": (attention, own_keys, True),
    "converted bias": (attention, own_bias, False),
    "mask": (attention, with_mask, False),
    "halves": (attention, lambda seed: softmax(seed, dtype="e"), False),
    "tree": (attention, lambda seed: softmax(seed, dtype="d") | {"method": "halfspace"}, False),
}


def results(function, arguments):
    found = function(**arguments)
    return [np.array(x) for x in (found if isinstance(found, tuple) else [found])]


def afresh(function, arguments):
    replay.forget_plans()
    return results(function, arguments)


def warm(function, make):
    for seed in range(3):
        function(**make(seed))


@pytest.mark.parametrize("name", CASES)
def test_results(name, replays):
    function, make, is_replayed = CASES[name]
    expected = [afresh(function, make(seed)) for seed in range(7)]
    replay.forget_plans()
    for seed in range(7):
        assert_identical(results(function, make(seed)), expected[seed])
    assert len(replays) == 4 * is_replayed


def test_arrays_that_were_one_may_differ():
    expected = afresh(attention, softmax(5))
    warm(attention, own_keys)
    assert_identical(results(attention, softmax(5)), expected)


def spoil(arguments, name, value):
    arguments[name].reshape(-1)[-1] = value
    return arguments


@pytest.mark.parametrize("make", [delta, in_place])
@pytest.mark.parametrize("checks", [True, False])
@pytest.mark.parametrize(
    ("name", "value"),
    [("log_decay", 1), ("k", 1e30), ("k", np.nan), ("initial_state", np.inf), ("beta", np.nan)],
)
def test_bad_values(make, checks, name, value, replays):
    def outcome():
        arguments = spoil(make(5), name, value)
        try:
            found = results(sfda, arguments | {"check_values": checks})
        except (ValueError, OverflowError) as error:
            found = [repr(error)]
        return [*found, arguments["initial_state"]]

    expected = outcome()
    replay.forget_plans()
    warm(sfda, lambda seed: make(seed) | {"check_values": checks})
    np.testing.assert_equal(outcome(), expected)
    assert len(replays) == 1


def test_bad_keys_of_attention():
    warm(attention, softmax)
    with pytest.raises(ValueError, match="k isn't finite at key"):
        attention(**spoil(softmax(5), "k", np.nan))


def test_a_state_that_has_come_to_overlap_or_is_read_only():
    warm(sfda, in_place)
    arguments = in_place(5)
    state, v = arguments["initial_state"], arguments["v"]
    with pytest.raises(ValueError, match="shares memory with v"):
        sfda(**arguments | {"v": state.reshape(-1)[-v.size :].reshape(v.shape)})
    state.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        sfda(**arguments)


def test_an_overlap_with_the_longer_of_two_arrays_that_start_together(replays):
    def call(start):
        x, v = np.full(400, 0.1, "f"), np.ones((2, 4), "f")
        q, k, state = x[:80:10].reshape(2, 4), x[:8].reshape(2, 4), x[start : start + 16]
        sfda(q, k, v, None, 0.5, initial_state=state.reshape(4, 4), overwrite_state=True)

    for _ in range(4):
        call(200)
    assert replays
    with pytest.raises(ValueError, match="shares memory with q"):
        call(20)


def test_a_plan_keeps_no_array_of_the_callers(replays):
    for seed in range(4):
        arguments = delta(seed)
        references = [weakref.ref(x) for x in (*arguments.values(), *sfda(**arguments))]
        del arguments
        gc.collect(0)
        assert not any(x() is not None for x in references)
    assert replays


def test_a_watched_call_takes_no_more_memory():
    arguments, peaks = spoil(softmax(0, (8, 300, 32), "d"), "k", np.nan), []
    for _ in range(3):
        tracemalloc.start()
        attention(**arguments, check_values=False, workers=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]


def test_a_worker_that_ctrl_c_abandons_holds_the_arrays(replays):
    function, make, _ = CASES["threads"]
    warm(function, make)
    arguments, abandoned = make(5), []
    state = weakref.ref(arguments["initial_state"])

    def interrupt(_):
        raise KeyboardInterrupt

    with (
        mock.patch.object(mailbox, "retract", interrupt),
        mock.patch.object(threads, "shut_down", abandoned.extend),
        pytest.raises(KeyboardInterrupt),
    ):
        function(**arguments)
    threads.shut_down(abandoned)
    del arguments
    gc.collect(0)
    assert state() is not None
    function(**make(6))
    assert len(replays) == 1


def test_a_call_from_a_signal_handler(monkeypatch):
    def interrupted(*arguments):
        monkeypatch.undo()
        found.append(sfda(**inner))
        recording._run_recorded(*arguments)

    inner, outer, found = delta(5), delta(6), []
    expected = afresh(sfda, inner) + afresh(sfda, outer)
    warm(sfda, delta)
    monkeypatch.setattr(recording, "_run_recorded", interrupted)
    found.append(sfda(**outer))
    assert_identical([*found[0], *found[1]], expected)


def test_concurrent_calls(replays):
    expected = [afresh(sfda, delta(seed, T=30, d=32)) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda n: results(sfda, delta(n % 8, T=30, d=32)), range(400))
        for n, got in enumerate(found):
            assert_identical(got, expected[n % 8])
    assert len(replays) > 300


def tensors(seed, dtype=torch.bfloat16):
    found = {name: torch.from_numpy(x) for name, x in delta(seed).items()}
    return found | {name: found[name].to(dtype) for name in "qkv"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("overwrites", [False, True])
def test_tensors(dtype, overwrites, replays):
    def call(seed):
        arguments = tensors(seed, dtype)
        output, state = ours.sfda(**arguments, overwrite_state=overwrites)
        assert (state is arguments["initial_state"]) == (state._version > 0) == overwrites
        return output, state

    expected = [replay.forget_plans() or call(seed) for seed in range(7)]
    replay.forget_plans()
    torch.testing.assert_close([*map(call, range(7))], expected, rtol=0, atol=0)
    assert len(replays) == 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_pytorch_still_sees_the_calls_that_it_must():
    x = torch.rand(9, 4, requires_grad=True)
    with torch.no_grad():
        warm(ours.attention, lambda _: dict.fromkeys("qkv", x))
        with torch.profiler.profile(acc_events=True) as profile:
            ours.attention(q=x, k=x, v=x)
    assert "sfda_numba::attention" in {event.name for event in profile.events()}
    assert all(ours.attention(q=x, k=x, v=x).requires_grad for _ in range(5))

    plain = x.detach()
    warm(ours.attention, lambda _: dict.fromkeys("qkv", plain))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        ours.attention(**dict.fromkeys("qkv", torch.autograd.forward_ad.make_dual(plain, plain)))


def test_a_sparse_tensor_is_named():
    x = torch.rand(4, 4)
    with pytest.raises(TypeError, match="Sparse"):
        ours.attention(x, x.to_sparse(), x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@torch._dynamo.config.patch(recompile_limit=1)
def test_each_function_has_its_own_limit_of_recompilations():
    torch.compiler.reset()
    x = torch.rand(3, 4)
    for function, arguments in (ours.attention, (x, x, x)), (ours.sfda, (x, x, x, None, 0.5)):
        compiled = torch.compile(function, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(*arguments), function(*arguments))
