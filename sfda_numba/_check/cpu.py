"""The checks of the CPU, which reach every variant of every kernel."""

import importlib
import pkgutil

import llvmlite.binding as llvm

from .. import _cpu
from .._core.workers import worker_count
from .._cpu.runtime import jit
from .comparison import Check
from .delta import Delta, Factors, Template
from .layer import Layer
from .softmax import Attention, Gaussian, Index, Merge, Transform

#: Those that take longest to compile come first, and those that share kernels are far apart, so
#: that two processes seldom compile the same one.
CHECKS: list[Check] = [
    Attention("float32", "halfspace", 5003, 4999, 2, scale=300, gradients=True),
    Delta("float32", control="rotation", heads=(1, 2), gradients=True),
    Delta("float64", control="permutation", packed=True, gradients=True),
    Delta("complex64", control="phase", gradients=True),
    Delta("complex128", decay="head", gradients=True),
    Attention("float32", "dense", 75, 203, 22, 19, gradients=True),
    Attention("float64", "dense", 75, 203, 22, 19, eps=1e-8, causal=True, gradients=True),
    # Many short sequences of tiny heads have a kernel of their own.
    Delta("float32", "auto", d=3, dv=2, length=9, batch=1003),
    *(Factors(dtype) for dtype in ("float64", "complex128")),
    *(Template(dtype.name) for dtype in jit.ALL_DTYPES),
    *(Layer(dtype) for dtype in ("float32", "float64")),
    Attention("float32", "prefix", 5003, 4999, 1, scale=30),
    Index("float32", 3, 1e-5),
    Merge("float32", 1e-5),
    Merge("float64", 1e-8),
    # A few queries have a kernel of their own. This many keys are summed in parts and merged.
    Attention("float32", "dense", 3, 50_021, 22, 19),
    # Points this many bandwidths apart have a backward kernel of their own.
    Gaussian("float64", 2003, 1999, 1, 5e-4, eps=1e-8, gradients=True),
    # These take splines of orders 4, 6, 8, 10, 12 and 16, with vectors of any size.
    Attention("float32", "halfspace", 20_011, 19_997, 1, scale=1, eps=1e-2),
    Attention("float32", "halfspace", 20_011, 19_997, 2, scale=3),
    Attention("float64", "halfspace", 20_011, 19_997, 2, scale=1, eps=1e-8),
    Gaussian("float64", 20_011, 19_997, 2, 0.1, eps=1e-7),
    Gaussian("float32", 20_011, 19_997, 2, 0.03, gradients=True),
    Attention("float64", "halfspace", 20_011, 19_997, 2, scale=20, eps=1e-12),
    Index("float64", 2, 1e-8),
    # These take splines of orders 4, 8 and 12, and the last is summed by pairs.
    *(Transform(d, eps) for d, eps in ((3, 1e-2), (2, 1e-6), (1, 1e-11), (5, 1e-8))),
    Delta("float32", length=503, heads=(2, 4), decay="head", team=True),
    Delta("float32", length=1, repeated=True),
    # The recurrent method is in the same kernels as the chunk method.
    *(Delta(dtype.name, "recurrent") for dtype in jit.ALL_DTYPES),
    # Half precision is in the same kernels as single.
    *(Layer(dtype) for dtype in ("bfloat16", "float16")),
]


def kernels() -> set[str]:
    """The name of every variant of the package's kernels."""
    prefix = f"{_cpu.__name__}."
    for module in pkgutil.walk_packages(_cpu.__path__, prefix):
        importlib.import_module(module.name)
    return {name for name in jit.DECLARED if name.startswith(prefix)}


def describe() -> dict[str, str]:
    return {"CPU": f"{llvm.get_host_cpu_name()}, {worker_count(-1)} cores"}
