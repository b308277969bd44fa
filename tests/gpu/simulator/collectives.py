"""The instructions in which the lanes of a warp exchange values.

In the matrix layouts of the PTX manual, a lane is member ``lane % 4`` of group ``lane // 4``.
"""

import numpy as np

from . import bytecode as b
from .bytecode import F32, F64, WARP
from .floats import decode, encode
from .primitives import as_double, as_single, compiled, double_bits, fma, inlined, single_bits


@inlined
def ballot(predicate):
    lanes = 0
    for lane in range(WARP):
        lanes |= (predicate[lane] & 1) << lane
    return lanes


@compiled
def vote(instruction, registers, active):
    ayes, mode = ballot(registers[instruction.operands[1]]), instruction.mode
    for lane in range(WARP):
        if active >> lane & 1:
            members = registers[instruction.operands[0], lane] & active
            result = ayes & members
            registers[instruction.results[0], lane] = result == members if mode == b.ALL else result


@compiled
def shuffle(state, instruction, registers, active):
    """What comes from a lane that takes no part is undefined, and here it is a NaN."""
    operands, mode = instruction.operands, instruction.mode
    for lane in range(WARP):
        state.exchange[lane] = registers[operands[1], lane] if active >> lane & 1 else -1
    for lane in range(WARP):
        if active >> lane & 1:
            step, control = registers[operands[2], lane] & 31, registers[operands[3], lane]
            segment = control >> 8 & 31
            bound = lane & segment | control & 31 & ~segment
            if mode == b.INDEX:
                source = lane & segment | step & ~segment
            elif mode == b.BUTTERFLY:
                source = lane ^ step
            else:
                source = lane + step if mode == b.ABOVE else lane - step
            is_valid = source >= bound if mode == b.BELOW else source <= bound
            registers[instruction.results[0], lane] = state.exchange[source if is_valid else lane]
            registers[instruction.results[1], lane] = is_valid


@compiled
def transpose(state, instruction, registers):
    """A group has a row, and each member two adjacent columns."""
    for lane in range(WARP):
        state.exchange[lane] = registers[instruction.operands[0], lane]
    for lane in range(WARP):
        row, pair = lane // 4, 0
        for half in range(2):
            column = 2 * (lane % 4) + half
            pair |= (state.exchange[4 * column + row // 2] >> 16 * (row % 2) & 0xFFFF) << 16 * half
        registers[instruction.results[0], lane] = pair


@inlined
def _unpack(factor, fragment, first, half):
    """Into ``factor[k, first + group]``, for one half of the summed index k."""
    for lane in range(WARP):
        place, member, bits = first + lane // 4, lane % 4, fragment[lane]
        factor[8 * half + 2 * member, place] = as_single(bits << 16)
        factor[8 * half + 2 * member + 1, place] = as_single(bits & 0xFFFF0000)


@inlined
def _truncated(x):
    bits = encode(x, F32, 0)
    return bits - (abs(np.float64(as_single(single_bits(x)))) > abs(x))


@compiled
def multiply(state, instruction, registers):
    results, operands, kind = instruction.results, instruction.operands, instruction.kind
    left, right, total = state.left, state.right, state.total
    if kind == F64:
        for lane in range(WARP):
            left[lane % 4, lane // 4] = as_double(registers[operands[0], lane])
            right[lane % 4, lane // 4] = as_double(registers[operands[1], lane])
        for lane in range(WARP):
            for n in range(2):
                x = as_double(registers[operands[2 + n], lane])
                for k in range(4):
                    x = fma(left[k, lane // 4], right[k, 2 * (lane % 4) + n], x)
                registers[results[n], lane] = double_bits(x)
        return
    for n in range(4):
        _unpack(left, registers[operands[n]], 8 * (n % 2), n // 2)
        for lane in range(WARP):
            x = decode(registers[operands[6 + n], lane], F32, 0)
            total[2 * (lane % 4) + n % 2, lane // 4 + 8 * (n // 2)] = x
    for n in range(2):
        _unpack(right, registers[operands[4 + n]], 0, n)
    for column in range(8):
        for k in range(16):
            weight = right[k, column]
            for row in range(16):
                total[column, row] += left[k, row] * weight
    for n in range(4):
        for lane in range(WARP):
            x = total[2 * (lane % 4) + n % 2, lane // 4 + 8 * (n // 2)]
            registers[results[n], lane] = _truncated(x)
