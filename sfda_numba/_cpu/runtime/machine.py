"""What the kernels need to know about the processor, its floating-point mode, and how to wait."""

import os
import platform
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

_FEATURE_LIST = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_FEATURES = set(_FEATURE_LIST.split(","))
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_IS_ARM = platform.machine().lower() in ("aarch64", "arm64")

#: The size of a vector register. Any value works: LLVM splits vectors that are too wide.
VECTOR_BYTES = 64 if "+avx512f" in _FEATURES else 32 if {"+avx", "+avx2"} & _FEATURES else 16
#: How many vector registers there are.
REGISTERS = 32 if VECTOR_BYTES == 64 or _IS_ARM else 16
CACHE_LINE = 64

_FLUSH_TO_ZERO = 1 << (15 if _IS_X86 else 24)  # the bit in MXCSR, or in FPCR
_I32, _I64 = ir.IntType(32), ir.IntType(64)


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call the LLVM intrinsic of this name."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, arguments)


def _read_mode(builder: ir.IRBuilder) -> ir.Value:
    if _IS_X86:
        slot = cgutils.alloca_once(builder, _I32)
        call_llvm(builder, "x86.sse.stmxcsr", ir.VoidType(), slot)
        return builder.zext(builder.load(slot), _I64)
    return call_llvm(builder, "aarch64.get.fpcr", _I64) if _IS_ARM else _I64(0)


def _write_mode(builder: ir.IRBuilder, mode: ir.Value) -> None:
    if _IS_X86:
        slot = cgutils.alloca_once_value(builder, builder.trunc(mode, _I32))
        call_llvm(builder, "x86.sse.ldmxcsr", ir.VoidType(), slot)
    elif _IS_ARM:
        call_llvm(builder, "aarch64.set.fpcr", ir.VoidType(), mode)


@intrinsic
def flush_denormals(_: Any) -> Any:
    """Round this thread's denormal results to zero, and return the mode to restore.

    Products of decays soon become denormal, and some processors are very slow on those.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        mode = _read_mode(builder)
        _write_mode(builder, builder.or_(mode, _I64(_FLUSH_TO_ZERO)))
        return mode

    return types.int64(), emit


@intrinsic
def restore_mode(_: Any, mode: Any) -> Any:
    """Undo `flush_denormals`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        _write_mode(builder, values[0])

    return types.void(types.int64), emit


@intrinsic
def pause(_: Any) -> Any:
    """Idle for some tens of nanoseconds, in a loop that waits for another thread."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        if _IS_X86:
            call_llvm(builder, "x86.sse2.pause", ir.VoidType())
        elif _IS_ARM:
            call_llvm(builder, "aarch64.isb", ir.VoidType(), _I32(15))

    return types.void(), emit


@intrinsic
def yield_core(_: Any) -> Any:
    """Let any other thread that is waiting for this core have it."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        if os.name == "posix":
            kind = ir.FunctionType(_I32, [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, "sched_yield"), [])

    return types.void(), emit
