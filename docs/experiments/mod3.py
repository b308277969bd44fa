"""Counting modulo 3, without and with resets: SFDA against Kimi Delta Attention."""

from pathlib import Path

from _model import Design
from _report import Panel, main, report
from _tasks import counter, reset_counter
from _training import FULL, TINY, compare

LENGTHS = 32, 64, 128, 256
DESIGNS = {
    "SFDA": Design(),
    "KDA": Design(has_phase=False),  # the paper's baseline: the same model with its phase at zero
    "Real KDA, half the bytes": Design(d=16, is_complex=False, has_phase=False),
    "Real KDA, equal bytes": Design(d=32, is_complex=False, has_phase=False),
}
STUDIES = {
    "Cyclic": (counter(3), {"SFDA": {256: 0.341}, "KDA": {256: 0.335}}),
    "Reset": (reset_counter(3, rate=0.1), {"SFDA": {256: 1.0}, "KDA": {256: 0.68}}),
}


def run(tiny: bool, out: Path) -> list[Panel]:
    panels = []
    for name, (task, paper) in STUDIES.items():
        curves = compare(task, DESIGNS, LENGTHS, TINY if tiny else FULL)
        panels.append(Panel(f"{name} mod-3, trained at 32", LENGTHS, curves, paper, chance=1 / 3))
    report(panels, out / "mod3.png")
    return panels


if __name__ == "__main__":
    main(run, __doc__)
