"""Each script of docs/experiments, at its tiny size."""

import importlib
import itertools

import numpy as np
import pytest
import torch
from matplotlib.image import imread

from tests.processes import ROOT, python

FOLDER = ROOT / "docs" / "experiments"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield importlib.import_module
    torch.set_num_threads(threads)


@pytest.fixture
def run(load, tmp_path):
    def curves(name):
        """For each panel, the one seed's results by model and then by length."""
        panels = load(name).run(tiny=True, out=tmp_path)
        assert imread(tmp_path / f"{name}.png").std() > 0
        return [
            {model: dict(zip(p.lengths, row, strict=True)) for model, (row,) in p.curves.items()}
            for p in panels
        ]

    return curves


@pytest.mark.parametrize("length", [1, 2, 7, 64, 101])
def test_targets_follow_the_automaton(load, length):
    tasks = load("_tasks")
    for task in tasks.counter(5), tasks.reset_counter(3, 0.1), tasks.dihedral(3):
        symbols, states = task.sample(np.random.default_rng(0), 3, length)
        for word, got in zip(symbols.tolist(), states.tolist(), strict=True):
            state = 0
            assert got == [state := task.table[symbol, state] for symbol in word]


def test_dihedral_table_is_a_noncommutative_group(load):
    table = load("_tasks").dihedral(3).table
    assert (np.sort(table) == np.arange(6)).all()
    assert (table != table.T).any()
    for a, b, c in itertools.product(range(6), repeat=3):
        assert table[table[a, b], c] == table[a, table[b, c]]


def test_training_is_seeded(load):
    task, design = load("_tasks").counter(3), load("_model").Design()
    first, again, other = (load("_training").train(task, design, 8, 50, s) for s in (0, 0, 1))
    assert torch.equal(first.phases(), again.phases())
    assert not torch.equal(first.phases(), other.phases())


def test_command_line(tmp_path):
    printed = python(str(FOLDER / "constructed_counter.py"), "--tiny", "--out", str(tmp_path / "a"))
    assert "| 8,192 | 1.000 | 1.000 |" in printed
    assert (tmp_path / "a" / "constructed_counter.png").exists()


def test_constructed_counter(run):
    (scores,) = run("constructed_counter")
    assert set(scores["Rotation"].values()) == {1}
    assert list(scores["Real decay"].values()) == pytest.approx([0.2] * 4, abs=0.06)


def test_learned_counter(run):
    (scores,) = run("learned_counter")
    assert scores["SFDA"][48] > 0.9
    assert scores["KDA"][48] < 0.3


def test_mod3(run):
    cyclic, reset = run("mod3")
    assert cyclic.pop("SFDA")[32] > 0.9
    assert reset.pop("SFDA")[256] > 0.9
    assert all(kda[32] < 0.45 for kda in cyclic.values())
    assert all(0.4 < kda[256] < 0.8 for kda in reset.values())


def test_mod3_state_bytes(load):
    task, symbols = load("_tasks").counter(3), torch.zeros(1, 1, dtype=torch.long)
    models = [load("_model").Tracker(task, design) for design in load("mod3").DESIGNS.values()]
    assert [model(symbols)[1].nbytes for model in models] == [2048, 2048, 1024, 2048]


def test_dihedral(run):
    (scores,) = run("dihedral")
    assert scores["SFDA"][32] < 0.5
    assert scores["SFDA with reflections"][32] > 0.7


def test_phase_drift(load, run):
    errors, scores = run("phase_drift")
    exact = load("phase_drift").ANGLES
    for name in "bfloat16", "float16", "float32":
        bias = (exact.to(getattr(torch, name)).double() - exact).mean().abs().item()
        assert errors[name][1000] == pytest.approx(1000 * bias, rel=0.3)
    assert errors["float64"][10**5] < 1e-6
    assert errors["float64, complex128 state"][10**5] < 1e-10
    assert scores["SFDA"][10**4] < 0.6
    assert scores["SFDA, snapped, gates off"][10**4] > 0.9


def test_recall_asks_for_the_value_that_followed_each_key(load):
    tasks = load("_tasks")
    symbols, targets = tasks.Recall(16).sample(np.random.default_rng(0), 20, 24)
    for word, got in zip(symbols.tolist(), targets.tolist(), strict=True):
        values = dict(zip(word[:16:2], word[1:16:2], strict=True))
        assert len(values) == 8
        assert got == [tasks.UNSCORED] * 16 + [values[key] - 16 for key in word[16:]]


def test_the_layers_have_equal_parameters_and_state_bytes(load):
    task, symbols = load("_tasks").counter(2), torch.zeros(1, 1, dtype=torch.long)
    designs = [load("_layer_model").LayerDesign(x) for x in ("none", "rotation", "phase")]
    models = [design.build(task) for design in designs]
    assert [model(symbols)[1].nbytes for model in models] == [2432] * 3
    assert [sum(x.numel() for x in m.layer.parameters()) for m in models] == [6418, 6418, 6401]


def test_the_default_layer_recalls_8_pairs(load):
    training, recall = load("_training"), load("layer").STUDIES[0]
    # Longer than the study, as another processor's rounding is as good as another seed.
    model = training.train(recall.task, load("_layer_model").LayerDesign(), 24, 3000, 0)
    assert training.evaluate([model], recall.task, [24], 2**15).item() > 0.99


@pytest.mark.parametrize("name", ["layer", "initial_angle"])
def test_the_layer_experiments_score_six_models_on_three_tasks(run, name):
    assert [len(scores) for scores in run(name)] == [6, 6, 6]
