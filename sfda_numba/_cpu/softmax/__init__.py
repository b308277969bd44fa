"""Softmax attention and Gaussian kernels on the CPU.

`launch` and `gaussians` pick a method. `dense` sums every pair. `tree` and `prefix` cut the queries
into `cells`, drop keys from each (`trimming`), and sum the rest pair by pair (`leaves`) or through
`moments`; `cores` spares those a cell's stray points. Gaussian kernels first try one `convolution`
for all queries. Pairs are summed by `direct`, and every grid is that of `grids` and `splines`. The
rules for all those choices are in `_planning`, which is given these kernels' `costs`.

Gradients that one backward pass can't deliver are cut up by `backward`, and summed by `sparse`.
"""

from .backward import CompactCell, add_gradients, gradients_by_cells
from .launch import attend, attend_unchecked, gaussian_gradients, gradients_unchecked
from .merging import merge

__all__ = [
    "CompactCell",
    "add_gradients",
    "attend",
    "attend_unchecked",
    "gaussian_gradients",
    "gradients_by_cells",
    "gradients_unchecked",
    "merge",
]
