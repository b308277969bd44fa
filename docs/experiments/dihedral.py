"""Running products in the dihedral group D₃, without and with reflection control."""

from dataclasses import replace
from pathlib import Path

from _model import Design
from _report import Panel, main, report
from _tasks import dihedral
from _training import FULL, TINY, compare

LENGTHS = 32, 64, 128, 256
# Phases commute with each other and D₃ doesn't. But swapping two rows that turn in opposite
# directions reverses the turn, as a reflection does.
DESIGNS = {"SFDA": Design(), "SFDA with reflections": Design(reflections=(3, 4, 5))}
PAPER = {"SFDA": {32: 0.47}}


def run(tiny: bool, out: Path) -> list[Panel]:
    budget = replace(TINY, steps=600) if tiny else FULL  # D₃ is slower to learn than a counter
    curves = compare(dihedral(3), DESIGNS, LENGTHS, budget)
    panels = [Panel("Dihedral group D₃, trained at 32", LENGTHS, curves, PAPER, chance=1 / 6)]
    report(panels, out / "dihedral.png")
    return panels


if __name__ == "__main__":
    main(run, __doc__)
