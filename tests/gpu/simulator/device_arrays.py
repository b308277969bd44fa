"""Numba's device arrays, as far as a library that only borrows them can tell."""

from .functions import array, asarray, cupy


class DeviceNDArray:
    __cuda_ndarray__ = True

    def __init__(self, x, stream=0):
        self._array, self.stream = x, stream
        self.shape, self.strides, self.dtype, self.ndim = x.shape, x.strides, x.dtype, x.ndim

    @property
    def __cuda_array_interface__(self):
        stream = self.stream.ptr if self.stream else None
        # Numba takes an array for contiguous whatever strides of zero it has.
        core = self._array[tuple(slice(None) if stride else 0 for stride in self.strides)]
        strides = None if core.flags.c_contiguous else self.strides
        return self._array.__cuda_array_interface__ | {"stream": stream, "strides": strides}

    def bind(self, stream=0):
        return DeviceNDArray(self._array, stream)

    def copy_to_host(self, stream=0):
        return self._array.get()


def as_cuda_array(obj, sync=True):
    if not hasattr(obj, "__cuda_array_interface__"):
        raise TypeError("*obj* doesn't implement the cuda array interface.")
    return DeviceNDArray(asarray(obj))


def to_device(obj, stream=0):
    core = obj[tuple(slice(None if stride else 1) for stride in obj.strides)]
    return DeviceNDArray(cupy.broadcast_to(array(core), obj.shape), stream)
