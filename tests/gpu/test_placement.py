"""A call runs where its arrays live, and gives back their kind of array."""

import cupy
import numpy as np
import pytest

from sfda_numba._cuda.jit import kernel
from sfda_numba._gpu.placement import placed

# isort: split
from numba import cuda

pytestmark = pytest.mark.gpu
X = np.arange(8, dtype=np.float32)


@kernel(32)
def _add(total, x, y):
    i = cuda.threadIdx.x
    total[i] = x[i] + y[i]


@placed("x", "y")
def add(x, y, *, backend="auto"):
    """The sum, and the addresses at which the kernel found it and `x`."""
    assert backend == "cuda"
    total = cupy.empty(x.shape, x.dtype)
    _add[1, len(x)](total, x, y)
    return total, (total.data.ptr, x.data.ptr)


def address(x):
    return x.__cuda_array_interface__["data"][0]


def test_numpy():
    total, _ = add(X, X[::-1], backend="cuda")
    assert type(total) is np.ndarray
    assert (total == 7).all()


@pytest.mark.parametrize("send", [cupy.asarray, cuda.to_device], ids=["cupy", "numba"])
def test_no_copy(send):
    x = send(X)
    total, addresses = add(x, x)
    assert type(total) is type(x)
    assert addresses == (address(total), address(x))
    np.testing.assert_array_equal(cupy.asarray(total).get(), 2 * X)


def test_a_broadcast_numba_array():
    total, _ = add(cuda.to_device(X), cuda.to_device(np.broadcast_to(np.float32(3), X.shape)))
    np.testing.assert_array_equal(total.copy_to_host(), X + 3)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_torch(torch_cuda, dtype):
    x = torch_cuda.arange(16, device="cuda").to(getattr(torch_cuda, dtype)).requires_grad_()[::2]
    total, addresses = add(x, x)
    assert (total.device, total.dtype) == (x.device, x.dtype)
    assert addresses == (total.data_ptr(), x.data_ptr())
    assert total.tolist() == (4 * X).tolist()
    assert total.untyped_storage().resizable()  # so it is the allocator's own


def test_torch_operator_with_gradient(torch_cuda):
    schema = "(Tensor x) -> Tensor"
    double = torch_cuda.library.custom_op(
        "test_placement::double", lambda x: add(x, x)[0], mutates_args=(), schema=schema
    )
    double.register_autograd(lambda _, cotangent: double(cotangent))
    x = torch_cuda.from_numpy(X).requires_grad_()
    total = double(3 * x.cuda())
    assert total.is_cuda
    total.square().sum().backward()
    assert not x.grad.is_cuda
    np.testing.assert_array_equal(x.grad.numpy(), 72 * X)


def test_host_beside_device():
    with pytest.raises(ValueError, match="y is on the host, but x is a CuPy array on GPU 0"):
        add(cupy.asarray(X), X)


def test_host_tensor_beside_device(torch_cuda):
    x = torch_cuda.ones(8)
    with pytest.raises(ValueError, match="x is on the host, but y is a PyTorch array on GPU 0"):
        add(x, x.cuda())


def test_cpu_backend_for_device_arrays():
    with pytest.raises(ValueError, match="backend is 'cpu', but x is a CuPy array"):
        add(cupy.asarray(X), cupy.asarray(X), backend="cpu")


@pytest.mark.simulated
class TestLaunch:
    def test_cupy_stream(self, gpu):
        with cupy.cuda.Stream() as stream:
            add(cupy.asarray(X), cupy.asarray(X))
        assert (gpu.launches[0].stream, gpu.waits) == (stream.ptr, [])

    def test_numba_stream(self, gpu):
        x = cuda.to_device(X, stream := cuda.stream())
        assert add(x, x)[0].stream is stream
        assert (gpu.launches[0].stream, gpu.waits) == (stream.ptr, [])

    @pytest.mark.parametrize("has_private_name", [True, False])
    def test_torch_stream_and_device(self, gpu, torch_cuda, has_private_name):
        x, stream = torch_cuda.ones(8, device="cuda:1"), torch_cuda.cuda.Stream(1)
        with torch_cuda.cuda.stream(stream), pytest.MonkeyPatch.context() as patch:
            if not has_private_name:
                patch.delattr(torch_cuda._C, "_cuda_getCurrentRawStream")
            assert add(x, x)[0].device.index == 1
        (launch,) = gpu.launches
        assert (launch.device, launch.stream, gpu.waits) == (1, stream.cuda_stream, [])
        assert cupy.cuda.get_current_stream(1).ptr == 0

    def test_devices(self, gpu):
        with cupy.cuda.Device(1):
            x = cupy.asarray(X)
        assert add(x, x)[0].device.id == gpu.launches[0].device == 1
        assert cupy.cuda.runtime.getDevice() == 0
        with pytest.raises(ValueError, match=r"y is .* on GPU 0, but x is .* on GPU 1"):
            add(x, cupy.asarray(X))

    def test_memory_is_released(self, gpu, torch_cuda):
        x = torch_cuda.ones(8, device="cuda")
        before = set(gpu.allocations)
        add(x, x), add(X, X, backend="cuda")
        assert set(gpu.allocations) <= before

    def test_out_of_memory(self, gpu, monkeypatch):
        monkeypatch.setattr(gpu, "memory_limit", 0)
        with pytest.raises(MemoryError, match=r"too little free memory .* use backend='cpu'"):
            add(X, X, backend="cuda")

    @pytest.mark.parametrize("call", [lambda x: x + x, lambda x: x.sort()], ids=["sum", "sort"])
    def test_each_library_has_its_error_for_memory(self, gpu, torch_cuda, monkeypatch, call):
        array, tensor = cupy.asarray(X), torch_cuda.ones(8, device="cuda")
        monkeypatch.setattr(gpu, "memory_limit", 0)
        nested = placed("x")(lambda x: placed("x")(call)(x))
        for x, error in (array, MemoryError), (tensor, torch_cuda.OutOfMemoryError):
            with pytest.raises(error, match="too little free memory") as caught:
                nested(x)
            assert str(caught.value).count("too little") == 1

    def test_old_gpu(self, gpu, monkeypatch):
        monkeypatch.setattr(gpu, "capability", "70")
        with pytest.raises(RuntimeError, match=r"capability 7\.0; expected 7\.5 or later"):
            kernel(32)(_add.function)[1, 8](*cupy.zeros((3, 8)))
