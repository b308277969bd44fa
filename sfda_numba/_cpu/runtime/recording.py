"""A call that is one launch of a kernel, recorded so that it can run on other arrays.

The launch is posted to private mailboxes, one for each thread, which then hold its entry point and
its arguments. Running it again takes only new addresses in the words that point to the caller's
arrays, so the cost doesn't grow with the number of arguments.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..._core.problems import Array
from ..simd import View
from . import mailbox, openmp, threads
from .jit import kernel
from .scratch import WorkspaceSpec, reused
from .threads import Load, WorkerContext, hand_over

# The offset of `data` in NumPy's `PyArrayObject`.
_DATA = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address
_NO_WORKSPACE = (int,)


class Launch(NamedTuple):
    """The arguments of `threads.run`."""

    kernel: Callable[..., None]
    arguments: tuple[Any, ...]
    spec: WorkspaceSpec
    load: Load
    workers: int

    def arrays(self) -> list[Array]:
        return [*_leaves(self.arguments)]


def address_of(x: Array) -> int:
    """``x.ctypes.data``, in a tenth of the time."""
    return _pointer_at(id(x) + _DATA).value


def _leaves(value: Any) -> Iterator[Array]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, tuple):
        for field in value:
            yield from _leaves(field)


class Recording:
    """A launch in which the arrays that start at `bases` can be replaced by others like them.

    It keeps the launch's other arrays alive. Only the thread that made it may run it.
    """

    def __init__(self, launch: Launch, bases: Sequence[int]) -> None:
        self._load, self._workers = launch.load, launch.workers
        count = launch.load.threads(launch.workers)
        caches = [None, *openmp.workspace_caches(count)[1:count]]  # all the calling thread's own
        self._workspaces = [reused(launch.spec, cache) for cache in caches]
        #: For each of the launch's arrays, itself, or the position of its base.
        self.sources: list[Array | int] = [
            bases.index(start) if (start := address_of(x)) in bases else x for x in launch.arrays()
        ]

        calls, counters = np.zeros((count, mailbox.WORDS), np.int64), threads.new_counters(count)
        for thread, workspace in enumerate(self._workspaces):
            context = WorkerContext(counters, thread, calls[thread])
            launch.kernel(*launch.arguments, workspace, context)
        mailbox.mark_taken(calls)
        # Every thread's call has the same layout, and no size or option is as large as an address.
        known = [*bases, address_of(counters)]
        words = [(at, known.index(x)) for at, x in enumerate(calls[0].tolist()) if x in known]
        addresses = np.zeros(len(bases), np.int64)
        self._alone = WorkerContext(counters, 0, threads.NO_MAILBOX) if count == 1 else None
        self._arguments = calls, np.array(words), addresses
        self._write = functools.partial(
            struct.Struct(f"{len(bases)}q").pack_into, addresses.data, 0
        )

    def run(self, bases: Sequence[int], owners: object) -> bool:
        """What `threads.run` would return. `owners` keeps the memory at `bases` alive."""
        self._write(*bases)
        if context := self._alone:  # `threads.run` would add a third to the shortest calls
            context.counters.fill(0)
            _run_recorded(*self._arguments, 0, context)
            return context.succeeded()
        arguments = (self, owners), *self._arguments
        return threads.run(_run_holding, arguments, _NO_WORKSPACE, self._load, self._workers, False)


def _run_holding(_: object, *arguments: Any) -> None:
    """A worker holds the arguments of its call, in case Ctrl-C ends the wait for it."""
    _run_recorded(*arguments)


@intrinsic
def _start_of(_: Any, view: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.ptrtoint(builder.extract_value(values[0], 0), ir.IntType(64))

    return types.int64(view), emit


@kernel()
def _run_recorded(calls: View, words: View, bases: View, _: int, context: WorkerContext) -> None:
    """`words` has the position of each pointer, and its base. One past the last is the counters."""
    if hand_over(context.mailbox):
        return
    own = calls[context.thread]
    for i in range(words.shape[0]):
        base = words[i, 1]
        own[words[i, 0]] = bases[base] if base < bases.shape[0] else _start_of(context.counters)
    mailbox.call_taken(own)
