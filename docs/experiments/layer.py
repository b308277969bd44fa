"""`SFDALayer` on recall, parity and the group S₃, at equal parameters and state bytes."""

from dataclasses import dataclass
from pathlib import Path

from _layer_model import LayerDesign
from _report import Panel, main, report
from _tasks import Recall, Task, counter, dihedral
from _training import Budget, compare

TINY = Budget(seeds=1, steps=10, test_tokens=2**10)  # there are 18 models to train


@dataclass(frozen=True)
class Study:
    """A task, on which each control is tried as it comes and with one `option` changed."""

    name: str
    task: Task | Recall
    lengths: tuple[int, ...]
    steps: int
    option: tuple[str, int]

    def designs(self) -> dict[str, LayerDesign]:
        designs, (option, value) = {}, self.option
        for control in "none", "rotation", "phase":
            designs[control] = LayerDesign(control)
            designs[f"{control}, {option}={value}"] = LayerDesign(control, **{option: value})
        return designs

    def panel(self, designs: dict[str, LayerDesign], budget: Budget) -> Panel:
        title = f"{self.name}, trained at {self.lengths[0]}"
        curves = compare(self.task, designs, self.lengths, budget)
        return Panel(title, self.lengths, curves, chance=1 / self.task.states)


STUDIES = (
    Study("Recall of 8 pairs", Recall(16), (24, 36, 48), 2000, ("conv_size", 1)),
    Study("Parity", counter(2), (24, 96, 384), 500, ("max_beta", 2)),
    Study("The group S₃", dihedral(3), (24, 96, 384), 2000, ("max_beta", 2)),  # S₃ is D₃
)


def run(tiny: bool, out: Path) -> list[Panel]:
    panels = []
    for study in STUDIES:
        budget = TINY if tiny else Budget(seeds=3, steps=study.steps, test_tokens=2**16)
        panels.append(study.panel(study.designs(), budget))
    report(panels, out / "layer.png")
    return panels


if __name__ == "__main__":
    main(run, __doc__)
