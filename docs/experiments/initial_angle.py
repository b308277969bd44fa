"""How large the angles of `SFDALayer` should be before training."""

from pathlib import Path

from _layer_model import LayerDesign
from _report import Panel, main, report
from _training import Budget
from layer import STUDIES, TINY

BUDGET = Budget(seeds=3, steps=1000, test_tokens=2**16)
DESIGNS = {
    f"{control}, {scale}": LayerDesign(control, angle_scale=scale)
    for control in ("rotation", "phase")
    for scale in (0, 0.1, 1)
}


def run(tiny: bool, out: Path) -> list[Panel]:
    panels = [study.panel(DESIGNS, TINY if tiny else BUDGET) for study in STUDIES]
    report(panels, out / "initial_angle.png")
    return panels


if __name__ == "__main__":
    main(run, __doc__)
