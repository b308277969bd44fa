"""The vector layer."""

import numpy as np
import pytest

from sfda_numba._cpu.primitives.elementary import exp, sincos
from sfda_numba._cpu.runtime.jit import REAL_DTYPES, kernel
from sfda_numba._cpu.simd import clip, lanes, spans
from tests.processes import python


@kernel(key=lambda x, _: x.dtype, variants=REAL_DTYPES)
def exponentials(x, out):
    for strip in spans(x.shape[0], lanes(x, 1)):
        c = clip(strip, x.shape[0])
        out[c] = exp(x[c])


@kernel(key=lambda _, out: out.dtype, variants=REAL_DTYPES)
def sines_and_cosines(x, out):
    for strip in spans(x.shape[0], lanes(out, 1)):
        c = clip(strip, x.shape[0])
        out[0, c], out[1, c] = sincos(x[c], out)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp(dtype):
    info = np.finfo(dtype)
    x = np.linspace(np.log(info.tiny) + 1, 80, 100_003).astype(dtype)
    out = np.full(len(x) + 16, 7, dtype)
    exponentials(x, out)
    assert abs(out[: len(x)] / np.exp(x.astype(np.longdouble)) - 1).max() < 2 * info.eps
    assert (out[len(x) :] == 7).all()

    exponentials(np.array([0, -np.inf, -1e30, np.nan], dtype), out)
    np.testing.assert_array_equal(out[:4], [1, 0, 0, np.nan])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sincos(dtype):
    x = np.linspace(-4.7, 4.7, 100_003)
    out = np.empty((2, len(x)), dtype)
    sines_and_cosines(x, out)
    exact = np.sin(x.astype(np.longdouble)), np.cos(x.astype(np.longdouble))
    assert abs(out - exact).max() < 2 * np.finfo(dtype).eps


def test_checked_mode_catches_a_vector_that_overhangs(tmp_path):
    (tmp_path / "overhang.py").write_text("""
import numpy as np, pytest
from sfda_numba._cpu.runtime.jit import REAL_DTYPES, kernel
from sfda_numba._cpu.simd import span

@kernel()
def clear(x, start):
    x[span(start, 8)] = 0.0

x = np.ones(12)
clear(x, 4)
for start in (5, -1):
    with pytest.raises(IndexError):
        clear(x, start)
print(x.sum())
""")
    assert python(str(tmp_path / "overhang.py"), NUMBA_BOUNDSCHECK="1") == "4.0\n"
