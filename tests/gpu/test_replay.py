"""A repeated call is replayed from a plan, with the same results. What can't be is run afresh."""

import concurrent.futures

import cupy
import numpy as np
import pytest

import sfda_numba.torch as ours
from sfda_numba import sfda
from sfda_numba._cuda import casts
from sfda_numba._gpu import replay
from sfda_numba._gpu.arrays import xp
from sfda_numba._gpu.placement import Place, placed
from tests.delta.cases import problem

X = np.arange(8, dtype=np.float32)


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    """A list with an entry for each call that isn't replayed."""
    calls, run = [], Place.run
    monkeypatch.setattr(Place, "run", lambda *arguments: calls.append(1) or run(*arguments))
    replay.forget_plans()
    return calls


def copied(x, target=None):
    target = xp.empty(x.shape, x.dtype) if target is None else target
    casts.copy[casts.grid(x.size)](x, target)
    return target


def unchecked(body):
    @placed("x", replays=True)
    def function(x, y=None, *, backend="auto", check_values=True):
        return body(x) if y is None else body(x, y)

    return lambda *values: function(*values, check_values=False)


def assert_equal(found, expected):
    for got, want in zip(found, expected, strict=True):
        np.testing.assert_array_equal(got.get(), cupy.asarray(want).get(), strict=True)


def test_aliasing_may_change(afresh):
    both, x, y = unchecked(lambda x, y: (copied(x), copied(y))), cupy.asarray(X), cupy.asarray(-X)
    for pair in (x, x), (x, x), (x, y), (y, x):
        assert_equal(both(*pair), pair)
    assert len(afresh) == 1


def test_nothing_is_traced_during_a_capture(afresh, monkeypatch):
    function, x = unchecked(lambda x: (copied(x),)), cupy.asarray(X)
    with monkeypatch.context() as patch:
        patch.setattr(cupy.cuda.runtime, "streamIsCapturing", lambda _: True)
        function(x), function(x)
    function(x)
    assert len(afresh) == 2


def test_the_signature(afresh):
    function, x = unchecked(lambda x: (copied(x),)), cupy.arange(32, dtype=np.float32)
    variants = x[:8], x[1:9], x[:9], x[:16:2], x[7::-1], x[:8].astype(float)
    for variant in variants * 3:
        assert_equal(function(variant), [variant])
    assert_equal(function(x[4:12]), [x[4:12]])
    assert len(afresh) == len(variants)


def test_equal_scalars_are_told_apart():
    function = unchecked(lambda x, y: (xp.full(1, float(len(repr(y))), np.float32),))
    for y in [1, True, 1.0, 0.0, -0.0] * 3:
        assert function(cupy.asarray(X), y)[0].item() == len(repr(y))


def test_scratch_space_is_shared_only_once_free(afresh):
    def body(x, y):
        first, second = copied(copied(x)), copied(copied(y))
        return copied(first), copied(second[::-1])

    function = unchecked(body)
    for shift in range(3):
        x, y = cupy.asarray(X + shift), cupy.asarray(X * shift)
        assert_equal(function(x, y), [x, y[::-1]])
    assert len(afresh) == 1


@pytest.mark.parametrize("dtype", [np.int32, np.complex64])
def test_views_copies_and_zeros(afresh, dtype):
    def body(x):
        turned = np.broadcast_to(x.view(dtype).reshape(2, -1).swapaxes(0, 1)[:, None], shape)
        return turned.astype(dtype, order="C"), xp.zeros(3, dtype)

    function, shape = unchecked(body), (3, 16 // np.dtype(dtype).itemsize, 5, 2)
    for shift in range(3):
        x = cupy.asarray(X + shift)
        assert_equal(function(x), placed("x")(body)(x))
    assert len(afresh) == 1 + 3


def _assign(x):
    target = copied(x)
    target[:2] = 0
    return (target,)


def _add_in_place(x):
    target = copied(x)
    cupy.add(target, target, out=target)
    return (target,)


def _foreign_scratch(x):
    scratch = cupy.empty(x.shape, x.dtype)
    scratch[...] = 7
    return (copied(scratch),)


@pytest.mark.parametrize(
    "body",
    [
        _assign,
        _add_in_place,
        _foreign_scratch,
        lambda x: (copied(x * 2),),
        lambda x: (copied(x).cumsum(),),
        lambda x: (np.sort(copied(x)),),
        lambda x: (copied(x[[1, 0]]),),
        lambda x: (copied(x.astype(float)),),
        lambda x: (copied(xp.ones(8, np.float32)),),
        lambda x: (copied(x if x[0] else x[::-1]),),
        lambda x: (copied(x if x[0] == 0 else x[::-1]),),
        lambda x: (cupy.zeros_like(x),),
        lambda x: (copied(x)[2:],),
        lambda x: (copied(x)[::-1],),
        lambda x: (x[1:],),
        lambda x: (copied(x),) * 2,
    ],
)
def test_other_work_is_never_replayed(afresh, body):
    function = unchecked(body)
    for shift in 2, 1, 0:
        x = cupy.asarray(X + shift)
        assert_equal(function(x), placed("x")(body)(x))
    assert len(afresh) == 6


def test_the_plans_are_bounded(afresh):
    function, x = unchecked(lambda x, y: (x,)), cupy.asarray(X)
    for y in [0, 0, *range(1, 300), 0]:
        assert function(x, y)[0] is x
    assert len(afresh) == 301


def test_threads(afresh):
    function = unchecked(lambda x: (copied(copied(x)),))
    arrays = [cupy.asarray(X + shift) for shift in range(200)]
    function(arrays[0]), function(arrays[0])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_equal([x for (x,) in pool.map(function, arrays)], arrays)
    assert len(afresh) == 1


@pytest.mark.simulated
def test_streams_and_devices(gpu, torch_cuda, afresh):
    function = unchecked(lambda x: (copied(x),))
    with cupy.cuda.Device(1):
        x, stream = cupy.asarray(X), cupy.cuda.Stream()
    function(x), function(x), function(cupy.asarray(X))
    with cupy.cuda.Device(1), stream, cupy.cuda.Device(0):
        assert function(x)[0].device.id == 1
        assert cupy.cuda.runtime.getDevice() == 0
    tensor, other = torch_cuda.ones(8, device="cuda:1"), torch_cuda.cuda.Stream(1)
    function(tensor), function(tensor)
    with torch_cuda.cuda.stream(other):
        assert function(tensor)[0].device.index == 1
    expected = [(1, 0), (1, 0), (0, 0), (1, stream.ptr), (1, 0), (1, 0), (1, other.cuda_stream)]
    assert [(launch.device, launch.stream) for launch in gpu.launches] == expected
    assert (len(afresh), gpu.waits) == (3, [])


def test_lazy_views_of_tensors(torch_cuda):
    function, x = unchecked(lambda x: (copied(x),)), torch_cuda.randn(8, device="cuda") + 1j
    for variant in [x, x.conj(), x.imag, x.conj().imag] * 3:
        assert function(variant)[0].tolist() == variant.tolist()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ({}, {}),
        ({}, {"log_decay": None, "beta": 0.5}),
        ({}, {"overwrite_state": True}),
        ({"controls": ("phase", "permutation"), "dtype": "complex64"}, {}),
    ],
    ids=["plain", "scalars", "overwrite", "controls"],
)
def test_decoding(afresh, kind, options):
    for seed in range(3):
        arrays = problem(1, seed=seed, **kind)
        given, again = ({name: cupy.asarray(x) for name, x in arrays.items()} for _ in range(2))
        found = sfda(**given | options, check_values=False)
        assert_equal(found, sfda(**again | options))
        assert (found[1] is given["initial_state"]) == ("overwrite_state" in options)
    assert len(afresh) == 3 + 1


def test_an_overwritten_state_may_not_come_to_overlap(afresh):
    given = {name: cupy.asarray(x) for name, x in problem(1, 4, 4).items()}
    memory = cupy.zeros(48, np.float32)
    given["initial_state"] = memory[8:40].reshape(1, 2, 4, 4)

    def run(start):
        v = memory[start : start + 8].reshape(1, 1, 2, 4)
        sfda(**given | {"v": v}, overwrite_state=True, check_values=False)

    for start in 0, 0, 40:
        run(start)
    assert len(afresh) == 1
    for start in 4, 8, 36:
        with pytest.raises(ValueError, match="initial_state shares memory with v"):
            run(start)


def test_errors_are_raised_every_time():
    given = {name: cupy.asarray(x) for name, x in problem(1).items()}
    for _ in range(3):
        with pytest.raises(ValueError, match="backend is 'cpu'"):
            sfda(**given, backend="cpu", check_values=False)


def _tensors(torch, name, length):
    q, k, v = torch.randn(3, 1, length, 2, 16, device="cuda").bfloat16()
    g = -torch.rand(q.shape if "kda" in name else q.shape[:3], device="cuda")
    variables = {"q": q, "k": k, "v": v, "g": g, "beta": torch.rand(q.shape[:3], device="cuda")}
    return variables | {"initial_state": torch.randn(1, 2, 16, 16, device="cuda")}


_OPTIONS = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}


@pytest.mark.parametrize("name", ["fused_recurrent_kda", "fused_recurrent_gated_delta_rule"])
def test_decoding_drop_ins(torch_cuda, afresh, name):
    calls = [_tensors(torch_cuda, name, 1) for _ in range(3)]
    found = [getattr(ours, name)(**x, **_OPTIONS) for x in calls]
    assert len(afresh) == 1
    for x, results in zip(calls, found, strict=True):
        replay.forget_plans()
        expected = getattr(ours, name)(**x, **_OPTIONS)
        torch_cuda.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("is_packed", [False, True])
def test_training(torch_cuda, afresh, is_packed):
    torch = torch_cuda
    bounds = torch.tensor([0, 37], device="cuda") if is_packed else None

    def both_passes(variables):
        leaves = [x.requires_grad_() for x in variables.values()]
        output, state = ours.chunk_kda(**variables, **_OPTIONS, cu_seqlens=bounds)
        # With packed sequences, the state has a cotangent too.
        results = [output, state][: 1 + is_packed]
        return output, state, *torch.autograd.grad(results, leaves, [x.detach() for x in results])

    calls = [_tensors(torch, "kda", 40) for _ in range(3)]
    found = list(map(both_passes, calls))
    assert len(afresh) == 2
    for x, results in zip(calls, found, strict=True):
        replay.forget_plans()
        torch.testing.assert_close(results, both_passes(x), rtol=0, atol=0)


@pytest.mark.hardware
@pytest.mark.parametrize("warm_ups", [1, 2])
def test_a_replay_in_a_cuda_graph(torch_cuda, warm_ups):
    torch, function = torch_cuda, ours.fused_recurrent_kda
    given, graph = _tensors(torch, "kda", 1), torch.cuda.CUDAGraph()
    for _ in range(warm_ups):
        function(**given, **_OPTIONS)
    with torch.cuda.graph(graph):
        results = function(**given, **_OPTIONS)
    function(**_tensors(torch, "kda", 1), **_OPTIONS)  # the graph has its own copy of the addresses
    given["v"].neg_()
    graph.replay()
    torch.testing.assert_close(results, function(**given, **_OPTIONS), rtol=0, atol=0)


@pytest.mark.hardware
def test_a_replay_in_a_graph_of_cupy():
    given = {name: cupy.asarray(x) for name, x in problem(1).items()}
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        expected = [x.copy() for x in sfda(**given, check_values=False)]
        stream.begin_capture()
        found = sfda(**given, check_values=False)
        graph = stream.end_capture()
        for x in found:
            x[...] = 0
        graph.launch()
        assert_equal(found, expected)
