"""A mailbox is where a kernel's call is left for a worker, which takes it with no need of the GIL.

Waking a thread takes as long as a step of decoding. So a worker that has served a call lingers at
its mailbox for the next, and a caller that has done all the jobs itself takes its call back.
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
from .machine import give_way, pause
from .scratch import aligned

#: The words of a mailbox. While its worker `IS_WANTED` in Python, it doesn't linger.
_STATE, IS_WANTED, _ENTRY, _ARGUMENTS = range(4)
_WORDS = 1024
_EMPTY, _POSTED, _TAKEN = range(3)

# One spell of waiting has so many pauses, and lasts some tens of microseconds.
_PATIENCE = 2000
# A worker gives way once in so many.
_TURN = 32


def new_mailbox() -> View:
    return aligned(np.int64, _WORDS)


def _entry_type(context: Any) -> ir.FunctionType:
    """In Numba's convention, a function of the address of a call's arguments."""
    return context.call_conv.get_function_type(types.none, [types.voidptr])


def _word(builder: ir.IRBuilder, mailbox: ir.Value, at: int, content: ir.Type) -> ir.Value:
    word = atomics.address(builder, mailbox, ir.IntType(64)(at))
    return builder.bitcast(word, content.as_pointer())


def _entry_of(context: Any, function: ir.Function, record: ir.LiteralStructType) -> ir.Function:
    """A function that calls this one with the arguments in a record."""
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
    """Post the enclosing kernel's call, unless the mailbox has no size or its worker is calling.

    Return whether it was posted. The kernel must return nothing.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        (mailbox,), word = values, ir.IntType(64)
        arguments = cgutils.make_anonymous_struct(builder, builder.function.args[2:])
        assert context.get_abi_sizeof(arguments.type) <= 8 * (_WORDS - _ARGUMENTS)
        entry = _entry_of(context, builder.function, arguments.type)
        state = _word(builder, mailbox, _STATE, word)
        posts = cgutils.alloca_once_value(builder, cgutils.false_bit)
        with (
            builder.if_then(cgutils.is_not_null(builder, builder.extract_value(mailbox, [1, 0]))),
            builder.if_then(builder.icmp_signed("==", builder.load(state), word(_EMPTY))),
        ):
            builder.store(arguments, _word(builder, mailbox, _ARGUMENTS, arguments.type), align=8)
            builder.store(entry, _word(builder, mailbox, _ENTRY, entry.type))
            builder.store_atomic(word(_POSTED), state, "release", 8)
            builder.store(cgutils.true_bit, posts)
        return builder.load(posts)

    return types.boolean(mailbox), emit


@intrinsic
def _make_call(_: Any, mailbox: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        entry = builder.load(_word(builder, values[0], _ENTRY, _entry_type(context).as_pointer()))
        start = _word(builder, values[0], _ARGUMENTS, ir.IntType(8))
        status, _ = context.call_conv.call_function(
            builder, entry, types.none, [types.voidptr], [start]
        )
        with cgutils.if_unlikely(builder, status.is_error):  # a bounds check has failed
            context.call_conv.return_status_propagate(builder, status)

    return types.void(mailbox), emit


@kernel(key=lambda _: None)
def serve(mailbox: View) -> None:
    """Make the calls that are posted, until none comes for a while."""
    waited = 0
    while waited < _PATIENCE:
        if atomics.load(mailbox, _STATE) == _POSTED and atomics.replace(
            mailbox, _STATE, _POSTED, _TAKEN
        ):
            _make_call(mailbox)
            atomics.store(mailbox, _STATE, _EMPTY)
            waited = 0
        elif atomics.load(mailbox, IS_WANTED):
            return
        if waited % _TURN == 0:  # when the other cores are busy, this may be the caller's
            give_way()
        pause()
        waited += 1


@kernel(key=lambda _: None)
def recall(mailbox: View) -> bool:
    """Take a call back, or else wait a while for its end. Return whether the mailbox is empty."""
    atomics.replace(mailbox, _STATE, _POSTED, _EMPTY)
    for _ in range(_PATIENCE):
        if atomics.load(mailbox, _STATE) == _EMPTY:
            return True
        pause()
    return False
