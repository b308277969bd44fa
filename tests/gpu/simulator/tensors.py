"""PyTorch's tensors on the simulated GPU.

A CPU tensor passes for a CUDA one if its storage is marked. Python's entry points are patched to
take and report CUDA devices, and below them every operator passes the mark on to its results.
"""

import contextlib
import functools
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import runtime
from .hardware import OutOfMemoryError, current, gpu

_FILLED = ["empty", "zeros", "ones", "full"]
_FACTORIES = [x + like for x in (*_FILLED, "rand", "randn", "randint") for like in ("", "_like")]
_FACTORIES += ["tensor", "as_tensor", "empty_strided", "randperm", "arange", "linspace", "eye"]
_METHODS = [f"new_{x}" for x in (*_FILLED, "tensor")]

_DEVICES = weakref.WeakKeyDictionary()
_STREAMS = {}
#: Where the results of operators go, if not to their operands' device. None is the host.
_TARGETS = []
_BASE = torch._C.TensorBase


def _storage(x):
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return x.untyped_storage()


def _index(x):
    return _DEVICES.get(_storage(x))


def _mark(x, index):
    storage = _storage(x)
    if index is None or storage in _DEVICES:
        return
    try:
        gpu.require(storage.nbytes())
    except OutOfMemoryError as error:
        raise torch.OutOfMemoryError(f"CUDA out of memory. {error}") from None
    gpu.register(storage, storage.data_ptr(), storage.nbytes(), index)
    _DEVICES[storage] = index


def _parse(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return None
    return current.device if device.index is None else device.index


def _tensors(values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


class _Marking(TorchDispatchMode):
    def __torch_dispatch__(self, operator, kinds, arguments=(), keywords=None):
        if operator.namespace != "aten":  # a custom operator's body needs this mode too
            with self:
                keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
                return operator.redispatch(keys, *arguments, **keywords or {})
        result = operator(*arguments, **keywords or {})
        operands = _tensors([arguments, keywords])
        index = next((x for x in map(_index, operands) if x is not None), None)
        if index is not None and operator is torch.ops.aten._local_scalar_dense.default:
            gpu.wait("item", arguments[0].itemsize)
        for x in _tensors(result):
            if not any(_storage(x) is _storage(y) for y in operands):
                _mark(x, _TARGETS[-1] if _TARGETS else index)
                if operator.__name__.startswith(("empty", "new_empty")) and _index(x) is not None:
                    _storage(x).fill_(0xFF)
        return result


@contextlib.contextmanager
def _targeting(index):
    _TARGETS.append(index)
    try:
        yield
    finally:
        _TARGETS.pop()


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, index):
        ctx.source = _index(x)
        if index is None:
            gpu.wait("cpu", x.nbytes)
        with _targeting(index):
            return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return _moved(cotangent, ctx.source), None


def _moved(x, index):
    return x if _index(x) == index else _Move.apply(x, index)


def _to(x, *arguments, device=None, **keywords):
    if arguments and isinstance(arguments[0], torch.Tensor):
        device, arguments = arguments[0].device, (arguments[0].dtype, *arguments[1:])
    elif arguments and not isinstance(arguments[0], torch.dtype):
        device, *arguments = arguments
    x = _BASE.to(x, *arguments, **keywords)
    return x if device is None else _moved(x, _parse(device))


def _factory(make):
    @functools.wraps(make)
    def factory(*arguments, device=None, **keywords):
        if device is None or str(device) == "meta":
            return make(*arguments, device=device, **keywords)
        with _targeting(_parse(device)):
            x = make(*arguments, **keywords)
        if make.__name__.endswith("as_tensor"):
            return _moved(x, _parse(device))
        _mark(x, _parse(device))
        return x

    return factory


def _device(x):
    return _BASE.device.__get__(x) if _index(x) is None else torch.device("cuda", _index(x))


def _numpy(x, *, force=False):
    if _index(x) is not None and not force:
        raise TypeError(f"can't convert {x.device} device type tensor to numpy")
    return _BASE.numpy(_moved(x, None), force=force)


class _Stream(runtime.Stream):
    def __init__(self, device=None, null=False):
        super().__init__(null)
        self.cuda_stream = self.ptr
        self.device_index = _parse("cuda" if device is None else device)


def _current_stream(device=None):
    default = _Stream(device, null=True)
    return _STREAMS.get(default.device_index, default)


def _raw_stream(device, /):
    return _current_stream(device).cuda_stream


@contextlib.contextmanager
def simulated_cuda():
    """Within this, ``x.cuda()``, ``device="cuda"`` and streams work in a CPU build of PyTorch."""
    tensor = {name: _factory(getattr(torch.Tensor, name)) for name in _METHODS} | {
        "is_cuda": property(lambda x: _index(x) is not None),
        "is_cpu": property(lambda x: x.device.type == "cpu"),
        "device": property(_device),
        "to": _to,
        "cuda": lambda x, device="cuda": _to(x, device),
        "cpu": lambda x: _moved(x, None),
        "numpy": _numpy,
    }
    module = {name: _factory(getattr(torch, name)) for name in _FACTORIES}
    cuda = {
        "Stream": _Stream,
        "current_stream": _current_stream,
        "stream": lambda stream: mock.patch.dict(_STREAMS, {stream.device_index: stream}),
    }
    # The first operator under a mode imports this, and it must see PyTorch as it is.
    __import__("torch._dynamo")
    with (
        mock.patch.multiple(torch.Tensor, **tensor),
        mock.patch.multiple(torch, **module),
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", _raw_stream, create=True),
        _Marking(),
    ):
        yield
