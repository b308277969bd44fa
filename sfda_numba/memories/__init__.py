"""Counters, groups, registers, stacks and automata that `sfda` keeps exactly.

The constructions are from T. Zhang, "Semidirect Fourier Delta Attention: Phase-Controlled Delta
Memory with Constructive Chunk-WY Kernels", arXiv:2607.11897. Each is a table of gates, with a row
for each symbol, and a way to read the outputs.
"""

from ._groups import CyclicCounters, Dihedral, PermutationAutomaton
from ._memory import Memory
from ._routing import RoutedWrite
from ._storage import Registers, Stack

__all__ = [
    "CyclicCounters",
    "Dihedral",
    "Memory",
    "PermutationAutomaton",
    "Registers",
    "RoutedWrite",
    "Stack",
]
