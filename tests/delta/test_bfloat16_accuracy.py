"""bfloat16 tensors against float64 on the same inputs."""

import pytest
import torch

import sfda_numba.torch as ours
from tests.delta.cases import problem

each_decay = pytest.mark.parametrize("kind", ["head", "channel", "rotation"])


def tensors(kind, T=1000, d=32, dv=40, decay=0.1):
    controls = ("rotation",) if kind == "rotation" else ()
    found = problem(T, d, dv, HV=4, decay=decay, controls=controls)
    found["log_decay"] = found["log_decay"][..., 0 if kind == "head" else slice(None)]
    found["k"] *= 3
    found = {name: torch.from_numpy(x) for name, x in found.items()}
    return found | {name: found[name].bfloat16() for name in ("q", "k", "v", "beta")}


def run(arguments):
    return ours.sfda(**arguments, normalize=True)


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
@pytest.mark.parametrize("beta", ["up to 2", 2])
@pytest.mark.parametrize("keys", ["random", "repeated"])
def test_accuracy(kind, decay, beta, keys):
    arguments = tensors(kind, decay=decay)
    if beta == 2:
        arguments["beta"].fill_(beta)
    if keys == "repeated":
        arguments["k"] = arguments["k"][:, torch.arange(1000) // 50 % 7]
    found = both_passes(arguments)
    for name, exact in both_passes({name: x.double() for name, x in arguments.items()}).items():
        limits = {"output": 0.003, "state": 0.003, "beta": 0.02, "log_decay": 0.02}
        assert error(found[name], exact) <= (limits | {"rotation": 0.02}).get(name, 0.008), name


@each_decay
@pytest.mark.parametrize("case", ["two tokens", "cancelling queries"])
def test_outputs_that_a_state_in_bfloat16_would_spoil(kind, case):
    arguments = tensors(kind, decay=0)
    if case == "two tokens":
        arguments |= {name: arguments[name][:, torch.arange(1000) % 2] for name in "qk"}
    else:
        q, k, v = (arguments[name] for name in "qkv")
        arguments |= {"q": q - q.mean(3, keepdim=True), "k": k + 2, "v": v + 3}
    exact = run({name: x.double() for name, x in arguments.items()})[0]
    assert error(run(arguments)[0], exact) <= 0.003
