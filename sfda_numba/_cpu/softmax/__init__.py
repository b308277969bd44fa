"""Softmax attention and Gaussian kernels on the CPU.

`launch` picks a method. `dense` sums every pair. `tree` and `prefix` cut the queries into cells,
trim each cell's keys (`trimming`), and sum the rest pair by pair (`leaves`) or through `moments`;
`cores` spares those a cell's stray points. Gaussian kernels first try one `convolution` for all
queries. Every sum over pairs is that of `direct`, and every grid that of `grids` and `splines`.
The rules for all those choices are in `_planning`, which is given these kernels' `costs`.
"""

from .launch import (
    attend,
    attend_unchecked,
    gaussian,
    gaussian_gradients,
    gaussian_unchecked,
    gradients_unchecked,
)
from .merging import merge

__all__ = [
    "attend",
    "attend_unchecked",
    "gaussian",
    "gaussian_gradients",
    "gaussian_unchecked",
    "gradients_unchecked",
    "merge",
]
