"""The committed benchmark results, and the tables of the manual that come from them."""

import json
import math
import re

import pytest

import sfda_numba
from asv_benchmarks import tables
from asv_benchmarks.benchmarks.functions import FUNCTIONS

RECORDS = sorted(tables.RESULTS.rglob("*.json"))
MACHINES = {"zen3-2core", "zen5-2core"}
# asv writes an interpreter's path with underscores, after "existing-py".
LOCAL_PATH = re.compile(r'["\s=](/|~/|[A-Z]:\\\\)\w|existing-py')

each_page = pytest.mark.parametrize("path", tables.PAGES, ids=lambda path: path.stem)

PAGE = """\
Prose stays.

<!-- {} -->
stale
<!-- end -->
"""


def test_every_public_function_has_a_history():
    """The classes, whose names are capitalised, have suites of their own."""
    assert sorted(FUNCTIONS) == sorted(filter(str.islower, sfda_numba.__all__))


def names_a_path(text):
    return bool(LOCAL_PATH.search(text))


@pytest.mark.parametrize("path", RECORDS, ids=lambda path: path.name[:16])
def test_results_name_no_path_or_host(path):
    text = path.read_text("utf-8")
    assert not names_a_path(text)
    named = set(re.findall(r'"machine":\s*"([^"]*)"', text)) | {path.parent.name} - {"results"}
    assert named <= MACHINES


def test_paths_are_noticed():
    for path in "/home/me/.venv/bin/python", "C:\\Users\\me", "existing-py_home_me_python":
        assert names_a_path(json.dumps({"python": path}))
    assert not names_a_path(json.dumps({"code": "return first / second"}))


@pytest.mark.skipif(not RECORDS, reason="no commit has been recorded")
@each_page
def test_the_page_agrees_with_the_results(path):
    page = path.read_text("utf-8")
    assert page == tables.rewritten(page), "run asv_benchmarks/tables.py"


@each_page
def test_every_table_is_generated(path):
    prose = re.sub(r"<!-- .*?<!-- end -->", "", path.read_text("utf-8"), flags=re.DOTALL)
    assert not re.search(r"^\|.*\| [\d.,]+%? \|", prose, re.MULTILINE)


@pytest.fixture
def record(tmp_path):
    """Write a commit's results for the suite `a.B`, which has two parameters of two values."""
    units = {"a.B.track_time": "seconds", "a.B.track_speedup": "times the peer"}
    benchmarks = {name: {"unit": x, "param_names": ["d", "kind"]} for name, x in units.items()}
    (tmp_path / "benchmarks.json").write_text(json.dumps(benchmarks))
    (tmp_path / "machine").mkdir()

    def write(date, **tracks):
        parameters = [["1", "2"], ["'real'", "'complex'"]]
        results = {f"a.B.track_{name}": [values, parameters] for name, values in tracks.items()}
        run = {"commit_hash": f"{date:08}", "date": date, "results": results}
        (tmp_path / "machine" / f"{date:08}-py.json").write_text(json.dumps(run))

    return write


def rows_for(request, results):
    page = tables.rewritten(PAGE.format(request), results)
    assert page.startswith("Prose stays.")
    assert page == tables.rewritten(page, results)
    return [line[2:-2].split(" | ") for line in page.splitlines() if re.match(r"\| \w|\| `", line)]


def test_layouts(record, tmp_path):
    record(1, time=[0.01234, 2.5, math.nan, 1e-4], speedup=[12345, 0.5, math.nan, 0.042])
    assert rows_for("table a.B time speedup", tmp_path) == [
        ["d", "Kind", "Time", "Times as fast"],
        ["1", "real", "12 ms", "12,000"],
        ["1", "complex", "2.5 s", "0.50"],
        ["2", "complex", "0.10 ms", "0.042"],
    ]
    assert rows_for("grid a.B speedup", tmp_path) == [
        ["d", "Kind = real", "complex"],
        ["1", "12,000", "0.50"],
        ["2", "–", "0.042"],
    ]
    assert rows_for("losses", tmp_path)[1:] == [
        ["`a.B`", "2, complex", "0.042"],
        ["`a.B`", "1, complex", "0.50"],
    ]


def test_the_newest_run_with_every_figure_is_used(record, tmp_path):
    record(1, speedup=[3] * 4)
    record(2, speedup=[4] * 4)
    record(3, time=[1] * 4)
    assert rows_for("grid a.B speedup", tmp_path)[1] == ["1", "4.0", "4.0"]


def test_a_failure_is_not_published(record, tmp_path):
    record(1, speedup=[3, None, 3, 3])
    with pytest.raises(ValueError, match=r"a\.B\.track_speedup failed"):
        rows_for("losses", tmp_path)
