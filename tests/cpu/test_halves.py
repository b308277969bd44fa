"""Half precision in the vector layer, against NumPy's and ml_dtypes' conversions."""

import ml_dtypes
import numpy as np
import pytest

from sfda_numba._cpu.primitives.packing import gather_any, scatter_any
from sfda_numba._cpu.runtime.jit import kernel
from sfda_numba._cpu.runtime.machine import flush_denormals, restore_mode
from sfda_numba._cpu.simd import AnyView, View

pytestmark = pytest.mark.parametrize("half", [ml_dtypes.bfloat16, np.float16])


@kernel()
def widen(source: AnyView, target: View):
    mode = flush_denormals()
    gather_any(source, target)
    restore_mode(mode)


@kernel()
def narrow(source: View, target: AnyView):
    mode = flush_denormals()
    scatter_any(source, target)
    restore_mode(mode)


def every(half):
    return np.arange(2**16, dtype=np.uint16).view(half)


def assert_same(found, expected):
    """To the bit, except that any NaN will do."""
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(found), is_nan)
    bits = f"u{found.itemsize}"
    np.testing.assert_array_equal(found.view(bits)[~is_nan], expected.view(bits)[~is_nan])


@pytest.mark.parametrize("columns", [1, 37, 64])
@pytest.mark.parametrize("order", "CF")
def test_every_number_widens_exactly(half, columns, order):
    source = np.array(np.resize(every(half), (-(-(2**16) // columns), columns)), order=order)
    target = np.ones((len(source), 64), np.float32)
    widen(source, target)
    assert_same(target[:, :columns], source.astype(np.float32))
    assert not target[:, columns:].any()


@pytest.mark.parametrize("columns", [1, 37, 64])
def test_narrowing_rounds_to_nearest_even(half, columns):
    exact = every(half).astype(np.float32)
    with np.errstate(all="ignore"):
        ties = ((exact[:-1].astype(float) + exact[1:]) / 2).astype(np.float32)
        anything = np.random.default_rng(0).integers(2**32, size=2**16, dtype=np.uint32)
        near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
        limits = np.float32([65519.996, 65520, 3.4e38, -65520, -3.4e38])
        source = np.concatenate([exact, ties, *near, limits, anything.view(np.float32)])
        source = np.resize(source, (-(-len(source) // columns), columns))
        expected = source.astype(half)
    target = np.zeros((len(source), columns + 1), half)
    narrow(source, target[:, :columns])
    assert_same(target[:, :columns], expected)
    assert not target[:, columns].any()
