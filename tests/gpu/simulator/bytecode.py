"""The form of a program that the machine runs.

A register is 32 lanes of int64. The bits above an instruction's width mean nothing, and so each
operation extends what it reads. Constants, parameters and special registers are registers too.
"""

import enum

import numpy as np

WARP = 32

Op = enum.IntEnum(
    "Op",
    """
    MOV SELP ADD SUB MUL MULHI DIV REM MIN MAX NEG AND OR XOR NOT SHL SHR BFE BFI
    CLZ POPC SETP CARRY BORROW
    FADD FSUB FMUL FFMA FDIV FMIN FMAX FABS FNEG FRCP FSQRT FRSQRT FEX2 FCOPYSIGN FSETP
    CVT RESIZE
    LD ST ATOM
    BRA EXIT
    BARRIER SYNCWARP SHFL VOTE MOVMATRIX MMA
    """,
)

#: A type is its width in bits, plus one of these unless it is unsigned.
SIGNED, FLOAT, BRAIN, WIDTH = 0x100, 0x200, 0x400, 0xFF
F16, BF16, F32, F64 = FLOAT | 16, FLOAT | BRAIN | 16, FLOAT | 32, FLOAT | 64

#: Flags. The lowest two bits are the rounding.
NEAREST, TO_ZERO, DOWN, UP, ROUNDING = 0, 1, 2, 3, 3
INTEGRAL, FTZ, SAT, APPROX = 4, 8, 16, 32

#: The mode of a comparison is the set of outcomes for which it holds.
LESS, EQUAL, GREATER, UNORDERED = 1, 2, 4, 8
#: The modes of shuffles, of votes and barriers, and of accesses.
INDEX, BUTTERFLY, ABOVE, BELOW = range(4)
PLAIN, ALL, ANY, BALLOT, COUNT = range(5)
GENERIC, GLOBAL, SHARED, LOCAL = range(4)
#: A generic address has its space above this many bits, or nothing there if it is the host's.
WINDOW = 56

#: Registers that every program has.
ZERO, BLOCK = 0, 1

INSTRUCTION = np.dtype(
    [
        *((name, np.int32) for name in ("op", "kind", "source", "flags", "mode", "count")),
        *((name, np.int32) for name in ("guard", "unless", "line")),
        ("results", np.int32, 4),
        ("operands", np.int32, 10),
        ("offset", np.int64),
    ],
    align=True,
)


def special_registers(blocks, threads, static_bytes):
    """Their values by name, for each warp and lane of block 0. A launch has one dimension."""
    lane = np.arange(WARP)
    warp = np.arange(-(-threads // WARP))[:, None]
    values = {"%tid.x": warp * WARP + lane, "%ntid.x": threads, "%laneid": lane}
    return values | {"%ctaid.x": 0, "%nctaid.x": blocks, "%dynamic_smem_start": static_bytes}


class KernelError(Exception):
    """A kernel did what would fail on a GPU, or give results that can't be relied on."""
