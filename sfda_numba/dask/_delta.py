"""Delta attention over blocks: summarise each, scan the summaries, then run all blocks at once."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from numpy.typing import ArrayLike

from .. import delta
from .._core.arguments import INTEGER, as_array, check_flags
from .._core.problems import Array, DeltaProblem
from .._core.signatures import Arguments, bind
from ..delta._shapes import ARRAYS, Layout, make_problem
from ..delta._values import with_safe_bounds
from ._chunks import (
    Cuts,
    Operand,
    common_cuts,
    cut,
    cuts_of,
    operands,
    placeholders,
    sizes,
    with_whole_rows,
)
from ._delta_tasks import carry, run_block, summarise
from ._graph import Graph, Index, Key, block, task_options

_BY_KEY_HEAD = "q", "k"


def sfda(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_decay: ArrayLike | None,
    beta: ArrayLike,
    *,
    workers: int = 1,
    **keywords: Any,
) -> tuple[da.Array, da.Array]:
    """`sfda_numba.sfda` on arrays that are chunked along batch, time or heads.

    Parameters
    ----------
    q, k, v, log_decay, beta
        As in `sfda_numba.sfda`. Any array may be Dask's, with any chunks of known size.
    workers : int, optional
        The most threads for each task. The default is 1, as Dask runs a task on every core.
    **keywords
        Those of `sfda_numba.sfda`, but `overwrite_state` and `progress` must be False.
        `cu_seqlens` shapes the graph, so it is read and checked at once.

    Returns
    -------
    output : dask.array.Array, shape (B, T, HV, dv)
        It is cut wherever an argument is, on all but its last axis.
    state : dask.array.Array, shape (N, HV, d, dv)
        The two share their tasks, so compute them together.

    Notes
    -----
    Summaries, and the states between blocks, are in double precision, so cutting time finely
    costs no accuracy. It does cost a second pass, which cutting batch or heads doesn't.

    Examples
    --------
    >>> import dask.array as da
    >>> from sfda_numba.dask import sfda
    >>> ones = da.ones((4, 1), chunks=2)
    >>> output, state = sfda(ones, ones, 16 * ones, None, beta=0.5)
    >>> output.chunks
    ((2, 2), (1,))
    >>> output.compute().ravel()
    array([ 8., 12., 14., 15.])
    """
    arguments = bind(delta.sfda, (q, k, v, log_decay, beta), keywords | {"workers": workers})
    options, arrays = task_options(arguments), operands(arguments, ARRAYS)
    problem, layout = _checked(arguments | placeholders(arrays))
    options["normalize"] = problem.normalize

    if (initial := arrays.pop("initial_state", None)) is not None:
        initial = layout.full_state(initial, problem.state_shape)
    arrays = {name: layout.full(x) if x.ndim else x for name, x in arrays.items()}
    arrays = {name: with_whole_rows(x, 1) if x.ndim == 4 else x for name, x in arrays.items()}
    grid = _Grid.of(arrays, initial, problem, layout)
    blocked = {
        name: cut(x, [grid.batch, grid.time, grid.keys if name in _BY_KEY_HEAD else grid.heads])
        for name, x in arrays.items()
    }
    rows = [grid.sequences(span.begun for span in grid.spans), grid.heads]
    if initial is None:
        chunks = *map(sizes, rows), -1, -1
        initial = da.zeros(problem.state_shape, dtype=problem.dtype, chunks=chunks)
    results = _scan(blocked, cut(initial, rows), grid, problem, arguments["method"], options)
    return layout.as_given(*results)  # type: ignore[arg-type, return-value]


def _checked(arguments: Arguments) -> tuple[DeltaProblem, Layout]:
    """The problem of a call whose arrays are placeholders."""
    check_flags(overwrite_state=arguments["overwrite_state"])
    if arguments["overwrite_state"]:
        raise ValueError("overwrite_state is True, but a task may run twice; expected False")
    nothing = np.empty((0, 0))
    delta.sfda(nothing, nothing, nothing, None, 0, method=arguments["method"])  # only to check it
    names = *ARRAYS, "scale", "normalize", "cu_seqlens"
    if arguments["cu_seqlens"] is not None:  # they cut the graph, so they must be on the host
        arguments |= {"cu_seqlens": as_array("cu_seqlens", arguments["cu_seqlens"], INTEGER)}
    problem, layout = make_problem(**{name: arguments[name] for name in names}, xp=da)
    return with_safe_bounds(problem, True) if layout.is_packed else problem, layout


class _Span(NamedTuple):
    """The tokens between two cuts of time, and the sequences that lie there."""

    #: Their bounds, counted from the start of the span and clipped to it.
    bounds: Array
    #: How many sequences have begun by its end, and how many have ended by then.
    begun: int
    ended: int


def _spans(bounds: Array, time: Cuts) -> Iterator[_Span]:
    ended = 0
    for start, stop in itertools.pairwise(time):
        first, ended = ended, int(np.searchsorted(bounds[1:], stop, side="right"))
        begun = ended + int(bounds[ended] < stop)
        yield _Span(bounds[first : begun + 1].clip(start, stop) - start, begun, ended)


class _Grid(NamedTuple):
    """A call's blocks. Without packing, a block of the batch counts as one sequence."""

    batch: Cuts
    time: Cuts
    heads: Cuts
    #: Of the key heads. A block of value heads has whole groups, or lies within one.
    keys: Cuts
    spans: list[_Span]
    is_packed: bool

    @classmethod
    def of(
        cls, arrays: dict[str, Operand], initial: Operand, problem: DeltaProblem, layout: Layout
    ) -> _Grid:
        entries = [] if layout.is_packed else cuts_of(initial, 0)
        batch = common_cuts(layout.batch, entries, *(cuts_of(x, 0) for x in arrays.values()))
        time = common_cuts(layout.length, *(cuts_of(x, 1) for x in arrays.values()))

        key_heads = problem.k.shape[2]
        group = layout.heads // max(key_heads, 1)
        wanted = cuts_of(initial, 1)
        for name, x in arrays.items():
            wanted += [h * group if name in _BY_KEY_HEAD else h for h in cuts_of(x, 2)]
        around = [n for h in wanted if h for n in (h // group, -(-h // group))]
        heads = common_cuts(layout.heads, wanted, (n * group for n in around))

        bounds = problem.bounds if layout.is_packed else np.array([0, layout.length])
        spans = list(_spans(bounds, time))
        return cls(batch, time, heads, common_cuts(key_heads, around), spans, layout.is_packed)

    def sequences(self, counts: Iterator[int]) -> Cuts:
        """The cuts of a state's first axis, from a running count of sequences for each span."""
        return common_cuts(self.spans[-1].ended, counts) if self.is_packed else self.batch

    def origin(self, index: Index, skipped: int = 0) -> str:
        b, t, h = index
        return f"batch {self.batch[b]}, token {self.time[t] + skipped}, head {self.heads[h]}"


def _scan(
    arrays: dict[str, da.Array],
    initial: da.Array,
    grid: _Grid,
    problem: DeltaProblem,
    method: str,
    options: Arguments,
) -> tuple[da.Array, da.Array]:
    """The output and the final state. Only the chain of "carry" tasks is serial."""
    own = {"scale": problem.scale, "method": method}
    packing = problem.bounds if grid.is_packed else None
    graph = Graph("sfda", arrays | {"initial": initial}, packing, own, options)
    group = grid.heads[-1] // max(grid.keys[-1], 1)
    outputs: dict[Index, Key] = {}
    states: dict[Index, Key] = {}

    for b, h in np.ndindex(len(grid.batch) - 1, len(grid.heads) - 1):
        key_head = bisect.bisect(grid.keys[:-1], grid.heads[h] // max(group, 1)) - 1
        initial_blocks, final_blocks = itertools.count(b), itertools.count(b)
        carried: list[Key] = []
        for t, span in enumerate(grid.spans):
            index = b, t, h
            inputs = {
                name: block(x, (b, t, key_head) if name in _BY_KEY_HEAD else index)
                for name, x in arrays.items()
            }
            is_open, count = span.begun > span.ended, len(span.bounds) - 1
            starts = carried
            if not carried or count > 1:  # a sequence begins here
                starts = [*carried, block(initial, (next(initial_blocks), h))]
            bounds = span.bounds if grid.is_packed else None
            outputs[index] = graph.add(
                "run", index, run_block, {**inputs, "starts": starts},
                origin=grid.origin(index), is_open=is_open, cu_seqlens=bounds, **own, **options,
            )  # fmt: skip
            if not is_open or count > 1:  # one ends here
                states[next(final_blocks), h] = outputs[index]

            carried = []
            if is_open:
                del inputs["q"]
                first = int(span.bounds[-2])
                origin = grid.origin(index, first)
                summary = graph.add(
                    "summary", index, summarise, inputs, origin=origin, first=first, **options
                )
                links = {"summary": summary, "start": starts[-1]}
                checks = options["check_values"]
                carried = [graph.add("carry", index, carry, links, origin=origin, checks=checks)]

    d, dv = ([0, size] for size in problem.state_shape[2:])
    rows = grid.sequences(span.ended for span in grid.spans)
    return (
        graph.array("output", outputs, 0, [grid.batch, grid.time, grid.heads, dv], problem.dtype),
        graph.array("state", states, 1, [rows, grid.heads, d, dv], problem.dtype),
    )
