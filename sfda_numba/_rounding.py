"""The check before an adapter rounds an output to a narrower dtype."""

from typing import Any

import numpy as np

from ._problems import Array


def check_fits(output: Array, finfo: Any) -> None:
    """Raise if a finite entry of a real output would round to infinity in this dtype."""
    largest, eps = float(finfo.max), float(finfo.eps)
    limit = largest * (2 - eps / 2) / (2 - eps)  # half a unit in the last place above it
    low, high = (
        np.minimum.reduce(output, None, initial=0),
        np.maximum.reduce(output, None, initial=0),
    )
    if -limit < low and high < limit:
        return
    sizes = abs(output)
    if (size := sizes.max(initial=0, where=sizes < np.inf)) >= limit:
        raise OverflowError(
            f"the output has an entry of size {size:g}, which overflows {finfo.dtype}, whose "
            f"largest is {largest:g}; pass the inputs in a wider dtype"
        )
