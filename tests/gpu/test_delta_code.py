"""The machine code of delta attention's kernels, for sm_80 and sm_90."""

import cupy
import numpy as np
import pytest

from sfda_numba import prefix_factors, sfda, sfda_vjp
from sfda_numba.torch import chunk_kda
from tests.delta.cases import problem
from tests.gpu.inspection import kernel_names, reports

pytestmark = pytest.mark.simulated


def test_every_kernel_assembles(gpu, torch_cuda):
    arguments = problem(900, H=1, HV=2, N=2, controls=("phase", "permutation"))
    sfda_vjp(**arguments, cu_seqlens=[0, 1, 900], method="recurrent", backend="cuda")[1](1)
    prefix_factors(arguments["k"][:, :9], None, 1, backend="cuda")
    x = torch_cuda.zeros(1, 3, 1, 16, device="cuda", requires_grad=True)
    padded = torch_cuda.tensor([0, 2], device="cuda")
    chunk_kda(x, x, x, x, x[..., 0], cu_seqlens=padded)[0].sum().backward()
    assert {launch.name for launch in gpu.launches} >= kernel_names("delta") | {"copy"}
    assert all(report.registers for x in gpu.launches for report in reports(x).values())


def _arguments(dtype, d, T, controls=()):
    arguments = problem(T, d, d, H=1, controls=controls)
    arguments |= {name: arguments[name].astype(dtype) for name in "qkv"}
    return {name: cupy.asarray(x) for name, x in arguments.items()}


def _assert_lean(launches):
    for launch in launches:
        for capability, report in reports(launch).items():
            assert (report.stack_bytes, report.spill_bytes) == (0, 0), (launch.name, capability)
            assert report.float64 == 0, launch.name
            assert (report.count("HMMA") > 0) == (launch.name in ("chunked", "gradients"))


@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_real_kernels_are_lean(gpu, dtype, d):
    arguments = _arguments(dtype, d, 20)
    sfda(**arguments, method="recurrent")
    (output, _), pullback = sfda_vjp(**arguments)
    pullback(output.astype(dtype))
    _assert_lean(gpu.launches)


@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("method", ["chunk", "recurrent"])
def test_the_complex_kernels_are_lean(gpu, d, method):
    sfda(**_arguments("bfloat16", d, 20, ("phase",)), method=method)
    _assert_lean(x for x in gpu.launches if x.name in ("chunked", "recurrent"))


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_double_precision(gpu, dtype):
    for method in "recurrent", "chunk":
        sfda(**_arguments(dtype, 64, 20), method=method)
    recurrent, chunked = (reports(x) for x in gpu.launches if x.name != "copy")
    assert all(x.stack_bytes == x.spill_bytes == 0 for x in recurrent.values())
    assert all(x.count("DMMA") for x in chunked.values())


# The recurrent kernel reads one token's values, of which a lane has two that aren't adjacent.
@pytest.mark.parametrize(("method", "scalar_loads"), [("chunk", 0), ("recurrent", 2)])
def test_a_strided_state_leaves_the_tokens_loads_wide(gpu, method, scalar_loads):
    arguments = _arguments("bfloat16", 128, 20)
    for state in arguments["initial_state"], arguments["initial_state"].swapaxes(2, 3):
        sfda(**arguments | {"initial_state": state}, method=method)
    plain, strided = (reports(launch)[90] for launch in gpu.launches)
    assert strided.count("LDG.E.U16") == plain.count("LDG.E.U16") == scalar_loads
    assert strided.count("LDG.E.64") > 0


def test_common_decays_take_fewer_products(gpu):
    arguments = _arguments("bfloat16", 128, 64)
    arguments["v"], arguments["initial_state"] = arguments["v"][..., :16], None
    mild = arguments["log_decay"]
    for log_decay in mild[..., 0], mild, 1000 * mild:
        sfda(**arguments | {"log_decay": log_decay})
    by_head, divided, halved = gpu.launches
    assert by_head.mma == divided.mma == halved.mma - 4 * 128
    assert by_head.instructions < 0.8 * divided.instructions < 0.4 * halved.instructions
