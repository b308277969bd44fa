"""Counters that threads share: the entries of a one-dimensional view of int64.

Loads acquire and stores release: a thread that loads what another has stored also sees all that the
other wrote before.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_WORD = ir.IntType(64)


def address(builder: ir.IRBuilder, counters: ir.Value, at: ir.Value) -> ir.Value:
    first = builder.bitcast(builder.extract_value(counters, 0), _WORD.as_pointer())
    return builder.gep(first, [at])


@intrinsic
def load(_: Any, counters: Any, at: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.load_atomic(address(builder, *values), "acquire", 8)

    return types.int64(counters, types.int64), emit


@intrinsic
def store(_: Any, counters: Any, at: Any, value: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        builder.store_atomic(values[2], address(builder, *values[:2]), "release", 8)

    return types.void(counters, types.int64, types.int64), emit


@intrinsic
def add(_: Any, counters: Any, at: Any, amount: Any) -> Any:
    """Add to a counter, and return what it was."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.atomic_rmw("add", address(builder, *values[:2]), values[2], "acq_rel")

    return types.int64(counters, types.int64, types.int64), emit


@intrinsic
def replace(_: Any, counters: Any, at: Any, old: Any, new: Any) -> Any:
    """Compare and swap: store `new` only if the counter is `old`, and return whether it was."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        outcome = builder.cmpxchg(address(builder, *values[:2]), *values[2:], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(counters, *[types.int64] * 3), emit
