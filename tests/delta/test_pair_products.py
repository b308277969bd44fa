"""bfloat16 results by pair products. A processor that lacks them runs their plain lowering."""

import platform

import ml_dtypes
import numpy as np
import pytest
import torch

import sfda_numba.torch as ours
from sfda_numba._cpu.runtime import machine
from sfda_numba._cpu.runtime.jit import kernel
from sfda_numba._cpu.simd import lanes, pair_fma, paired, spans
from tests.delta.cases import problem, tokens
from tests.processes import python

each_decay = pytest.mark.parametrize("kind", ["head", "channel", "rotation"])


@pytest.fixture(autouse=True)
def _with_pair_products(monkeypatch):
    monkeypatch.setattr(machine, "HAS_PAIR_PRODUCTS", True)


@kernel()
def add_products(x, total):
    for c in spans(total.shape[0], lanes(total, 2)):
        total[c] = pair_fma(paired(x[0, c], x[1, c]), paired(x[2, c], x[3, c]), total[c])


def test_operands_are_rounded_to_nearest_and_their_products_are_exact():
    rng = np.random.default_rng(0)
    x, total = rng.standard_normal((4, 512), np.float32), rng.standard_normal(512, np.float32)
    x[:, :3] = np.array([0x7FFFFFFF, 0x3F808000, 0x3F818000], np.uint32).view(np.float32)
    rounded = x.astype(ml_dtypes.bfloat16).astype(np.float32)
    expected = total + rounded[1] * rounded[3] + rounded[0] * rounded[2]
    add_products(x, total)
    np.testing.assert_allclose(total, expected, rtol=0, atol=2e-6)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs LLVM's x86 target")
def test_the_instructions_that_zen_4_gets():
    program = """
    import numpy as np
    from sfda_numba._cpu.runtime import jit
    from tests.delta.test_pair_products import add_products
    function, arrays = add_products.__wrapped__, (np.empty((4, 32), "f"), np.empty(32, "f"))
    code = jit._compile(function, jit.types_of(arrays, function), jit._Program).library
    print(*(name in code.get_asm_str() for name in ("vdpbf16ps", "vcvtne2ps2bf16", "vfmadd")))
    """
    target = {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": "+avx512f,+avx512bf16,+sse4a"}
    assert python("-c", program, **target) == "True True False\n"


def tensors(kind, T=1000, d=32, dv=40, decay=0.1, largest_beta=1):
    controls = ("rotation",) if kind == "rotation" else ()
    found = problem(T, d, dv, HV=4, decay=decay, controls=controls)
    found["log_decay"] = found["log_decay"][..., 0 if kind == "head" else slice(None)]
    found["beta"] *= largest_beta / 2
    found["k"] *= 3
    found = {name: torch.from_numpy(x) for name, x in found.items()}
    return found | {name: found[name].bfloat16() for name in ("q", "k", "v", "beta")}


def run(arguments, **options):
    return ours.sfda(**arguments, normalize=True, method="chunk", **options)


def both_passes(arguments):
    leaves = {name: x.clone().requires_grad_() for name, x in arguments.items()}
    output, state = run(leaves)
    cotangent = arguments["v"].flip(1).to(output)
    gradients = torch.autograd.grad(output, [*leaves.values()], cotangent)
    return dict(zip(leaves, gradients, strict=True), output=output.detach(), state=state.detach())


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@each_decay
@pytest.mark.parametrize("decay", [0, 0.1, 10])
@pytest.mark.parametrize("beta", ["up to 1", "up to 2", 1, 2])
@pytest.mark.parametrize("keys", ["random", "repeated"])
def test_accuracy(kind, decay, beta, keys):
    arguments = tensors(kind, decay=decay, largest_beta=2 if beta == "up to 2" else 1)
    if beta in (1, 2):
        arguments["beta"].fill_(beta)
    if keys == "repeated":
        arguments["k"] = arguments["k"][:, torch.arange(1000) // 50 % 7]
    found = both_passes(arguments)
    for name, exact in both_passes({name: x.double() for name, x in arguments.items()}).items():
        limits = {"output": 0.003, "state": 0.003, "beta": 0.02, "log_decay": 0.02}
        assert error(found[name], exact) <= (limits | {"rotation": 0.02}).get(name, 0.008), name


@pytest.mark.parametrize(
    ("kind", "largest_beta", "d", "rounded"),
    [
        ("head", 1, 22, ["output", "state"]),
        ("head", 2, 22, ["output"]),
        ("channel", 1, 22, ["output"]),
        ("rotation", 1, 22, ["output"]),
        ("head", 1, 21, []),
    ],
)
def test_which_results_they_reach(kind, largest_beta, d, rounded, monkeypatch):
    arguments = tensors(kind, 75, d, largest_beta=largest_beta)
    found = run(arguments)
    monkeypatch.setattr(machine, "HAS_PAIR_PRODUCTS", False)
    for name, got, plain in zip(["output", "state"], found, run(arguments), strict=True):
        assert torch.equal(got, plain) == (name not in rounded)
        assert error(got.float(), plain.float()) < 0.004


@each_decay
@pytest.mark.parametrize(("name", "value"), [("beta", 2), ("k", np.nan), ("v", np.inf)])
def test_a_token_changes_no_earlier_output(kind, name, value):
    arguments = tensors(kind, 75)
    expected = run(arguments)[0]
    arguments[name][:, 45] = value
    found = run(arguments)[0]
    assert torch.equal(found[:, :45], expected[:, :45])
    assert bool(found[:, 45].isfinite().all()) == (name == "beta")


@each_decay
def test_a_reset_forgets_a_huge_state(kind):
    arguments = tensors(kind, 300)
    arguments["v"][:, :45] *= 1e30
    arguments["log_decay"][:, 45] = -np.inf
    later = {name: x.double() for name, x in tokens(arguments, slice(45, None)).items()}
    assert error(run(arguments)[0][:, 45:], run(later)[0]) < 0.003


@each_decay
def test_results_dont_depend_on_workers(kind):
    arguments = tensors(kind, dv=130)
    assert all(map(torch.equal, run(arguments, workers=1), run(arguments, workers=7)))
