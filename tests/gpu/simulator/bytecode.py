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
    MOV SELP ADD SUB MUL MULHI DIV REM MIN MAX ABS NEG AND OR XOR NOT CNOT LOP3 SHL SHR SHF BFE BFI
    PRMT CLZ BFIND POPC BREV SETP CARRY BORROW CAS EXCH INC DEC
    FADD FSUB FMUL FFMA FDIV FMIN FMAX FABS FNEG FRCP FSQRT FRSQRT FEX2 FLG2 FSIN FCOS FTANH
    FCOPYSIGN FSETP FTESTP
    CVT RESIZE TF32
    LD ST ATOM
    BRA EXIT TRAP ACTIVEMASK
    BARRIER SYNCWARP SHFL VOTE MOVMATRIX MMA
    """,
)

#: A type is its width in bits, plus one of these unless it is unsigned.
SIGNED, FLOAT, BRAIN, WIDTH = 0x100, 0x200, 0x400, 0xFF
F16, BF16, F32, F64 = FLOAT | 16, FLOAT | BRAIN | 16, FLOAT | 32, FLOAT | 64

#: Flags. The lowest two bits are the rounding.
NEAREST, TO_ZERO, DOWN, UP, ROUNDING = 0, 1, 2, 3, 3
INTEGRAL, FTZ, SAT, APPROX, NAN, LEFT, WRAP, AMOUNT = (4 << n for n in range(8))

#: The mode of a comparison is the set of outcomes for which it holds, and so for a classification.
LESS, EQUAL, GREATER, UNORDERED = 1, 2, 4, 8
NORMAL, SUBNORMAL, INFINITE = 1, 2, 4
#: The modes of shuffles, of votes and barriers, and of accesses.
INDEX, BUTTERFLY, ABOVE, BELOW = range(4)
PLAIN, ALL, ANY, UNIFORM, BALLOT, COUNT = range(6)
GENERIC, GLOBAL, SHARED, LOCAL = range(4)
#: A generic address has its space above so many bits, or nothing there if it is the host's.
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


def special_registers(blocks, threads, static_bytes, dynamic_bytes):
    """Their values by name, for each warp and lane of block 0. A launch has one dimension."""
    lane = np.arange(WARP)
    warp = np.arange(-(-threads // WARP))[:, None]
    values = {f"%{x}.{axis}": 0 for x in ("tid", "ctaid") for axis in "xyz"}
    values |= {f"%{x}.{axis}": 1 for x in ("ntid", "nctaid") for axis in "yz"}
    values |= {"%tid.x": warp * WARP + lane, "%ntid.x": threads, "%nctaid.x": blocks}
    values |= {"%laneid": lane, "%warpid": warp, "WARP_SZ": WARP, "%lanemask_eq": 1 << lane}
    values |= {"%lanemask_lt": (1 << lane) - 1, "%lanemask_le": (2 << lane) - 1}
    values |= {"%lanemask_ge": -1 << lane, "%lanemask_gt": -2 << lane}
    return values | {"%dynamic_smem_size": dynamic_bytes, "%dynamic_smem_start": static_bytes}


class KernelError(Exception):
    """A kernel did what would fail on a GPU, or give results that can't be relied on."""
