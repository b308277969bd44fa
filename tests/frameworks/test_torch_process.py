"""The operators follow PyTorch's threads, and outlive its private flags."""

import sys

import numpy as np
import pytest
import torch

import sfda_numba.torch as ours
from sfda_numba import _backends
from sfda_numba.torch import _observers, _operators
from tests.processes import python


@pytest.fixture
def asked(monkeypatch):
    """Every value of `workers` that reaches a function."""
    found, count, before = set(), _backends.worker_count, torch.get_num_threads()
    monkeypatch.setattr(_backends, "worker_count", lambda x: found.add(x) or count(x))
    yield found
    torch.set_num_threads(before)


def tokens():
    return torch.tensor(np.random.default_rng(0).random((1, 5, 1, 4)), requires_grad=True)


CALLS = {
    "sfda": lambda x, **more: ours.sfda(x, x, x, None, 0.5, **more)[0],
    "attention": lambda x, **more: ours.attention(x, x, x, **more),
    "density": lambda x, **more: ours.kernel_log_density(x[0, :, 0], x[0, :, 0], 1.0, **more),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_workers_default_to_pytorchs_threads(asked, call):
    for threads, given in (1, {}), (3, {}), (1, {"workers": 2}):
        torch.set_num_threads(threads)
        asked.clear()
        call(tokens(), backend="reference", **given).sum().backward()
        assert asked == {given.get("workers", threads)}


def test_an_exported_program_follows_the_threads_where_it_runs(asked):
    class Model(torch.nn.Module):
        def forward(self, x):
            return CALLS["sfda"](x, backend="reference")

    torch.set_num_threads(3)
    program = torch.export.export(Model(), (tokens().detach(),)).module()
    torch.set_num_threads(1)
    asked.clear()
    program(tokens().detach())
    assert asked == {1}


SHARING = """
import os, sys, threading, torch
torch.set_num_threads(3)
x = torch.rand(4000, 4000).exp()[:200, :256].reshape(1, 200, 4, 64)

def call(**more):
    from sfda_numba.torch import sfda
    q = x.clone().requires_grad_()
    output = sfda(q, x, x, None, 0.5, normalize=True, **more)[0]
    return [y.detach().numpy().tobytes() for y in (output, *torch.autograd.grad(output, q, x))]

def own_threads():
    return sum(thread.name == "sfda_numba" for thread in threading.enumerate())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, kernels use their own threads")
def test_short_kernels_run_on_pytorchs_threads():
    program = """
expected, before = call(workers=1), len(os.listdir("/proc/self/task"))
print(all(call() == expected for _ in range(50)), len(os.listdir("/proc/self/task")) - before)
results = []
threads = [threading.Thread(target=lambda: results.append(call())) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(results == [expected] * 4, own_threads(), call(workers=2) == expected, own_threads())
"""
    assert python("-c", SHARING + program) == "True 0\nTrue 0 True 1\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("before", ["call()", "pass"], ids=["imported", "not imported"])
def test_a_forked_child_avoids_its_parents_openmp_team(before):
    program = f"""
import signal, warnings
warnings.simplefilter("ignore")
x = x[:, :100].contiguous()  # too small for PyTorch's own operators to use the team, and hang
{before}
if not os.fork():
    signal.alarm(300)
    print(call() == call(workers=1), own_threads() > 0, flush=True)
    os._exit(0)
os.wait()
"""
    assert python("-c", SHARING + program) == "True True\n"


def test_the_flags_work_on_this_release():
    assert not _observers.has_observer()


@pytest.mark.parametrize("change", ["gone", "blind"])
def test_a_release_whose_flags_differ(monkeypatch, change):
    def gradient(x):
        return torch.func.grad(lambda y: CALLS["sfda"](y, backend="reference").sum())(x)

    expected, usual = gradient(tokens()), torch._C._dispatch_tls_local_include_set()
    with monkeypatch.context() as patch:
        if change == "gone":
            patch.delattr(torch._C, "_dispatch_tls_local_include_set")
        else:
            patch.setattr(torch._C, "_dispatch_tls_local_include_set", lambda: usual)
        monkeypatch.setattr(_operators, "has_observer", _observers._choose())
    CALLS["sfda"](x := tokens(), backend="reference").sum().backward()
    torch.testing.assert_close([x.grad, gradient(x)], [expected] * 2, rtol=0, atol=0)
