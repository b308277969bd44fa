"""Passing a kernel call to a worker thread, which runs it without taking the GIL.

The call goes in the worker's mailbox, as a function pointer and its arguments. Waking a thread
takes as long as a step of decoding, so after each call a worker polls briefly for the next. A
caller that finishes all the jobs before the worker starts retracts the call instead of waiting.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..simd import View
from . import atomics
from .jit import kernel
from .machine import pause, yield_core
from .scratch import aligned

#: A mailbox is an array of int64 with these fields. `HAS_TASKS` tells the worker to stop polling,
#: because Python tasks are queued for it.
_STATE, HAS_TASKS, _ENTRY, _ARGUMENTS = range(4)
WORDS = 1024
_EMPTY, _POSTED, _TAKEN = range(3)
_WORD = ir.IntType(64)

# A round lasts some tens of microseconds, about as long as waking a thread would.
_POLLS_PER_ROUND = 2000
# If the other cores are busy, a polling worker may be on the caller's, so it yields regularly.
_POLLS_PER_YIELD = 32


def new_mailbox() -> View:
    return aligned(np.int64, WORDS)


def _entry_type(context: Any) -> ir.FunctionType:
    """The type of ``entry(arguments: void*)``, in Numba's calling convention."""
    return context.call_conv.get_function_type(types.none, [types.voidptr])


def _first_word(builder: ir.IRBuilder, view: ir.Value) -> ir.Value:
    return atomics.address(builder, view, _WORD(0))


def _word(builder: ir.IRBuilder, first: ir.Value, at: int, content: ir.Type) -> ir.Value:
    return builder.bitcast(builder.gep(first, [_WORD(at)]), content.as_pointer())


def _entry_of(context: Any, function: ir.Function, record: ir.LiteralStructType) -> ir.Function:
    """A trampoline that loads a `record` of arguments and calls `function` with them."""
    entry = ir.Function(function.module, _entry_type(context), f"{function.name}.entry")
    entry.linkage = "internal"
    builder = ir.IRBuilder(entry.append_basic_block())
    *outcome, start = entry.args
    arguments = builder.load(builder.bitcast(start, record.as_pointer()), align=8)
    unpacked = cgutils.unpack_tuple(builder, arguments, len(record))
    builder.ret(builder.call(function, [*outcome, *unpacked], attrs=("noinline",)))
    return entry


@intrinsic
def hand_over(_: Any, mailbox: Any) -> Any:
    """Post the enclosing kernel's call to a worker's mailbox, and return whether it was posted.

    It isn't if the call should run here: when `mailbox` has length 0, as the calling thread's does,
    or when this is the worker running the posted call. The kernel must return nothing.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        (view,), first = values, _first_word(builder, values[0])
        arguments = cgutils.make_anonymous_struct(builder, builder.function.args[2:])
        assert context.get_abi_sizeof(arguments.type) <= 8 * (WORDS - _ARGUMENTS)
        entry = _entry_of(context, builder.function, arguments.type)
        state = _word(builder, first, _STATE, _WORD)
        posts = cgutils.alloca_once_value(builder, cgutils.false_bit)
        with (
            builder.if_then(cgutils.is_not_null(builder, builder.extract_value(view, [1, 0]))),
            builder.if_then(builder.icmp_signed("==", builder.load(state), _WORD(_EMPTY))),
        ):
            builder.store(arguments, _word(builder, first, _ARGUMENTS, arguments.type), align=8)
            builder.store(entry, _word(builder, first, _ENTRY, entry.type))
            builder.store_atomic(_WORD(_POSTED), state, "release", 8)
            builder.store(cgutils.true_bit, posts)
        return builder.load(posts)

    return types.boolean(mailbox), emit


def take(builder: ir.IRBuilder, first: ir.Value) -> ir.Value:
    """Emit the taking of a posted call, from a mailbox's first word. True if there was one."""
    state = _word(builder, first, _STATE, _WORD)
    outcome = builder.cmpxchg(state, _WORD(_POSTED), _WORD(_TAKEN), "acq_rel", "acquire")
    return builder.extract_value(outcome, 1)


def call(context: Any, builder: ir.IRBuilder, first: ir.Value) -> Any:
    """Emit the call that was taken, and return its status: an error if a bounds check fails."""
    entry = builder.load(_word(builder, first, _ENTRY, _entry_type(context).as_pointer()))
    start = _word(builder, first, _ARGUMENTS, ir.IntType(8))
    return context.call_conv.call_function(builder, entry, types.none, [types.voidptr], [start])[0]


def mark_taken(mailboxes: View) -> None:
    """Take the call in each row, for `call_taken` to run any number of times."""
    mailboxes[:, _STATE] = _TAKEN


@intrinsic
def _take(_: Any, mailbox: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return take(builder, _first_word(builder, values[0]))

    return types.boolean(mailbox), emit


@intrinsic
def call_taken(_: Any, mailbox: Any) -> Any:
    """Run the call that was taken, and pass on any error."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        status = call(context, builder, _first_word(builder, values[0]))
        with cgutils.if_unlikely(builder, status.is_error):
            context.call_conv.return_status_propagate(builder, status)

    return types.void(mailbox), emit


@kernel()
def poll(mailbox: View) -> None:
    """Run posted calls, until a whole round passes without one or Python tasks are queued."""
    waited = 0
    while waited < _POLLS_PER_ROUND:
        if atomics.load(mailbox, _STATE) == _POSTED and _take(mailbox):
            call_taken(mailbox)
            atomics.store(mailbox, _STATE, _EMPTY)
            waited = 0
        elif atomics.load(mailbox, HAS_TASKS):
            return
        if waited % _POLLS_PER_YIELD == 0:
            yield_core()
        pause()
        waited += 1


@kernel()
def retract(mailbox: View) -> bool:
    """Cancel a call that hasn't started, or wait a round for it to end. False if it still runs."""
    atomics.replace(mailbox, _STATE, _POSTED, _EMPTY)
    for _ in range(_POLLS_PER_ROUND):
        if atomics.load(mailbox, _STATE) == _EMPTY:
            return True
        pause()
    return False
