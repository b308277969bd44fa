"""Arguments that may be Dask arrays, and how they are cut into blocks that line up."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, cast

import dask.array as da
import numpy as np
from dask.base import is_dask_collection

from .._core.arguments import as_array, convert
from .._core.problems import Array
from .._core.signatures import Arguments

#: A Dask array, or a NumPy one, which stays whole until its blocks are known.
Operand: TypeAlias = Any
#: Where the blocks of an axis start, and then its size. Only an empty axis has an empty block.
Cuts: TypeAlias = list[int]


def operands(arguments: Arguments, names: Iterable[str]) -> dict[str, Operand]:
    """Those of these arrays that are given."""
    return {name: _operand(name, arguments[name]) for name in names if arguments[name] is not None}


def _operand(name: str, x: Any) -> Operand:
    if not is_dask_collection(x):
        return as_array(name, x)
    if not isinstance(x, da.Array):
        raise TypeError(f"{name} is a {type(x).__name__}; expected a Dask or NumPy array")
    if np.isnan(x.shape).any():
        raise ValueError(
            f"{name} has chunks of unknown size; call `{name}.compute_chunk_sizes()` first"
        )
    if not isinstance(x._meta, np.ndarray | np.generic) or x.dtype.hasobject:
        raise TypeError(
            f"{name} has chunks of type {type(x._meta).__name__} and dtype {x.dtype}; expected "
            "NumPy arrays of numbers"
        )
    if isinstance(x._meta, np.ma.MaskedArray):
        x = x.map_blocks(functools.partial(convert, name), meta=np.asarray(x._meta))
    return x.astype(as_array(name, np.zeros(1, x.dtype)).dtype)


def placeholders(arrays: dict[str, Operand]) -> dict[str, Array]:
    """Arrays of the same shapes and dtypes that take no memory, for the library's checks."""
    return {name: np.broadcast_to(np.zeros((), x.dtype), x.shape) for name, x in arrays.items()}


def cuts_of(x: Operand, axis: int) -> list[int]:
    """Where an array's own chunks end. A NumPy array or a broadcast axis imposes none."""
    is_cut = isinstance(x, da.Array) and -x.ndim <= axis < x.ndim and x.shape[axis] > 1
    return list(itertools.accumulate(x.chunks[axis])) if is_cut else []


def common_cuts(size: int, *cuts: Iterable[int]) -> Cuts:
    """Every one of these cuts, so that lining arrays up splits blocks and never joins them."""
    return [0, *sorted(set().union(*cuts) - {0, size}), size]


def sizes(cuts: Cuts) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in itertools.pairwise(cuts))


def with_whole_rows(x: Operand, axis: int) -> Operand:
    """Join the chunks of the last axis, and cut this one if blocks would outgrow Dask's limit."""
    if not (isinstance(x, da.Array) and x.size and x.numblocks[-1] > 1):
        return x
    wanted: list[Any] = [*x.chunksize[:-1], -1]
    wanted[axis] = "auto"
    fitting = da.core.normalize_chunks(tuple(wanted), x.shape, dtype=x.dtype)[axis]
    cuts = common_cuts(x.shape[axis], cuts_of(x, axis), itertools.accumulate(fitting))
    return x.rechunk({axis: sizes(cuts), -1: -1})


def cut(x: Operand, cuts: Sequence[Cuts]) -> da.Array:
    """A Dask array with these cuts on its first axes. Others, and any that broadcast, are whole."""
    chunks: list[tuple[int, ...]] = [(size,) for size in x.shape]
    for axis, along in enumerate(cuts[: x.ndim]):
        if along[-1] == x.shape[axis]:
            chunks[axis] = sizes(along)
    if not x.size:  # Dask doesn't always rechunk an empty array
        x = np.empty(x.shape, x.dtype)
    into_blocks = da.rechunk if isinstance(x, da.Array) else da.from_array
    return cast(da.Array, into_blocks(x, tuple(chunks)))
