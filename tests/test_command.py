"""``python -m sfda_numba``. Only one test runs every check, and it shares the others' cache."""

import os
import shutil
import sys

import numpy as np
import pytest

from sfda_numba import merge_attention
from sfda_numba._check import cpu, softmax
from sfda_numba._check.command import main
from sfda_numba._cpu.runtime import jit
from sfda_numba._gpu import placement
from tests.processes import ROOT, python

MERGING = ["--workers", "1", "-k", "merge"]

OTHER_CALLS = """
    import numpy as np
    from numba.core import event
    import sfda_numba as lib
    from sfda_numba.template import dense_delta

    rng = np.random.default_rng(7)
    with event.install_recorder("numba:run_pass") as passes:
        for dtype in "f2", "f4", ">f8", "i2", "c8", "c16":
            q, k, v = (3 * rng.random((3, 17, 5, 1, 7))).astype(dtype)[..., ::2]
            results, pullback = lib.sfda_vjp(q, k, v, None, 1, normalize=1, scale=np.float32(2))
            pullback(*results)
            lib.prefix_outputs(q, k, v, None, 0.5, normalize=np.True_)
            lib.chunk_summary(k, v, None, 0.5, normalize=True)
            dense_delta(q, k, v, [np.eye(4)], np.zeros((17, 5, 1), "u1"), 0.5, normalize=1)
        for dtype, eps, d, n in [
            ("f2", 0.03, 1, 9000), ("f4", 3e-7, 3, 6000), ("f8", 1e-12, 1, 8000),
            ("f8", 1e-9, 2, 7000), ("f4", 1e-4, 40, 300), ("i4", 1e-6, 4, 2),
        ]:
            q, k, v = rng.standard_normal((3, n, d)).astype(dtype)
            results, pullback = lib.attention_vjp(q, k, v, scale=7, eps=eps, causal=True)
            pullback(results)
            output, lse = lib.attention(q, k, v, eps=eps, return_lse=1)
            lib.merge_attention([output] * 2, [lse] * 2)
            lib.kernel_log_density_vjp(k, k, 1, eps=eps, leave_one_out=1)[1](1)
    print(len(passes.buffer))
"""


def test_every_kernel_is_checked_and_no_later_call_compiles():
    printed = python("-m", "sfda_numba", "--workers", "2")
    assert f"NumPy      {np.__version__}" in printed
    assert f"OK: {len(cpu.CHECKS)} of {len(cpu.CHECKS)} checks passed" in printed
    assert f"All {len(cpu.kernels())} kernels are cached" in printed
    assert python("-c", OTHER_CALLS) == "0\n"


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x: x + 1e-6, "output has error"),
        (lambda x: np.where(x == x.max(), np.nan, x), "output has error nan"),
        (lambda x: x[:1], "a result has shape (1, 5); expected (37, 5)"),
    ],
)
def test_a_failure_is_named(corrupt, message, monkeypatch, capsys):
    def faulty(backend, **arguments):
        output, lse = merge_attention(**arguments, backend=backend)
        return corrupt(output) if backend == "cpu" and output.itemsize == 8 else output, lse

    monkeypatch.setattr(softmax, "merge_attention", faulty)
    assert main(MERGING) == 1
    printed = capsys.readouterr().out
    assert message in printed
    assert "FAILED: 1 of 2 checks passed" in printed
    assert printed.endswith("These failed:\n  merge-float64\n")


class Crash:
    name = "crash"

    def run(self, backend):
        os._exit(1)


def test_a_process_that_dies_is_a_failure(monkeypatch, capsys):
    monkeypatch.setattr(cpu, "CHECKS", [Crash(), Crash()])
    assert main(["--workers", "2"]) == 1
    assert "FAILED: crash (0.0 s): a process died" in capsys.readouterr().out


def test_a_kernel_that_no_check_reaches_is_a_failure(monkeypatch, capsys):
    monkeypatch.setattr(cpu, "CHECKS", [softmax.Merge("float32", 1e-5)])
    monkeypatch.setattr(jit, "DECLARED", {"sfda_numba._cpu.new"})
    assert main([]) == 1
    assert capsys.readouterr().out.endswith("a later call may compile:\n  sfda_numba._cpu.new\n")


def test_a_variant_must_be_declared():
    @jit.kernel(key=lambda x: x.dtype, variants=jit.REAL_DTYPES)
    def clear(x):
        x[0] = 0

    with pytest.raises(AssertionError, match="int8 is not among the variants"):
        clear(np.ones(1, np.int8))


def test_with_nowhere_to_write_a_cache(tmp_path):
    shutil.copytree(ROOT / "sfda_numba", tmp_path / "sfda_numba", ignore=lambda *_: ["__pycache__"])
    obstacle = tmp_path / "sfda_numba/_cpu/softmax/__pycache__"
    obstacle.touch()
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(obstacle))
    printed = python("-m", "sfda_numba", "-k", "merge-float32", cwd=tmp_path, **folders)
    assert "OK: 1 of 1 checks passed" in printed
    assert "The cache could not be written" in printed


@pytest.mark.parametrize(
    ("options", "message"), [(["-k", "nothing"], "merge-float32"), (["--workers", "0"], "is 0")]
)
def test_bad_options(options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(options)
    assert message in capsys.readouterr().err


def test_without_the_cuda_extra(monkeypatch, capsys):
    placement._cupy.cache_clear()
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert main(["--backend", "cuda"]) == 1
    assert capsys.readouterr().err.startswith("backend='cuda' needs cupy")
