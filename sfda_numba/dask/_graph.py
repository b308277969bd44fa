"""Task graphs over blocks, and what their tasks share."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from .._backends import execution_of
from .._core.signatures import Arguments
from ._chunks import Cuts, sizes

Index: TypeAlias = tuple[int, ...]
Key: TypeAlias = tuple[Any, ...]


class Graph:
    """The tasks of one call. Their names depend on its arguments and on nothing else."""

    def __init__(self, label: str, arrays: Mapping[str, da.Array], *details: Any) -> None:
        self._label, self._token = label, tokenize(arrays, *details)
        self._arrays: list[Any] = list(arrays.values())
        self._tasks: dict[Any, Any] = {}

    def _name(self, step: str) -> str:
        return f"{self._label}-{step}-{self._token}"

    def add(
        self,
        step: str,
        index: Index,
        function: Callable[..., Any],
        inputs: Mapping[str, Key | list[Key]],
        **constants: Any,
    ) -> Key:
        """Add a call, by keyword, on the results of other tasks and on some constants."""
        key = self._name(step), *index
        call = functools.partial(_call, function, tuple(inputs), constants)
        self._tasks[key] = call, *inputs.values()
        return key

    def array(
        self,
        step: str,
        tasks: Mapping[Index, Key],
        item: int,
        cuts: Iterable[Cuts],
        dtype: np.dtype[Any],
    ) -> da.Array:
        """The array whose blocks are one item of each of these tasks' results."""
        shared, name, chunks = self._name("tasks"), self._name(step), tuple(map(sizes, cuts))
        below = HighLevelGraph.from_collections(shared, self._tasks, self._arrays)
        whole = (0,) * len(chunks)
        blocks = {
            (name, *index, *whole[len(index) :]): (operator.itemgetter(item), key)
            for index, key in tasks.items()
        }
        layers: dict[str, Any] = {**below.layers, name: blocks}
        graph = HighLevelGraph(layers, {**below.dependencies, name: {shared}})
        return da.Array(graph, name, chunks, meta=np.empty(whole, dtype))


def _call(
    function: Callable[..., Any], names: Sequence[str], constants: Arguments, *inputs: Any
) -> Any:
    return function(**dict(zip(names, inputs, strict=True)), **constants)


def block(x: da.Array, index: Index) -> Key:
    """The block at this index of the first axes. An axis with one block broadcasts."""
    padded = zip((*index, *[0] * x.ndim), x.numblocks, strict=False)
    return x.name, *(i if count > 1 else 0 for i, count in padded)


def task_options(arguments: Arguments) -> Arguments:
    """The options that every function has, checked, to pass on to each call on a block."""
    if execution_of(arguments).progress:
        raise ValueError(
            "progress is True, but the results are lazy; expected False. Compute them under "
            "dask.diagnostics.ProgressBar or distributed.progress"
        )
    return {name: arguments[name] for name in ("backend", "workers", "check_values")}


@contextlib.contextmanager
def located(origin: str) -> Iterator[None]:
    """Say which block an error is in, since its message counts from that block's start."""
    try:
        yield
    except (ValueError, OverflowError) as error:
        error.add_note(f"This is in the block that starts at {origin}; indices count from there.")
        raise
