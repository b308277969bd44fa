"""How far apart two results are."""

import numpy as np


def arrays_in(result):
    """All the floating-point arrays in a result."""
    if hasattr(result, "__dataclass_fields__"):
        result = vars(result)
    if isinstance(result, dict | list | tuple):
        parts = result.values() if isinstance(result, dict) else result
        return [x for part in parts for x in arrays_in(part)]
    return [np.asarray(result)] if np.asarray(result).dtype.kind in "fc" else []


def error(got, want):
    """As a share of the largest entry."""
    return float(abs(got - want).max() / abs(want).max())
