"""The check before an adapter rounds an output to a narrower dtype."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .problems import Array


@functools.cache
def _limit(dtype: Any, finfo: Callable[[Any], Any]) -> float:
    """The least size that rounds to infinity: half an ulp above the largest finite number."""
    largest, eps = float(finfo(dtype).max), float(finfo(dtype).eps)
    return largest * (2 - eps / 2) / (2 - eps)


def check_fits(output: Array, dtype: Any, finfo: Callable[[Any], Any]) -> None:
    """Raise if a finite entry of a real output would round to infinity in a framework's dtype."""
    limit = _limit(dtype, finfo)
    # On a short output, `argmax` takes a tenth of the time of `max`.
    if (
        not output.size
        or -limit < output.item(output.argmin()) <= output.item(output.argmax()) < limit
    ):
        return
    sizes = abs(output)
    if (size := sizes.max(initial=0, where=sizes < np.inf)) >= limit:
        raise OverflowError(
            f"the output has an entry of size {size:g}, which overflows {finfo(dtype).dtype}; "
            "pass the inputs in a wider dtype"
        )
