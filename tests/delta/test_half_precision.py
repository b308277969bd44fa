"""On the CPU, half precision is read and written in place, with float32's arithmetic between."""

import tracemalloc
import types

import ml_dtypes
import numpy as np
import pytest
import torch

import sfda_numba.torch as ours
from sfda_numba import chunk_summary, sfda, sfda_vjp, wy_factors
from sfda_numba._core.arrays import to_device
from tests.delta.cases import assert_identical, each_control, each_cpu_kernel, problem

each_half = pytest.mark.parametrize("half", [ml_dtypes.bfloat16, np.float16])
each_torch_half = pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)


def converted(arguments, dtype):
    return {name: x if x.dtype.kind == "i" else x.astype(dtype) for name, x in arguments.items()}


@each_half
@each_control
@each_cpu_kernel
@pytest.mark.parametrize("T", [1, 70])
def test_numpy_arrays_give_the_results_of_their_float32_copies(half, controls, way, T):
    narrow = converted(problem(T, 22, 19, HV=4, controls=controls), half)
    narrow["k"] = np.asfortranarray(narrow["k"])
    (results, pullback), (expected, exact) = (
        sfda_vjp(**x, **way) for x in (narrow, converted(narrow, np.float32))
    )
    assert_identical(results, expected)
    assert_identical(pullback(*results).values(), exact(*results).values())


@each_half
def test_other_functions_and_the_reference(half):
    narrow = converted(problem(9), half)
    found = []
    for x in narrow, converted(narrow, np.float32):
        gates = x["log_decay"], x["beta"]
        found.append([*sfda(**x, backend="reference"), wy_factors(x["k"], *gates).Y])
        found[-1].append(chunk_summary(x["k"], x["v"], *gates).apply(x["initial_state"]))
    assert_identical(*found)


@each_half
def test_bad_values_are_reported(half):
    arguments = converted(problem(40), half)
    with pytest.raises(ValueError, match="log_decay has the positive entry 1"):
        sfda(**arguments | {"log_decay": np.ones((1, 40, 2), half)})
    with pytest.raises(OverflowError, match="overflowed float32"):
        sfda(**arguments | {"k": arguments["k"] * half(1000)})


@each_half
def test_numpy_arrays_are_not_copied(half):
    arguments = converted(problem(20000, 32, 32, controls=("rotation",)), half)
    sfda(**arguments)
    tracemalloc.start()
    output, _ = sfda(**arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - output.nbytes < 200_000


def tensors(arguments, half):
    found = {name: torch.from_numpy(x) for name, x in arguments.items()}
    found |= {name: found[name].to(half) for name in ("q", "k", "v", "beta")}
    return {name: x.requires_grad_() for name, x in found.items()}


def both_passes(arguments, cotangent, **options):
    output, state = ours.sfda(**arguments, normalize=True, **options)
    return output, state, *torch.autograd.grad(output, [*arguments.values()], cotangent.to(output))


@each_torch_half
@pytest.mark.parametrize("decay", ["head", "channel"])
@pytest.mark.parametrize("controls", [(), ("rotation",)], ids=["plain", "rotation"])
@pytest.mark.parametrize(
    "sizes",
    [(1, 150, 64, 64, 2), (2, 70, 22, 19, 16), (2, 1, 22, 19, 2), (1003, 9, 2, 3, 2)],
    ids=["long", "ragged groups", "decoding", "tiny heads"],
)
def test_tensors_are_rounded_once(half, decay, controls, sizes):
    B, T, d, dv, HV = sizes
    arguments = problem(T, d, dv, B=B, HV=HV, controls=controls)
    arguments["log_decay"] = arguments["log_decay"][..., 0 if decay == "head" else slice(None)]
    narrow = tensors(arguments, half)
    wide = {name: x.detach().float().requires_grad_() for name, x in narrow.items()}
    found, cotangent = both_passes(narrow, narrow["v"].detach()), narrow["v"].detach()
    assert (found[0].dtype, found[1].dtype) == (half, torch.float32)
    for got, expected in zip(found, both_passes(wide, cotangent), strict=True):
        torch.testing.assert_close(got, expected.to(got.dtype), rtol=0, atol=0)


@each_torch_half
def test_tensors_are_not_converted(half):
    arguments = tensors(problem(4096, 64, 64, HV=4), half)
    arguments["log_decay"] = arguments["log_decay"].detach()[..., 0].clone().requires_grad_()
    cotangent = arguments["v"].detach()
    both_passes(arguments, cotangent)
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        tracemalloc.start()  # it sees NumPy's arrays, and the profiler sees PyTorch's copies
        results = both_passes(arguments, cotangent, workers=1)
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    checkpoints = 4096 // 64 * results[1].nbytes
    assert peak < checkpoints + 1.25 * sum(x.nbytes for x in results)
    copies = [x.input_shapes[0] for x in profile.events() if x.name == "aten::copy_"]
    assert max(map(np.prod, copies)) <= arguments["beta"].numel()


def test_an_unstable_recurrence_names_the_dtype_that_overflows_first():
    arguments = problem(40)
    arguments["k"] *= 30
    with pytest.raises(OverflowError, match=r"overflowed float16 within \d tokens.*stable only"):
        ours.sfda(**tensors(arguments, torch.float16))


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_missing_tensor_is_named(name):
    with pytest.raises(TypeError, match=f"{name} is None"):
        ours.sfda(**tensors(problem(), torch.bfloat16) | {name: None})


@each_half
def test_half_precision_is_widened_on_its_way_to_the_gpu(half):
    gpu = types.SimpleNamespace(asarray=np.asarray)
    assert to_device(np.ones(3, half), gpu).dtype == np.float32
