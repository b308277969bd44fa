"""The vector layer, on its own and on other processors' shapes."""

import platform

import numpy as np
import pytest

from sfda_numba._cpu.elementary import exp, sincos
from sfda_numba._cpu.jit import kernel
from sfda_numba._cpu.simd import clip, lanes, spans
from tests.processes import python


@kernel(key=lambda x, _: x.dtype)
def exponentials(x, out):
    for strip in spans(x.shape[0], lanes(x, 1)):
        c = clip(strip, x.shape[0])
        out[c] = exp(x[c])


@kernel(key=lambda _, out: out.dtype)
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
from sfda_numba._cpu.jit import kernel
from sfda_numba._cpu.simd import span

@kernel(key=lambda *_: None)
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


X86 = platform.machine().lower() in ("x86_64", "amd64")
TARGETS = {
    "this processor": {},
    "no extensions": {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
    # The tiles are shaped for AVX-512, but LLVM obeys the last word and splits them.
    "AVX-512 tiles": {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "+avx512f,-avx512f"},
}


SAMPLE = [
    "tests/delta/test_properties.py::test_matches_the_reference[float32-cpu]",
    "tests/delta/test_properties.py::test_matches_the_reference[complex128-cpu]",
    "tests/delta/test_gradients.py::test_every_option[True-complex64-rotation-cpu]",
    "tests/delta/test_wy.py::test_the_kernel_gives_the_references_factors[6-phase-permutation-cpu]",
    "tests/softmax/test_gradients.py::test_causal_attention_through_moments[cpu-lower_right]",
    "tests/softmax/test_attention.py::test_matches_the_reference[cpu-float32]",
    "tests/softmax/test_dense.py::test_gradients_match_the_reference[float32]",
    "tests/softmax/test_guarantee.py::test_every_row_where_moments_do_the_work[cpu-normal-2-10]",
    "tests/softmax/test_guarantee.py::test_where_a_convolution_does_the_work[cpu-True-1e-05-2-0.02]",
]


@pytest.mark.parametrize("target", TARGETS if X86 else list(TARGETS)[:1])
def test_kernels_are_right_and_stay_in_bounds(target):
    options = {"NUMBA_BOUNDSCHECK": "1", **TARGETS[target]}
    report = python("-m", "pytest", "-q", "-p", "no:cacheprovider", *SAMPLE, **options)
    assert f"{len(SAMPLE)} passed" in report
