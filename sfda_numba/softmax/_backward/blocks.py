"""Arithmetic on the rows of long, narrow arrays, which would otherwise take as long as a sum."""

from collections.abc import Callable, Sequence

import numpy as np

from ..._core.arrays import is_on_gpu
from ..._core.problems import Array
from ..._cpu.runtime.fork_join import ForkJoinPool, pieces

# A block's arrays have about this many entries in all, so that its temporaries stay in the cache.
_ENTRIES = 2**16
# Below this many blocks, whole arrays are as quick.
_FEWEST_BLOCKS = 4


def by_rows(
    function: Callable[..., Sequence[Array]], arrays: Sequence[Array], workers: int
) -> Sequence[Array]:
    """``function(*arrays)``, for one that treats each row apart. All arrays are (batch, n, ...).

    On the host it is called on blocks of rows, in parallel. They have no batch axis, and are stored
    by columns, so that NumPy's inner loops are long.
    """
    shape, entries = arrays[0].shape[:2], sum(x.size for x in arrays)
    if is_on_gpu(arrays[0]) or entries < _FEWEST_BLOCKS * _ENTRIES:
        return function(*arrays)
    count = shape[0] * shape[1]
    arrays = [x.reshape(count, *x.shape[2:]) for x in arrays]
    results = [np.empty((count, *x.shape[1:])) for x in function(*(x[:0] for x in arrays))]

    @np.errstate(all="ignore")
    def fill(rows: slice) -> None:
        found = function(*(np.asfortranarray(x[rows]) for x in arrays))
        for result, part in zip(results, found, strict=True):
            result[rows] = part

    ForkJoinPool(workers).map(fill, pieces(count, max(_ENTRIES * count // entries, 1)))
    return [x.reshape(*shape, *x.shape[1:]) for x in results]
