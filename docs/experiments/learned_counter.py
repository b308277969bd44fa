"""A mod-5 counter learned at length 48, and tested on sequences up to 16 times as long."""

from pathlib import Path

from _model import Design
from _report import Panel, main, report
from _tasks import counter
from _training import FULL, TINY, compare

MODULUS = 5
TASK = counter(MODULUS)
LENGTHS = 48, 96, 192, 384, 768
DESIGNS = {
    "SFDA": Design(),
    "Phase only": Design(has_gates=False),
    "KDA": Design(has_phase=False),
}
PAPER = {"SFDA": {96: 1.0, 192: 0.951, 384: 0.638, 768: 0.422}}


def run(tiny: bool, out: Path) -> list[Panel]:
    curves = compare(TASK, DESIGNS, LENGTHS, TINY if tiny else FULL)
    panels = [Panel("Mod-5 counter, trained at 48", LENGTHS, curves, PAPER, chance=1 / MODULUS)]
    report(panels, out / "learned_counter.png")
    return panels


if __name__ == "__main__":
    main(run, __doc__)
