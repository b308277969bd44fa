"""What the machine needs of LLVM that Numba doesn't offer."""

import numba
from llvmlite import ir
from numba.core.types import float32, float64, int64, void
from numba.extending import intrinsic

# Nothing is allocated, and counting references would cost more than most instructions do.
OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
compiled = numba.njit(**OPTIONS, no_cpython_wrapper=True)
inlined = numba.njit(**OPTIONS, no_cpython_wrapper=True, forceinline=True)

_I32, _I64, _I128 = map(ir.IntType, (32, 64, 128))


def _primitive(signature, emit):
    def lower(context, builder, _, values):
        result = emit(builder, *values)
        return context.get_dummy_value() if signature.return_type == void else result

    definitions = (
        lambda context, a: (signature, lower),
        lambda context, a, b: (signature, lower),
        lambda context, a, b, c: (signature, lower),
    )
    return intrinsic(definitions[len(signature.args) - 1])


def _high_product(b, x, y):
    return b.trunc(b.lshr(b.mul(b.zext(x, _I128), b.zext(y, _I128)), _I128(64)), _I64)


def _fma(b, *values):
    kind = values[0].type
    return b.call(
        b.module.declare_intrinsic("llvm.fma", [kind], ir.FunctionType(kind, [kind] * 3)), values
    )


def _accessors(width):
    kind = ir.IntType(width)

    def load(b, address):
        return b.zext(b.load(b.inttoptr(address, kind.as_pointer()), typ=kind), _I64)

    def store(b, address, x):
        b.store(b.trunc(x, kind), b.inttoptr(address, kind.as_pointer()))

    return _primitive(int64(int64), load), _primitive(void(int64, int64), store)


as_single = _primitive(float32(int64), lambda b, x: b.bitcast(b.trunc(x, _I32), ir.FloatType()))
as_double = _primitive(float64(int64), lambda b, x: b.bitcast(x, ir.DoubleType()))
single_bits = _primitive(int64(float32), lambda b, x: b.zext(b.bitcast(x, _I32), _I64))
double_bits = _primitive(int64(float64), lambda b, x: b.bitcast(x, _I64))
single_fma = _primitive(float32(float32, float32, float32), _fma)
fma = _primitive(float64(float64, float64, float64), _fma)
#: These take their operands as unsigned.
shift_right = _primitive(int64(int64, int64), lambda b, x, n: b.lshr(x, n))
quotient = _primitive(int64(int64, int64), lambda b, x, y: b.udiv(x, y))
high_product = _primitive(int64(int64, int64), _high_product)
leading_zeros = _primitive(int64(int64), lambda b, x: b.ctlz(x, ir.IntType(1)(0)))
count_ones = _primitive(int64(int64), lambda b, x: b.ctpop(x))

(_load8, _store8), (_load16, _store16), (_load32, _store32), (_load64, _store64) = map(
    _accessors, (8, 16, 32, 64)
)


@inlined
def load(address, size):
    if size >= 4:
        return _load32(address) if size == 4 else _load64(address)
    return _load16(address) if size == 2 else _load8(address)


@inlined
def store(address, size, x):
    if size == 4:
        _store32(address, x)
    elif size == 8:
        _store64(address, x)
    elif size == 2:
        _store16(address, x)
    else:
        _store8(address, x)
