"""What the assembler makes of a kernel, found with no GPU."""

import collections
import functools
import importlib.metadata
import pkgutil
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from sfda_numba._cuda.jit import Kernel, assemble

CAPABILITIES = 80, 90

_OPCODE = re.compile(r"^\s*/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", re.M)
_FLOAT64 = re.compile(r"D(ADD|MUL|FMA|SETP|MNMX|MMA)|.*\.(F64|\w+64H)")


class Report(NamedTuple):
    registers: int
    stack_bytes: int
    #: Stores and loads together.
    spill_bytes: int
    #: With their modifiers, as in "HMMA.16816.F32.BF16".
    opcodes: collections.Counter

    def count(self, name):
        """The instructions that have this opcode, with any further modifiers."""
        return sum(n for opcode, n in self.opcodes.items() if f"{opcode}.".startswith(f"{name}."))

    @property
    def float64(self):
        """The instructions that compute with float64, or convert it."""
        return sum(n for opcode, n in self.opcodes.items() if _FLOAT64.match(opcode))


def kernel_names(package):
    """Those of every kernel in a package of `sfda_numba._cuda`."""
    package = importlib.import_module(f"sfda_numba._cuda.{package}")
    modules = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    members = (x for module in modules for x in vars(importlib.import_module(module.name)).values())
    members = (y for x in members for y in (x.values() if isinstance(x, dict) else [x]))
    return {x.function.__name__ for x in members if isinstance(x, Kernel)}


def reports(launch):
    """A `Report` by compute capability, for one of the simulator's launches or a PTX file."""
    source = Path(getattr(launch, "ptx", launch))
    return {capability: _report(source, capability) for capability in CAPABILITIES}


@functools.cache
def _report(source, capability):
    code, log = assemble(source, capability)

    def total(pattern):
        found = re.findall(rf"(\d+) {pattern}", log)
        assert found, f"the assembler's log doesn't give the {pattern}: {log}"
        return sum(map(int, found))

    opcodes = collections.Counter(_OPCODE.findall(_disassemble(code)))
    del opcodes["NOP"]
    registers = int(re.search(r"Used (\d+) registers", log)[1])
    return Report(registers, total("bytes stack frame"), total("bytes spill"), opcodes)


def _disassemble(code):
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    program = next(x.locate() for x in files if x.stem == "nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(code)
        return subprocess.check_output([program, "--print-code", path], text=True)
