"""The stand-in for CuPy behaves as CuPy does. All but the counters can be checked on a real GPU."""

import cupy
import ml_dtypes
import numpy as np
import pytest

pytestmark = pytest.mark.gpu
X = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.asarray(x),
        lambda x: x + X,
        lambda x: X + x,
        lambda x: x * [1, 2, 3],
        lambda x: np.concatenate([x, X]),
        lambda x: np.where(X > 0, x, x),
        lambda x: x.max(initial=0),
        lambda x: np.sum(x, where=x > 0),
        lambda x: np.add(x, x, where=x > 0),
        lambda x: np.logaddexp.reduce(x),
        lambda x: np.maximum.accumulate(x),
        lambda x: x.flags.writeable,
        lambda x: x.ctypes,
        lambda x: x.astype(np.longdouble),
        lambda x: x.__setitem__(..., X),
        lambda x: range(x.argmax()),
    ],
)
def test_refused(call):
    with pytest.raises((TypeError, AttributeError, NotImplementedError, ValueError, KeyError)):
        call(cupy.asarray(X))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[1, 2],
        lambda x: x.sum(),
        lambda x: x.T @ x,
        lambda x: 1 / x,
        lambda x: np.float32(2) * x,
        lambda x: np.float64(2) < x,
        lambda x: x[[1, 0], None],
        lambda x: x[:0].reshape(0, 3).T,
        lambda x: (x + 1j).imag,
        lambda x: x.astype(ml_dtypes.bfloat16).astype(np.float32),
        lambda x: np.add.reduce(x),
        lambda x: np.allclose(x, x),
        lambda x: np.broadcast_to(x, (2, 2, 3)),
        lambda x: np.einsum("ij,ij->i", x, x),
        lambda x: np.linalg.norm(x, axis=1),
        lambda x: np.stack([x, np.zeros_like(x)]),
        lambda x: np.take_along_axis(x, np.argsort(-x, kind="stable"), 1),
        lambda x: np.ascontiguousarray(x.T) if x is X else cupy.ascontiguousarray(x.T),
    ],
)
def test_computed(call):
    found = call(cupy.asarray(X))
    assert type(found) is cupy.ndarray
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(found.get(), np.asarray(call(X)), strict=True)


@pytest.mark.parametrize(
    "make", [lambda x: cupy.empty(x.shape), cupy.empty_like, cupy.zeros_like, lambda x: x + 1]
)
def test_new_empty_arrays_have_strides_of_zero(make):
    view = cupy.asarray(X)[:, :0]
    assert (view.strides, make(view).strides) == ((24, 8), (0, 0))


def test_views_share_memory():
    x = cupy.zeros((2, 3))
    np.moveaxis(x, 0, 1)[1:] += 1
    x[0, 0][...] = 5
    assert x.tolist() == [[5, 1, 1], [0, 1, 1]]
    assert x[1].data.ptr == x.data.ptr + 24
    assert cupy.asarray(x) is x.astype(float, copy=False) is x


@pytest.mark.simulated
def test_waits_are_counted(gpu):
    x = cupy.asarray(X)
    assert (x * x).sum(0).max().shape == ()
    assert not gpu.waits
    x.get(), bool(x.any()), x[x > 0], np.nonzero(x), np.where(x), np.unique(x)
    assert gpu.waits == ["get", "bool", "mask", "nonzero", "where", "unique"]
    assert gpu.bytes_to_host == X.nbytes + 1 + 4 * 8


@pytest.mark.simulated
def test_memory_lives_as_long_as_its_views(gpu):
    x = cupy.empty(100)
    assert np.isnan(x).all()
    assert np.isnan(np.empty_like(x)).all()
    start, view = x.data.ptr, x[50:]
    del x
    assert start in gpu.allocations
    del view
    assert start not in gpu.allocations
