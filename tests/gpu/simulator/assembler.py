"""From the text of a PTX module to a `Program`. Calls are inlined."""

import bisect
import collections
import itertools
import math
import re
from typing import NamedTuple

import numpy as np

from . import bytecode as b
from .bytecode import Op, special_registers
from .instructions import TYPES, translate

_NOISE = re.compile(r"//.*|^\s*\.(?:loc|file)\s.*", re.M)
_FUNCTION = re.compile(r"\.(?:entry|func)\s*(\([^)]*\))?\s*([\w$]+)\s*(\([^)]*\))?([^{};]*)\{")
_VARIABLE = re.compile(r"^(?:\.\w+\s+)*?(\.(?:global|const|shared)\s[^;]*);", re.M)
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):|([^;]*);)")
_DECLARATION = re.compile(r"\.(\w+)\s+(?:\.align\s+(\d+)\s+)?\.(\w+)\s+([^=]*)(?:=(.*))?", re.S)
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)(.*)", re.S)
_OPERAND = re.compile(r"[{(]([^})]*)[})]|\[\s*([^\]+\s]+)\s*\+?([^\]]*)\]|([^,\s][^,]*)")
_SPECIAL = special_registers(0, 0, 0).keys()


class Address(NamedTuple):
    base: str
    offset: int


class Program(NamedTuple):
    code: np.ndarray
    registers: int
    #: The registers that hold each constant, and each special register by its name.
    inputs: dict
    #: The register and the size of each parameter.
    parameters: list
    most_threads: int
    shared_bytes: int
    local_bytes: int
    #: The module's variables in global and constant memory.
    tables: list
    lines: list


def assemble(text, entry):
    return _Assembler(text).program(entry)


def _literal(text, kind):
    """The bits of a number, as a signed integer."""
    if text[:2] in ("0f", "0F", "0d", "0D"):
        bits = int(text[2:], 16)
        if kind == b.F32 and len(text) > 10:
            bits = int(np.float32(np.uint64(bits).view(np.float64)).view(np.uint32))
    elif "." in text:
        bits = int.from_bytes(np.array(text, "f8" if kind == b.F64 else "f4").tobytes(), "little")
    else:
        bits = int(text.rstrip("U"), 0)
    return (bits + 2**63) % 2**64 - 2**63


def _split(text):
    return [x.strip() for x in (text or "").strip("()").split(",") if x.strip()]


def _operands(text):
    for match in _OPERAND.finditer(text):
        group, base, offset, plain = match.groups()
        if base:
            yield Address(base, int(offset or "0", 0))
        else:
            yield plain.strip() if plain else _split(group)


class _Assembler:
    def __init__(self, text):
        self.lines = text.split("\n")
        self.text = _NOISE.sub(lambda match: "\n" * match[0].count("\n"), text)
        self.breaks = [match.start() for match in re.finditer("\n", self.text)]
        self.functions = {match[2]: match for match in _FUNCTION.finditer(self.text)}
        # A name stands for a register, a list of registers, a label's place, or an address as text.
        self.names = collections.ChainMap()
        self.inputs = {0: b.ZERO, "%ctaid.x": b.BLOCK}
        self.fresh = itertools.count(len(self.inputs))
        self.carry, self.widths, self.sizes = next(self.fresh), {}, {"shared": 0, "local": 0}
        self.rows, self.jumps, self.tables, self.context = [], [], [], {}

    def program(self, entry):
        variables = _VARIABLE.findall(self.text, 0, min(x.start() for x in self.functions.values()))
        for variable in variables:
            self.declare(variable)
        function = self.functions[entry]
        sizes = [self.declare(x) for x in _split(function[3])]
        words = [self.names[x.split()[-1]][0] for x in _split(function[3])]
        self.inputs |= {("parameter", x): x for x in words}
        self.body(function, {})
        self.emit(Op.EXIT)
        for row, names, label in self.jumps:
            row["offset"] = names[label]
        shared_bytes = -(-self.sizes["shared"] // 16) * 16
        numbers = _renumber(self.rows, self.inputs.values(), {x["offset"] for x, *_ in self.jumps})
        inputs = {name: numbers[x] for name, x in self.inputs.items()}
        bound = re.search(r"\.maxntid([\d, ]+)", function[4])
        return Program(
            _packed(self.rows, numbers),
            max(numbers.values()) + 1,
            inputs,
            [(numbers[x], size) for x, size in zip(words, sizes, strict=True)],
            math.prod(map(int, _split(bound[1]))) if bound else 1024,
            shared_bytes,
            -(-self.sizes["local"] // 16) * 16,
            self.tables,
            self.lines,
        )

    def declare(self, text):
        """Add variables to the innermost scope, and return the size of one in memory."""
        space, alignment, kind, names, values = _DECLARATION.match(text).groups()
        width = TYPES.get(kind, 32) & b.WIDTH
        if space == "reg":
            for name in _split(names):
                stem, _, count = name.rstrip(">").partition("<")
                for x in [f"{stem}{n}" for n in range(int(count))] if count else [stem]:
                    self.names[x] = register = next(self.fresh)
                    self.widths[register] = width
            return None
        name, bracket, count = names.strip().rstrip("]").partition("[")
        size = width // 8 * int(count or 1)
        if space == "param":
            self.names[name] = [next(self.fresh) for _ in range(0, size, 8)]
        elif bracket and not count:
            self.names[name] = "%dynamic_smem_start"
        elif space in self.sizes:
            start = self.sizes[space] + -self.sizes[space] % int(alignment or width // 8)
            self.names[name], self.sizes[space] = str(start), start + size
        else:
            table = np.zeros(int(count or 1), f"u{width // 8}")
            given = re.findall(r"[-\w$.]+", (values or "").replace("generic(", ""))
            given = [_literal(self.names.get(x, x), TYPES[kind]) for x in given]
            table[: len(given)] = np.array(given, np.int64)
            self.tables.append(table)
            self.names[name] = str(table.ctypes.data)
        return size

    def body(self, function, arguments):
        outer, self.names = self.names, self.names.new_child(arguments)
        depth = len(self.names.maps)
        for match in _STATEMENT.finditer(self.text, function.end()):
            brace, label, statement = match.groups()
            if brace == "}" and len(self.names.maps) == depth:
                break
            if brace:
                self.names = self.names.new_child() if brace == "{" else self.names.parents
            elif label:
                self.names[label] = len(self.rows)
            elif statement and not statement.startswith(".pragma"):
                self.statement(statement, bisect.bisect(self.breaks, match.start(3)) + 1)
        self.names["return"] = len(self.rows)
        self.names, self.context = outer, {}

    def statement(self, text, line):
        try:
            if text.startswith("."):
                self.declare(text)
                return
            unless, guard, mnemonic, rest = _INSTRUCTION.match(text).groups()
            self.context = {"line": line}
            if guard:
                self.context |= {"guard": self.register(guard), "unless": bool(unless)}
            translate(self, mnemonic, list(_operands(rest)))
        except (NotImplementedError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise NotImplementedError(
                f"the simulator doesn't know how to run line {line} of the PTX: {text} ({error})"
            ) from error

    def call(self, *operands):
        results, name, arguments = ([], *operands) if isinstance(operands[0], str) else operands
        function, end = self.functions[name], f"after call {len(self.rows)}"
        if "guard" in self.context:
            self.branch(end, unless=not self.context["unless"])
        formal = [
            x.split()[-1].partition("[")[0] for x in _split(function[1]) + _split(function[3])
        ]
        actual = [self.names[x] for x in results + arguments]
        self.body(function, dict(zip(formal, actual, strict=True)))
        self.names[end] = len(self.rows)

    def branch(self, label, **details):
        self.emit(Op.BRA, **details)
        self.jumps.append((self.rows[-1], self.names, label))

    def emit(self, op, results=(), operands=(), kind=32, **details):
        operands = [self.register(x, details.get("source", kind)) for x in operands]
        row = {"op": op, "kind": kind, "results": list(map(self.register, results))}
        self.rows.append(row | {"operands": operands} | self.context | details)

    def value(self, op, operands, kind=32, **details):
        """Emit an instruction whose result goes to a new register."""
        self.emit(op, [result := next(self.fresh)], operands, kind, **details)
        return result

    def register(self, operand, kind=32):
        operand = self.names.get(operand, operand)
        if isinstance(operand, int):
            return operand
        if operand == "_":
            return next(self.fresh)
        key = operand if operand in _SPECIAL else _literal(operand, kind)
        return self.inputs.setdefault(key, next(self.fresh))

    def width(self, operand):
        return self.widths.get(self.register(operand), 64)


def _renumber(rows, inputs, targets):
    """Let registers that live within one basic block share places, so that they stay in cache."""
    lasting, born, last, block = dict.fromkeys(inputs), {}, {}, 0
    for place, row in enumerate(rows):
        block += place in targets
        for x in (*row["operands"], row.get("guard", b.ZERO)):
            last[x] = place
            if born.get(x) != block:
                lasting[x] = None
        for x in row["results"]:
            last[x] = place
            if born.setdefault(x, block) != block or "guard" in row:
                lasting[x] = None
    numbers = {x: number for number, x in enumerate(lasting)}
    fresh, free, ending = itertools.count(len(numbers)), [], collections.defaultdict(list)
    for place, row in enumerate(rows):
        for x in row["results"]:
            if x not in numbers:
                numbers[x] = free.pop() if free else next(fresh)
                ending[last[x]].append(numbers[x])
        free += ending.pop(place, [])
    return numbers


def _packed(rows, numbers):
    code = np.zeros(len(rows), b.INSTRUCTION)
    for name in code.dtype.names:
        column = [row.get(name, 0) for row in rows]
        if shape := code.dtype[name].shape:
            column = [[numbers[x] for x in xs] + [b.ZERO] * (shape[0] - len(xs)) for xs in column]
        code[name] = [numbers[x] for x in column] if name == "guard" else column
    return code
