"""The command line, the tables and the figures."""

import argparse
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Curves = dict[str, np.ndarray]  # for each model, a row per seed and a column per length


@dataclass(frozen=True)
class Panel:
    """Accuracies against length, given their `chance` level, or errors, given their `tolerance`.

    `paper` holds the paper's figures, by model and then by length.
    """

    title: str
    lengths: Sequence[int]
    curves: Curves
    paper: Mapping[str, Mapping[int, float]] = field(default_factory=dict)
    chance: float | None = None
    tolerance: float | None = None

    def table(self) -> str:
        """Markdown, with a row per length."""
        spec = ".1e" if self.chance is None else ".3f"
        columns = {"Length": [f"{length:,}" for length in self.lengths]}
        for name, values in self.curves.items():
            columns[name] = [spread(seeds, spec) for seeds in values.T]
            if known := self.paper.get(name):
                cells = [format(known[n], spec) if n in known else "" for n in self.lengths]
                columns[f"{name}, paper"] = cells
        return markdown(list(columns), zip(*columns.values(), strict=True))

    def draw(self, axes: Axes) -> None:
        """A line through the mean over seeds, a band over their range, and the paper's as stars."""
        for name, values in self.curves.items():
            (line,) = axes.plot(self.lengths, values.mean(0), ".-", label=name)
            color = line.get_color()
            axes.fill_between(self.lengths, values.min(0), values.max(0), fc=color, alpha=0.15)
            if known := self.paper.get(name):
                star = {"ms": 11, "mfc": color, "mec": "black", "mew": 0.6, "zorder": 3}
                axes.plot(list(known), list(known.values()), "*", label=f"{name}, paper", **star)
        axes.set(title=self.title, xlabel="Length", xscale="log")
        if self.chance is None:
            axes.axhline(self.tolerance, color="gray", ls=":", label="Decoding fails")
            axes.set(ylabel="Largest error so far, in radians", yscale="log")
        else:
            axes.axhline(self.chance, color="gray", ls=":", label="Chance")
            axes.set(ylabel="Accuracy on the last quarter", ylim=(0, 1.05))
        if self.lengths[-1] < 100 * self.lengths[0]:
            axes.set_xticks(self.lengths, map(str, self.lengths))
            axes.minorticks_off()
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2, frameon=False)


def spread(values: np.ndarray, spec: str) -> str:
    """The mean, and the range unless it is too narrow to show.

    >>> spread(np.array([0.2, 0.3, 0.7]), ".2f"), spread(np.array([1.0, 0.999]), ".2f")
    ('0.40 (0.20–0.70)', '1.00')
    """
    mean, low, high = (format(x, spec) for x in (values.mean(), values.min(), values.max()))
    return mean if low == high else f"{mean} ({low}–{high})"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def report(panels: Sequence[Panel], path: Path) -> None:
    """Print each panel's table, and draw them side by side in one file."""
    figure = Figure(figsize=(6 * len(panels), 4.6), layout="constrained")
    for panel, axes in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        print(f"{panel.title}\n\n{panel.table()}\n")
        panel.draw(axes)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
    print(f"Wrote {path}")


def main(run: Callable[[bool, Path], object], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tiny", action="store_true", help="one short run, as a check")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="the figure's folder (default: the script's, or the current one with --tiny)",
    )
    options = parser.parse_args()
    torch.set_num_threads(1)  # the tensors are too small to share
    run(options.tiny, options.out or (Path() if options.tiny else Path(__file__).parent))
