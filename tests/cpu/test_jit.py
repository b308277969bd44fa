"""Compilation is lazy, and its cache is neither missed, stale nor trusted when damaged."""

import shutil

import numba
import pytest
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

from sfda_numba._cpu.runtime import jit
from tests.damage import DAMAGES
from tests.processes import ROOT, python

PROGRAM = """
    import numpy as np
    from numba.core import event
    with event.install_recorder("numba:run_pass") as passes:
        import sfda_numba
        print("compiled" if passes.buffer else "lazy")
        x = np.ones((1, 1), np.float32)
        output, _ = sfda_numba.sfda(x, x, x, None, 1, normalize=True)
        print("compiled" if passes.buffer else "cached", round(output.item(), 2))
"""


def test_the_cache_is_hit_until_any_kernel_source_changes(tmp_path):
    shutil.copytree(ROOT / "sfda_numba", tmp_path / "sfda_numba", ignore=lambda *_: ["__pycache__"])
    assert python("-c", PROGRAM, cwd=tmp_path).split() == ["lazy", "compiled", "1.0"]
    assert python("-c", PROGRAM, cwd=tmp_path).split() == ["lazy", "cached", "1.0"]

    callee = tmp_path / "sfda_numba/_cpu/delta/staging.py"
    callee.write_text(callee.read_text("utf-8").replace("_FLOOR = 1e-6", "_FLOOR = 3.0"), "utf-8")
    assert python("-c", PROGRAM, cwd=tmp_path).split() == ["lazy", "compiled", "0.25"]


def test_import_leaves_heavy_modules_alone():
    program = "import sys, sfda_numba; print({'numba.cuda', 'torch', 'tqdm'} & set(sys.modules))"
    assert python("-c", program) == "set()\n"


def test_with_nowhere_to_write_a_cache(tmp_path):
    shutil.copytree(ROOT / "sfda_numba", tmp_path / "sfda_numba", ignore=lambda *_: ["__pycache__"])
    obstacle = tmp_path / "sfda_numba/_cpu/delta/__pycache__"
    obstacle.touch()
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(obstacle))
    assert python("-c", PROGRAM, cwd=tmp_path, **folders).split() == ["lazy", "compiled", "1.0"]


def double(x):
    return 2 * x


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_file_is_compiled_again_and_replaced(tmp_path, monkeypatch, damage):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def compiles():
        with event.install_recorder("numba:run_pass") as passes, global_compiler_lock:
            program, is_cached = jit._program.__wrapped__(double, (numba.int64,))
        assert (program.entry_point(21), is_cached) == (42, True)
        return bool(passes.buffer)

    assert [compiles(), compiles()] == [True, False]
    (path,) = tmp_path.glob("*/*")
    path.write_bytes(damage(path.read_bytes()))
    assert [compiles(), compiles()] == [True, False]
