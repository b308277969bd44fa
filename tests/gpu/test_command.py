"""``python -m sfda_numba --backend cuda``, in this process."""

import pytest

from sfda_numba._check import cuda, delta
from sfda_numba._check.command import main
from tests.gpu.inspection import kernel_names

pytestmark = pytest.mark.simulated

OPTIONS = ["--backend", "cuda", "--workers", "1"]
# The other checks launch the same kernels for more dtypes and widths, which take long to compile.
SAMPLE = "halfspace", "gaussian", "wy", "T601", "packed-gradients", "repeated", "dense-bfloat16"


def test_the_checks_launch_every_kernel(gpu, monkeypatch, capsys):
    sample = [check for check in cuda.CHECKS if any(part in check.name for part in SAMPLE)]
    monkeypatch.setattr(cuda, "CHECKS", sample)
    assert main(OPTIONS) == 0
    assert "Simulated GPU, compute capability 9.0" in capsys.readouterr().out
    launched = {launch.name for launch in gpu.launches}
    every = kernel_names("delta") | kernel_names("softmax") | {"copy"}
    assert launched == every - {"clear_padding"}  # which only the PyTorch drop-ins launch


@pytest.mark.parametrize(
    ("capability", "status", "verdict"),
    [("75", 0, "Not supported on this card: 1 of"), ("80", 1, "These failed")],
)
def test_only_an_old_card_may_refuse(gpu, monkeypatch, capsys, capability, status, verdict):
    def refuse(**_):
        raise NotImplementedError("no tensor cores")

    monkeypatch.setattr(gpu, "capability", capability)
    monkeypatch.setattr(delta, "sfda", refuse)
    assert main([*OPTIONS, "-k", "T601"]) == status
    assert verdict in capsys.readouterr().out
