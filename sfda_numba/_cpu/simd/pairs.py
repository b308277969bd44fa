"""Pair products: two bfloat16 multiply-adds in each float32 lane, as in AVX512-BF16.

A pair is held as the float32 with the same bits, so it loads, stores and broadcasts like one.
Processors that lack the instructions get the same arithmetic from shifts and two multiply-adds,
which is slower than float32 and serves for tests.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from ..runtime.machine import HAS_PAIR_PRODUCTS, call_llvm
from .halves import BFLOAT16, BITS
from .lanewise import each_row
from .tiles import broadcast_type, call_on_rows, constant, shuffle

_LANES = 16
_FLOATS = ir.VectorType(ir.FloatType(), _LANES)


class _BFloat(ir.Type):
    """LLVM's type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_HALVES = ir.VectorType(_BFloat(), 2 * _LANES)


def _by_register(emit: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    """Apply `emit` to each register of rows that fill a power of two of them."""

    def emit_row(builder: ir.IRBuilder, *rows: ir.Value) -> ir.Value:
        if (size := rows[0].type.count) == _LANES:
            return emit(builder, *rows)
        low, high = (
            emit_row(builder, *(shuffle(builder, row, half) for row in rows))
            for half in (range(size // 2), range(size // 2, size))
        )
        return shuffle(builder, low, range(size), high)

    return emit_row if HAS_PAIR_PRODUCTS else emit


def _round_and_interleave(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    size = x.type.count
    if HAS_PAIR_PRODUCTS:  # the second operand goes to the lower half
        halves = call_llvm(builder, "x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, y, x)
        bits = builder.bitcast(halves, ir.VectorType(BITS, 2 * size))
    else:
        bits = BFLOAT16.narrowed(builder, shuffle(builder, x, range(2 * size), y))
    order = (lane // 2 + lane % 2 * size for lane in range(2 * size))
    return builder.bitcast(shuffle(builder, bits, order), x.type)


def _add_products(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, total: ir.Value) -> ir.Value:
    if HAS_PAIR_PRODUCTS:
        pairs = (builder.bitcast(row, _HALVES) for row in (x, y))
        return call_llvm(builder, "x86.avx512bf16.dpbf16ps.512", _FLOATS, total, *pairs)
    bits = [builder.bitcast(row, ir.VectorType(ir.IntType(32), x.type.count)) for row in (x, y)]
    for select, operand in (builder.and_, -(2**16)), (builder.shl, 16):
        factors = (builder.bitcast(select(row, constant(row, operand)), x.type) for row in bits)
        total = call_on_rows(builder, "fmuladd", *factors, total)
    return total


@intrinsic
def paired(_: Any, x: Any, y: Any) -> Any:
    """Two float32 tiles, rounded to bfloat16 and joined lane by lane."""
    return x(x, y), each_row(_by_register(_round_and_interleave))


@intrinsic
def pair_fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    """``x₀ * y₀ + x₁ * y₁ + z``, for `paired` tiles `x` and `y`."""
    result = broadcast_type((x, y, z))
    return result and (result(x, y, z), each_row(_by_register(_add_products)))
