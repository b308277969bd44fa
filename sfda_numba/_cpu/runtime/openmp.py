"""Running a kernel on the OpenMP threads of another library, such as PyTorch.

After each of that library's operators, its threads spin for some milliseconds. Ours would compete
with them for the cores, whereas a spinning thread can start a kernel at once.
"""

import functools
import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..._core.workers import OpenMPTeam
from ..simd import View
from . import mailbox
from .jit import kernel
from .scratch import WorkspaceCache

# A team's table has a header with these fields, and then a mailbox for each thread.
_ARRIVALS, _HAS_FAILED = range(2)

_this_thread = threading.local()


def workspace_caches(threads: int) -> list[WorkspaceCache]:
    """One for each thread of the calling thread's team."""
    caches: list[WorkspaceCache] = _this_thread.__dict__.setdefault("caches", [])
    caches += [{} for _ in range(threads - len(caches))]
    return caches


def new_table(team: OpenMPTeam) -> View:
    """Its rows from 1 on are mailboxes."""
    return np.zeros((1 + team, mailbox.WORDS), np.int64)


def run_posted(team: OpenMPTeam, table: View) -> None:
    """Have each thread run one posted call. A nested team is smaller, and leaves some unrun.

    The whole team takes part, because GNU's runtime would end the threads that sat a region out.
    """
    team.parallel(_task_address(), table.ctypes.data, team, 0)
    if table[0, _HAS_FAILED]:
        raise IndexError("out of bounds")  # the only error that a kernel can raise


@intrinsic
def _task(_: Any) -> Any:
    """The address of ``void task(table)``, which runs the call in the next mailbox."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        word = ir.IntType(64)
        task = ir.Function(
            builder.module, ir.FunctionType(ir.VoidType(), [word.as_pointer()]), "task"
        )
        task.linkage = "internal"
        inner, (table,) = ir.IRBuilder(task.append_basic_block()), task.args
        earlier = inner.atomic_rmw("add", inner.gep(table, [word(_ARRIVALS)]), word(1), "acq_rel")
        own = inner.gep(table, [inner.mul(inner.add(earlier, word(1)), word(mailbox.WORDS))])
        with inner.if_then(mailbox.take(inner, own)):
            status = mailbox.call(context, inner, own)
            with cgutils.if_unlikely(inner, status.is_error):
                inner.store(word(1), inner.gep(table, [word(_HAS_FAILED)]))
        inner.ret_void()
        return builder.ptrtoint(task, word)

    return types.int64(), emit


@functools.cache
@kernel()
def _task_address() -> int:
    return _task()
