"""Damaged files in the cache of kernels are built again."""

import cupy
import numpy as np
import pytest

from sfda_numba._cuda import casts, jit
from tests.damage import DAMAGES


@pytest.mark.parametrize("suffix", [".ptx", ".cubin"])
@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_file_is_replaced(tmp_path, monkeypatch, suffix, damage):
    monkeypatch.setattr(jit, "_cache_folder", lambda: tmp_path)
    monkeypatch.setattr(jit, "_load", jit._load.__wrapped__)

    def copies():
        target = cupy.empty(3, np.float32)
        casts.copy[casts.grid(3)](cupy.asarray(np.arange(3.0)), target)
        return target.get().tolist() == [0, 1, 2]

    assert copies()
    (path,) = tmp_path.glob(f"*{suffix}")
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert copies()
    assert path.read_bytes() != damaged
    written = path.stat().st_mtime_ns
    assert copies()
    assert path.stat().st_mtime_ns == written
