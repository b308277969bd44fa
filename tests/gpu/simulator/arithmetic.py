"""The instructions that work lane by lane, as functions from bits to bits."""

import math

import numpy as np

from . import bytecode as b
from .bytecode import F32, F64, FLOAT, ROUNDING, SIGNED, WIDTH, Op
from .floats import decode, encode, integral, rounded, two_sum
from .primitives import (
    as_double,
    as_single,
    compiled,
    count_ones,
    double_bits,
    fma,
    high_product,
    inlined,
    leading_zeros,
    quotient,
    shift_right,
    single_fma,
)

_SIGN = -(2**63)
_WORD = 0xFFFFFFFF


@inlined
def extend(x, kind):
    spare = 64 - (kind & WIDTH)
    return x << spare >> spare if kind & SIGNED else shift_right(x << spare, spare)


@inlined
def _ordered(x, kind):
    """A signed integer that compares as this one does."""
    return extend(x, kind) ^ (0 if kind & SIGNED else _SIGN)


@inlined
def _outcome(x, y):
    return b.LESS if x < y else b.EQUAL if x == y else b.GREATER if x > y else b.UNORDERED


@inlined
def _ones(count):
    return -1 if count >= 64 else (1 << count) - 1


@inlined
def common(op, kind, source, mode, x, y, z, w):
    """The integer instructions that are frequent enough to get a loop each."""
    if op == Op.MOV:
        return x
    if op == Op.SELP:
        return x if z & 1 else y
    if op == Op.ADD:
        return x + y + z
    if op == Op.SUB:
        return x - y - z
    if op == Op.MUL:
        return extend(x, kind) * extend(y, kind) + z
    if op == Op.AND:
        return x & y
    if op == Op.OR:
        return x | y
    if op == Op.XOR:
        return x ^ y
    if op == Op.SHL:
        return x << (y & 63) if y & _WORD < 64 else 0
    if op == Op.SHR:
        if kind & SIGNED:
            return extend(x, kind) >> min(y & _WORD, 63)
        return shift_right(extend(x, kind), y & 63) if y & _WORD < 64 else 0
    if op == Op.BFI:
        field = _ones(w & 255) << (z & 63) if z & 255 < 64 else 0
        return y & ~field | x << (z & 63) & field
    if op == Op.SETP:
        return np.int64(mode & _outcome(_ordered(x, kind), _ordered(y, kind)) != 0)
    return extend(extend(x, source), kind) if op == Op.RESIZE else _integer(op, kind, x, y, z)


@compiled
def _integer(op, kind, x, y, z):
    width, is_signed = kind & WIDTH, kind & SIGNED != 0
    x, y = extend(x, kind), extend(y, kind)
    if op == Op.MIN or op == Op.MAX:
        return x if (_ordered(x, kind) < _ordered(y, kind)) == (op == Op.MIN) else y
    if op == Op.MULHI:
        if width < 64:
            return (x * y >> width) + z
        return high_product(x, y) - is_signed * ((x >> 63 & y) + (y >> 63 & x)) + z
    if op == Op.DIV or op == Op.REM:
        if not y:
            return -1
        ratio = quotient(abs(x), abs(y)) * (-1 if x ^ y < 0 else 1) if is_signed else quotient(x, y)
        return ratio if op == Op.DIV else x - ratio * y
    if op == Op.NEG:
        return -x
    if op == Op.NOT:
        return ~x
    if op == Op.BFE:
        start, length = y & 255, z & 255
        kept = _ones(max(min(length, width - start), 0))
        is_negative = is_signed and length > 0 and x >> min(start + length, width) - 1 & 1 != 0
        return x >> min(start, 63) & kept | (~kept if is_negative else 0)
    if op == Op.CLZ:
        return leading_zeros(x) - (64 - width)
    if op == Op.POPC:
        return count_ones(x)
    if op == Op.CARRY:
        return (x & y | (x | y) & ~(x + y + z)) >> width - 1 & 1
    if op == Op.BORROW:
        return (~x & y | (~x | y) & (x - y - z)) >> width - 1 & 1
    raise NotImplementedError("an operation has no arithmetic")


@inlined
def nearest(op, kind, x, y, z):
    """Sums and products with no flags. A float64 has the digits to round a float32 only once."""
    if op == Op.FFMA and kind == F32:
        return encode(np.float64(single_fma(as_single(x), as_single(y), as_single(z))), F32, 0)
    u, v, w = decode(x, kind, 0), decode(y, kind, 0), decode(z, kind, 0)
    if op == Op.FADD or op == Op.FSUB:
        return encode(u + v if op == Op.FADD else u - v, kind, 0)
    return encode(u * v if op == Op.FMUL else fma(u, v, w), kind, 0)


@compiled
def _floating(op, kind, flags, mode, x, y, z):
    u, v, w = decode(x, kind, flags), decode(y, kind, flags), decode(z, kind, flags)
    sign = 1 << (kind & WIDTH) - 1
    if op == Op.FSETP:
        return np.int64(mode & _outcome(u, v) != 0)
    if op == Op.FCOPYSIGN:
        return x & sign | y & ~sign
    if op == Op.FABS or op == Op.FNEG:
        return encode(abs(u) if op == Op.FABS else -u, kind, flags)
    if op == Op.FMIN or op == Op.FMAX:
        if u != u or v != v:
            return encode(v if u != u else u, kind, flags)
        is_less = u < v or (u == v and x & sign != 0)
        return encode(u if is_less == (op == Op.FMIN) else v, kind, flags)
    if op == Op.FRSQRT:
        op, u = Op.FRCP.value, np.sqrt(u)
    if op == Op.FRCP:
        op, u, v = Op.FDIV.value, 1.0, u
    if flags & b.APPROX:
        return encode(_approximate(op, kind, u, v), kind, flags)
    result, rest = _exact(op, u, v, w)
    return encode(rounded(result, rest, kind, flags & ROUNDING), kind, flags)


@inlined
def _exact(op, u, v, w):
    """The nearest float64, and something with the sign of its error."""
    if op == Op.FADD or op == Op.FSUB:
        return two_sum(u, v if op == Op.FADD else -v)
    if op == Op.FMUL:
        return u * v, fma(u, v, -(u * v))
    if op == Op.FFMA:
        result = fma(u, v, w)
        total, rest = two_sum(u * v, w)
        return result, total - result + rest + fma(u, v, -(u * v))
    if op == Op.FDIV:
        return u / v, fma(-(u / v), v, u) * math.copysign(1.0, v)
    if op == Op.FSQRT:
        root = np.sqrt(u)
        return root, fma(-root, root, u)
    raise NotImplementedError("an operation has no arithmetic")


@compiled
def _approximate(op, kind, u, v):
    """ex2 or rcp, with errors of about the documented size that depend only on the operands."""
    if kind == F64:  # a reciprocal, as a first guess that keeps only the upper word
        return as_double(double_bits(u / v) & ~_WORD)
    scrambled = (double_bits(u) ^ double_bits(v) >> 7) >> 22
    noise = (scrambled * 0x5851F42D4C957F2D >> 40) * 2.0**-23
    result, error = (np.exp2(u), 1.5) if op == Op.FEX2 else (u / v, 0.5)
    is_power_of_two = double_bits(result) << 12 == 0
    return result if is_power_of_two else result * (1 + noise * error * 2.0**-24)


@compiled
def _convert(kind, source, flags, x):
    width, rounding = kind & WIDTH, flags & ROUNDING
    top = _ones(width - 1 if kind & SIGNED else width)
    bottom = ~top if kind & SIGNED else 0
    if source & FLOAT:
        u, rest = decode(x, source, flags), 0.0
        u = integral(u, rounding) if flags & b.INTEGRAL else u
    else:
        x = extend(x, source)
        high = x >> 32 if source & SIGNED else shift_right(x, 32)
        u, rest = two_sum(high * 2.0**32, np.float64(x & _WORD))
    if kind & FLOAT:
        return encode(rounded(u, rest, kind, rounding), kind, flags)
    if u != u:
        return 1 << width - 1 if source == F64 or width == 64 else 0
    if u < bottom or u >= 2.0 ** (width - 1 if kind & SIGNED else width):
        return bottom if u < 0 else top
    if not source & FLOAT:
        return x
    return np.int64(u) if u < 2.0**63 else np.int64(u - 2.0**64)


@inlined
def evaluate(op, kind, source, flags, mode, x, y, z, w):
    if op == Op.CVT:
        return _convert(kind, source, flags, x)
    if Op.FADD <= op <= Op.FSETP:
        return _floating(op, kind, flags, mode, x, y, z)
    return common(op, kind, source, mode, x, y, z, w)


@inlined
def _each(op, float_kind, instruction, registers, active):
    """Where `op` and `float_kind` are constants, this becomes a loop for that operation alone."""
    kind, source = np.int64(instruction.kind), np.int64(instruction.source)
    flags, mode = np.int64(instruction.flags), np.int64(instruction.mode)
    result, operands = registers[instruction.results[0]], instruction.operands
    xs, ys = registers[operands[0]], registers[operands[1]]
    zs, ws = registers[operands[2]], registers[operands[3]]
    for lane in range(len(result)):
        if active >> lane & 1:
            x, y, z, w = xs[lane], ys[lane], zs[lane], ws[lane]
            if float_kind:
                result[lane] = nearest(op, float_kind, x, y, z)
            else:
                result[lane] = evaluate(op, kind, source, flags, mode, x, y, z, w)


def _specialized(cases):
    """A function that runs an instruction, with a loop of its own for each of these cases."""
    if not cases:
        return compiled(lambda x, *rest: _each(np.int64(x.op), np.int64(0), x, *rest))
    (op, kind), otherwise = cases[0], _specialized(cases[1:])

    @inlined
    def run(instruction, registers, active):
        if (
            instruction.op == op
            and (not kind or instruction.kind == kind)
            and not instruction.flags
        ):
            _each(np.int64(op), np.int64(kind), instruction, registers, active)
        else:
            otherwise(instruction, registers, active)

    return run


_FREQUENT = "ADD MOV MUL SETP SELP RESIZE SHL SHR AND OR XOR SUB BFI"
compute = _specialized(
    [(Op[name].value, 0) for name in _FREQUENT.split()]
    + [(op.value, kind) for kind in (F32, F64) for op in (Op.FFMA, Op.FMUL, Op.FADD, Op.FSUB)]
)
