"""Rewrite the figures of each page of benchmarks from the newest results that have them all.

A page asks for them in comments. ``<!-- table delta.Real time speedup -->`` calls `table` with
those words, and what it returns replaces everything up to ``<!-- end -->``.
"""

import itertools
import json
import math
import re
import statistics
from pathlib import Path
from typing import NamedTuple

RESULTS = Path(__file__).parent / "results"
_DOCS = Path(__file__).parents[1] / "docs"
PAGES = [_DOCS / "performance.md", *sorted(_DOCS.glob("benchmarks/*.md"))]
_BLOCK = re.compile(r"^<!-- (.+) -->\n(?s:.*?)^<!-- end -->$", re.MULTILINE)
_SPEEDUP = "Times as fast"


class Figure(NamedTuple):
    """A benchmark's value for each combination of its parameters. NaN means that it was skipped."""

    unit: str
    parameters: list[str]
    values: dict[tuple[str, ...], float]


def figures_of(run, benchmarks):
    figures = {}
    for name in sorted(run["results"].keys() & benchmarks.keys()):
        values, parameters, *_ = run["results"][name]
        if values is None or None in values:
            raise ValueError(f"{name} failed on commit {run['commit_hash'][:8]}")
        cases = itertools.product(*([x.strip("'") for x in column] for column in parameters))
        unit, names = benchmarks[name]["unit"], benchmarks[name]["param_names"]
        figures[name] = Figure(unit, names, dict(zip(cases, values, strict=True)))
    return figures


def number(x):
    """To two digits."""
    rounded = f"{x:.1e}"
    decimals = max(0, 1 - int(rounded.partition("e")[2]))
    return f"{float(rounded):,.{decimals}f}"


def cell(x, unit="times"):
    if math.isnan(x):
        return "–"
    match unit:
        case "seconds":
            return f"{number(x)} s" if x >= 1 else f"{number(1e3 * x)} ms"
        case "bytes":
            return f"{number(x / 1e6)} MB"
        case "%":
            return f"{x:.0f}%"
        case "of the largest entry":
            return f"{x:.0e}" if x else "0"
    return f"{x:.2f}" if 0.9 <= x < 1.5 else number(x)


def title(name):
    """With a capital, unless it is a symbol."""
    return name if len(name) == 1 else name[0].upper() + name[1:].replace("_", " ")


def markdown(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def table(figures, suite, *tracks):
    """A row for each case that ran, and a column for each track."""
    columns = [figures[f"{suite}.track_{track}"] for track in tracks]
    titles = [_SPEEDUP if track == "speedup" else track for track in tracks]
    rows = [
        [*case, *(cell(column.values[case], column.unit) for column in columns)]
        for case, first in columns[0].values.items()
        if not math.isnan(first)
    ]
    return markdown(list(map(title, columns[0].parameters + titles)), rows)


def grid(figures, suite, track):
    """One track, with a column for each value of the last parameter."""
    unit, (*parameters, last), values = figures[f"{suite}.track_{track}"]
    first, *others = dict.fromkeys(case[-1] for case in values)
    rows = {}
    for case, value in values.items():
        rows.setdefault(case[:-1], list(case[:-1])).append(cell(value, unit))
    return markdown([*map(title, parameters), f"{title(last)} = {first}", *others], rows.values())


def mean(figures, suite, track):
    unit, _, values = figures[f"{suite}.track_{track}"]
    return f"The geometric mean is {cell(statistics.geometric_mean(values.values()), unit)}."


def losses(figures):
    """The timed cases in which a peer is faster, worst first."""
    lost = sorted(
        (value, name.removesuffix(".track_speedup"), ", ".join(case))
        for name, figure in figures.items()
        for case, value in figure.values.items()
        if name.endswith(".track_speedup") and value < 1
    )
    rows = [[f"`{suite}`", case, cell(value)] for value, suite, case in lost]
    return markdown(["Benchmark", "Case", _SPEEDUP], rows)


def source(run):
    machine = run["params"]
    versions = ", ".join(f"{name} {version}" for name, version in run["requirements"].items())
    return (
        f"The figures are of commit `{run['commit_hash'][:8]}`, on {machine['num_cpu']} cores of "
        f"{machine['cpu']}, with\nPython {run['python']}, {versions}."
    )


def newest_run(runs, page):
    """Older commits, and trials of newer ones, may have only part of the suite."""
    suites = re.findall(r"^<!-- \w+ (\S+) (\w+)", page, re.MULTILINE)
    wanted = {f"{suite}.track_{track}" for suite, track in suites}
    complete = [run for run in runs if wanted <= run["results"].keys()]
    if not complete:
        raise LookupError("no commit has results for every table of the page")
    return complete[-1]


def rewritten(page, results=RESULTS):
    runs = [json.loads(path.read_text()) for path in results.glob("*/*-*.json")]
    runs.sort(key=lambda run: run["date"])
    run, benchmarks = newest_run(runs, page), json.loads((results / "benchmarks.json").read_text())

    def block(match):
        kind, *words = match[1].split()
        if kind == "source":
            text = source(run)
        elif kind == "losses":  # of every page, so from each benchmark's newest run
            text = losses({k: x for run in runs for k, x in figures_of(run, benchmarks).items()})
        else:
            writer = {"table": table, "grid": grid, "mean": mean}[kind]
            text = writer(figures_of(run, benchmarks), *words)
        return f"<!-- {match[1]} -->\n\n{text}\n\n<!-- end -->"

    return _BLOCK.sub(block, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(rewritten(path.read_text("utf-8")), "utf-8")
