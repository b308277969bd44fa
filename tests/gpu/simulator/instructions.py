"""From a PTX instruction to bytecode.

Only what the compiler has emitted for some kernel is known, and anything else is an error.
One that works lane by lane needs only a name in `Op` and a branch in `arithmetic`: it is found by
its own name, with an F in front for floats.
"""

from . import bytecode as b
from .bytecode import EQUAL, GREATER, LESS, UNORDERED, ZERO, Op

TYPES = {f"{x}{n}": n | b.SIGNED * (x == "s") for x in "bus" for n in (8, 16, 32, 64)}
TYPES |= {"pred": 1, "f16": b.F16, "bf16": b.BF16, "f32": b.F32, "f64": b.F64}

_FLAGS = {"rn": b.NEAREST, "rz": b.TO_ZERO, "rm": b.DOWN, "rp": b.UP}
_FLAGS |= {f"{name}i": flag | b.INTEGRAL for name, flag in _FLAGS.items()}
_FLAGS |= {"ftz": b.FTZ, "sat": b.SAT, "approx": b.APPROX}
# These change nothing where memory has no caches and one warp runs at a time.
_HINTS = {"sync", "aligned", "uni", "nc", "v2", "v4"}

_RELATIONS = {"lt": LESS, "eq": EQUAL, "gt": GREATER}
_RELATIONS |= {"le": LESS | EQUAL, "ge": GREATER | EQUAL, "ne": LESS | GREATER}
_RELATIONS |= {f"{name}u": outcomes | UNORDERED for name, outcomes in _RELATIONS.items()}
_RELATIONS |= {"num": LESS | EQUAL | GREATER, "nan": UNORDERED}
_SPACES = {"global": b.GLOBAL, "const": b.GLOBAL, "shared": b.SHARED, "local": b.LOCAL}
_SHUFFLES = {"idx": b.INDEX, "bfly": b.BUTTERFLY, "down": b.ABOVE, "up": b.BELOW}
_VOTES = {"all": b.ALL, "ballot": b.BALLOT}
_REDUCTIONS = {"or": b.ANY, "popc": b.COUNT}
_UPDATES = ("add", "min", "max")
_PRODUCTS = {
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32": b.BF16,
    "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64": b.F64,
}


class Mnemonic:
    """An instruction's name and modifiers. Any modifier that no one takes is an error."""

    def __init__(self, text):
        self.text = text
        self.name, *self.left = text.split(".")
        self.kinds = [TYPES[x] for x in self.left if x in TYPES] or [32]
        self.kind = self.kinds[-1]
        self.flags = sum(_FLAGS.get(x, 0) for x in self.left)
        self.left = [x for x in self.left if not (x in TYPES or x in _FLAGS or x in _HINTS)]

    def take(self, *names):
        found = next((x for x in self.left if x in names), None)
        if found:
            self.left.remove(found)
        return found

    def choose(self, table, default=None):
        return table.get(self.take(*table), default)


def translate(out, text, operands):
    """Emit one instruction through `out`, the assembler."""
    m = Mnemonic(text)
    _SPECIAL.get(m.name, _lanewise)(out, m, *operands)
    if m.left:
        raise NotImplementedError(f"the modifier .{m.left[0]}")


def _operation(name, kind):
    op = Op.__members__.get("F" * bool(kind & b.FLOAT) + name.upper())
    if op is None or op > Op.FSETP:
        raise NotImplementedError("the instruction")
    return op


def _lanewise(out, m, *operands):
    op = Op.SELP if m.name == "selp" else _operation(m.name, m.kind)
    if m.flags & b.SAT and not m.kind & b.FLOAT:
        raise NotImplementedError("the modifier .sat")
    if m.flags & b.APPROX and op not in (Op.FEX2, Op.FRCP, Op.FRSQRT):
        raise NotImplementedError("the modifier .approx")
    out.emit(op, operands[:1], operands[1:], m.kind, flags=m.flags)


def _sum(out, m, result, *terms):
    """Integer products and sums, with the carry flag as one more register."""
    if m.kind & b.FLOAT or m.flags:
        return _lanewise(out, m, result, *terms)
    carries_in, carries_out = m.name.endswith("c"), m.take("cc")
    op = Op.SUB if m.name.startswith("sub") else Op.ADD
    if m.name.startswith("m"):
        product = Op.MULHI if m.take("lo", "hi", "wide") == "hi" else Op.MUL
        if not (carries_in or carries_out):
            return out.emit(product, [result], terms, m.kind)
        terms = out.value(product, terms[:2], m.kind), terms[2]
    terms = *terms, out.carry if carries_in else ZERO
    if not carries_out:
        return out.emit(op, [result], terms, m.kind)
    total = out.value(op, terms, m.kind)
    out.emit(Op.BORROW if op == Op.SUB else Op.CARRY, [out.carry], terms, m.kind)
    out.emit(Op.MOV, [result], [total])


def _move(out, m, result, source):
    if isinstance(result, list):
        width = (m.kind & b.WIDTH) // len(result)
        for place, part in enumerate(result):
            out.emit(Op.SHR, [part], [source, str(place * width)], 64)
    elif isinstance(source, list):
        width, packed = (m.kind & b.WIDTH) // len(source), source[0]
        for place, part in enumerate(source[1:], 1):
            packed = out.value(Op.BFI, [part, packed, str(place * width), str(width)], 64)
        out.emit(Op.MOV, [result], [packed])
    else:
        out.emit(Op.MOV, [result], [source], m.kind)


def _compare(out, m, result, x, y):
    outcomes = _RELATIONS[m.take(*_RELATIONS)]
    out.emit(_operation("setp", m.kind), [result], [x, y], m.kind, flags=m.flags, mode=outcomes)


def _convert(out, m, result, *sources):
    if pair := m.take("f16x2", "bf16x2"):
        details = {"kind": TYPES[pair[:-2]], "source": b.F32, "flags": m.flags}
        halves = [out.value(Op.CVT, [x], **details) for x in sources]
        return out.emit(Op.BFI, [result], [*halves, "16", "16"])
    kind, source = m.kinds
    op = Op.CVT if (kind | source) & b.FLOAT or m.flags else Op.RESIZE
    out.emit(op, [result], sources, kind, source=source, flags=m.flags)


def _convert_address(out, m, result, address):
    op, space = Op.SUB if m.take("to") else Op.ADD, m.choose(_SPACES)
    out.emit(op, [result], [address, str(0 if space == b.GLOBAL else space << b.WINDOW)])


def _transfer(out, m, *operands):
    is_store = m.name == "st"
    values, address = operands[::-1] if is_store else operands
    values = values if isinstance(values, list) else [values]
    if not m.take("param"):
        results, sources = ([], values) if is_store else (values, [])
        return _access(out, m, Op.ST if is_store else Op.LD, address, results, sources, len(values))
    width = m.kind & b.WIDTH
    for place, value in enumerate(values):
        word, bit = divmod(8 * address.offset + place * width, 64)
        register, field = out.names[address.base][word], [str(bit), str(width)]
        if is_store:
            out.emit(Op.BFI, [register], [out.register(value, m.kind), register, *field], 64)
        else:
            out.emit(Op.BFE, [value], [register, *field], 64 | m.kind & b.SIGNED)


def _atomic(out, m, result, address, source):
    update = _operation(m.take(*_UPDATES) or "", m.kind)
    _access(out, m, Op.ATOM, address, [result], [source], 1, flags=update)


def _access(out, m, op, address, results, sources, count, **details):
    details |= {"mode": m.choose(_SPACES, b.GENERIC), "source": out.width(address.base)}
    operands = [address.base, *sources]
    out.emit(op, results, operands, m.kind, count=count, offset=address.offset, **details)


def _barrier(out, m, *operands):
    if m.take("warp"):
        return out.emit(Op.SYNCWARP, [], operands)
    mode = _REDUCTIONS[m.take(*_REDUCTIONS)] if m.take("red") else b.PLAIN
    results, operands = (operands[:1], operands[1:]) if mode else ([], operands)
    if len(operands) > 1 + bool(mode):
        raise NotImplementedError("a barrier for part of a block")
    out.emit(Op.BARRIER, results, ["-1", *operands], mode=mode)


def _shuffle(out, m, results, *operands):
    results = [*map(str.strip, results.split("|")), "_"][:2]
    out.emit(Op.SHFL, results, [operands[-1], *operands[:-1]], mode=m.choose(_SHUFFLES))


def _vote(out, m, result, condition, mask):
    out.emit(Op.VOTE, [result], [mask, condition], mode=_VOTES[m.take(*_VOTES)])


def _transpose(out, m, result, source):
    m.take("m8n8"), m.take("trans")
    out.emit(Op.MOVMATRIX, [result], [source])


def _multiply(out, m, results, *factors):
    if m.text not in _PRODUCTS:
        raise NotImplementedError("this shape or type")
    m.left.clear()
    operands = [x for group in factors for x in group]
    out.emit(Op.MMA, results, operands, _PRODUCTS[m.text])


_SPECIAL = {
    **dict.fromkeys(["add", "addc", "sub", "subc", "mul", "mad", "madc"], _sum),
    **dict.fromkeys(["ld", "st"], _transfer),
    "atom": _atomic,
    **dict.fromkeys(["bar", "barrier"], _barrier),
    "prefetch": lambda out, m, _: m.left.clear(),
    "membar": lambda out, m: m.take("gl"),
    "mov": _move,
    "setp": _compare,
    "cvt": _convert,
    "cvta": _convert_address,
    "shfl": _shuffle,
    "vote": _vote,
    "movmatrix": _transpose,
    "mma": _multiply,
    "bra": lambda out, m, label: out.branch(label),
    "call": lambda out, m, *operands: out.call(*operands),
    "ret": lambda out, m: out.branch("return"),
}
