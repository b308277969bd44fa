"""A simulated GPU: it interprets the PTX of compiled kernels, behind a strict stand-in for CuPy.

`install` puts it in CuPy's place. `gpu` has its settings and counters, and a kernel that misbehaves
raises `KernelError`.
"""

import sys
from types import ModuleType, SimpleNamespace

from .bytecode import KernelError
from .hardware import CACHES, gpu

__all__ = ["KernelError", "gpu", "install"]


def install():
    """Call this before anything imports CuPy or the kernels."""
    import ml_dtypes  # noqa: F401 (it teaches NumPy the name "bfloat16")

    from . import modules, runtime
    from .functions import cupy

    if sys.modules["cupy"] is cupy:
        return
    if "sfda_numba._cuda.jit" in sys.modules:
        raise RuntimeError("the kernels were imported before the simulator was installed")
    cupy.RawModule, cupy.cuda = modules.RawModule, ModuleType("cupy.cuda")
    cupy.cuda.driver = modules.driver
    for name in runtime.__all__:
        setattr(cupy.cuda, name, getattr(runtime, name))
    sys.modules.update({"cupy": cupy, "cupy.cuda": cupy.cuda, "cupy.linalg": cupy.linalg})
    sys.modules["cupyx"] = None  # it needs the real CuPy, and Dask imports it if it can
    _patch_numba()


def _patch_numba():
    from sfda_numba._cuda import jit
    from sfda_numba._gpu import replay

    from . import device_arrays, runtime

    CACHES.extend([jit._card.cache_clear, jit._load.cache_clear, replay.forget_plans])
    # Typing a call to a device function asks the driver for the compute capability.
    device = SimpleNamespace(compute_capability=divmod(jit.AMPERE, 10))
    sys.modules["numba.cuda.dispatcher"].get_current_device = lambda: device
    cuda = sys.modules["numba.cuda"]
    cuda.as_cuda_array, cuda.to_device = device_arrays.as_cuda_array, device_arrays.to_device
    cuda.stream = runtime.Stream
