"""CuPy's functions and methods, computed by NumPy. The real CuPy says which calls are allowed."""

import contextlib
import functools
import inspect
import operator
import re
import types
import warnings

import cupy as real
import numpy as np

from . import runtime
from .hardware import GARBAGE, current, gpu
from .ndarray import adopt, borrow, flushed, ndarray, on_host

#: These wait, to learn the size of their result or to check their input.
_WAITING = {"nonzero", "flatnonzero", "argwhere", "compress", "extract", "place", "trim_zeros"}
_WAITING |= {"unique", "unique_all", "unique_counts", "unique_inverse", "unique_values"}
_WAITING |= {"bincount", "histogram", "setdiff1d", "setxor1d", "intersect1d", "union1d"}
#: These call Thrust, which allocates scratch space of its own.
_SORTING = {"sort", "argsort", "lexsort"}
#: Parameters that are needed on the host. An array there makes the call wait, or fail.
_FETCHED = {"start", "stop", "step", "num", "repeats", "indices_or_sections"}
_SIZES = {"shape", "newshape", "axis", "reps", "N", "k", "pad_width"}
#: Parameters for which NumPy would convert a list, and CuPy doesn't.
_ARRAYS = {"a", "b", "x", "y", "x1", "x2", "v", "ary", "array", "condition"}
#: Other new arrays are in C order.
_KEEPING_ORDER = {"astype", "copy", "asfortranarray", "zeros", "ones", "full"}
_KEEPING_ORDER |= {"zeros_like", "ones_like", "full_like"}
#: NumPy's give Python's scalars.
_COUNTING = {"allclose", "array_equal", "array_equiv", "count_nonzero"}
#: These look only at the type or the shape, and so take any array.
_DESCRIBING = {"shape", "ndim", "size", "result_type", "can_cast", "iscomplexobj", "isrealobj"}
_DESCRIBING |= {"isscalar", "common_type", "may_share_memory", "shares_memory"}


def _signature(function):
    """Cython's functions have theirs in the first line of the docstring, with C types."""
    with contextlib.suppress(ValueError):
        return inspect.signature(function)
    if found := re.match(r"[\w.]+\((.*)\)", function.__doc__ or ""):
        parameters = re.sub(r"\w+ (?=\w)", "", found[1])
        if getattr(function, "__self__", None) is not None:
            parameters = parameters.removeprefix("self, ")
        return inspect.signature(eval(f"lambda {parameters}: None"))
    return inspect.signature(lambda *arguments, **keywords: None)


def _unwrap(name, operands, x):
    if type(x) in (list, tuple):
        return type(x)(_unwrap(name, operands, y) for y in x)
    if isinstance(x, ndarray):
        operands.append(x)
        return x._host if name in _DESCRIBING else on_host(x)
    if (isinstance(x, np.ndarray) or hasattr(x, "is_cuda")) and name not in _DESCRIBING:
        raise TypeError(f"Unsupported type {type(x)} in {name}")
    return x


def _wrap(name, operands, x):
    if isinstance(x, list | tuple):
        return getattr(x, "_make", type(x))(_wrap(name, operands, y) for y in x)
    if isinstance(x, np.ndarray | np.generic) or name in _COUNTING:
        return adopt(x, operands, name in _KEEPING_ORDER)
    return x


def _allocate_for_thrust(size):
    """An error can't pass through C++. CuPy prints one that isn't a `MemoryError`."""
    try:
        runtime.alloc(size)
    except Exception as error:
        if not isinstance(error, MemoryError):
            warnings.warn(f"Exception ignored in cupy_malloc: {error!r}", stacklevel=1)
        raise MemoryError("std::bad_alloc") from None


def _run(name, compute, arguments, keywords):
    operands = []
    arguments = _unwrap(name, operands, arguments)
    keywords = {key: _unwrap(name, operands, x) for key, x in keywords.items()}
    if name in _SORTING:
        _allocate_for_thrust(operands[0].nbytes)
    with np.errstate(all="ignore"):
        if name == "astype":
            arguments = (
                flushed(arguments[0], (*arguments, keywords.get("dtype"))[1]),
                *arguments[1:],
            )
        result = compute(*arguments, **keywords)
    return result if name in _DESCRIBING else _wrap(name, operands, result)


def _function(name, model, compute):
    signature = _signature(model)

    def function(*arguments, **keywords):
        try:
            given = signature.bind(*arguments, **keywords).arguments
        except TypeError as error:
            raise TypeError(f"CuPy's {name}{signature}: {error}") from None
        for parameter, x in given.items():
            if parameter in _ARRAYS and isinstance(x, list | tuple) and name not in _DESCRIBING:
                raise TypeError(f"Unsupported type {type(x)} in {name}")
            if any(isinstance(y, ndarray) for y in (x if isinstance(x, tuple) else [x])):
                if parameter in _SIZES:
                    raise TypeError("'ndarray' object cannot be interpreted as an integer")
                if parameter in _FETCHED:
                    gpu.wait(name, 8)
        if name in _WAITING or (name == "where" and len(given) == 1):
            gpu.wait(name, 8)
        return _run(name, compute, arguments, keywords)

    function.__name__ = name
    return function


class ufunc:
    def __init__(self, model, compute):
        self._model, self._compute, self.__name__ = model, compute, compute.__name__

    def __call__(self, *arguments, **keywords):
        if unknown := keywords.keys() - {"out", "dtype", "casting"}:
            raise TypeError(f"Wrong arguments {unknown}")
        for x in arguments:
            if not (x is None or isinstance(x, ndarray | int | float | complex | np.generic)):
                raise TypeError(f"Unsupported type {type(x)} in {self.__name__}")
        return _run(self.__name__, self._compute, arguments, keywords)

    def __getattr__(self, name):
        model = getattr(self._model, name)
        if name not in ("reduce", "accumulate", "reduceat", "at", "outer"):
            return model
        if name != "outer":
            # The real one raises NotImplementedError before it looks at its operands.
            with contextlib.suppress(AttributeError, TypeError):
                model(*[None] * (1 + name.endswith("at")))
        return _function(name, model, getattr(self._compute, name))


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    return array(a, dtype, copy, order or "K")


def array(obj, dtype=None, copy=True, order="K", subok=False, ndmin=0, *, blocking=False):
    if not isinstance(obj, ndarray) and (found := getattr(obj, "__cuda_array_interface__", None)):
        obj = borrow(found["data"][0], found["shape"], found["typestr"], found.get("strides"), obj)
    operands = [obj] if isinstance(obj, ndarray) else []
    if operands:
        source, copy = obj._host, copy or obj.device.id != current.device
    elif isinstance(obj, list | tuple) and obj and all(isinstance(x, ndarray) for x in obj):
        source = list(map(on_host, obj))
    else:
        source = np.asarray(obj, dtype)
        source = source.astype(source.dtype.newbyteorder("="), copy=False)
        gpu.bytes_to_device += source.nbytes
    with np.errstate(all="ignore"):
        result = np.array(source, dtype, copy=copy or None, order=order, ndmin=ndmin)
    return adopt(result, operands, True)


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def empty_like(prototype, dtype=None, order="K", subok=None, shape=None):
    source = prototype._host if isinstance(prototype, ndarray) else prototype
    result = adopt(np.empty_like(source, dtype, order, shape=shape), (), True)
    result._host.ravel("K").view(np.uint8)[:] = GARBAGE
    return result


class Namespace(types.ModuleType):
    """Has what both a module of CuPy and its counterpart in NumPy have."""

    def __init__(self, model, source):
        super().__init__(model.__name__)
        self._model, self._source, self.__spec__ = model, source, model.__spec__

    def __getattr__(self, name):
        model, compute = getattr(self._model, name), getattr(self._source, name, None)
        if name == "__version__" or model is compute:
            found = model
        elif name.startswith("_") or name in ("random", "testing") or compute is None:
            raise AttributeError(f"the simulator has no {self.__name__}.{name}, though CuPy does")
        elif isinstance(model, types.ModuleType):
            found = Namespace(model, compute)
        elif isinstance(model, real.ufunc):
            found = ufunc(model, compute)
        else:
            found = _function(name, model, compute)
        setattr(self, name, found)
        return found


cupy = Namespace(real, np)
for _x in array, asarray, empty, empty_like, ndarray, ufunc:
    setattr(cupy, _x.__name__, _x)


def _array_function(self, function, kinds, arguments, keywords):
    path = *function.__module__.split(".")[1:], function.__name__
    try:
        found = functools.reduce(getattr, path, cupy)
    except AttributeError:
        return NotImplemented
    if found is function or not all(issubclass(x, ndarray | np.ndarray) for x in kinds):
        return NotImplemented
    return found(*arguments, **keywords)


def _array_ufunc(self, function, method, *arguments, **keywords):
    if not hasattr(cupy, function.__name__):
        return NotImplemented
    if "out" in keywords:
        (keywords["out"],) = keywords["out"]
    # NumPy's scalars turn themselves into arrays to make a comparison.
    if function.__name__ in _COMPARISONS.values():
        arguments = [x[()] if type(x) is np.ndarray and not x.ndim else x for x in arguments]
    return getattr(getattr(cupy, function.__name__), method)(*arguments, **keywords)


def _add_operators(symbol, name):
    def apply(*operands, **keywords):
        return getattr(cupy, name)(*operands, **keywords)

    setattr(ndarray, f"__{symbol}__", apply)
    if symbol in _BINARY:
        setattr(ndarray, f"__r{symbol}__", lambda x, y: apply(y, x))
        setattr(ndarray, f"__i{symbol}__", lambda x, y: apply(x, y, out=x))


def _method(name):
    def compute(x, *arguments, **keywords):
        return getattr(x, name)(*arguments, **keywords)

    return _function(name, getattr(real.ndarray, name), compute)


def _part(name):
    part = operator.attrgetter(name)
    return property(lambda x: adopt(part(x._host), [x]), lambda x, y: part(x).__setitem__(..., y))


_COMPARISONS = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_COMPARISONS |= {"eq": "equal", "ne": "not_equal"}
_UNARY = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}
_BINARY = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "true_divide"}
_BINARY |= {"floordiv": "floor_divide", "mod": "remainder", "divmod": "divmod", "pow": "power"}
_BINARY |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "matmul": "matmul"}
_BINARY |= {"lshift": "left_shift", "rshift": "right_shift"}

for _x in (_COMPARISONS | _UNARY | _BINARY).items():
    _add_operators(*_x)
ndarray.__array_function__, ndarray.__array_ufunc__ = _array_function, _array_ufunc
ndarray.real, ndarray.imag = _part("real"), _part("imag")
for _x in set(dir(real.ndarray)) & set(dir(np.ndarray)) - set(dir(ndarray)):
    if not _x.startswith("_") and callable(getattr(real.ndarray, _x)):
        setattr(ndarray, _x, _method(_x))
