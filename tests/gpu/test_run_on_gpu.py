"""The command for a machine with a GPU, on small inputs and with no peer installed."""

import contextlib
import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from asv_benchmarks import run_on_gpu

pytestmark = pytest.mark.simulated

SMALL = {
    "gpu_delta.Decoding": (["head"], [(2, 1, 2, 128)]),
    "gpu_delta.Forward": (["channel", "head"], [(1, 40, 1, 128)]),
    "gpu_delta.Training": (["head"], [(1, 40, 1, 128)]),
    "gpu_delta.Complex": (["channel"], [(1, 40, 1, 64)]),
    "gpu_softmax.Short": ([100], [2]),
    "gpu_softmax.Dense": ([100], [8]),
    "gpu_softmax.Million": ([2], ["sphere"], [10]),
    "gpu_softmax.Gaussian": ([2], [0.2]),
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run the command with some options, for its exit status and each case's outcome."""
    monkeypatch.syspath_prepend(Path(run_on_gpu.__file__).parent)

    def run(*options):
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "results"), *options])
        status = run_on_gpu.main()
        lines = map(json.loads, (tmp_path / "results").read_text().splitlines())
        return status, {line.pop("case"): line for line in lines}

    return run


@pytest.fixture
def small_benchmarks(run, torch_cuda, monkeypatch):
    stand_ins = {
        "is_available": lambda: True,
        "synchronize": lambda: None,
        "graph": lambda _: contextlib.nullcontext(),
        "CUDAGraph": lambda: SimpleNamespace(replay=lambda: None),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch_cuda.cuda, name, stand_in)
    monkeypatch.setattr("torch.nn.attention.sdpa_kernel", lambda _: contextlib.nullcontext())
    monkeypatch.setitem(sys.modules, "fla", None)
    monkeypatch.setattr("benchmarks.measure.QUICK", True)
    monkeypatch.setattr("benchmarks.gpu_delta.limits", lambda: (1.0, 1.0))
    monkeypatch.setattr("benchmarks.gpu_softmax.Million.n", 200)
    monkeypatch.setattr("benchmarks.gpu_softmax.Gaussian.n", 200)
    for name, parameters in SMALL.items():
        importlib.import_module(f"benchmarks.{name.split('.')[0]}")
        monkeypatch.setattr(f"benchmarks.{name}.params", parameters)


@pytest.mark.usefixtures("small_benchmarks")
def test_every_suite_gives_our_own_time_with_no_peer(run):
    status, cases = run("-k", "|".join(run_on_gpu.SUITES))
    assert next(iter(cases)) == "versions"
    assert "numba" in cases.pop("versions")["packages"]
    assert {name: x["error"] for name, x in cases.items() if "error" in x} == {}
    assert not status
    assert list(dict.fromkeys(name.split()[0] for name in cases)) == run_on_gpu.SUITES
    for name, outcome in cases.items():
        assert outcome["time"] > 0
        assert ("speedup" in outcome) == name.startswith("gpu_softmax.") or "Gaussian" in name


def test_a_failure_is_saved_and_the_deadline_stops_a_program(run, monkeypatch):
    program = "import time; print('started', flush=True); time.sleep(600)"
    monkeypatch.setattr(run_on_gpu, "CHECK", [sys.executable, "-c", program])
    monkeypatch.setattr(run_on_gpu, "versions", lambda _: {})
    status, cases = run("--deadline", "3")
    assert status
    assert list(cases) == ["versions", "check"]
    assert cases["check"]["error"][0] == "started"
