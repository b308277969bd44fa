"""What the convolution and the norm both check."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .._backends import execution_of
from .._core.arrays import BFLOAT16
from .._core.backend import Execution
from .._core.layer import ACTIVATIONS, LayerKernels
from .._core.problems import Array
from .._core.signatures import Arguments

_FLOATS = "bfloat16", "float16", "float32", "float64"
# NumPy takes some microseconds to name a dtype.
_DTYPES = frozenset([BFLOAT16, *map(np.dtype, "efd")])


def kernels_for(arguments: Arguments) -> tuple[LayerKernels, Execution]:
    how = execution_of(arguments)
    if how.backend.layer is None:
        raise ValueError(
            f"backend is {arguments['backend']!r}, but x is on the host; move the tensors to the "
            "GPU instead"
        )
    return how.backend.layer, how


def check_activation(activation: Any) -> None:
    if activation not in ACTIVATIONS:
        expected = ", ".join(map(repr, ACTIVATIONS))
        raise ValueError(f"activation is {activation!r}; expected one of {expected}")


def check_operand(name: str, x: Any, *sizes: Any) -> None:
    """Raise unless this array or tensor is of floats, and has the sizes that aren't strings."""
    if x is None:
        raise TypeError(f"{name} is None; expected a tensor")
    if x.dtype not in _DTYPES and (dtype := str(x.dtype).removeprefix("torch.")) not in _FLOATS:
        raise TypeError(f"{name} has dtype {dtype}; expected one of {', '.join(_FLOATS)}")
    if len(x.shape) != len(sizes) or any(
        not isinstance(size, str) and size != actual
        for size, actual in zip(sizes, x.shape, strict=True)
    ):
        expected = ", ".join(map(str, sizes)) + "," * (len(sizes) == 1)
        raise ValueError(f"{name} has shape {tuple(x.shape)}; expected ({expected})")


@np.errstate(invalid="ignore")
def check_overflow(output: Array, inputs: Iterable[Array]) -> None:
    if not np.isfinite(output).all() and all(np.isfinite(x).all() for x in inputs):
        raise OverflowError(
            f"the output overflows {output.dtype}, though the inputs are finite; scale them down"
        )
