"""The checks of a GPU, which launch every kernel, for the common dtypes and widths."""

import numpy as np

from ..delta import sfda
from .comparison import Check
from .delta import Delta, Factors
from .softmax import Attention, Gaussian

#: Each process has a CUDA context, which takes some hundreds of megabytes of the card's memory.
MOST_PROCESSES = 8
# Before this compute capability, a card lacks the tensor cores that some kernels need.
_FULLY_SUPPORTED = 80

#: The longest to compile come first.
CHECKS: list[Check] = [
    # A GPU sums fewer points than these pair by pair, with no tree and no grid.
    Attention("float32", "halfspace", 20_011, 19_997, 2, scale=0.5, gradients=True),
    Gaussian("float32", 50_021, 49_999, 2, 0.3, gradients=True),
    Delta("float32", d=64, dv=64, control="phase", gradients=True),
    Delta("bfloat16", d=128, dv=128, gradients=True),
    Delta("bfloat16", d=64, dv=64, decay="head", heads=(1, 2), packed=True, gradients=True),
    Delta("float32", d=64, dv=64, gradients=True),
    Delta("float16", d=64, dv=64, gradients=True),
    # With one head, a sequence this long is cut into pieces.
    Delta("bfloat16", d=64, dv=64, length=601, batch=1, heads=(1, 1), control="phase"),
    Delta("bfloat16", d=128, dv=128, decay="head", packed=True),
    Delta("float16", d=128, dv=128, decay="head"),
    Delta("float32", d=128, dv=128, decay="head"),
    Delta("float64"),
    Delta("bfloat16", "recurrent", d=128, dv=128, length=1, decay="head", repeated=True),
    Delta("bfloat16", "recurrent", d=64, dv=64, length=9, packed=True),
    Delta("float16", "recurrent", d=128, dv=128, length=3),
    Delta("float32", "recurrent", d=128, dv=128, length=3, repeated=True),
    Delta("float32", "recurrent", d=64, dv=64, length=3, decay="head"),
    Delta("complex128", "recurrent", length=9, control="phase"),
    Factors("float32"),
    Attention("bfloat16", "dense", 75, 203, 128, 128),
    Attention("float16", "dense", 75, 203, 64, 64, causal=True),
    Attention("float32", "dense", 75, 203, 64, 64, gradients=True),
    Attention("float64", "dense", 3, 5003, 2, eps=1e-8),
    Attention("float32", "prefix", 1009, 997, 1, scale=10),
]


def require() -> None:
    """Raise the library's own error if the extra or the GPU is missing. Nothing is compiled."""
    empty = np.empty((0, 0), np.float32)
    sfda(empty, empty, empty, None, 0, scale=1, backend="cuda", check_values=False)


def is_fully_supported() -> bool:
    """Whether the current card should run every kernel."""
    import cupy

    return int(cupy.cuda.Device().compute_capability) >= _FULLY_SUPPORTED


def describe() -> dict[str, str]:
    """The versions of what the backend needs, and the current card."""
    import cupy
    import numba_cuda

    card, runtime = cupy.cuda.Device(), cupy.cuda.runtime
    name, driver = runtime.getDeviceProperties(card.id)["name"].decode(), runtime.driverGetVersion()
    return {
        "numba-cuda": numba_cuda.__version__,
        "CuPy": cupy.__version__,
        "Driver": f"for CUDA {driver // 1000}.{driver % 1000 // 10}",
        "GPU": f"{name}, compute capability {int(card.compute_capability) / 10}",
    }
