"""Every PTX instruction that is written out by hand, as a function that emits it."""

import re
from collections.abc import Sequence

from llvmlite import ir

from .extending import F32, F64, I1, I16, I32, I64, VOID, members

_REGISTERS = {I16: "h", I32: "r", I64: "l", F32: "f", F64: "d"}


def _instruction(
    builder: ir.IRBuilder,
    text: str,
    results: Sequence[ir.Type],
    operands: Sequence[ir.Value],
    is_collective: bool = False,
) -> ir.Value:
    """One that `is_collective` is run by a whole warp, and mustn't be moved into a branch."""
    result = ir.LiteralStructType(results) if len(results) > 1 else (*results, VOID)[0]
    constraints = [f"={_REGISTERS[x]}" for x in results] + [_REGISTERS[x.type] for x in operands]
    signature = ir.FunctionType(result, [x.type for x in operands])
    is_pure = bool(results) and not is_collective
    assembly = ir.InlineAsm(signature, text, ",".join(constraints), side_effect=not is_pure)
    traits = ["nounwind"] + ["convergent"] * is_collective + ["readnone"] * is_pure
    return builder.call(assembly, operands, attrs=traits)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    """Call one of LLVM's intrinsics, or a function of libdevice."""
    signature = ir.FunctionType(result, [x.type for x in operands])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, operands)


def lane(builder: ir.IRBuilder) -> ir.Value:
    return builder.and_(call(builder, "llvm.nvvm.read.ptx.sreg.tid.x", I32), I32(31))


def shuffle(builder: ir.IRBuilder, mode: str, x: ir.Value, source: ir.Value) -> ir.Value:
    """Another lane's float: in the mode "idx" that of `source`, in "bfly" that of lane ^ source."""
    if x.type == F64:
        halves = builder.bitcast(x, ir.VectorType(F32, 2))
        for place in I32(0), I32(1):
            half = shuffle(builder, mode, builder.extract_element(halves, place), source)
            halves = builder.insert_element(halves, half, place)
        return builder.bitcast(halves, F64)
    text = f"shfl.sync.{mode}.b32 $0, $1, $2, 31, -1;"
    return _instruction(builder, text, [F32], [x, source], True)


def every_lane(builder: ir.IRBuilder, condition: ir.Value) -> ir.Value:
    text = (
        "{.reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.all.pred p, p, -1; selp.u32 $0, 1, 0, p;}"
    )
    vote = _instruction(builder, text, [I32], [builder.zext(condition, I32)], True)
    return builder.trunc(vote, I1)


def transpose_halves(builder: ir.IRBuilder, pair: ir.Value) -> ir.Value:
    """Transpose an 8 × 8 matrix of 16-bit elements, of which each lane has a pair."""
    text = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
    return _instruction(builder, text, [I32], [pair], True)


def mma(
    builder: ir.IRBuilder,
    kind: str,
    a: Sequence[ir.Value],
    b: Sequence[ir.Value],
    c: Sequence[ir.Value],
) -> list[ir.Value]:
    """``a @ b + c`` on the tensor cores, for factors in "bf16" or "f64"."""
    shape, total = {"bf16": ("m16n8k16", "f32"), "f64": ("m8n8k4", "f64")}[kind]
    numbers = iter(range(len(a) + len(b) + 2 * len(c)))
    groups = ("{" + ", ".join(f"${next(numbers)}" for _ in x) + "}" for x in (c, a, b, c))
    text = f"mma.sync.aligned.{shape}.row.col.{total}.{kind}.{kind}.{total} {', '.join(groups)};"
    return members(builder, _instruction(builder, text, [x.type for x in c], [*a, *b, *c], True))


def to_halves(builder: ir.IRBuilder, kind: str, low: ir.Value, high: ir.Value) -> ir.Value:
    """Two floats as a pair in "bf16" or "f16"."""
    return _instruction(builder, f"cvt.rn.{kind}x2.f32 $0, $2, $1;", [I32], [low, high])


def without_paired_conversions(text: str) -> str:
    """PTX in which those of `to_halves`, which sm_75 lacks, are spelt out with the same results."""

    def narrow(kind: str, half: str, source: str) -> str:
        if kind == "f16":
            return f"cvt.rn.f16.f32 {half}, {source};"
        # Adding just under half a unit, and the last bit that is kept, rounds ties to even.
        return (
            f"mov.b32 bits, {source}; bfe.u32 odd, bits, 16, 1; add.u32 bits, bits, odd; "
            f"add.u32 bits, bits, 0x7fff; setp.nan.f32 is_nan, {source}, {source}; "
            f"selp.b32 bits, 0x7fff0000, bits, is_nan; mov.b32 {{rest, {half}}}, bits;"
        )

    def spell_out(match: re.Match[str]) -> str:
        kind, pair, high, low = match.groups()
        return (
            "{.reg .b16 low, high, rest; .reg .b32 bits, odd; .reg .pred is_nan; "
            f"{narrow(kind, 'low', low)} {narrow(kind, 'high', high)} "
            f"mov.b32 {pair}, {{low, high}};}}"
        )

    return re.sub(r"cvt\.rn\.(b?f16)x2\.f32\s+(\S+), (\S+), (\S+);", spell_out, text)


def from_half(builder: ir.IRBuilder, kind: str, bits: ir.Value) -> ir.Value:
    if kind == "bf16":
        return builder.bitcast(builder.shl(builder.zext(bits, I32), I32(16)), F32)
    return _instruction(builder, "cvt.f32.f16 $0, $1;", [F32], [bits])


def exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """To within 2 units in the last place, with denormals flushed to zero."""
    return _instruction(builder, "ex2.approx.ftz.f32 $0, $1;", [F32], [x])


def approximate(builder: ir.IRBuilder, name: str, x: ir.Value) -> ir.Value:
    """The function "rcp" or "rsqrt", as accurate as `exp2`."""
    return _instruction(builder, f"{name}.approx.ftz.f32 $0, $1;", [F32], [x])


def opaque(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The same integer, but not to the compiler."""
    return _instruction(builder, "mov.b64 $0, $1;", [I64], [x], True)


def barrier(builder: ir.IRBuilder) -> None:
    """Unlike ``bar.sync``, the warps of a block may meet at different copies of it."""
    assembly = ir.InlineAsm(ir.FunctionType(VOID, []), "barrier.sync 0;", "~{memory}", True)
    builder.call(assembly, [], attrs=["nounwind", "convergent"])


def keep_rolled(builder: ir.IRBuilder) -> None:
    """The text is for the assembler. LLVM leaves a convergent loop of unknown length alone."""
    _instruction(builder, ".pragma \\22nounroll\\22;", [], [], True)


def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    _instruction(builder, "prefetch.global.L2 [$0];", [], [address])
