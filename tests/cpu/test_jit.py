"""Compilation is lazy, and its cache is neither missed, stale nor trusted when damaged."""

import os
import shutil
from typing import NamedTuple

import numba
import numpy as np
import pytest
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

from sfda_numba._cpu.runtime import jit
from sfda_numba._cpu.runtime.arguments import Constant
from sfda_numba._cpu.simd import AnyView, View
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


class Arrays(NamedTuple):
    target: View
    other: AnyView


@jit.kernel()
def fill(arrays: Arrays, count: int, value: float):
    for i in range(count):
        arrays.target[i] = value


@pytest.mark.parametrize(
    ("target", "other", "count"),
    [
        (np.zeros(4, np.float32), np.zeros(1), 2),
        (np.zeros(4, np.int64), np.zeros(1), 2),
        (np.zeros(4, np.dtype(float).newbyteorder()), np.zeros(1), 2),
        (np.zeros((4, 4, 4)), np.zeros(1), 2),
        (np.zeros(4), np.zeros((1, 1)), 2),
        (np.zeros(4), None, 2),
        (np.zeros(4), np.zeros(1), 3),
        (np.zeros(8)[::2], np.zeros(1), 2),
    ],
    ids=["itemsize", "kind", "byte order", "ndim", "any dtype", "no array", "constant", "gaps"],
)
@pytest.mark.skipif(numba.config.BOUNDSCHECK, reason="the types are then compared in Python")
def test_a_key_that_misses_a_change_of_type_raises(target, other, count):
    right = np.zeros(4)
    fill(Arrays(right, np.zeros(1)), Constant(2), 1)
    with pytest.raises(TypeError, match="was given another type or layout"):
        fill(Arrays(target, other), Constant(count), 1)
    assert not target.any()

    fill(Arrays(right, np.zeros(1, np.int8)), Constant(2), 0.5)
    assert right.tolist() == [0.5, 0.5, 0, 0]


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_slow_compilation_says_so_on_a_terminal(is_terminal):
    program = f"""
    import os, time
    from sfda_numba._cpu.runtime import jit
    reader, writer = os.openpty() if {is_terminal} else os.pipe()
    os.dup2(writer, 2)
    jit._NOTICE_SECONDS, jit._compile = 0.01, lambda *_: time.sleep(1)
    jit._compile_program(print, ())
    os.write(2, b"end")
    print(os.read(reader, 200).startswith(b"sfda_numba is compiling"))
    """
    assert python("-c", program) == f"{is_terminal}\n"
